//! Holds messages back while their receivers have too much unread, and keeps their order.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, OnceLock};

use hub::limits::{GATHERING_WINDOW, WINDOW, cost};
use plan::Rank;

use crate::Result;
use crate::state::Ends;

/// How much may wait here before a send that does not block does so after all.
const MAX_WAITING: u64 = 64 << 20;

/// Set once a message has left, or never will.
pub(crate) type Receipt = Arc<OnceLock<Result<()>>>;

pub(crate) struct Parcel {
    /// `None` for all other ranks.
    pub to: Option<Rank>,
    pub tag: u32,
    pub frame: Vec<u8>,
    /// Of its payload.
    pub length: usize,
    pub receipt: Receipt,
}

pub(crate) struct Outbox {
    me: Rank,
    size: u32,
    /// The cost of all broadcasts so far.
    broadcast: i64,
    /// The cost of what was sent to each receiver alone, less all the credit that it has returned.
    balances: HashMap<Rank, i64>,
    waiting: VecDeque<Parcel>,
    waiting_cost: u64,
    /// The receivers that those are for.
    blocked: HashSet<Option<Rank>>,
    pub is_gathering: bool,
    /// Whether nothing may leave, since what waits is being saved.
    pub is_held: bool,
}

impl Outbox {
    pub fn new(me: Rank, size: u32) -> Self {
        let (balances, waiting, blocked) = Default::default();
        Self {
            me,
            size,
            broadcast: 0,
            balances,
            waiting,
            waiting_cost: 0,
            blocked,
            is_gathering: false,
            is_held: false,
        }
    }

    pub fn credit(&mut self, receiver: Rank, cost: u64) {
        *self.balances.entry(receiver).or_default() -= cost as i64;
    }

    pub fn forget(&mut self, receiver: Rank) {
        self.balances.remove(&receiver);
    }

    /// Whether a message for `to` can be taken. One for a receiver that is not behind always can.
    pub fn has_room(&self, to: Option<Rank>) -> bool {
        self.waiting_cost < MAX_WAITING
            || !self.is_queued_behind(to) && to.is_some_and(|to| !self.is_behind(to))
    }

    pub fn push(&mut self, parcel: Parcel, ends: &mut Ends, unwritten: &mut VecDeque<Vec<u8>>) {
        if let Some(error) = parcel.to.and_then(|to| ends.of(to)) {
            return drop(parcel.receipt.set(Err(error)));
        }
        let cost = cost(parcel.length);
        let mut receivers = parcel.to.map_or(0..self.size, |to| to.0..to.0 + 1).map(Rank);
        let is_laggard = |&rank: &Rank| {
            self.is_behind(rank) && (parcel.to.is_some() || rank != self.me && ends.of(rank).is_none())
        };
        let laggard = receivers.find(is_laggard);
        if laggard.is_some() || self.is_queued_behind(parcel.to) {
            laggard.into_iter().for_each(|rank| ends.watch(rank, unwritten));
            self.blocked.insert(parcel.to);
            self.waiting_cost += cost;
            return self.waiting.push_back(parcel);
        }
        match parcel.to {
            Some(to) => *self.balances.entry(to).or_default() += cost as i64,
            None => self.broadcast += cost as i64,
        }
        unwritten.push_back(parcel.frame);
        let _ = parcel.receipt.set(Ok(()));
    }

    /// Offers every waiting message again, in order.
    pub fn pump(&mut self, ends: &mut Ends, unwritten: &mut VecDeque<Vec<u8>>) {
        self.blocked.clear();
        self.waiting_cost = 0;
        std::mem::take(&mut self.waiting).into_iter().for_each(|parcel| self.push(parcel, ends, unwritten));
    }

    /// Takes a message back, if it is still here. [`Self::pump`] must follow.
    pub fn withdraw(&mut self, receipt: &Receipt) {
        self.waiting.retain(|parcel| !Arc::ptr_eq(&parcel.receipt, receipt));
    }

    pub fn unsent(&self) -> impl Iterator<Item = &Parcel> {
        self.waiting.iter()
    }

    fn is_queued_behind(&self, to: Option<Rank>) -> bool {
        let is_blocked = |to| self.blocked.contains(&to);
        self.is_held || !self.blocked.is_empty() && (to.is_none() || is_blocked(to) || is_blocked(None))
    }

    fn is_behind(&self, receiver: Rank) -> bool {
        let broadcast = if receiver.0 < self.size && receiver != self.me { self.broadcast } else { 0 };
        let window = if self.is_gathering { GATHERING_WINDOW } else { WINDOW };
        self.balances.get(&receiver).unwrap_or(&0) + broadcast >= window as i64
    }
}
