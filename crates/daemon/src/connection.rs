//! A rank's socket, with what is still to be written to it.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;

use bytes::{Buf, Bytes};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use crate::poller::Poller;

/// The most pieces that one system call takes.
const MAX_PIECES: usize = 1024;

pub(crate) struct Connection {
    pub socket: OwnedFd,
    pub unsent: VecDeque<Bytes>,
    token: u64,
    /// A Unix socket has more room each time that the rank reads, which would wake the daemon for every message.
    awaits_room: bool,
}

/// What a read found.
pub(crate) enum Heard {
    Bytes,
    Nothing,
    Hangup,
}

impl Connection {
    /// Has `poller` give `token` a turn now, and whenever there is something to do.
    pub fn new(
        socket: OwnedFd,
        unsent: VecDeque<Bytes>,
        token: u64,
        poller: &mut Poller,
    ) -> io::Result<Self> {
        poller.add(&socket, token, EventFlags::IN)?;
        poller.mark(token);
        Ok(Self { socket, unsent, token, awaits_room: false })
    }

    /// Replaces what `buffer` holds with as much as has come and fits.
    pub fn read(&self, buffer: &mut Vec<u8>) -> Heard {
        buffer.clear();
        match rustix::io::retry_on_intr(|| rustix::io::read(&self.socket, spare_capacity(buffer))) {
            Ok(1..) => Heard::Bytes,
            Err(Errno::AGAIN) => Heard::Nothing,
            _ => Heard::Hangup,
        }
    }

    /// Writes as much as the socket takes. For the rest there is a turn once it has room.
    pub fn write(&mut self, poller: &mut Poller) {
        self.fill_socket();
        let has_rest = !self.unsent.is_empty();
        let events = if has_rest { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        if self.awaits_room != has_rest && poller.change(&self.socket, self.token, events).is_ok() {
            self.awaits_room = has_rest;
        }
    }

    /// Closes the socket, after writing as much as it takes.
    pub fn close(mut self) {
        self.fill_socket();
    }

    fn fill_socket(&mut self) {
        while !self.unsent.is_empty() {
            let slices: Vec<_> =
                self.unsent.iter().take(MAX_PIECES).map(|bytes| IoSlice::new(bytes)).collect();
            let written = match rustix::io::retry_on_intr(|| rustix::io::writev(&self.socket, &slices)) {
                Ok(written) => written,
                Err(Errno::AGAIN) => return,
                // It has gone, and what it sent before is still to be read.
                Err(_) => return self.unsent.clear(),
            };
            advance(&mut self.unsent, written);
        }
    }
}

/// Drops the first `count` bytes of `pieces`.
pub(crate) fn advance(pieces: &mut VecDeque<Bytes>, mut count: usize) {
    while count > 0
        && let Some(piece) = pieces.front_mut()
    {
        let length = count.min(piece.len());
        piece.advance(length);
        count -= length;
        if piece.is_empty() {
            pieces.pop_front();
        }
    }
}
