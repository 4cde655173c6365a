//! The values that ranks have committed: this host's own, and copies of other hosts'.
//!
//! Each host has a clock that ticks whenever one of its ranks changes a value, and the value carries
//! that tick wherever it goes. So "what is new since" is a range of ticks, a late copy cannot replace
//! a newer one, and one number from a host tells whether copies of its data may be out of date.

use std::collections::BTreeMap;

use bytes::Bytes;
use plan::{HostId, Rank};

use crate::error::Refusal;
use crate::exchange::Entry;
use crate::limits::MAX_STORE;
use crate::saved;

/// What a key costs to keep, beyond its bytes and its value's.
const ENTRY_OVERHEAD: usize = 192;

#[derive(Debug, Default)]
pub(crate) struct Store {
    clock: u64,
    own: BTreeMap<Rank, Committed>,
    copies: BTreeMap<Rank, Replica>,
    /// Other hosts' clocks at the last fence with them. A copy that is older may be out of date.
    fenced_at: BTreeMap<HostId, u64>,
    budget: Budget,
}

/// Who may read a value. One that everybody may read is committed once for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    SameHost,
    OtherHosts,
}

#[derive(Debug, Default)]
struct Committed {
    same_host: Table,
    other_hosts: Table,
}

#[derive(Debug, Default)]
struct Replica {
    table: Table,
    /// It has all that its rank had committed at this tick.
    complete_at: u64,
}

/// One rank's values, by key and by age.
#[derive(Debug, Default)]
pub(crate) struct Table {
    ticks: BTreeMap<Bytes, u64>,
    entries: BTreeMap<u64, Entry>,
}

/// How much of [`MAX_STORE`] is taken.
#[derive(Debug, Default)]
pub(crate) struct Budget(usize);

impl Budget {
    /// Accounts for a value of `new` bytes under `key`, in place of `old`.
    pub fn charge(&mut self, key: &[u8], old: Option<&Bytes>, new: usize) -> Result<(), Refusal> {
        let cost = |value: usize| ENTRY_OVERHEAD + key.len() + value;
        let total = self.0 + cost(new) - old.map_or(0, |old| cost(old.len()));
        if total > MAX_STORE {
            return Err(Refusal::Exhausted);
        }
        self.0 = total;
        Ok(())
    }
}

impl Table {
    pub fn get(&self, key: &[u8]) -> Option<&Entry> {
        self.entries.get(self.ticks.get(key)?)
    }

    /// The entries that changed after `tick`, oldest first.
    pub fn since(&self, tick: u64) -> impl Iterator<Item = &Entry> {
        self.entries.range(tick.saturating_add(1)..).map(|(_, entry)| entry)
    }

    fn value(&self, key: &[u8]) -> Option<&Bytes> {
        self.get(key).map(|entry| &entry.value)
    }

    fn insert(&mut self, entry: Entry) {
        if let Some(old) = self.ticks.insert(entry.key.clone(), entry.tick) {
            self.entries.remove(&old);
        }
        self.entries.insert(entry.tick, entry);
    }

    fn save(&self) -> saved::Table {
        let Self { ticks, entries } = self;
        saved::Table { ticks: ticks.clone(), entries: entries.clone() }
    }

    fn restore(saved::Table { ticks, entries }: saved::Table) -> Self {
        Self { ticks, entries }
    }
}

impl Store {
    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// The limit that these values share with PMI's keys.
    pub fn budget(&mut self) -> &mut Budget {
        &mut self.budget
    }

    /// Stores a local rank's values. libpmix sends all of them again with every commit, so those that
    /// have not changed must cost no more than a comparison.
    pub fn commit(&mut self, rank: Rank, values: &[(Scope, &[u8], &[u8])]) -> Result<(), Refusal> {
        let Committed { same_host, other_hosts } = self.own.entry(rank).or_default();
        for &(scope, key, value) in values {
            let (table, twin) = match scope {
                Scope::SameHost => (&mut *same_host, &*other_hosts),
                Scope::OtherHosts => (&mut *other_hosts, &*same_host),
            };
            let old = table.value(key);
            if old.is_some_and(|old| old == value) {
                continue;
            }
            self.budget.charge(key, old, value.len())?;
            let shared = twin.value(key).filter(|twin| *twin == value).cloned();
            let value = shared.unwrap_or_else(|| Bytes::copy_from_slice(value));
            self.clock += 1;
            table.insert(Entry { tick: self.clock, key: Bytes::copy_from_slice(key), value });
        }
        Ok(())
    }

