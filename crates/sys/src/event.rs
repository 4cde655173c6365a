//! The calls on timerfds and signalfds that rustix lacks.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{c_int, c_long};

use crate::checked;

/// Sets how many unread expirations a timerfd has.
pub fn set_timer_ticks(timer: BorrowedFd, ticks: u64) -> io::Result<()> {
    const SET_TICKS: libc::Ioctl = libc::_IOW::<u64>(b'T' as u32, 0);
    // SAFETY: this request reads one u64.
    checked(unsafe { libc::ioctl(timer.as_raw_fd(), SET_TICKS, &raw const ticks) }).map(drop)
}

/// Creates a signalfd for the signals in a kernel signal mask.
pub fn signal_descriptor(mask: u64) -> io::Result<OwnedFd> {
    let (new, flags) = (-1 as c_long, libc::SFD_CLOEXEC as c_long);
    // SAFETY: the kernel reads the stated number of bytes from `mask`.
    let number =
        unsafe { libc::syscall(libc::SYS_signalfd4, new, &raw const mask, size_of_val(&mask), flags) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(checked(number as c_int)?) })
}
