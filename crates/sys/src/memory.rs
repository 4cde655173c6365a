//! Addresses in a process that this one may trace, and reading and writing the memory there.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::{Add, Range, Sub};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::checked;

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

/// In bytes.
pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// The address space of a thread that this process may trace.
#[derive(Clone, Copy, Debug)]
pub struct Memory(pub Pid);

impl Memory {
    /// Fills `buffer` up to the first page that cannot be read, and returns how many bytes that was.
    pub fn read_some(self, from: Address, buffer: &mut [u8]) -> io::Result<usize> {
        let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let remote = libc::iovec { iov_base: from.0 as _, iov_len: buffer.len() };
        // SAFETY: the kernel writes only within `buffer`, and checks the remote range itself.
        let done = checked(unsafe { libc::process_vm_readv(self.0.as_raw_pid(), &local, 1, &remote, 1, 0) })?;
        Ok(done as usize)
    }

    /// Fills all of `buffer`.
    pub fn read(self, from: Address, buffer: &mut [u8]) -> io::Result<()> {
        require_whole(self.read_some(from, buffer)?, buffer.len())
    }

    /// Reads `N` 64-bit words.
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

    /// Opens `/proc/PID/mem`, whose offsets are addresses. It is slower than the other reads. But those pin pages,
    /// which makes a process copy the pages that it has shared since a `fork`.
    pub fn as_file(self) -> io::Result<File> {
        File::open(format!("/proc/{}/mem", self.0))
    }

    /// Writes all of `bytes`.
    pub fn write(self, to: Address, bytes: &[u8]) -> io::Result<()> {
        let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let remote = libc::iovec { iov_base: to.0 as _, iov_len: bytes.len() };
        // SAFETY: the kernel only reads `bytes`, and what it writes belongs to another process.
        let done =
            checked(unsafe { libc::process_vm_writev(self.0.as_raw_pid(), &local, 1, &remote, 1, 0) })?;
        require_whole(done as usize, bytes.len())
    }
}

fn require_whole(done: usize, wanted: usize) -> io::Result<()> {
    if done == wanted { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EFAULT)) }
}

/// The parts of `range` that have pages, in memory or in swap, by a process's `/proc/PID/pagemap`. Takes time in
/// proportion to those parts, and needs Linux 6.7.
pub fn populated(page_map: BorrowedFd, range: &Range<u64>) -> io::Result<Vec<Range<u64>>> {
    const PAGEMAP_SCAN: libc::Ioctl = libc::_IOWR::<[u64; 12]>(b'f' as u32, 16);
    const PRESENT_OR_SWAPPED: u64 = 1 << 3 | 1 << 4;
    let (mut populated, mut regions, mut start) = (Vec::new(), [[0u64; 3]; 512], range.start);
    while start < range.end {
        let (vector, room, wanted) = (regions.as_mut_ptr() as u64, regions.len() as u64, PRESENT_OR_SWAPPED);
        let mut scan =
            [size_of::<[u64; 12]>() as u64, 0, start, range.end, 0, vector, room, 0, 0, 0, wanted, wanted];
        // SAFETY: `scan` is a `pm_scan_arg`, and the kernel writes at most `room` regions to `regions`.
        let count = checked(unsafe { libc::ioctl(page_map.as_raw_fd(), PAGEMAP_SCAN, &raw mut scan) })?;
        populated.extend(regions[..count as usize].iter().map(|&[start, end, _]| start..end));
        start = scan[4];
    }
    Ok(populated)
}
