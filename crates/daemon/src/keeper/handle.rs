//! The daemon's hold on its keeper.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use link::wait;
use proto::text::reason;
use proto::{Error, Spec};
use rustix::process::{Pid, Rlimit, WaitOptions};
use sys::family::Stat;
use sys::seccomp::Enrolment;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use wire::DaemonId;

use super::KILL_TIMEOUT;
use super::channel::Channel;
use super::cleanup::CleanupList;
use super::messages::{Command, Notice};
use super::session::Session;

/// How long a keeper gets to clear up by itself.
const DISMISSAL_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping this leaves no process and no file of the job behind, whatever became of the keeper.
pub(crate) struct KeeperHandle {
    pid: Pid,
    channel: Channel,
    /// Watches the channel while the keeper is there.
    readiness: Option<AsyncFd<OwnedFd>>,
    cleanup: CleanupList,
}

impl KeeperHandle {
    /// Call this before there is another thread.
    pub fn fork(
        spec: &Spec,
        daemon: DaemonId,
        file_limit: Rlimit,
        enrolment: Option<Enrolment>,
    ) -> Result<Self, Error> {
        let cleanup = CleanupList::begin(spec)?;
        let fork = || {
            let (ours, theirs) = UnixStream::pair()?;
            let (ours, theirs) = (Channel::new(ours)?, Channel::new(theirs)?);
            let parent = rustix::process::getpid();
            let Some(pid) = sys::process::fork()? else {
                drop(ours);
                let session =
                    Session::new(Rc::new(spec.clone()), spec.host_of(daemon), theirs, cleanup.clone());
                super::run(session, parent, file_limit, enrolment)
            };
            Ok((pid, ours))
        };
        let (pid, channel) = fork().map_err(|error| {
            cleanup.remove();
            Error::cannot_start_daemon(reason(&error))
        })?;
        Ok(Self { pid, channel, readiness: None, cleanup })
    }

    /// Joins the event loop.
    pub fn attach(&mut self) -> io::Result<()> {
        self.readiness = Some(link::wait::watch(
            self.channel.as_fd().try_clone_to_owned()?,
            Interest::READABLE | Interest::WRITABLE,
        )?);
        Ok(())
    }

    /// The job's private directory on this host.
    pub fn session(&self) -> &Path {
        self.cleanup.session()
    }

    /// Every process of the job on this host descends from it.
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Whether it has swept, or died.
    pub fn is_gone(&self) -> bool {
        self.readiness.is_none()
    }

    pub fn send(&mut self, command: &Command) {
        self.send_with(command, Vec::new());
    }

    /// Hands over copies of the daemon's descriptors, for the snapshot that is being taken.
    pub fn lend(&mut self, ends: Vec<(u64, OwnedFd)>) {
        self.channel.queue_labelled(ends, Command::Descriptors);
    }

    pub fn send_with(&mut self, command: &Command, descriptors: Vec<OwnedFd>) {
        if !self.is_gone() {
            self.channel.queue(command, descriptors);
            // `next` finds out why it failed.
            let _ = self.channel.flush();
        }
    }

    pub fn remove_at_end(&mut self, path: String) {
        self.cleanup.add(path.clone());
        self.send(&Command::Remove(path));
    }

    pub fn sweep(&mut self) {
        self.send(&Command::Sweep);
        self.wake();
    }

    /// Continues it, if a signal has stopped it.
    pub fn wake(&self) {
        let _ = sys::signal::send(self.pid, libc::SIGCONT);
    }

    /// Tells the keeper that its daemon lives. Returns false if a signal has stopped it.
    pub fn renew_lease(&mut self) -> bool {
        if self.channel.is_flushed() {
            self.send(&Command::Alive);
        }
        !Stat::of(self.pid).is_some_and(|stat| stat.is_stopped())
    }

    /// The next notice; `None`, once, if the keeper dies before it has swept.
    pub async fn next(&mut self) -> Option<(Notice, Vec<OwnedFd>)> {
        let Some(readiness) = &self.readiness else { return std::future::pending().await };
        let received = loop {
            if self.channel.has_message() {
                break self.channel.receive().ok().flatten();
            }
            let interest = if self.channel.is_flushed() {
                Interest::READABLE
            } else {
                Interest::READABLE | Interest::WRITABLE
            };
            let Ok(mut ready) = readiness.ready(interest).await else { break None };
            let _ = self.channel.flush();
            match self.channel.receive() {
                Ok(None) => ready.clear_ready(),
                outcome => break outcome.ok().flatten(),
            }
        };
        match &received {
            None | Some((Notice::Swept(_), _)) => self.readiness = None,
            Some((Notice::Registered(path), _)) => self.cleanup.add(path.clone()),
            Some((Notice::Created(path), _)) => self.cleanup.own(path.into()),
            _ => {}
        }
        received
    }

    /// Lets the keeper clear up, if it has not, and waits briefly for it to exit.
    pub async fn dismiss(self) -> Self {
        self.channel.close();
        wait::exit(self.pid, DISMISSAL_TIMEOUT).await;
        self
    }
}

impl Drop for KeeperHandle {
    fn drop(&mut self) {
        // After a keeper that did its work, a child is a master connection of ssh's, which others may be using.
        let ended = rustix::process::waitpid(Some(self.pid), WaitOptions::NOHANG);
        if !matches!(ended, Ok(Some((_, status))) if status.exit_status() == Some(0)) {
            sys::family::kill_descendants(&[], KILL_TIMEOUT);
            self.cleanup.remove();
        }
    }
}
