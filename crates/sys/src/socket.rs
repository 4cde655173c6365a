//! Socket options as opaque bytes, and the state of TCP queues.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::c_int;
use rustix::io::ioctl_fionread;
use rustix::net::{self, RecvFlags, sockopt};

use crate::checked;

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

/// Says which buffer sizes a program has fixed.
const SO_BUF_LOCK: i32 = 72;

/// Grows a TCP receive buffer, and tells the sender. A high low-water mark does that up to `tcp_rmem`'s maximum,
/// far beyond what `SO_RCVBUF` may ask for, and without switching the kernel's tuning off.
pub fn grow_receive_buffer(receiver: BorrowedFd, bytes: usize) -> io::Result<()> {
    let get = |name| socket_option(receiver, libc::SOL_SOCKET, name);
    let set = |name, value: &[u8]| set_socket_option(receiver, libc::SOL_SOCKET, name, value);
    let (mark, locks) = (get(libc::SO_RCVLOWAT)?, get(SO_BUF_LOCK));
    // Without this option, a buffer whose size was fixed stays as it is.
    let _ = set(SO_BUF_LOCK, &0i32.to_ne_bytes());
    set(libc::SO_RCVLOWAT, &i32::try_from(2 * bytes).unwrap_or(i32::MAX).to_ne_bytes())?;
    set(libc::SO_RCVLOWAT, &mark)?;
    locks.map_or(Ok(()), |locks| set(SO_BUF_LOCK, &locks))?;
    // The first sends an acknowledgement that was being delayed, the second announces the wider window.
    sockopt::set_tcp_quickack(receiver, true)?;
    if ioctl_fionread(receiver)? > 0 {
        net::recv(receiver, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
    }
    Ok(())
}
