//! Sends and receives that are under way.

use std::ops::{Index, IndexMut};
use std::ptr::NonNull;

use super::{Header, PeerId};
use crate::reduction::{Reducer, Side};

/// Names an operation until it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(u32);

/// A caller's buffer, which the engine uses under its lock, on whichever thread holds that.
#[derive(Clone, Copy)]
pub struct Span(NonNull<[u8]>);

// SAFETY: plain bytes, which the maker of the span has promised to any thread.
unsafe impl Send for Span {}

impl Span {
    /// # Safety
    /// Until the operation that gets the span has finished or been released, `bytes` stays valid, for writing if
    /// that is a receive, and is written or lent mutably only under the engine's lock.
    pub unsafe fn new(bytes: NonNull<[u8]>) -> Self {
        Self(bytes)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the promise made to `new`. The engine looks only at unfinished operations, under its lock.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and this is called only for receives.
        unsafe { self.0.as_mut() }
    }
}

/// What a receive does with its bytes.
#[derive(Clone)]
pub enum Landing {
    Copy,
    Combine(Reducer, Side),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Pending,
    Done,
    /// The peer has ended, or cannot be reached.
    Lost,
    /// The message, whose header the operation now has, was of another call or length.
    Misfit,
    Panicked,
    Cancelled,
}

pub struct Operation {
    /// A send's header, or the one that a receive expects, until it has the real one.
    pub header: Header,
    /// For a receive from several, set once one has been matched.
    pub peer: PeerId,
    pub status: Status,
    /// The bytes moved so far; those of a send include its header.
    pub progress: usize,
    pub(super) span: Span,
    pub(super) role: Role,
    /// Whether it must advance while no thread waits for it.
    pub(super) is_unattended: bool,
}

pub(super) enum Role {
    Send,
    /// A send that nobody has a ticket for, with its own copy of the end of the payload.
    Orphan(Vec<u8>),
    Receive(Landing),
    /// A receive from any of these peers, which are sorted.
    ReceiveAny(Box<[PeerId]>),
}

impl Operation {
    pub(super) fn new(header: Header, peer: PeerId, span: Span, role: Role) -> Self {
        Self { header, peer, status: Status::Pending, progress: 0, span, role, is_unattended: false }
    }

    pub fn capacity(&self) -> usize {
        self.span.len()
    }

    /// What a send has yet to write of its header and of its payload.
    pub(super) fn unsent(&self) -> (&[u8], &[u8]) {
        let head = &bytemuck::bytes_of(&self.header)[self.progress.min(Header::BYTES)..];
        let body = if let Role::Orphan(own) = &self.role { own } else { self.span.bytes() };
        let left = self.header.length() - self.progress.saturating_sub(Header::BYTES);
        (head, &body[body.len() - left..])
    }
}

/// A slab, so that a steady flow of operations allocates nothing.
#[derive(Default)]
pub struct Operations {
    slots: Vec<Operation>,
    free: Vec<Ticket>,
    /// How many pending ones are unattended.
    pub(super) unattended: usize,
}

impl Operations {
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub(super) fn insert(&mut self, operation: Operation) -> Ticket {
        let Some(ticket) = self.free.pop() else {
            self.slots.push(operation);
            return Ticket(self.slots.len() as u32 - 1);
        };
        self[ticket] = operation;
        ticket
    }

    pub(super) fn remove(&mut self, ticket: Ticket) {
        self[ticket].role = Role::Send;
        self.free.push(ticket);
    }

    /// Has an operation advance even while no thread waits for it.
    pub fn leave_unattended(&mut self, ticket: Ticket) {
        if self[ticket].status == Status::Pending {
            self[ticket].is_unattended = true;
            self.unattended += 1;
        }
    }

    pub(super) fn finish(&mut self, ticket: Ticket, status: Status) {
        self[ticket].status = status;
        self.unattended -= usize::from(std::mem::take(&mut self[ticket].is_unattended));
        if matches!(self[ticket].role, Role::Orphan(_)) {
            self.remove(ticket);
        }
    }
}

impl Index<Ticket> for Operations {
    type Output = Operation;

    fn index(&self, ticket: Ticket) -> &Operation {
        &self.slots[ticket.0 as usize]
    }
}

impl IndexMut<Ticket> for Operations {
    fn index_mut(&mut self, ticket: Ticket) -> &mut Operation {
        &mut self.slots[ticket.0 as usize]
    }
}
