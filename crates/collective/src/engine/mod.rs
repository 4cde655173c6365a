//! Moves messages over the links of one rank, for all its contexts, and matches them with receives.
//!
//! The engine never waits. It is behind one lock, and whichever thread holds that advances every operation.
//! Links are read only while something is expected of them, so an early message waits in its ring or socket and
//! is then used in place. A wait that drags on reads every link, and keeps what it finds in a bounded backlog.

mod backlog;
mod frame;
mod group;
mod inbound;
mod node;
mod operation;
mod outbound;
mod waiter;

use std::collections::{BTreeMap, VecDeque};

use backlog::{Arrival, Backlog};
pub use frame::{Class, Header};
pub use group::Group;
use inbound::Inflow;
pub use node::{Guard, Node};
use operation::Operations;
pub use operation::{Landing, Span, Status, Ticket};
pub use waiter::{Pace, Step, WaitPolicy, Waiter};

use crate::transport::{Interest, Link};

/// A rank of the first context, from which all others descend.
pub type PeerId = u32;

#[derive(Default)]
struct Peer {
    link: Option<Link>,
    /// Whether a link has been asked for, at this end or the other.
    is_awaited: bool,
    /// Why nothing more will come from it.
    loss: Option<String>,
    sends: VecDeque<Ticket>,
    receives: VecDeque<Ticket>,
    inflow: Inflow,
    /// Whether its next message has neither a receive nor room in the backlog.
    is_held: bool,
    early: VecDeque<Arrival>,
    /// Whether it is in [`Engine::busy`].
    is_listed: bool,
}

impl Peer {
    fn is_expected(&self) -> bool {
        !self.receives.is_empty() || !matches!(self.inflow, Inflow::Between)
    }
}

pub struct Engine {
    peers: Vec<Peer>,
    /// The peers that may have operations pending.
    busy: Vec<PeerId>,
    pub operations: Operations,
    /// Receives from several peers that have not been matched, oldest first.
    wildcards: Vec<Ticket>,
    backlog: Backlog,
    /// The contexts, by id.
    pub groups: BTreeMap<u64, Group>,
    /// How many waiters want every link read.
    sweepers: usize,
    /// Whether anything has changed that a sleeping thread should know.
    has_changed: bool,
    /// Peers that the connector has yet to dial.
    pub to_dial: Vec<PeerId>,
    /// The connector's last difficulty that concerns no one peer.
    pub trouble: Option<String>,
    threads: node::Threads,
}

impl Engine {
    fn new(size: usize, backlog: usize) -> Self {
        Self {
            peers: std::iter::repeat_with(Peer::default).take(size).collect(),
            busy: Vec::new(),
            operations: Operations::default(),
            wildcards: Vec::new(),
            backlog: Backlog::new(backlog),
            groups: BTreeMap::new(),
            sweepers: 0,
            has_changed: false,
            to_dial: Vec::new(),
            trouble: None,
            threads: node::Threads::default(),
        }
    }

    /// Arranges a full mesh, in which the higher rank of each pair dials.
    pub fn await_all(&mut self, me: PeerId) {
        self.peers.iter_mut().for_each(|peer| peer.is_awaited = true);
        self.to_dial.extend(0..me);
        self.has_changed = true;
    }

    pub fn install(&mut self, id: PeerId, link: Link) {
        let peer = &mut self.peers[id as usize];
        (peer.link, peer.is_awaited) = (Some(link), true);
        self.push(id);
        self.has_changed = true;
    }

    /// Gives a peer up, and fails what was waiting for it. Messages that have arrived whole can still be had.
    pub fn lose(&mut self, id: PeerId, cause: String) {
        self.peers[id as usize].loss.get_or_insert(cause);
        self.fail_sends(id);
        self.fail_receives(id);
        self.has_changed = true;
    }

    /// Why an operation with this peer ended as [`Status::Lost`].
    pub fn loss(&self, id: PeerId) -> String {
        self.peers[id as usize].loss.clone().unwrap_or_else(|| "it no longer takes messages".into())
    }

