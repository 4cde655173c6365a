//! A process that stands in for daemons before Slurm.
//!
//! When Slurm ends a job it sends SIGTERM to all descendants of its tasks at once, and ranks would be dead before
//! they could be saved. So the daemons of a job that can be saved leave the family: the proxy stays, passes signals
//! on to the launcher, and takes the daemons with it when it is killed.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use overlay::Tree;
use proto::Bootstrap;
use rustix::event::{PollFd, PollFlags};
use rustix::process::WaitOptions;
use wire::{Contact, DaemonId, Identity};

use super::Stdin;

/// A daemon's end of its socket to the proxy. A byte is a signal, and the end is the proxy's death.
pub(crate) type Lifeline = UnixStream;

/// Returns `None` in the proxy, once its daemons have exited. In each daemon it returns what that is to be.
pub(crate) fn run(bootstrap: Bootstrap, mut stdin: Stdin) -> io::Result<Option<(Bootstrap, Lifeline)>> {
    let spec = &bootstrap.spec;
    // Ranks that stay in the family get these from Slurm itself.
    let relayed = [libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];
    let (relayed, ignored) = relayed.split_at(if spec.is_savable() { relayed.len() } else { 1 });
    let signals = sys::signal::descriptor(relayed)?;
    ignored.iter().copied().chain([libc::SIGHUP]).for_each(sys::signal::ignore);
    let tree = Tree::new(spec.daemons(), spec.settings.fanout);
    let (mut unborn, mut lifelines) = (Vec::new(), Vec::new());
    let mut due = vec![(bootstrap.identity.daemon, bootstrap.parent.clone())];
    if bootstrap.is_for_step() {
        let node = std::env::var("SLURMD_NODENAME").unwrap_or_default();
        unborn.extend(
            (1..spec.daemons()).map(DaemonId).filter(|&daemon| {
                spec.is_remote(daemon) && spec.host_name(daemon).eq_ignore_ascii_case(&node)
            }),
        );
        due.clear();
    }
    loop {
        while let Some(frame) = stdin.next_frame()? {
            let parent: Contact = wire::decode(&frame.message.body).map_err(io::Error::other)?;
            let children = unborn.extract_if(.., |daemon| tree.parent(daemon.0) == Some(parent.daemon().0));
            due.extend(children.map(|daemon| (daemon, Some(parent.clone()))));
        }
        for (daemon, parent) in std::mem::take(&mut due) {
            let (ours, theirs) = UnixStream::pair()?;
            if fork(spec.is_savable())? {
                return Ok(Some((
                    Bootstrap { identity: Identity { daemon, ..bootstrap.identity }, parent, ..bootstrap },
                    theirs,
                )));
            }
            lifelines.push(ours);
        }
        if unborn.is_empty() && lifelines.is_empty() {
            return Ok(None);
        }

        // Stdin is read to its end even so, or it would hold up the other tasks'.
        let is_reading = bootstrap.is_for_step() && !stdin.has_ended;
        let watched = [signals.as_fd()].into_iter().chain(is_reading.then(|| stdin.file.as_fd()));
        let ready = wait(watched.chain(lifelines.iter().map(AsFd::as_fd)))?;
        let mut ended = ready.iter().skip(1 + usize::from(is_reading));
        lifelines.retain(|_| ended.next() != Some(&true));
        while let Ok(signal) = sys::signal::receive(&signals) {
            lifelines.iter().for_each(|mut lifeline| _ = lifeline.write(&[signal.number as u8]));
        }
        if is_reading && ready[1] && !stdin.fill()? {
            unborn.clear();
        }
    }
}

/// Returns whether this is the new process, which is an orphan if it `leaves` the family.
fn fork(leaves: bool) -> io::Result<bool> {
    match sys::process::fork()? {
        Some(child) if leaves => drop(rustix::process::waitpid(Some(child), WaitOptions::empty())?),
        Some(_) => {}
        None if leaves && sys::process::fork()?.is_some() => std::process::exit(0),
        None if leaves => return Ok(rustix::process::setsid().map(|_| true)?),
        None => return Ok(true),
    }
    Ok(false)
}

/// Which of `descriptors` can be read, once any can.
fn wait<'a>(descriptors: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<Vec<bool>> {
    let mut watched: Vec<_> = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
    Ok(watched.iter().map(|fd| !fd.revents().is_empty()).collect())
}
