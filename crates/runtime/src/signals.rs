//! Signals as events.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(crate) struct Signals(AsyncFd<OwnedFd>);

impl Signals {
    /// Keeps `signals` from acting on this process. Call it before there is another thread.
    pub fn catch(signals: &[i32]) -> io::Result<Self> {
        AsyncFd::with_interest(sys::signal::descriptor(signals)?, Interest::READABLE).map(Self)
    }

    /// The number of the next one that comes.
    pub async fn next(&mut self) -> i32 {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        match self.0.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut info)?)).await {
            Ok(_) => i32::from_ne_bytes([info[0], info[1], info[2], info[3]]),
            Err(_) => std::future::pending().await,
        }
    }
}
