//! The account of messages that came before their receives.

use super::{Class, Header};
use crate::limits::{BACKLOG_RESERVE_BYTES, MAX_BACKLOG_MESSAGES};

/// Such a message, or the start of one.
pub struct Arrival {
    pub header: Header,
    pub payload: Vec<u8>,
    /// Orders the arrivals of different peers, so that a receive from any starves none.
    pub serial: u64,
}

pub struct Backlog {
    limit: usize,
    bytes: usize,
    messages: usize,
    serial: u64,
}

impl Backlog {
    pub fn new(limit: usize) -> Self {
        Self { limit, bytes: 0, messages: 0, serial: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.messages == 0
    }

    /// Partners in a collective may both send a piece first, so a user's messages never get all the room.
    pub fn has_room(&self, header: &Header) -> bool {
        let (messages, bytes) = match header.class() {
            Some(Class::Collective) => {
                (2 * MAX_BACKLOG_MESSAGES, self.limit.saturating_add(BACKLOG_RESERVE_BYTES))
            }
            _ => (MAX_BACKLOG_MESSAGES, self.limit),
        };
        self.messages < messages && self.bytes.saturating_add(header.length()) <= bytes
    }

    pub fn admit(&mut self, header: Header) -> Arrival {
        self.bytes += header.length();
        self.messages += 1;
        self.serial += 1;
        Arrival { header, payload: Vec::with_capacity(header.length()), serial: self.serial }
    }

    pub fn dismiss(&mut self, arrival: &Arrival) {
        self.bytes -= arrival.header.length();
        self.messages -= 1;
    }
}