    /// The likeliest remedy for a wait for these peers that has timed out.
    pub fn advice(&self, silent: &[PeerId]) -> &str {
        let silent = || silent.iter().map(|&id| &self.peers[id as usize]);
        if silent().any(|peer| peer.is_held) {
            "the backlog of messages that nobody has asked for is full; receive those first, or raise `backlog`"
        } else if silent().any(|peer| peer.link.is_none() && peer.is_awaited) {
            self.trouble.as_deref().unwrap_or(
                "no connection came about; if that rank runs, set RANKRUN_DEVICE to an interface that all hosts share",
            )
        } else {
            "`rankrun stacks JOB` shows where each rank is; if one is merely slow, raise the timeout"
        }
    }

    /// Notes that a peer has an operation pending.
    fn mark_busy(&mut self, id: PeerId) {
        let peer = &mut self.peers[id as usize];
        if !std::mem::replace(&mut peer.is_listed, true) {
            self.busy.push(id);
        }
        if !std::mem::replace(&mut peer.is_awaited, true) {
            self.to_dial.push(id);
        }
        self.has_changed = true;
    }

    fn reads_all(&self) -> bool {
        self.sweepers > 0 || !self.wildcards.is_empty()
    }

    /// Does a bounded amount of whatever can be done, and returns whether there was any.
    #[inline]
    pub fn advance(&mut self) -> bool {
        let (mut moved, mut index) = (false, 0);
        while let Some(&id) = self.busy.get(index) {
            let has_sends = !self.peers[id as usize].sends.is_empty();
            let has_written = has_sends && self.push(id);
            // Two ranks that both send before they receive must not wait for each other.
            moved |= has_written | self.pull(id, has_sends && !has_written);
            let peer = &mut self.peers[id as usize];
            if peer.sends.is_empty() && !peer.is_expected() {
                peer.is_listed = false;
                self.busy.swap_remove(index);
            } else {
                index += 1;
            }
        }
        if self.reads_all() {
            moved |= self.pull_all();
        }
        self.has_changed |= moved;
        moved
    }

    fn pull_all(&mut self) -> bool {
        (0..self.peers.len() as PeerId).fold(false, |moved, id| self.pull(id, true) | moved)
    }

    /// Looks at every link, also for peers that have died.
    pub fn sweep(&mut self) {
        /// Enough to get behind a full socket buffer, yet an end to a peer that never pauses.
        const MOST_ROUNDS: usize = 256;
        for link in self.peers.iter_mut().filter_map(|peer| peer.link.as_mut()) {
            self.has_changed |= link.listen();
        }
        for _ in 0..MOST_ROUNDS {
            if !self.pull_all() {
                break;
            }
            self.has_changed = true;
        }
    }

    /// The peers that a sleeper has to watch, and for what.
    fn interests(&self) -> Vec<(PeerId, Interest)> {
        let interest = |id: PeerId| {
            let peer = &self.peers[id as usize];
            let room = !peer.sends.is_empty();
            let input = !peer.is_held && (room || peer.is_expected() || self.reads_all());
            (peer.link.is_some() && peer.loss.is_none() && (input || room))
                .then_some((id, Interest { input, room }))
        };
        match self.reads_all() {
            true => (0..self.peers.len() as PeerId).filter_map(interest).collect(),
            false => self.busy.iter().copied().filter_map(interest).collect(),
        }
    }

    /// Stops an operation, if it is pending. The engine then no longer uses its buffer.
    pub fn cancel(&mut self, ticket: Ticket) {
        if self.operations[ticket].status == Status::Pending {
            match self.operations[ticket].role {
                operation::Role::Send | operation::Role::Orphan(_) => self.withdraw_send(ticket),
                _ => self.withdraw_receive(ticket),
            }
            self.operations.finish(ticket, Status::Cancelled);
            self.has_changed = true;
        }
    }

    /// Cancels an operation, and forgets it.
    #[inline]
    pub fn release(&mut self, ticket: Ticket) {
        self.cancel(ticket);
        self.operations.remove(ticket);
    }
}
