//! A stream of bytes to one peer, which never blocks, and whose input can be used where it lies.

mod memory;
mod tcp;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

pub use memory::Memory;
use rustix::event::PollFlags;
pub use tcp::Tcp;

pub enum Link {
    Memory(Memory),
    Tcp(Tcp),
}

/// What a sleeper wants to be woken for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Interest {
    pub input: bool,
    pub room: bool,
}

impl Link {
    /// Writes a prefix of `head` and `body` together, and returns its length.
    #[inline]
    pub fn write(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        match self {
            Self::Memory(link) => link.write(head, body),
            Self::Tcp(link) => link.write(head, body),
        }
    }

    /// The next bytes: none, or at least `least`, which is no more than a head. The end is an error.
    #[inline]
    pub fn peek(&mut self, least: usize) -> io::Result<&[u8]> {
        match self {
            Self::Memory(link) => link.peek(least),
            Self::Tcp(link) => link.peek(least),
        }
    }

    /// Lets go of a prefix of what [`Self::peek`] returned.
    #[inline]
    pub fn consume(&mut self, length: usize) {
        match self {
            Self::Memory(link) => link.consume(length),
            Self::Tcp(link) => link.consume(length),
        }
    }

    /// Fills a prefix of `into`, and returns its length.
    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if let Self::Tcp(link) = self
            && let Some(result) = link.read_directly(into)
        {
            return result;
        }
        let bytes = self.peek(1)?;
        let length = bytes.len().min(into.len());
        into[..length].copy_from_slice(&bytes[..length]);
        self.consume(length);
        Ok(length)
    }

    /// Prepares for a sleep, and returns what to poll for. The caller must then look once more before it sleeps.
    pub fn arm(&self, interest: Interest) -> PollFlags {
        match self {
            Self::Memory(link) => link.arm(interest),
            Self::Tcp(_) => {
                let mut events = PollFlags::empty();
                events.set(PollFlags::IN, interest.input);
                events.set(PollFlags::OUT, interest.room);
                events
            }
        }
    }

    /// Whether bytes that have been written have yet to leave this host.
    pub fn has_unsent(&self) -> bool {
        matches!(self, Self::Tcp(link) if link.has_unsent())
    }

    /// Takes in what the descriptor has to say beside data, and returns whether there was anything.
    pub fn listen(&mut self) -> bool {
        match self {
            Self::Memory(link) => link.listen(),
            Self::Tcp(_) => false,
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Memory(link) => link.socket.as_fd(),
            Self::Tcp(link) => link.socket.as_fd(),
        }
    }
}

fn ended() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it has ended, or closed its connections")
}

pub fn garbled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it sent something that is not a message")
}
