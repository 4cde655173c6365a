//! Holds messages back while their receivers have too much unread, and keeps their order.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use hub::frame;
use hub::limits::{GATHERING_WINDOW, WINDOW, cost};
use hub::protocol::Request;
use plan::Rank;

use super::peers::Peers;
use super::send_queue::SendQueue;
use crate::error::Result;

/// How much may wait here before a send that does not block does so after all.
const MAX_WAITING: u64 = 64 << 20;

/// Set once a message has left, or never will.
pub(crate) type Receipt = Arc<OnceLock<Result<()>>>;

/// A message that is ready to be written.
pub(crate) struct Outgoing {
    /// `None` for all other ranks.
    to: Option<Rank>,
    tag: u32,
    frame: Vec<u8>,
    /// Of its payload.
    length: usize,
    receipt: Receipt,
}

impl Outgoing {
    pub fn new(to: Option<Rank>, tag: u32, parts: &[&[u8]], receipt: Receipt) -> Self {
        let length = parts.iter().map(|part| part.len()).sum();
        Self { to, tag, frame: frame::whole(&Request::Send { to, tag }, parts), length, receipt }
    }

    pub fn to(&self) -> Option<Rank> {
        self.to
    }
}

/// How a snapshot changes the sending of messages.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Flow {
    /// Whether ranks are on their way to a safe point, and so have the larger window.
    pub is_gathering: bool,
    /// Whether nothing may leave, since the waiting messages are being saved.
    pub is_held: bool,
}

pub(super) struct Outbox {
    me: Rank,
    size: u32,
    /// The cost of all broadcasts so far.
    broadcast: i64,
    /// The cost of what was sent to each receiver alone, less all the credit that it has returned.
    balances: HashMap<Rank, i64>,
    waiting: VecDeque<Outgoing>,
    waiting_cost: u64,
    /// The receivers of the waiting messages.
    blocked: HashSet<Option<Rank>>,
    flow: Flow,
}

impl Outbox {
    pub fn new(me: Rank, size: u32) -> Self {
        let (balances, waiting, blocked) = Default::default();
        Self { me, size, broadcast: 0, balances, waiting, waiting_cost: 0, blocked, flow: Flow::default() }
    }

    pub fn set_flow(&mut self, flow: Flow, peers: &mut Peers, queue: &mut SendQueue) {
        if std::mem::replace(&mut self.flow, flow) != flow {
            self.retry(peers, queue);
        }
    }

    pub fn credit(&mut self, receiver: Rank, cost: u64) {
        *self.balances.entry(receiver).or_default() -= cost as i64;
    }

    pub fn forget(&mut self, receiver: Rank) {
        self.balances.remove(&receiver);
    }

    /// Whether a message for `to` can be accepted. If it need not wait, it always can.
    pub fn has_room(&self, to: Option<Rank>) -> bool {
        self.waiting_cost < MAX_WAITING
            || !self.is_queued_behind(to) && to.is_some_and(|to| !self.is_behind(to))
    }

    pub fn push(&mut self, message: Outgoing, peers: &mut Peers, queue: &mut SendQueue) {
        if let Some(error) = message.to.and_then(|to| peers.error_if_ended(to)) {
            return drop(message.receipt.set(Err(error)));
        }
        let cost = cost(message.length);
        let mut receivers = message.to.map_or(0..self.size, |to| to.0..to.0 + 1).map(Rank);
        let is_slow = |&rank: &Rank| {
            self.is_behind(rank)
                && (message.to.is_some() || rank != self.me && peers.error_if_ended(rank).is_none())
        };
        let slow = receivers.find(is_slow);
        if slow.is_some() || self.is_queued_behind(message.to) {
            slow.into_iter().for_each(|rank| peers.watch(rank, queue));
            self.blocked.insert(message.to);
            self.waiting_cost += cost;
            return self.waiting.push_back(message);
        }
        match message.to {
            Some(to) => *self.balances.entry(to).or_default() += cost as i64,
            None => self.broadcast += cost as i64,
        }
        queue.push(message.frame);
        let _ = message.receipt.set(Ok(()));
    }

    /// Offers every waiting message again, in order.
    pub fn retry(&mut self, peers: &mut Peers, queue: &mut SendQueue) {
        self.blocked.clear();
        self.waiting_cost = 0;
        std::mem::take(&mut self.waiting).into_iter().for_each(|message| self.push(message, peers, queue));
    }

    /// Takes a message back, if it is still here. [`Self::retry`] must follow.
    pub fn withdraw(&mut self, receipt: &Receipt) {
        self.waiting.retain(|message| !Arc::ptr_eq(&message.receipt, receipt));
    }

    /// The receiver, tag and payload of each waiting message.
    pub fn unsent(&self) -> impl Iterator<Item = (Option<Rank>, u32, Bytes)> {
        self.waiting
            .iter()
            .map(|it| (it.to, it.tag, Bytes::copy_from_slice(&it.frame[it.frame.len() - it.length..])))
    }

    fn is_queued_behind(&self, to: Option<Rank>) -> bool {
        let is_blocked = |to| self.blocked.contains(&to);
        self.flow.is_held || !self.blocked.is_empty() && (to.is_none() || is_blocked(to) || is_blocked(None))
    }

    fn is_behind(&self, receiver: Rank) -> bool {
        let broadcast = if receiver.0 < self.size && receiver != self.me { self.broadcast } else { 0 };
        let window = if self.flow.is_gathering { GATHERING_WINDOW } else { WINDOW };
        self.balances.get(&receiver).unwrap_or(&0) + broadcast >= window as i64
    }
}
