//! One living process, put together from the modules for its parts.

pub mod family;
pub mod interrupted;
mod settings;
pub mod signals;
mod thread;
mod timers;

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use sys::status::Status;

use self::settings::Settings;
use self::signals::{Handlers, Queue};
pub use self::thread::Thread;
use self::timers::Timers;
use crate::error::{During, Error, Result, SAVE_IT_YOURSELF};
use crate::remote::Remote;
use crate::restore::cradle::Cradle;
use crate::stop::Stopped;

/// What the kernel knows of a process, apart from its memory and descriptors.
#[derive(Debug, Serialize, Deserialize)]
pub struct Execution {
    /// The leader comes first.
    pub threads: Vec<Thread>,
    handlers: Handlers,
    timers: Timers,
    queued: Queue,
    pub settings: Settings,
}

impl Execution {
    pub fn capture(process: &Stopped, leader: &Remote) -> Result<Self> {
        let umask = Status::of(process.pid)?.umask().unwrap_or(0o022);
        // Timers before signals: one that fires in between is then seen twice, rather than never.
        let timers = Timers::capture(process, leader)?;
        let threads =
            process.threads.iter().map(|thread| Thread::capture(thread, &leader.alike(thread.tracee)?));
        Ok(Self {
            threads: threads.collect::<Result<_>>()?,
            handlers: Handlers::capture(leader)?,
            timers,
            queued: Queue::of_process(leader.tracee)?,
            settings: Settings::capture(process, umask, leader)?,
        })
    }

    /// Creates the threads beside the leader, and returns them all.
    pub fn create_threads(&self, leader: &Remote, cradle: &mut Cradle) -> Result<Vec<Remote>> {
        const AS_PTHREADS_DO: i32 = libc::CLONE_VM
            | libc::CLONE_FS
            | libc::CLONE_FILES
            | libc::CLONE_SIGHAND
            | libc::CLONE_THREAD
            | libc::CLONE_SYSVSEM;
        let others =
            self.threads.iter().skip(1).map(|thread| cradle.spawn(leader, thread.id, AS_PTHREADS_DO, 0));
        std::iter::once(Ok(*leader)).chain(others).collect::<Result<_>>().during("create its threads")
    }

    /// The last step of a restore: afterwards the process is itself again, and only waits to be let go.
    pub fn restore(&self, pid: i32, leader: &Remote, threads: &[Remote]) -> Result<()> {
        self.settings.restore(leader)?;
        self.handlers.restore(leader)?;
        self.queued.restore(leader, pid, None)?;
        self.timers.restore(leader)?;
        for (thread, remote) in self.threads.iter().zip(threads) {
            thread.restore(pid, remote).during(format_args!("restore thread {}", thread.id))?;
        }
        leader.unmap_scratch()?;
        self.threads.iter().zip(threads).try_for_each(|(thread, remote)| thread.hand_over(remote))
    }
}

/// Refuses a process that has confined itself in ways that a restore would silently undo. `home` is a process
/// that has not. A job that `is_filtered` may have one seccomp filter more than that, which is ours.
pub fn require_unconfined(process: &Stopped, home: Pid, is_filtered: bool) -> Result<()> {
    let refuse = |what: &str| Err(Error::refused(process, what, SAVE_IT_YOURSELF));
    let inode =
        |pid: Pid, link: &str| fs::metadata(format!("/proc/{pid}/{link}")).map(|found| found.ino()).ok();
    for link in ["ns/user", "ns/pid", "ns/mnt", "ns/net", "ns/ipc", "root"] {
        if inode(process.pid, link) != inode(home, link) {
            return refuse("it runs in a container or namespace of its own");
        }
    }
    if Status::of(process.pid)?.owner() != Status::of(home)?.owner() {
        return refuse("it has changed its user or group");
    }
    // A filter might also kill the process for a call that we make it run.
    let filters = |pid: Pid| -> Result<i32> {
        let status = Status::of(pid)?;
        // Strict mode has no filters, and allows nothing.
        let is_strict = status.number("Seccomp") == Some(1);
        Ok(if is_strict { -1 } else { status.number("Seccomp_filters").unwrap_or(0) })
    };
    let inherited = filters(home)?;
    for thread in &process.threads {
        if !(inherited..=inherited + i32::from(is_filtered)).contains(&filters(thread.tracee.id())?) {
            return refuse("it has installed a seccomp filter");
        }
    }
    Ok(())
}
