//! A process that stands in for daemons before Slurm.
//!
//! The proxy is Slurm's task. It passes signals on to the launcher, and takes the daemons with it when it is killed.
//!
//! Whom else Slurm signals depends on its `proctrack` plugin: nobody (`cgroup`), the task's process group (`pgid`), or
//! all its descendants (`linuxproc`). Under the last, ranks would be dead before they could be saved, so the daemons
//! of a job that can be saved leave the family.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use proto::{Bootstrap, Spec};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, WaitOptions};
use tokio::io::AsyncReadExt;
use wire::{Contact, Identity};

use super::Stdin;

/// A daemon's end of its socket to the proxy, on which it sends its pid. A byte that comes is a signal, and the end is
/// the proxy's death.
pub(crate) type Lifeline = UnixStream;

/// How long after the proxy a daemon may get the same signal from Slurm.
const SIGNAL_SPREAD: Duration = Duration::from_millis(200);

/// The signals besides SIGTERM with which a user may warn a job.
fn warnings() -> Vec<i32> {
    use libc::{SIGALRM, SIGHUP, SIGINT, SIGPWR, SIGQUIT, SIGURG, SIGUSR1, SIGUSR2, SIGXCPU};
    let standard = [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGURG, SIGXCPU, SIGPWR];
    standard.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX()).collect()
}

/// Tells a daemon which of the proxy's signals the launcher has to hear of.
pub(crate) struct Relay {
    lifeline: tokio::net::UnixStream,
    /// The signals of a daemon that stays in the family. Slurm has sent its ranks those too.
    own: Option<OwnedFd>,
    /// Those that have been read from there, and that the proxy has yet to be matched with.
    witnessed: BTreeSet<i32>,
    /// The proxy's signals, each with the time until which the daemon may get it too.
    held: VecDeque<(i32, Instant)>,
}

impl Relay {
    pub fn new(lifeline: Lifeline, spec: &Spec) -> io::Result<Self> {
        lifeline.set_nonblocking(true)?;
        Ok(Self {
            lifeline: tokio::net::UnixStream::from_std(lifeline)?,
            own: (!spec.is_savable()).then(|| sys::signal::descriptor(&warnings())).transpose()?,
            witnessed: BTreeSet::new(),
            held: VecDeque::new(),
        })
    }

    /// `None` once the proxy has died.
    pub async fn next(&mut self) -> Option<i32> {
        loop {
            tokio::select! {
                byte = self.lifeline.read_u8() => match i32::from(byte.ok()?) {
                    signal if signal == libc::SIGTERM || self.own.is_none() => return Some(signal),
                    signal if self.held.iter().any(|(held, _)| *held == signal) => {}
                    signal => self.held.push_back((signal, Instant::now() + SIGNAL_SPREAD)),
                },
                () = link::wait::until(self.held.front().map(|(_, due)| *due)) => {
                    let own = std::iter::from_fn(|| sys::signal::receive(self.own.as_ref()?).ok());
                    self.witnessed.extend(own.map(|signal| signal.number));
                    if let Some((signal, _)) = self.held.pop_front()
                        && !self.witnessed.remove(&signal)
                    {
                        return Some(signal);
                    }
                }
            }
        }
    }
}

/// Returns `None` in the proxy, once its daemons have exited. In each daemon it returns what that is to be.
pub(crate) fn run(bootstrap: Bootstrap, mut stdin: Stdin) -> io::Result<Option<(Bootstrap, Lifeline)>> {
    let spec = &bootstrap.spec;
    // They stay blocked in the daemons, which would otherwise die of them.
    let signals = sys::signal::descriptor(&[warnings(), vec![libc::SIGTERM]].concat())?;
    let tree = spec.tree();
    let (mut unborn, mut lifelines, mut exits) = (Vec::new(), Vec::new(), Vec::new());
    let mut due = vec![(bootstrap.identity.daemon, bootstrap.parent.clone())];
    if bootstrap.is_for_slurm_step() {
        let node = std::env::var("SLURMD_NODENAME").unwrap_or_default();
        unborn.extend(
            spec.newest_daemons().filter(|&daemon| {
                spec.step_node(daemon).is_some_and(|name| name.eq_ignore_ascii_case(&node))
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
            let (ours, mut theirs) = UnixStream::pair()?;
            if fork(spec.is_savable())? {
                theirs.write_all(&std::process::id().to_ne_bytes())?;
                return Ok(Some((
                    Bootstrap { identity: Identity { daemon, ..bootstrap.identity }, parent, ..bootstrap },
                    theirs,
                )));
            }
            drop(theirs);
            exits.extend(watch_exit(&ours));
            lifelines.push(ours);
        }
        if unborn.is_empty() && lifelines.is_empty() {
            // A daemon drops its lifeline just before it exits. If Slurm finds it in the step's control group after
            // the task has ended, it sleeps for a second.
            exits.iter().try_for_each(|exit| wait([exit.as_fd()].into_iter()).map(drop))?;
            return Ok(None);
        }

        // Stdin is read to its end even so, or it would hold up the other tasks'.
        let is_reading = bootstrap.is_for_slurm_step() && !stdin.has_ended;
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
        // As each rank has a group of its own, so that Slurm signals either both or neither.
        None => return Ok(rustix::process::setpgid(None, None).map(|()| true)?),
    }
    Ok(false)
}

/// A descriptor that can be read once the daemon at the far end of `lifeline` has exited. Old kernels have none.
fn watch_exit(mut lifeline: &UnixStream) -> Option<OwnedFd> {
    let mut pid = [0; 4];
    lifeline.read_exact(&mut pid).ok()?;
    rustix::process::pidfd_open(Pid::from_raw(i32::from_ne_bytes(pid))?, PidfdFlags::empty()).ok()
}

/// Which of `descriptors` can be read, once any can.
fn wait<'a>(descriptors: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<Vec<bool>> {
    let mut watched: Vec<_> = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
    Ok(watched.iter().map(|fd| !fd.revents().is_empty()).collect())
}
