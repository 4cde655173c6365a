//! Reads and writes the memory of a process that this one may trace.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::Pid;

/// Fills `buffer` from `address` on, up to the first page that cannot be read. Returns how far it got.
pub fn read(thread: Pid, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as _, iov_len: buffer.len() };
    // SAFETY: the kernel writes only within `buffer`, and checks the remote range itself.
    let done = unsafe { libc::process_vm_readv(thread.as_raw_pid(), &local, 1, &remote, 1, 0) };
    usize::try_from(done).map_err(|_| io::Error::last_os_error())
}

/// Writes all of `bytes` at `address`.
pub fn write(thread: Pid, address: u64, bytes: &[u8]) -> io::Result<()> {
    let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: address as _, iov_len: bytes.len() };
    // SAFETY: the kernel only reads `bytes`, and what it writes belongs to another process.
    let done =
        crate::checked(unsafe { libc::process_vm_writev(thread.as_raw_pid(), &local, 1, &remote, 1, 0) })?;
    if done as usize == bytes.len() { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EFAULT)) }
}

/// The parts of `range` that have pages, in memory or not, by a process's `/proc/PID/pagemap`. Takes time in proportion
/// to those, and needs Linux 6.7.
pub fn populated(page_map: BorrowedFd, range: &Range<u64>) -> io::Result<Vec<Range<u64>>> {
    const PAGEMAP_SCAN: libc::Ioctl = libc::_IOWR::<[u64; 12]>(b'f' as u32, 16);
    const PRESENT_OR_SWAPPED: u64 = 1 << 3 | 1 << 4;
    let (mut populated, mut regions, mut start) = (Vec::new(), [[0u64; 3]; 512], range.start);
    while start < range.end {
        let (vector, room, wanted) = (regions.as_mut_ptr() as u64, regions.len() as u64, PRESENT_OR_SWAPPED);
        let mut scan =
            [size_of::<[u64; 12]>() as u64, 0, start, range.end, 0, vector, room, 0, 0, 0, wanted, wanted];
        // SAFETY: `scan` is a `pm_scan_arg`, and the kernel writes at most `room` regions to `regions`.
        let count =
            crate::checked(unsafe { libc::ioctl(page_map.as_raw_fd(), PAGEMAP_SCAN, &raw mut scan) })?;
        populated.extend(regions[..count as usize].iter().map(|&[start, end, _]| start..end));
        start = scan[4];
    }
    Ok(populated)
}
