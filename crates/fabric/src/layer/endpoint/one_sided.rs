//! Reads, writes and atomics, as a request and its answer. An operation completes when the target has done it.

use super::super::abi::{self, Errno, ErrorEntry};
use super::super::atomic::{Atomic, Family};
use super::super::buffer::Buffer;
use super::super::completions::Notice;
use super::super::packet::{Header, INLINE, Kind};
use super::Endpoint;
use super::transfers::Then;

/// MPI is told to try again while so many operations wait for their answers. That bounds the targets' outboxes too.
const MAX_REQUESTS: usize = 1024;

/// A place in a peer's memory.
#[derive(Clone, Copy)]
pub struct Target {
    pub address: u64,
    pub offset: u64,
    pub key: u64,
}

impl Endpoint {
    pub fn write(&mut self, target: Target, bytes: Buffer, notice: Notice) -> Result<(), Errno> {
        self.request(target, (Kind::Write, 0), bytes, (notice, Buffer::EMPTY))
    }

    pub fn read(&mut self, target: Target, into: Buffer, notice: Notice) -> Result<(), Errno> {
        self.request(target, (Kind::Read, into.len() as u64), Buffer::EMPTY, (notice, into))
    }

    /// The three addresses are those of the operands, the values to compare with and the result, as far as the operation
    /// has them.
    pub fn atomic(
        &mut self,
        target: Target,
        atomic: Atomic,
        places: [*mut u8; 3],
        notice: Notice,
    ) -> Result<(), Errno> {
        let used = [!atomic.only_reads(), atomic.family == Family::Compare, atomic.family != Family::Update];
        let [operands, expected, result] =
            [0, 1, 2].map(|index| Buffer::lent(places[index], if used[index] { atomic.length() } else { 0 }));
        let mut payload = [operands.bytes(), expected.bytes()].concat();
        self.request(target, (Kind::Atomic, atomic.encode()), Buffer::of(&mut payload), (notice, result))
    }

    fn request(
        &mut self,
        Target { address, offset, key }: Target,
        (kind, detail): (Kind, u64),
        payload: Buffer,
        waiter: (Notice, Buffer),
    ) -> Result<(), Errno> {
        let (peer, request) = (self.destination(address)?, self.next_serial());
        if self.requests.len() >= MAX_REQUESTS {
            return Err(abi::EAGAIN);
        }
        self.requests.insert(request, waiter);
        let header = Header { kind, request, key, offset, detail, ..Header::default() };
        self.send_packet(peer, header, payload, Then::Await(request));
        Ok(())
    }

    pub(super) fn end_request(&mut self, request: u64, error: Errno) {
        if let Some((notice, _)) = self.requests.remove(&request) {
            self.completions.end(notice, error);
        }
    }

    pub(super) fn take_answer(&mut self, peer: usize, header: Header, payload: &[u8]) {
        let Some((notice, into)) = self.requests.remove(&header.request) else { return };
        if header.length as usize > INLINE {
            self.receive_body(
                peer,
                (header.body, into),
                Vec::new(),
                Then::Report(notice, ErrorEntry::default()),
            );
        } else {
            into.fill(payload);
            self.completions.end(notice, header.detail as Errno);
        }
    }

    pub(super) fn answer(&mut self, peer: usize, request: u64, outcome: Result<Buffer, Errno>) {
        let detail = outcome.err().unwrap_or(0) as u64;
        let header = Header { kind: Kind::Answer, request, detail, ..Header::default() };
        self.send_packet(peer, header, outcome.unwrap_or(Buffer::EMPTY), Then::Nothing);
    }

    fn region(&self, header: Header, length: usize, access: u64) -> Result<Buffer, Errno> {
        self.regions.borrow().find(header.key, header.offset, length, access)
    }

    pub(super) fn serve_write(&mut self, peer: usize, header: Header, payload: &[u8]) {
        let (length, request) = (header.length as usize, header.request);
        let place = self.region(header, length, abi::REMOTE_WRITE);
        if length <= INLINE {
            return self.answer(peer, request, place.map(|place| place.fill(payload)).map(|_| Buffer::EMPTY));
        }
        // A body that is refused must still be taken from the provider.
        let mut waste = vec![0; if place.is_ok() { 0 } else { length }];
        let (into, error) = (place.unwrap_or(Buffer::of(&mut waste)), place.err().unwrap_or(0));
        self.receive_body(peer, (header.body, into), waste, Then::Answer { peer, request, error });
    }

    pub(super) fn serve_read(&mut self, peer: usize, header: Header) {
        self.answer(peer, header.request, self.region(header, header.detail as usize, abi::REMOTE_READ));
    }

    pub(super) fn serve_atomic(&mut self, peer: usize, header: Header, payload: &[u8]) {
        let mut before = Vec::new();
        let outcome = Atomic::decode(header.detail).and_then(|atomic| {
            let access = if atomic.only_reads() { abi::REMOTE_READ } else { abi::REMOTE_WRITE };
            let place = self.region(header, atomic.length(), access)?;
            before = place.bytes().to_vec();
            let mut after = before.clone();
            atomic.apply(&mut after, payload);
            // The target's own threads may store there too, and a comparison that fails must not undo that.
            if after != before {
                place.fill(&after);
            }
            Ok(if atomic.family == Family::Update { Buffer::EMPTY } else { Buffer::of(&mut before) })
        });
        self.answer(peer, header.request, outcome);
    }
}
