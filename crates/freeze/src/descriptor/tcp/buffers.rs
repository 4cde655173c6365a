//! Gets bytes into a TCP socket's receive queue, the one place where they can be seen without root.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{self, RecvFlags, SendFlags, sockopt};
use sys::trace::descriptor::{set_socket_option, socket_option};

use crate::error::{Error, Result};

/// How long a queue may stand still before it is taken to be full. Several probes of a closed window fit.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// The kernel wakes nobody when a send queue has emptied, so it is looked at this often.
pub const INTERVAL: Duration = Duration::from_micros(200);

/// Says which buffer sizes a program has fixed.
const SO_BUF_LOCK: i32 = 72;

/// Grows a receive buffer, and tells the sender. A high low-water mark does that up to `tcp_rmem`'s maximum,
/// far beyond what `SO_RCVBUF` may ask for, and without switching the kernel's tuning off.
pub fn make_room(receiver: BorrowedFd, bytes: usize) -> Result<()> {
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

/// Sends `bytes` over a connection that nobody reads from.
pub fn refill(sender: BorrowedFd, receiver: BorrowedFd, bytes: &[u8]) -> Result<()> {
    let (mut rest, mut deadline) = (bytes, Instant::now() + 3 * PATIENCE);
    while !rest.is_empty() {
        make_room(receiver, bytes.len())?;
        match net::send(sender, rest, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(sent) => (rest, deadline) = (&rest[sent..], Instant::now() + 3 * PATIENCE),
            Err(Errno::AGAIN) if Instant::now() < deadline => std::thread::sleep(INTERVAL),
            Err(Errno::AGAIN) => {
                let why = format!("a TCP connection does not take back the {} bytes it held", bytes.len());
                return Err(Error::unfit(
                    why,
                    "raise the sysctl net.ipv4.tcp_rmem to what the first host had",
                ));
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// The most that a sender may have queued, if its host is set up like this one.
pub fn largest_send_queue() -> usize {
    let limits = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_wmem").unwrap_or_default();
    limits.split_whitespace().last().and_then(|largest| largest.parse().ok()).unwrap_or(4 << 20)
}
