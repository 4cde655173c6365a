//! Compares and copies the state of descriptors taken from a tracee, where rustix has no call for it.
//!
//! Options and settings are opaque bytes here: a checkpoint only has to put back what it found.

use std::cmp::Ordering;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use libc::{c_int, c_long};
use rustix::process::{Pid, getpid};

use crate::checked;

/// Room for any architecture's kernel `termios`.
pub type TerminalSettings = [u8; 64];

/// Orders open file descriptions. Descriptors that are equal share one, and so one offset and one set of flags.
pub fn compare_descriptions(a: BorrowedFd, b: BorrowedFd) -> io::Result<Ordering> {
    const KCMP_FILE: c_long = 0;
    let me = getpid().as_raw_pid() as c_long;
    // SAFETY: this comparison takes only numbers.
    let order = unsafe {
        libc::syscall(libc::SYS_kcmp, me, me, KCMP_FILE, a.as_raw_fd() as c_long, b.as_raw_fd() as c_long)
    };
    Ok(match checked(order as c_int)? {
        0 => Ordering::Equal,
        1 => Ordering::Less,
        _ => Ordering::Greater,
    })
}

/// Whether, in `process`, `number` still means the file that was added to `epoll` under that number.
pub fn epoll_still_watches(process: Pid, epoll: RawFd, number: RawFd) -> bool {
    const KCMP_EPOLL_TFD: c_long = 7;
    let (pid, slot) = (process.as_raw_pid() as c_long, [epoll, number, 0]);
    // SAFETY: `slot` has the layout of the `kcmp_epoll_slot` that the kernel reads.
    unsafe { libc::syscall(libc::SYS_kcmp, pid, pid, KCMP_EPOLL_TFD, number as c_long, slot.as_ptr()) == 0 }
}

/// Reads a socket option of up to 256 bytes.
pub fn socket_option(socket: BorrowedFd, level: c_int, name: c_int) -> io::Result<Vec<u8>> {
    let mut value = [0u8; 256];
    let mut length = value.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes to `value`, and the new length to `length`.
    checked(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut length)
    })?;
    Ok(value.into_iter().take(length as usize).collect())
}

/// Sets a socket option.
pub fn set_socket_option(socket: BorrowedFd, level: c_int, name: c_int, value: &[u8]) -> io::Result<()> {
    let length = value.len() as libc::socklen_t;
    // SAFETY: the kernel reads at most `length` bytes from `value`.
    checked(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), length) })
        .map(drop)
}

/// How many bytes a TCP socket has sent, or has yet to send, that its peer has not acknowledged.
pub fn unacknowledged_bytes(socket: BorrowedFd) -> io::Result<usize> {
    let mut count: c_int = 0;
    // SAFETY: this request writes one int.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) })?;
    Ok(count as usize)
}

/// Reads a terminal's settings.
pub fn terminal_settings(terminal: BorrowedFd) -> io::Result<TerminalSettings> {
    let mut settings: TerminalSettings = [0; _];
    // SAFETY: this request writes one kernel `termios`, which fits.
    checked(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TCGETS, settings.as_mut_ptr()) })?;
    Ok(settings)
}

/// Replaces a terminal's settings, without waiting for its output to drain.
pub fn set_terminal_settings(terminal: BorrowedFd, settings: &TerminalSettings) -> io::Result<()> {
    // SAFETY: this request reads one kernel `termios`, which is no longer than `settings`.
    checked(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TCSETS, settings.as_ptr()) }).map(drop)
}

/// The device number of the terminal that a descriptor leads to, which for a master is its slave.
pub fn terminal_device(terminal: BorrowedFd) -> io::Result<u64> {
    let mut device: libc::c_uint = 0;
    // SAFETY: this request writes one unsigned int.
    checked(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCGDEV, &raw mut device) })?;
    Ok(device.into())
}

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
