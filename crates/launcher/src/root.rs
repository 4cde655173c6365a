//! The daemon beside a launcher: its child, in a session of its own, so that a stopped launcher does not stop it.
//!
//! It is the root of the tree, unless the launcher has joined another's job.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdout, Command, Stdio};
use std::time::Duration;

use link::start::{self, Announcement, DAEMON_FLAG};
use link::{Arrival, Link, wait};
use proto::{Bootstrap, Error, flow};
use rustix::process::Pid;
use sys::process::Setup;
use tokio::sync::mpsc;
use wire::{Audience, DaemonId, Epoch, Frame, Message};

/// How many frames may wait for the launcher before its link stops reading.
const INBOX_FRAMES: usize = 64;

pub(crate) struct Root {
    child: std::process::Child,
    announcements: Option<ChildStdout>,
    link: Link,
    inbox: mpsc::Receiver<(DaemonId, Arrival)>,
    epoch: Epoch,
}

impl Root {
    /// Send it nothing before its first report: until then it reads only its bootstrap.
    pub fn start(bootstrap: &Bootstrap) -> Result<Self, Error> {
        Self::spawn(bootstrap).map_err(Error::cannot("start a daemon on this host"))
    }

    fn spawn(bootstrap: &Bootstrap) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // Room for several pieces of output. The kernel may grant less.
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(&theirs, 4 * flow::PIECE_BYTES);
        // A step that was restored is no longer the executable that the kernel knows it by.
        let program = pool::Directory::current().map_or(start::SELF.into(), |(it, _)| it.program());
        let mut command = Command::new(program);
        command.arg0("rankrun").arg(DAEMON_FLAG).stdin(OwnedFd::from(theirs)).stdout(Stdio::piped());
        Setup { new_session: true, ..Setup::default() }.apply(&mut command);
        let mut child = command.spawn()?;
        // On this node PBS sends SIGTERM to every process that it knows, which would end the ranks before their snapshot.
        let attempt = &bootstrap.spec.attempt;
        if let (Some(job), None) = (&attempt.pbs_job, &attempt.checkpoints) {
            let mut attach = Command::new(&job.attach);
            Setup::default().apply(attach.args(["-j", &job.id, "-p", &child.id().to_string()]));
            // A host that PBS turns away is used all the same.
            let _ = attach.output();
        }

        ours.set_nonblocking(true)?;
        let (sender, inbox) = mpsc::channel(INBOX_FRAMES);
        let link = Link::new(DaemonId::ROOT, tokio::net::UnixStream::from_std(ours)?, None, sender);
        link.send(start::bootstrap_frame(bootstrap));
        link.listen();
        Ok(Self { announcements: child.stdout.take(), child, link, inbox, epoch: bootstrap.identity.epoch })
    }

    pub fn send(&self, audience: Audience, message: Message) {
        self.link.send(Frame::new(self.epoch, DaemonId::ROOT, audience, message));
    }

    pub async fn flush(&self) {
        self.link.flush().await;
    }

    pub async fn next(&mut self) -> Arrival {
        match self.inbox.recv().await {
            Some((_, arrival)) => arrival,
            None => std::future::pending().await,
        }
    }

    /// Why it gave up, if it said so before it closed the link.
    pub fn last_words(&mut self) -> Option<Error> {
        let (mut announcements, mut text) = (self.announcements.take()?, String::new());
        rustix::io::ioctl_fionbio(&announcements, true).ok()?;
        let _ = announcements.read_to_string(&mut text);
        text.lines().find_map(Announcement::failure).map(|(_, problem)| problem)
    }

    /// Closes the link, which ends every daemon, and waits up to `limit` for the root to exit.
    pub async fn dismiss(self, limit: Duration) {
        let Self { mut child, link, .. } = self;
        drop(link);
        wait::exit(Pid::from_child(&child), limit).await;
        let _ = child.try_wait();
    }
}
