//! The values that ranks put and get.
//!
//! A value lives at the hub of its owner, or if it has no owner, at the hub of a rank that its name picks. A get
//! goes there, unless a fence has brought a copy. A fence drops the copies that have gone stale and
//! that it does not renew.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_CONTRIBUTION, MAX_VALUES, MAX_WAITING};
use crate::mail::Caller;
use crate::protocol::{Key, Query, Refusal};
use crate::saved;

#[derive(Debug)]
pub(crate) struct Values {
    /// How many ranks share out the keys that have no owner.
    homes: u32,
    /// Ticks at each put.
    clock: u64,
    /// Each with the tick at which it was put.
    own: BTreeMap<Key, (u64, Bytes)>,
    copies: BTreeMap<Rank, Copies>,
    bytes: usize,
    waiting: BTreeSet<(Key, Caller)>,
}

#[derive(Debug, Default)]
struct Copies {
    /// The tick of their owner's hub at which they were right.
    clock: u64,
    values: BTreeMap<String, Bytes>,
}

/// A hub's contribution to a fence: the values that its members have put since the last fence over the set.
///
/// Part of the snapshot format, since an open round keeps its encoded contribution.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Changes {
    /// Some have changed, and are not collected. Every hub says this in the same bytes.
    Withheld,
    /// The changed values, up to this tick.
    Collected(u64, BTreeMap<Rank, Vec<(String, Bytes)>>),
}

fn weight(name: &str, value: &Bytes) -> usize {
    name.len() + value.len() + 128
}

impl Values {
    pub fn new(homes: u32) -> Self {
        let (own, copies, waiting) = Default::default();
        Self { homes: homes.max(1), clock: 0, own, copies, bytes: 0, waiting }
    }

    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// The rank whose hub can answer.
    pub fn home(&self, query: &Query) -> Rank {
        match query {
            Query::Ping(rank) => *rank,
            Query::Forget(query) => self.home(query),
            Query::Put(key) | Query::Get { key, .. } => key.owner.unwrap_or_else(|| {
                let hash =
                    key.name.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
                Rank(hash % self.homes)
            }),
        }
    }

    /// Takes out the gets that wait for a value of `rank`, which has ended.
    pub fn take_waiting_for(&mut self, rank: Rank) -> Vec<Caller> {
        let (failed, others) =
            std::mem::take(&mut self.waiting).into_iter().partition(|(key, _)| key.owner == Some(rank));
        self.waiting = others;
        BTreeSet::into_iter(failed).map(|(_, caller)| caller).collect()
    }

    /// What `ranks` have put after the tick `since`, if anything.
    pub fn changes(&self, ranks: impl Iterator<Item = Rank>, since: u64, collect: bool) -> Option<Changes> {
        let fresh = |rank| {
            let its = self.own.range(Key { owner: Some(rank), name: String::new() }..);
            let fresh =
                its.take_while(|(key, _)| key.owner == Some(rank)).filter(|(_, (tick, _))| *tick > since);
            (rank, Vec::from_iter(fresh.map(|(key, (_, value))| (key.name.clone(), value.clone()))))
        };
        let ranks: BTreeMap<_, _> =
            ranks.filter(|_| since < self.clock).map(fresh).filter(|(_, it)| !it.is_empty()).collect();
        match ranks.values().flatten().map(|(name, value)| weight(name, value)).sum() {
            0 => None,
            ..=MAX_CONTRIBUTION if collect => Some(Changes::Collected(self.clock, ranks)),
            _ => Some(Changes::Withheld),
        }
    }

    pub fn drop_copies(&mut self, ranks: &RankSet) {
        for (_, copies) in self.copies.iter_mut().filter(|(rank, _)| ranks.contains(**rank)) {
            self.bytes -= std::mem::take(&mut copies.values)
                .iter()
                .map(|(name, value)| weight(name, value))
                .sum::<usize>();
        }
    }