    /// What this host's ranks may read of `rank`, out of date or not.
    pub fn table(&self, rank: Rank) -> Option<&Table> {
        let own = self.own.get(&rank).map(|committed| &committed.same_host);
        own.or_else(|| self.copies.get(&rank).map(|copy| &copy.table))
    }

    /// Whether the table of `rank`, which runs on `host`, has all that it committed before the last fence.
    pub fn is_current(&self, rank: Rank, host: HostId) -> bool {
        let fenced_at = self.fenced_at.get(&host).copied().unwrap_or(0);
        self.own.contains_key(&rank)
            || self.copies.get(&rank).is_some_and(|copy| copy.complete_at >= fenced_at)
    }

    /// Some rank that is known to have a value for `key`.
    pub fn owner_of(&self, key: &[u8]) -> Option<Rank> {
        let has_key = |rank: &Rank| self.table(*rank).is_some_and(|table| table.get(key).is_some());
        self.own.keys().chain(self.copies.keys()).copied().find(has_key)
    }

    /// What a local rank has changed for other hosts after `tick`, or `None` if it has never committed.
    pub fn export(&self, rank: Rank, tick: u64) -> Option<Vec<Entry>> {
        self.own.get(&rank).map(|committed| committed.other_hosts.since(tick).cloned().collect())
    }

    /// Adds the `entries` that bring the copy of `rank` up to its host's `clock`.
    pub fn import(&mut self, rank: Rank, clock: u64, entries: Vec<Entry>) -> Result<(), Refusal> {
        let copy = self.copies.entry(rank).or_default();
        for entry in entries.into_iter().filter(|entry| entry.tick > copy.complete_at) {
            self.budget.charge(&entry.key, copy.table.value(&entry.key), entry.value.len())?;
            copy.table.insert(entry);
        }
        copy.complete_at = copy.complete_at.max(clock);
        Ok(())
    }

    /// The ranks of which there are copies.
    pub fn copied(&self) -> impl ExactSizeIterator<Item = Rank> {
        self.copies.keys().copied()
    }

    /// Notes where the clock of `host` stood when it entered a fence.
    pub fn fenced(&mut self, host: HostId, clock: u64) {
        let known = self.fenced_at.entry(host).or_default();
        *known = clock.max(*known);
    }

    pub fn save(&self) -> saved::Store {
        let Self { clock, own, copies, fenced_at, budget: Budget(budget) } = self;
        let own = own.iter().map(|(&rank, Committed { same_host, other_hosts })| {
            (rank, saved::Committed { same_host: same_host.save(), other_hosts: other_hosts.save() })
        });
        let copies = copies.iter().map(|(&rank, Replica { table, complete_at })| {
            (rank, saved::Replica { table: table.save(), complete_at: *complete_at })
        });
        saved::Store {
            clock: *clock,
            own: own.collect(),
            copies: copies.collect(),
            fenced_at: fenced_at.clone(),
            budget: *budget,
        }
    }

    pub fn restore(saved::Store { clock, own, copies, fenced_at, budget }: saved::Store) -> Self {
        let own = own.into_iter().map(|(rank, saved::Committed { same_host, other_hosts })| {
            (
                rank,
                Committed { same_host: Table::restore(same_host), other_hosts: Table::restore(other_hosts) },
            )
        });
        let copies = copies.into_iter().map(|(rank, saved::Replica { table, complete_at })| {
            (rank, Replica { table: Table::restore(table), complete_at })
        });
        Self { clock, own: own.collect(), copies: copies.collect(), fenced_at, budget: Budget(budget) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_store_refuses_growth_but_not_replacement() {
        let mut store = Store { budget: Budget(MAX_STORE - ENTRY_OVERHEAD - 4), ..Store::default() };
        let mut put = |value: &[u8]| store.commit(Rank(0), &[(Scope::SameHost, b"k", value)]);
        assert_eq!([put(b"one"), put(b"two"), put(b"three")], [Ok(()), Ok(()), Err(Refusal::Exhausted)]);
        assert_eq!(store.table(Rank(0)).and_then(|table| table.value(b"k")), Some(&Bytes::from("two")));
    }
}
