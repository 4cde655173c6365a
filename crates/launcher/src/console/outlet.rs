//! Writes to a pipe or a socket without waiting, so that it is always known how much its reader will get.
//!
//! Others share the description of stdout, so it has to stay blocking.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags};

pub(super) enum Outlet {
    /// A description of our own, which does not block.
    Pipe(OwnedFd),
    /// Another user's pipe cannot be opened anew. While it has any room, a write of one page does not wait.
    ForeignPipe,
    Socket,
}

impl Outlet {
    pub fn of(fd: BorrowedFd<'_>) -> Option<Self> {
        match FileType::from_raw_mode(rustix::fs::fstat(fd).ok()?.st_mode) {
            FileType::Socket => Some(Self::Socket),
            FileType::Fifo => {
                let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let own = rustix::fs::open(format!("/proc/self/fd/{}", fd.as_raw_fd()), flags, Mode::empty());
                Some(own.map_or(Self::ForeignPipe, Self::Pipe))
            }
            _ => None,
        }
    }

    /// Writes as much of `slices`, none of which is empty, as there is room for.
    pub fn write(&self, fd: BorrowedFd<'_>, slices: &[IoSlice<'_>]) -> Result<usize, Errno> {
        let outcome = match self {
            _ if slices.is_empty() => Ok(0),
            Self::Pipe(own) => rustix::io::writev(own, slices),
            Self::Socket => {
                rustix::net::sendmsg(fd, slices, &mut SendAncillaryBuffer::default(), SendFlags::DONTWAIT)
            }
            Self::ForeignPipe => write_pages(fd, slices),
        };
        match outcome {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            outcome => outcome,
        }
    }
}

fn write_pages(fd: BorrowedFd<'_>, slices: &[IoSlice<'_>]) -> Result<usize, Errno> {
    let mut written = 0;
    for page in slices.iter().flat_map(|slice| slice.chunks(rustix::pipe::PIPE_BUF)) {
        let outcome =
            match rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::OUT)], Some(&Timespec::default())) {
                Ok(1..) => rustix::io::write(fd, page),
                _ => Err(Errno::AGAIN),
            };
        match outcome {
            // A write of at most `PIPE_BUF` is whole.
            Ok(length) => written += length,
            Err(error) if written == 0 => return Err(error),
            Err(_) => break,
        }
    }
    Ok(written)
}

pub(super) fn await_room(fd: BorrowedFd<'_>) {
    let _ = rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None);
}
