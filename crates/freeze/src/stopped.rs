//! A stopped process and its threads, with the state that they must be left in.

use std::time::Duration;
use std::{fmt, fs, io};

use rustix::process::Pid;
use sys::trace::Tracee;

use crate::arch::Registers;
use crate::interrupted;
use crate::interrupted::timeout::Timeout;

#[derive(Debug)]
pub struct StoppedProcess {
    pid: Pid,
    rank: Option<u32>,
    parent: Option<usize>,
    name: String,
    is_suspended: bool,
    threads: Vec<StoppedThread>,
}

#[derive(Debug)]
pub struct StoppedThread {
    tracee: Tracee,
    registers: Registers,
    signal_mask: u64,
    timeout: Option<Timeout>,
}

impl StoppedProcess {
    /// A process whose threads are about to be stopped.
    pub fn new(pid: Pid, rank: Option<u32>, parent: Option<usize>) -> Self {
        let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        let name = String::from_utf8_lossy(name.trim_ascii_end()).into_owned();
        Self { pid, rank, parent, name, is_suspended: false, threads: Vec::new() }
    }

    pub fn add_thread(&mut self, thread: StoppedThread) {
        // The state in `/proc` will not do: a suspended thread that was released a moment ago shows as running.
        self.is_suspended |= thread.tracee.is_suspended().unwrap_or(false);
        self.threads.push(thread);
    }

    /// In the caller's pid namespace.
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// The rank that it is, or descends from. Orphans have none.
    pub fn rank(&self) -> Option<u32> {
        self.rank
    }

    /// The index of its parent among the host's processes. Ranks and orphans have none.
    pub fn parent(&self) -> Option<usize> {
        self.parent
    }

    /// Whether a signal had stopped it already.
    pub fn is_suspended(&self) -> bool {
        self.is_suspended
    }

    /// The leader comes first. A zombie has none.
    pub fn threads(&self) -> &[StoppedThread] {
        &self.threads
    }

    pub fn is_zombie(&self) -> bool {
        self.threads.is_empty()
    }
}

impl fmt::Display for StoppedProcess {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, pid, .. } = self;
        match (self.rank, self.parent) {
            (Some(rank), None) => write!(formatter, "rank {rank} ({name}, pid {pid})"),
            (Some(rank), Some(_)) => write!(formatter, "rank {rank} (its child {name}, pid {pid})"),
            (None, _) => write!(formatter, "{name} (pid {pid}, left behind by a rank)"),
        }
    }
}

impl StoppedThread {
    /// Reads the state of a thread that has just stopped. `known` and `slept` are for [`Timeout::find`].
    pub fn examine(
        process: Pid,
        tracee: Tracee,
        known: Option<Timeout>,
        slept: impl FnOnce() -> Option<Duration>,
    ) -> io::Result<Self> {
        let mut registers = Registers::read(tracee)?;
        interrupted::undo_rewind(process, &mut registers);
        let timeout = Timeout::find(process, &mut registers, known, slept);
        interrupted::hide_stop(process, tracee, &mut registers)?;
        Ok(Self { tracee, registers, signal_mask: tracee.signal_mask()?, timeout })
    }

    pub fn tracee(&self) -> Tracee {
        self.tracee
    }

    /// The registers that it is to run on with.
    pub fn registers(&self) -> Registers {
        self.registers
    }

    pub fn signal_mask(&self) -> u64 {
        self.signal_mask
    }

    /// Of the call that it is in.
    pub fn timeout(&self) -> Option<Timeout> {
        self.timeout
    }

    /// Undoes what making the thread run system calls did to it.
    pub fn put_back(&self) -> io::Result<()> {
        self.registers.write(self.tracee)?;
        self.tracee.set_signal_mask(self.signal_mask)
    }
}
