//! The numbers in a thread's `status` file.
//!
//! The `procfs` crate refuses the file if the thread's name is not UTF-8, as it may be when the kernel has cut it
//! to 15 bytes.

use std::path::Path;
use std::{fs, io};

use rustix::process::Pid;

/// The text of that file.
pub struct Status(String);

impl Status {
    /// Reads it.
    pub fn of(thread: Pid) -> io::Result<Self> {
        Self::in_directory(format!("/proc/{thread}"))
    }

    /// Reads the one in a directory like `/proc/PID`.
    pub fn in_directory(directory: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self(String::from_utf8_lossy(&fs::read(directory.as_ref().join("status"))?).into_owned()))
    }

    /// The last number after `key`. Of the ids after `NSpid` and its like, that is the one the thread knows.
    pub fn number(&self, key: &str) -> Option<i32> {
        self.words(key).last()?.parse().ok()
    }

    /// The process that the thread belongs to.
    pub fn process(&self) -> Option<Pid> {
        Pid::from_raw(self.number("Tgid")?)
    }

    /// The bits that its new files lack.
    pub fn umask(&self) -> Option<u32> {
        u32::from_str_radix(self.words("Umask").next()?, 8).ok()
    }

    /// Whether it has a handler for a signal.
    pub fn catches(&self, signal: i32) -> bool {
        self.lists("SigCgt", signal)
    }

    /// Whether a signal does nothing to it.
    pub fn ignores(&self, signal: i32) -> bool {
        let is_harmless = [libc::SIGCHLD, libc::SIGCONT, libc::SIGURG, libc::SIGWINCH].contains(&signal);
        self.lists("SigIgn", signal) || is_harmless && !self.catches(signal)
    }

    fn lists(&self, key: &str, signal: i32) -> bool {
        let signals = self.words(key).next().and_then(|digits| u64::from_str_radix(digits, 16).ok());
        signal > 0 && signals.is_some_and(|signals| signals >> (signal - 1) & 1 != 0)
    }

    /// How much of the process's memory no file holds.
    pub fn unfiled_bytes(&self) -> u64 {
        ["RssAnon", "RssShmem", "VmSwap"].into_iter().map(|key| self.bytes(key)).sum()
    }

    /// A size such as `VmHWM`, or 0.
    pub fn bytes(&self, key: &str) -> u64 {
        self.words(key).next().and_then(|kibibytes| kibibytes.parse::<u64>().ok()).unwrap_or(0) << 10
    }

    /// The effective user and group.
    pub fn owner(&self) -> [Option<&str>; 2] {
        ["Uid", "Gid"].map(|key| self.words(key).nth(1))
    }

    /// All that follows `key`.
    pub fn words(&self, key: &str) -> impl Iterator<Item = &str> {
        let line = self.0.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        line.unwrap_or_default().split_whitespace()
    }
}