    /// Keeps copies of what `rank` had put by the tick `until`.
    pub fn add_copies(&mut self, rank: Rank, until: u64, values: Vec<(String, Bytes)>) {
        // Fences over different sets may end in any order.
        let copies = self.copies.entry(rank).or_default();
        if copies.clock >= until {
            return;
        }
        copies.clock = until;
        for (name, value) in values {
            self.bytes -= copies.values.remove(&name).map_or(0, |old| weight(&name, &old));
            // Copies may take half of the room. Without a copy, a get asks the owner's hub.
            if self.bytes + weight(&name, &value) <= MAX_VALUES / 2 {
                self.bytes += weight(&name, &value);
                copies.values.insert(name, value);
            }
        }
    }

    /// The copy of another hub's value, if a fence has brought one.
    pub fn copy_of(&self, key: &Key) -> Option<Bytes> {
        self.copies.get(&key.owner?)?.values.get(&key.name).cloned()
    }

    /// A value that lives at this hub.
    pub fn get(&self, key: &Key) -> Option<Bytes> {
        self.own.get(key).map(|(_, value)| value.clone())
    }

    /// Has `caller` wait for a put of `key`. `host` is for the message if too many wait.
    pub fn wait(&mut self, key: Key, caller: Caller, host: &str) -> Result<(), Refusal> {
        if self.waiting.len() >= MAX_WAITING {
            return Err(Refusal::Invalid(format!("{MAX_WAITING} gets wait on {host} already")));
        }
        self.waiting.insert((key, caller));
        Ok(())
    }

    pub fn cancel_wait(&mut self, key: Key, caller: Caller) {
        self.waiting.remove(&(key, caller));
    }

    /// Stores a value, and returns the callers that have waited for it. `host` is for the message if there is no room.
    pub fn put(&mut self, key: Key, value: Bytes, host: &str) -> Result<Vec<Caller>, Refusal> {
        let old = self.own.get(&key).map_or(0, |(_, old)| weight(&key.name, old));
        let bytes = self.bytes + weight(&key.name, &value) - old;
        if bytes > MAX_VALUES {
            let limit = MAX_VALUES >> 20;
            return Err(Refusal::Invalid(format!(
                "the values on {host} would pass the limit of {limit} MiB"
            )));
        }
        (self.bytes, self.clock) = (bytes, self.clock + 1);
        let waiting =
            self.waiting.range((key.clone(), Caller::FIRST)..).take_while(|(wanted, _)| *wanted == key);
        let waiting = Vec::from_iter(waiting.cloned());
        waiting.iter().for_each(|entry| _ = self.waiting.remove(entry));
        self.own.insert(key, (self.clock, value));
        Ok(waiting.into_iter().map(|(_, caller)| caller).collect())
    }

    pub fn save(&self) -> saved::Values {
        let &Self { homes, clock, ref own, ref copies, bytes, ref waiting } = self;
        let copies = copies.iter().map(|(&rank, Copies { clock, values })| {
            (rank, saved::Copies { clock: *clock, values: values.clone() })
        });
        saved::Values {
            homes,
            clock,
            own: own.clone(),
            copies: copies.collect(),
            bytes,
            waiting: waiting.clone(),
        }
    }

    pub fn restore(saved::Values { homes, clock, own, copies, bytes, waiting }: saved::Values) -> Self {
        let copies = copies
            .into_iter()
            .map(|(rank, saved::Copies { clock, values })| (rank, Copies { clock, values }));
        Self { homes, clock, own, copies: copies.collect(), bytes, waiting }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_are_encoded_as_in_format_1() {
        let collected = Changes::Collected(2, [(Rank(1), vec![("k".into(), "v".into())])].into());
        let encoded = rmp_serde::to_vec_named(&[Changes::Withheld, collected]).unwrap();
        assert_eq!(
            rmpv::decode::read_value(&mut &encoded[..]).unwrap().to_string(),
            r#"["Withheld", {"Collected": [2, {1: [["k", [118]]]}]}]"#
        );
    }
}
