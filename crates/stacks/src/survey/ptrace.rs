//! The four ptrace requests that sampling needs.

use std::io;

use rustix::process::Pid;

#[derive(Clone, Copy)]
pub enum RegisterSet {
    General = 1,
}

#[derive(Clone, Copy)]
pub struct Tracee(Pid);

impl Tracee {
    pub fn seize(thread: Pid) -> io::Result<Self> {
        // SAFETY: this request takes no pointer.
        unsafe { Self(thread).request(libc::PTRACE_SEIZE as _, 0, 0) }.map(|()| Self(thread))
    }

    pub fn interrupt(self) -> io::Result<()> {
        // SAFETY: this request takes no pointer.
        unsafe { self.request(libc::PTRACE_INTERRUPT as _, 0, 0) }
    }

    /// Returns how many bytes the set has. Fails unless the thread is stopped.
    pub fn registers(self, set: RegisterSet, buffer: &mut [u8]) -> io::Result<usize> {
        let mut vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: the kernel writes at most `iov_len` bytes to `buffer`, and the new length to `vector`.
        unsafe { self.request(libc::PTRACE_GETREGSET as _, set as usize, &raw mut vector as usize) }?;
        Ok(vector.iov_len)
    }

    pub fn set_registers(self, set: RegisterSet, bytes: &[u8]) -> io::Result<()> {
        let mut vector = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: the kernel only reads `bytes`, and writes only to `vector`.
        unsafe { self.request(libc::PTRACE_SETREGSET as _, set as usize, &raw mut vector as usize) }
    }

    /// # Safety
    /// `data` must be valid for whatever the request reads or writes through it.
    unsafe fn request(self, request: libc::c_long, address: usize, data: usize) -> io::Result<()> {
        let thread = libc::c_long::from(self.0.as_raw_nonzero().get());
        // SAFETY: the caller vouches for `data`.
        match unsafe { libc::syscall(libc::SYS_ptrace, request, thread, address, data) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}
