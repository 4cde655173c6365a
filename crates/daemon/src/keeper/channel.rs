//! Messages and descriptors between a daemon and its keeper. Neither end ever blocks on the other.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Before each message: its length, and the number of its descriptors.
const HEADER_BYTES: usize = 8;

pub(crate) struct Channel {
    socket: UnixStream,
    unsent: VecDeque<(Bytes, Vec<OwnedFd>)>,
    received: BytesMut,
    descriptors: VecDeque<OwnedFd>,
}

impl Channel {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket, unsent: VecDeque::new(), received: BytesMut::new(), descriptors: VecDeque::new() })
    }

    /// Queues a message, with at most [`sys::passing::MAX_DESCRIPTORS`] descriptors.
    pub fn queue(&mut self, message: &impl Serialize, descriptors: Vec<OwnedFd>) {
        let body = wire::encode(message);
        let mut bytes = BytesMut::with_capacity(HEADER_BYTES + body.len());
        bytes.put_u32_le(body.len() as u32);
        bytes.put_u32_le(descriptors.len() as u32);
        bytes.put(body);
        self.unsent.push_back((bytes.freeze(), descriptors));
    }

    /// Queues any number of descriptors, in as many messages as that takes, each with their labels.
    pub fn queue_labelled<T: Serialize>(
        &mut self,
        mut ends: Vec<(u64, OwnedFd)>,
        message: fn(Vec<u64>) -> T,
    ) {
        while !ends.is_empty() {
            let (labels, descriptors) =
                ends.split_off(ends.len().saturating_sub(sys::passing::MAX_DESCRIPTORS)).into_iter().unzip();
            self.queue(&message(labels), descriptors);
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Sends as much as the socket takes.
    pub fn flush(&mut self) -> io::Result<()> {
        while let Some((bytes, descriptors)) = self.unsent.front_mut() {
            let borrowed: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
            match sys::passing::send(&self.socket, bytes, &borrowed) {
                Ok(length) if length == bytes.len() => drop(self.unsent.pop_front()),
                Ok(length) => {
                    bytes.advance(length);
                    descriptors.clear();
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Sends all that is queued, waiting up to `limit` for each message. For an end that is about to exit.
    pub fn flush_within(&mut self, limit: Duration) -> io::Result<()> {
        self.socket.set_nonblocking(false)?;
        self.socket.set_write_timeout(Some(limit))?;
        self.flush()
    }

    /// Makes the other end read no more.
    pub fn close(&self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }

    /// Whether [`Self::receive`] has a message without reading.
    pub fn has_message(&self) -> bool {
        self.received.len() >= HEADER_BYTES
            && self.received.len() >= HEADER_BYTES + (&self.received[..]).get_u32_le() as usize
    }

    /// The next message, or `None` if the socket has no more for now. Its end is an error.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
        while !self.has_message() {
            let mut piece = [0; 16 << 10];
            match sys::passing::receive(&self.socket, &mut piece, &mut self.descriptors) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(length) => self.received.extend_from_slice(&piece[..length]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
        let (length, count) = (self.received.get_u32_le() as usize, self.received.get_u32_le() as usize);
        let message = wire::decode(&self.received.split_to(length)).map_err(io::Error::other)?;
        Ok(Some((message, self.descriptors.drain(..count.min(self.descriptors.len())).collect())))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
