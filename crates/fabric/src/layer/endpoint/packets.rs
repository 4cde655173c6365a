//! Sends packets, and takes them in through a ring of posted buffers.

use super::super::abi::{self, Errno, ErrorEntry};
use super::super::buffer::Buffer;
use super::super::name::Name;
use super::super::packet::{HEADER, Header, INLINE, Kind};
use super::operations::Work;
use super::transfers::Then;
use super::{Endpoint, MAX_HELD};

const SLOTS: usize = 32;
const SLOT: usize = HEADER + INLINE;
/// MPI is told to try again while a peer's outbox has this many pieces.
const MAX_OUTBOX: usize = 256;

/// The provider fills slots in the order of their posting, but may complete them in another. Reading them in turn
/// keeps each sender's order.
pub struct Ring {
    bytes: Vec<u8>,
    /// The length of each slot's packet, once that has come.
    lengths: [Option<usize>; SLOTS],
    /// How many have been posted and read, since the port was opened.
    posted: usize,
    read: usize,
}

impl Default for Ring {
    fn default() -> Self {
        Self { bytes: vec![0; SLOTS * SLOT], lengths: [None; SLOTS], posted: 0, read: 0 }
    }
}

impl Ring {
    pub fn fill(&mut self, slot: usize, result: ErrorEntry) {
        self.lengths[slot] = Some(if result.error == 0 { result.entry.length } else { 0 });
    }

    pub fn is_empty(&self) -> bool {
        self.lengths.iter().all(Option::is_none)
    }

    /// Whether a packet is to be read, or a slot to be posted.
    pub fn needs_work(&self) -> bool {
        self.lengths[self.read % SLOTS].is_some() || self.posted < self.read + SLOTS
    }

    fn slot(&mut self, slot: usize) -> Buffer {
        Buffer::lent(self.bytes.as_mut_ptr().wrapping_add(slot * SLOT), SLOT)
    }
}

impl Endpoint {
    /// The peer at MPI's `address`, unless too much waits to be sent there.
    pub(super) fn destination(&self, address: u64) -> Result<usize, Errno> {
        let peer = self.peers.at(address)?;
        if self.peers.all[peer].outbox.len() < MAX_OUTBOX { Ok(peer) } else { Err(abi::EAGAIN) }
    }

    /// Tells the peer who sends to it, so that it knows where to look for unexpected messages at a snapshot.
    #[inline]
    pub(super) fn greet(&mut self, peer: usize) {
        if let (false, Some(port)) = (self.peers.all[peer].is_greeted, &self.port) {
            let mut name = port.name;
            self.peers.all[peer].is_greeted = true;
            self.send_packet(peer, Header::default(), Buffer::of(&mut name.0), Then::Nothing);
        }
    }

    /// A `payload` of up to [`INLINE`] bytes is copied.
    pub(super) fn send_packet(&mut self, peer: usize, header: Header, payload: Buffer, then: Then) {
        self.greet(peer);
        let (inline, body) =
            if payload.len() <= INLINE { (payload, Buffer::EMPTY) } else { (Buffer::EMPTY, payload) };
        let header =
            Header { sender: self.id, length: payload.len() as u64, body: self.next_serial(), ..header };
        self.send_with_body(peer, (header.encode(inline.bytes()), None, None), (header.body, body), then);
    }

    pub(super) fn read_packets(&mut self) {
        while let Some(length) = self.ring.lengths[self.ring.read % SLOTS] {
            let slot = self.ring.read % SLOTS;
            let packet = self.ring.slot(slot).part(0, length);
            if let Some((header, payload)) = Header::decode(packet.bytes()) {
                // Nothing else may wait for room: a hello is needed to resume, and an answer for MPI to get on.
                if header.kind == Kind::Message && self.plain.bytes >= MAX_HELD {
                    break;
                }
                self.obey(header, payload);
            }
            (self.ring.lengths[slot], self.ring.read) = (None, self.ring.read + 1);
        }
        while self.ring.posted < self.ring.read + SLOTS {
            let slot = self.ring.posted % SLOTS;
            let into = self.ring.slot(slot);
            if self.start(Work::Packet(slot), |port, it| port.receive_packet(into, it)).is_err() {
                break;
            }
            self.ring.posted += 1;
        }
    }

    fn obey(&mut self, header: Header, payload: &[u8]) {
        match (header.kind, self.peers.with_id(header.sender)) {
            (Kind::Hello, _) => {
                for name in Name::all_in(payload) {
                    let peer = self.peers.named(&name, self.port.as_ref());
                    self.peers.all[peer].has_greeted = true;
                }
            }
            (_, None) => {}
            (Kind::Message, Some(peer)) => self.take_plain(peer, header, payload),
            (Kind::Write, Some(peer)) => self.serve_write(peer, header, payload),
            (Kind::Read, Some(peer)) => self.serve_read(peer, header),
            (Kind::Atomic, Some(peer)) => self.serve_atomic(peer, header, payload),
            (Kind::Answer, Some(peer)) => self.take_answer(peer, header, payload),
        }
    }
}
