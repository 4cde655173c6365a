//! Addresses in another process, and reading and writing what is there.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::{Add, Sub};
use std::os::unix::fs::FileExt;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

/// An address in another process. It cannot be dereferenced, only handed to that process's [`Memory`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Address(pub u64);

impl Add<u64> for Address {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0 + bytes)
    }
}

impl Sub for Address {
    type Output = u64;

    fn sub(self, lower: Self) -> u64 {
        self.0 - lower.0
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:#x}", self.0)
    }
}

pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// The address space of a process that we may trace.
#[derive(Clone, Copy, Debug)]
pub struct Memory(pub Pid);

impl Memory {
    pub fn read(self, from: Address, buffer: &mut [u8]) -> io::Result<()> {
        whole(self.read_some(from, buffer), buffer.len())
    }

    pub fn read_words<const N: usize>(self, from: Address) -> io::Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.read(from, words.as_flattened_mut())?;
        Ok(words.map(u64::from_ne_bytes))
    }

    /// Reads whole pages, even those that the process has protected against itself. Pages beyond the end of
    /// a mapped file, which nobody can read, come back as zeros.
    pub fn read_pages(self, from: Address, buffer: &mut [u8]) -> io::Result<()> {
        let done = self.read_some(from, buffer).unwrap_or(0);
        if done == buffer.len() {
            return Ok(());
        }
        let forced = self.as_file()?;
        let offsets = (from.0 + done as u64..).step_by(page_size() as usize);
        for (page, offset) in buffer[done..].chunks_mut(page_size() as usize).zip(offsets) {
            match forced.read_exact_at(page, offset) {
                Err(error) if error.raw_os_error() == Some(libc::EIO) => page.fill(0),
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// The slower way, with addresses for offsets. The other reads pin pages, and so make a process copy those that it
    /// has shared since a `fork`.
    pub fn as_file(self) -> io::Result<File> {
        File::open(format!("/proc/{}/mem", self.0))
    }

    pub fn write(self, to: Address, bytes: &[u8]) -> io::Result<()> {
        sys::memory::write(self.0, to.0, bytes)
    }

    fn read_some(self, from: Address, buffer: &mut [u8]) -> io::Result<usize> {
        sys::memory::read(self.0, from.0, buffer)
    }
}

fn whole(done: io::Result<usize>, wanted: usize) -> io::Result<()> {
    if done? == wanted { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EFAULT)) }
}
