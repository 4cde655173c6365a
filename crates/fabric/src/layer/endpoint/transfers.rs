//! The layer's own sends and receives. They come in pieces that the provider can take, and wait while it is busy.

use std::collections::{HashMap, VecDeque};

use super::super::abi::{self, Errno, ErrorEntry};
use super::super::buffer::Buffer;
use super::super::completions::Notice;
use super::super::network::Pattern;
use super::super::packet::PIECE;
use super::Endpoint;
use super::operations::Work;

/// What follows when all pieces of a transfer are done.
pub enum Then {
    Nothing,
    /// MPI's operation ends with this result, unless a piece has failed.
    Report(Notice, ErrorEntry),
    /// MPI's untagged send ends.
    Sent {
        notice: Notice,
        _copy: Vec<u8>,
    },
    /// The one-sided request with this number is on its way, and fails if a piece has.
    Await(u64),
    /// The peer's write is done, or has failed with this error.
    Answer {
        peer: usize,
        request: u64,
        error: Errno,
    },
    /// The held message or the untagged one with this number is whole.
    Held(u64),
    Plain(u64),
}

struct Transfer {
    pieces: usize,
    error: Errno,
    /// What the pieces point to, as far as it is neither MPI's nor a held message.
    _bytes: Vec<u8>,
    then: Then,
}

#[derive(Clone, Copy)]
pub struct Piece {
    pub transfer: u64,
    pub bytes: Buffer,
    /// A packet has no tag.
    pub tag: Option<u64>,
    pub data: Option<u64>,
}

#[derive(Default)]
pub struct Transfers {
    open: HashMap<u64, Transfer>,
    /// The peers whose outboxes are not empty.
    blocked: Vec<usize>,
    /// Receives that the provider could not take yet, with their sources.
    unposted: VecDeque<(usize, Piece)>,
}

impl Transfers {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }
}

impl Endpoint {
    /// Begins a transfer of so many `pieces`, which keeps `bytes` until its end.
    pub(super) fn begin_transfer(&mut self, pieces: usize, bytes: Vec<u8>, then: Then) -> u64 {
        let transfer = self.next_serial();
        self.transfers.open.insert(transfer, Transfer { pieces, error: 0, _bytes: bytes, then });
        transfer
    }

    /// Sends the `first` message, and then a body with this number, if that is not empty.
    pub(super) fn send_with_body(
        &mut self,
        peer: usize,
        (mut first, tag, data): (Vec<u8>, Option<u64>, Option<u64>),
        (number, body): (u64, Buffer),
        then: Then,
    ) {
        let (bytes, pieces) = (Buffer::of(&mut first), body.pieces(PIECE));
        let transfer = self.begin_transfer(1 + pieces.len(), first, then);
        let body_tag = Some(self.tags.of_body(number));
        let outbox = &mut self.peers.all[peer].outbox;
        let was_blocked = !outbox.is_empty();
        outbox.push_back(Piece { transfer, bytes, tag, data });
        outbox.extend(pieces.map(|bytes| Piece { transfer, bytes, tag: body_tag, data: None }));
        if !was_blocked {
            self.flush(peer);
        }
    }

    /// Receives the body with this number `into` a buffer of its length, which may lie in `bytes`.
    pub(super) fn receive_body(
        &mut self,
        peer: usize,
        (number, into): (u64, Buffer),
        bytes: Vec<u8>,
        then: Then,
    ) {
        let (pieces, tag) = (into.pieces(PIECE), Some(self.tags.of_body(number)));
        let transfer = self.begin_transfer(pieces.len(), bytes, then);
        self.transfers
            .unposted
            .extend(pieces.map(|bytes| (peer, Piece { transfer, bytes, tag, data: None })));
        self.post_pieces();
    }

    pub(super) fn retry_transfers(&mut self) {
        if !self.transfers.blocked.is_empty() {
            std::mem::take(&mut self.transfers.blocked).into_iter().for_each(|peer| self.flush(peer));
        }
        self.post_pieces();
    }

    fn flush(&mut self, peer: usize) {
        while let Some(&piece) = self.peers.all[peer].outbox.front() {
            let outcome = self.send_piece(peer, piece);
            if outcome == Err(abi::EAGAIN) {
                if !self.transfers.blocked.contains(&peer) {
                    self.transfers.blocked.push(peer);
                }
                return;
            }
            self.peers.all[peer].outbox.pop_front();
            self.sent += u64::from(outcome.is_ok());
            if outcome != Ok(true) {
                self.end_piece(piece.transfer, outcome.err().unwrap_or(0));
            }
        }
    }

    /// Says whether a completion is to come.
    fn send_piece(
        &mut self,
        peer: usize,
        Piece { transfer, bytes, tag, data }: Piece,
    ) -> Result<bool, Errno> {
        let (to, port) = (self.peers.all[peer].address.ok_or(abi::EHOSTUNREACH)?, self.port()?);
        if bytes.len() <= port.limits.inject {
            return port.inject(to, bytes, tag, data).map(|()| false);
        }
        self.start(Work::Outgoing(transfer), |port, it| port.send(to, bytes, (tag, data), 0, it))
            .map(|_| true)
    }

    fn post_pieces(&mut self) {
        while let Some(&(peer, Piece { transfer, bytes, tag, .. })) = self.transfers.unposted.front() {
            let outcome = self.peers.all[peer].address.ok_or(abi::EHOSTUNREACH).and_then(|source| {
                let pattern = Pattern { source, tag: tag.unwrap_or(0), ignore: 0 };
                self.start(Work::Incoming(transfer), |port, it| port.receive(bytes, pattern, 0, it))
            });
            if outcome == Err(abi::EAGAIN) {
                return;
            }
            self.transfers.unposted.pop_front();
            outcome.err().into_iter().for_each(|error| self.end_piece(transfer, error));
        }
    }

    /// Forgets a transfer of which no piece was started.
    pub(super) fn drop_transfer(&mut self, transfer: u64) {
        self.transfers.open.remove(&transfer);
    }

    pub(super) fn end_piece(&mut self, number: u64, error: Errno) {
        let Some(transfer) = self.transfers.open.get_mut(&number) else { return };
        (transfer.pieces, transfer.error) = (transfer.pieces - 1, transfer.error.max(error));
        if transfer.pieces > 0 {
            return;
        }
        let Some(Transfer { error, then, .. }) = self.transfers.open.remove(&number) else { return };
        match then {
            Then::Report(notice, result) => self.completions.report(notice, ErrorEntry { error, ..result }),
            Then::Sent { notice, .. } => self.completions.end(notice, error),
            Then::Await(request) if error != 0 => self.end_request(request, error),
            Then::Nothing | Then::Await(_) => {}
            Then::Answer { peer, request, error: refusal } => {
                self.answer(
                    peer,
                    request,
                    Some(refusal.max(error)).filter(|it| *it != 0).map_or(Ok(Buffer::EMPTY), Err),
                );
            }
            Then::Held(number) => self.end_fetch(number, error),
            Then::Plain(number) => self.end_plain_body(number, error),
        }
    }
}
