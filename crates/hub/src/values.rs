//! The values that ranks put and get.
//!
//! A value lives at the hub of its owner, or, where it has none, of a rank that its name picks. A get goes there,
//! unless a fence has brought a copy. Every fence drops the copies that it does not renew.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::Hub;
use crate::limits::{MAX_CONTRIBUTION, MAX_KEY, MAX_VALUES, MAX_WAITING};
use crate::mail::{Addressees, Caller, Letter};
use crate::protocol::{Fate, Key, Query, Refusal};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Values {
    /// How many ranks share out the keys that have no owner.
    keepers: u32,
    /// Ticks at each put.
    pub clock: u64,
    /// Each with the tick at which it was put.
    own: BTreeMap<Key, (u64, Bytes)>,
    copies: BTreeMap<Rank, Copies>,
    bytes: usize,
    waiting: BTreeSet<(Key, Caller)>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Copies {
    /// The tick of their owner's hub at which they were right.
    clock: u64,
    values: BTreeMap<String, Bytes>,
}

/// What a fence tells of the values that one hub's members have put since the last one.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum News {
    /// Some have changed, and are not collected. Every hub says this in the same bytes.
    Withheld,
    /// These are the ones, up to this tick.
    Collected(u64, BTreeMap<Rank, Vec<(String, Bytes)>>),
}

fn weight(name: &str, value: &Bytes) -> usize {
    name.len() + value.len() + 128
}

impl Values {
    pub fn new(keepers: u32) -> Self {
        let (own, copies, waiting) = Default::default();
        Self { keepers: keepers.max(1), clock: 0, own, copies, bytes: 0, waiting }
    }

    /// The rank whose hub can answer.
    fn home(&self, query: &Query) -> Rank {
        match query {
            Query::Ping(rank) => *rank,
            Query::Forget(query) => self.home(query),
            Query::Put(key) | Query::Get { key, .. } => key.owner.unwrap_or_else(|| {
                let hash =
                    key.name.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
                Rank(hash % self.keepers)
            }),
        }
    }

    /// Those who wait in vain, now that `rank` has ended.
    pub fn abandon(&mut self, rank: Rank) -> Vec<Caller> {
        let (vain, others) =
            std::mem::take(&mut self.waiting).into_iter().partition(|(key, _)| key.owner == Some(rank));
        self.waiting = others;
        BTreeSet::into_iter(vain).map(|(_, caller)| caller).collect()
    }

    /// What `ranks` have put after the tick `since`, if anything.
    pub fn news(&self, ranks: impl Iterator<Item = Rank>, since: u64, collect: bool) -> Option<News> {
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
            ..=MAX_CONTRIBUTION if collect => Some(News::Collected(self.clock, ranks)),
            _ => Some(News::Withheld),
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
    pub fn copy(&mut self, rank: Rank, until: u64, values: Vec<(String, Bytes)>) {
        // Fences over different sets may end in any order.
        let copies = self.copies.entry(rank).or_default();
        if copies.clock >= until {
            return;
        }
        copies.clock = until;
        for (name, value) in values {
            self.bytes -= copies.values.remove(&name).map_or(0, |old| weight(&name, &old));
            // Copies may take half of the room. Without one, a get asks the owner's hub.
            if self.bytes + weight(&name, &value) <= MAX_VALUES / 2 {
                self.bytes += weight(&name, &value);
                copies.values.insert(name, value);
            }
        }
    }
}

impl Hub {
    /// Takes a query from a client.
    pub(crate) fn ask(&mut self, caller: Caller, query: Query, payload: Bytes) {
        let copy = match &query {
            Query::Put(key) | Query::Get { key, .. } if key.name.len() > MAX_KEY => {
                return self.reply(caller, Err(Refusal::Invalid(format!("a key may have {MAX_KEY} bytes"))));
            }
            Query::Put(Key { owner: Some(owner), .. })
                if *owner != caller.rank || owner.0 >= self.facts.size =>
            {
                return self.reply(caller, Err(Refusal::Invalid("only a rank has values of its own".into())));
            }
            Query::Get { key: Key { owner: Some(owner), name }, .. } => {
                self.values.copies.get(owner).and_then(|copies| copies.values.get(name)).cloned()
            }
            _ => None,
        };
        let home = self.values.home(&query);
        let loss = self.losses.iter().find(|loss| loss.ranks.contains(home) && loss.fate == Fate::HostLost);
        match (copy, loss) {
            (Some(value), _) => self.reply(caller, Ok(value)),
            (None, Some(loss)) => self.reply(caller, Err(Refusal::Ended(home, loss.clone()))),
            (None, None) => self.mail(Addressees::HubOf(home), Letter::Ask(caller, query), payload),
        }
    }

    /// Takes a query that this hub is the home for.
    pub(crate) fn answer(&mut self, caller: Caller, query: Query, payload: Bytes) {
        match query {
            Query::Ping(rank) => self.ping(caller, rank),
            Query::Put(key) => {
                let outcome = self.put(key, payload);
                self.reply(caller, outcome.map(|()| Bytes::new()));
            }
            Query::Get { key, waits } => {
                let ending = key.owner.and_then(|owner| Some(Refusal::Ended(owner, self.ending_of(owner)?)));
                let outcome = match (self.values.own.get(&key), ending) {
                    (Some((_, value)), _) => Ok(value.clone()),
                    _ if !waits => Err(Refusal::NotFound),
                    (None, Some(refusal)) => Err(refusal),
                    _ if self.values.waiting.len() < MAX_WAITING => {
                        self.values.waiting.insert((key, caller));
                        return;
                    }
                    _ => Err(Refusal::Invalid(format!("{MAX_WAITING} gets wait on {} already", self.host))),
                };
                self.reply(caller, outcome);
            }
            Query::Forget(query) => match *query {
                Query::Ping(rank) => {
                    _ = self.residents.entry(rank).and_modify(|it| _ = it.pingers.remove(&caller))
                }
                Query::Get { key, .. } => _ = self.values.waiting.remove(&(key, caller)),
                Query::Put(_) | Query::Forget(_) => {}
            },
        }
    }

    fn put(&mut self, key: Key, value: Bytes) -> Result<(), Refusal> {
        let values = &mut self.values;
        let old = values.own.get(&key).map_or(0, |(_, old)| weight(&key.name, old));
        let bytes = values.bytes + weight(&key.name, &value) - old;
        if bytes > MAX_VALUES {
            let limit = MAX_VALUES >> 20;
            return Err(Refusal::Invalid(format!(
                "the values on {} would pass the limit of {limit} MiB",
                self.host
            )));
        }
        (values.bytes, values.clock) = (bytes, values.clock + 1);
        values.own.insert(key.clone(), (values.clock, value.clone()));
        let waiting =
            values.waiting.range((key.clone(), Caller::FIRST)..).take_while(|(wanted, _)| *wanted == key);
        for entry in waiting.cloned().collect::<Vec<_>>() {
            self.values.waiting.remove(&entry);
            self.reply(entry.1, Ok(value.clone()));
        }
        Ok(())
    }
}
