//! A rank's socket, with what is still to be written to it.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::OwnedFd;

use bytes::{Buf, Bytes};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;

/// The most pieces that one system call takes.
const MAX_PIECES: usize = 1024;

pub(crate) struct Connection {
    pub socket: OwnedFd,
    pub unsent: VecDeque<Bytes>,
}

/// What a read found.
pub(crate) enum Heard {
    Bytes,
    Nothing,
    Hangup,
}

impl Connection {
    /// Replaces what `buffer` holds with as much as has come and fits.
    pub fn read(&self, buffer: &mut Vec<u8>) -> Heard {
        buffer.clear();
        match rustix::io::retry_on_intr(|| rustix::io::read(&self.socket, spare_capacity(buffer))) {
            Ok(1..) => Heard::Bytes,
            Err(Errno::AGAIN) => Heard::Nothing,
            _ => Heard::Hangup,
        }
    }

    /// Writes as much as the socket takes.
    pub fn write(&mut self) {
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
