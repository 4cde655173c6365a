//! What `/proc` says about one thread.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::Pid;

use super::printable;
use crate::limits::STOP_TIMEOUT;

/// A thread, by its id in our pid namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task(pub Pid);

/// Where a thread that is not running entered the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocked {
    /// The system call, or -1 for a page fault or the like.
    pub call: i64,
    pub arguments: [u64; 6],
    pub sp: u64,
    pub pc: u64,
}

impl Task {
    pub fn current() -> Self {
        Self(rustix::thread::gettid())
    }

    /// The threads of a process, oldest first.
    pub fn all_of(process: Pid) -> Vec<Self> {
        sys::family::threads(process).into_iter().map(Self).collect()
    }

    pub fn path(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0.as_raw_nonzero()).into()
    }

    pub fn name(self) -> Option<String> {
        Some(printable(fs::read(self.path("comm")).ok()?.trim_ascii_end()))
    }

    pub fn is_alive(self) -> bool {
        sys::family::Stat::of(self.0).is_some_and(|stat| !stat.is_exiting())
    }

    pub fn is_uninterruptible(self) -> bool {
        sys::family::Stat::of(self.0).is_some_and(|stat| stat.is_uninterruptible())
    }

    /// This needs no stop, and so works on a thread that cannot be stopped.
    pub fn blocked(self) -> Option<Blocked> {
        let line = fs::read_to_string(self.path("syscall")).ok()?;
        let mut words = line.split_ascii_whitespace();
        let call = words.next()?.parse().ok()?;
        let mut last = || u64::from_str_radix(words.next_back()?.strip_prefix("0x")?, 16).ok();
        let (pc, sp) = (last()?, last()?);
        let mut next = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
        Some(Blocked { call, arguments: [(); 6].map(|()| next().unwrap_or(0)), pc, sp })
    }

    /// Waits for a joined thread of ours to leave the kernel too, which it does a moment later.
    pub fn await_end(self) {
        let path = format!("/proc/self/task/{}", self.0.as_raw_nonzero());
        within(STOP_TIMEOUT, || !fs::exists(&path).unwrap_or(false));
    }
}

/// Polls, quickly at first, and says whether `condition` came true in time.
pub fn within(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        let waited = start.elapsed();
        if waited > timeout {
            return false;
        }
        thread::sleep((waited / 4).clamp(Duration::from_micros(1), Duration::from_millis(1)));
    }
    true
}
