//! The processes and threads that a restore has created so far.

use rustix::process::{Pid, Signal, kill_process};
use sys::trace::Tracee;

use crate::error::{Error, Result};
use crate::remote::Remote;

/// Dropping this kills and reaps all its members, unless they have been released.
#[derive(Debug)]
pub struct RestoredTree {
    /// The init of their pid namespace.
    init: Option<Pid>,
    /// In order of creation.
    traced: Vec<Tracee>,
}

impl RestoredTree {
    pub fn new(first: Tracee) -> Self {
        Self { init: None, traced: vec![first] }
    }

    pub fn set_init(&mut self, init: Option<Pid>) {
        self.init = init;
    }

    /// `None` once the tree has been released.
    pub fn init(&self) -> Option<Pid> {
        self.init
    }

    /// Clones `original` into a process with this pid, whose parent is the caller, outside the namespaces.
    pub fn spawn_sibling(&mut self, original: &Remote, pid: i32) -> Result<Remote> {
        self.spawn(original, pid, libc::CLONE_PARENT, 0)
    }

    /// Has `parent` create a thread or process with this id.
    pub fn spawn(&mut self, parent: &Remote, id: i32, flags: i32, exit_signal: i32) -> Result<Remote> {
        let child =
            parent.spawn(Some(id), flags, exit_signal).map_err(
                |error| match procfs::sys::kernel::pid_max() {
                    Ok(limit) if id >= limit && error.raw_os_error() == Some(libc::EINVAL) => {
                        let why = format!("the job needs its old pid {id}, and pids end at {limit} here");
                        Error::unfit(why, "raise the sysctl kernel.pid_max to what the first host had")
                    }
                    _ => error.into(),
                },
            )?;
        self.traced.push(child.tracee());
        Ok(child)
    }

    /// Has `parent` create a thread with the id that is next.
    pub fn spawn_next(&mut self, parent: &Remote, flags: i32) -> Result<Remote> {
        Ok(parent.spawn(None, flags, 0).inspect(|child| self.traced.push(child.tracee()))?)
    }

    /// Waits for a member that is dying, and forgets it.
    pub fn reap(&mut self, dead: Tracee) -> Result<()> {
        self.traced.retain(|&tracee| tracee != dead);
        Ok(dead.reap()?)
    }

    /// Lets one member run, and forgets it.
    pub fn detach(&mut self, member: Tracee) -> Result<()> {
        member.detach()?;
        self.traced.retain(|&tracee| tracee != member);
        Ok(())
    }

    /// Leaves the members to the caller, which is to let them run.
    pub fn release(&mut self) {
        (self.init, self.traced) = (None, Vec::new());
    }
}

impl Drop for RestoredTree {
    fn drop(&mut self) {
        // An init's exit waits for all the others to be reaped, and a leader's for its threads.
        let all: Vec<_> = self.init.map(Tracee::spawned).into_iter().chain(self.traced.drain(..)).collect();
        for member in &all {
            let _ = kill_process(member.id(), Signal::KILL);
        }
        for member in all.iter().rev() {
            let _ = member.reap();
        }
    }
}
