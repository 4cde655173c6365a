//! The sending half of the engine. A send is done once its last byte is in the ring or the socket.

use std::ptr::NonNull;

use super::operation::{Operation, Role};
use super::{Engine, Header, PeerId, Span, Status, Ticket};

impl Engine {
    /// Starts a send. `None` means that it is done already.
    #[inline]
    pub fn send(&mut self, id: PeerId, header: Header, span: Span) -> Option<Ticket> {
        let (peer, header) = (&mut self.peers[id as usize], header.with_length(span.len()));
        let mut progress = 0;
        if let Some(link) = peer.link.as_mut().filter(|_| peer.sends.is_empty() && peer.loss.is_none()) {
            // An error comes again below.
            progress = link.write(bytemuck::bytes_of(&header), span.bytes()).unwrap_or(0);
            if progress == Header::BYTES + span.len() {
                return None;
            }
        }
        let ticket =
            self.operations.insert(Operation { progress, ..Operation::new(header, id, span, Role::Send) });
        self.enqueue(id, ticket);
        Some(ticket)
    }

    /// Sends a message of the engine's own, which is dropped if the peer is lost.
    pub fn notify(&mut self, id: PeerId, header: Header, payload: Vec<u8>) {
        let ticket = self.adopt(id, header.with_length(payload.len()), payload);
        self.enqueue(id, ticket);
    }

    fn adopt(&mut self, id: PeerId, header: Header, own: Vec<u8>) -> Ticket {
        // SAFETY: an empty span is always valid.
        let span = unsafe { Span::new(NonNull::from(&[][..])) };
        let ticket = self.operations.insert(Operation::new(header, id, span, Role::Orphan(own)));
        self.operations.leave_unattended(ticket);
        ticket
    }

    fn enqueue(&mut self, id: PeerId, ticket: Ticket) {
        if self.peers[id as usize].loss.is_some() {
            return self.operations.finish(ticket, Status::Lost);
        }
        self.peers[id as usize].sends.push_back(ticket);
        self.mark_busy(id);
        self.push(id);
    }

    /// Writes to a peer until its link is full or a send is left unfinished. Returns whether anything happened.
    pub(super) fn push(&mut self, id: PeerId) -> bool {
        let (peer, mut moved) = (&mut self.peers[id as usize], false);
        while let (Some(link), Some(&ticket)) = (&mut peer.link, peer.sends.front()) {
            let (head, body) = self.operations[ticket].unsent();
            let left = head.len() + body.len();
            let Ok(written) = link.write(head, body) else {
                // Its last words may still be there to read, so the peer is not given up yet.
                self.fail_sends(id);
                return true;
            };
            self.operations[ticket].progress += written;
            moved |= written > 0;
            if written < left {
                break;
            }
            peer.sends.pop_front();
            self.operations.finish(ticket, Status::Done);
        }
        self.has_changed |= moved;
        moved
    }

    pub(super) fn fail_sends(&mut self, id: PeerId) {
        for ticket in self.peers[id as usize].sends.drain(..) {
            self.operations.finish(ticket, Status::Lost);
        }
    }

    /// A message that has begun must be completed, or the stream would be garbled. Its rest is copied.
    pub(super) fn withdraw_send(&mut self, ticket: Ticket) {
        let operation = &self.operations[ticket];
        let (id, header, progress) = (operation.peer, operation.header, operation.progress);
        if progress == 0 {
            return self.peers[id as usize].sends.retain(|&queued| queued != ticket);
        }
        let orphan = self.adopt(id, header, operation.unsent().1.to_vec());
        self.operations[orphan].progress = progress;
        self.peers[id as usize].sends[0] = orphan;
    }
}
