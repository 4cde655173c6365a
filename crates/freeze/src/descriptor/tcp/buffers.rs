//! Gets bytes into a TCP socket's receive queue, the one place where they can be seen without root.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use sys::socket::grow_receive_buffer;

use crate::error::{Error, Result};

/// How long a queue may stand still before it is taken to be full. Several probes of a closed window fit.
pub const TIMEOUT: Duration = Duration::from_secs(1);
/// The kernel wakes nobody when a send queue has emptied, so it is looked at this often.
pub const INTERVAL: Duration = Duration::from_micros(200);

/// Sends `bytes` over a connection that nobody reads from.
pub fn refill(sender: BorrowedFd, receiver: BorrowedFd, bytes: &[u8]) -> Result<()> {
    let (mut rest, mut deadline) = (bytes, Instant::now() + 3 * TIMEOUT);
    while !rest.is_empty() {
        grow_receive_buffer(receiver, bytes.len())?;
        match net::send(sender, rest, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(sent) => (rest, deadline) = (&rest[sent..], Instant::now() + 3 * TIMEOUT),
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
