//! Reads the memory of a process that this one may trace.

use std::io;

use rustix::process::Pid;

/// Fills `buffer` from `address` on, up to the first page that cannot be read. Returns how far it got.
pub fn read(thread: Pid, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as _, iov_len: buffer.len() };
    // SAFETY: the kernel writes only within `buffer`, and checks the remote range itself.
    let done = unsafe { libc::process_vm_readv(thread.as_raw_pid(), &local, 1, &remote, 1, 0) };
    usize::try_from(done).map_err(|_| io::Error::last_os_error())
}
