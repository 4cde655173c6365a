//! The keys of PMI-1 and PMI-2, which belong to a whole world or to one host, and not to a rank.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use plan::{Placement, RankSet};

use super::ranks::Ranks;
use crate::client::Caller;
use crate::error::Refusal;
use crate::limits::{MAX_CONTRIBUTION, MAX_KEY};
use crate::mapping::process_mapping;
use crate::saved;
use crate::store::Budget;

#[derive(Debug, Default)]
pub(super) struct Keyspace {
    /// The keys of all worlds, each [prefixed](within) by its world.
    job: BTreeMap<Bytes, Bytes>,
    /// The keys put here since the last barrier, and the size of those puts.
    unsent: BTreeSet<Bytes>,
    unsent_bytes: usize,
    /// PMI-2's node attributes, and who waits for which.
    host: BTreeMap<Bytes, Bytes>,
    waiters: Vec<(Bytes, Caller)>,
    /// `PMI_process_mapping`. It is worked out when first asked for, since that takes a pass over all ranks.
    mapping: Option<Option<String>>,
}

impl Keyspace {
    pub fn get(&self, world: usize, key: &[u8]) -> Option<&Bytes> {
        self.job.get(&within(world, key))
    }

    /// Sets a key of a world, which other hosts see after the next barrier.
    pub fn put(
        &mut self,
        world: usize,
        key: &[u8],
        value: &[u8],
        budget: &mut Budget,
    ) -> Result<(), Refusal> {
        // These keys cannot be fetched later, as a rank's own values can, so they must all fit the barrier.
        let unsent_bytes = self.unsent_bytes + key.len() + value.len() + 16;
        if unsent_bytes > MAX_CONTRIBUTION / 2 {
            return Err(Refusal::Exhausted);
        }
        let key = within(world, key);
        insert(&mut self.job, key.clone(), Bytes::copy_from_slice(value), budget)?;
        self.unsent.insert(key);
        self.unsent_bytes = unsent_bytes;
        Ok(())
    }

    /// The puts that a barrier of `world` has to carry, for [`Self::import`].
    pub fn take_unsent(&mut self, world: usize) -> Vec<(Bytes, Bytes)> {
        let keys;
        (keys, self.unsent) = std::mem::take(&mut self.unsent)
            .into_iter()
            .partition(|key| key.starts_with(&within(world, b"")));
        if self.unsent.is_empty() {
            self.unsent_bytes = 0;
        }
        BTreeSet::into_iter(keys)
            .filter_map(|key| self.job.get(&key).cloned().map(|value| (key, value)))
            .collect()
    }

    pub fn import(&mut self, key: Bytes, value: Bytes, budget: &mut Budget) -> Result<(), Refusal> {
        insert(&mut self.job, key, value, budget)
    }

    pub fn has_mapping(&self) -> bool {
        self.mapping.is_some()
    }

    pub fn mapping(&mut self, placement: &Placement) -> Option<String> {
        self.mapping.get_or_insert_with(|| process_mapping(placement)).clone()
    }

    pub fn attribute(&self, key: &[u8]) -> Option<Bytes> {
        self.host.get(key).cloned()
    }

    pub fn put_attribute(&mut self, key: &[u8], value: &[u8], budget: &mut Budget) -> Result<(), Refusal> {
        insert(&mut self.host, Bytes::copy_from_slice(key), Bytes::copy_from_slice(value), budget)
    }

    pub fn wait_for_attribute(&mut self, key: &[u8], caller: Caller) {
        self.waiters.push((Bytes::copy_from_slice(key), caller));
    }

    /// Takes out the callers whose attribute is set, each with its value. Takes all once no rank is left to set one:
    /// some local rank has exited, and all the others wait.
    pub fn take_ready_waiters(&mut self, ranks: &Ranks) -> Vec<(Caller, Option<Bytes>)> {
        if self.waiters.is_empty() {
            return Vec::new();
        }
        let mut ready: Vec<_> = self.waiters.extract_if(.., |(key, _)| self.host.contains_key(key)).collect();
        let stuck: RankSet = self.waiters.iter().map(|(_, caller)| caller.rank).collect();
        let any_exited = ranks.local().any(|rank| ranks.has_exited(rank));
        if any_exited && ranks.local().all(|rank| ranks.has_exited(rank) || stuck.contains(rank)) {
            ready.append(&mut self.waiters);
        }
        ready.into_iter().map(|(key, caller)| (caller, self.attribute(&key))).collect()
    }

    pub fn save(&self) -> saved::Keyspace {
        let Self { job, unsent, unsent_bytes, host, waiters, mapping: _ } = self;
        saved::Keyspace {
            job: job.clone(),
            unsent: unsent.clone(),
            unsent_bytes: *unsent_bytes,
            host: host.clone(),
            waiters: waiters.clone(),
        }
    }

    pub fn restore(saved::Keyspace { job, unsent, unsent_bytes, host, waiters }: saved::Keyspace) -> Self {
        Self { job, unsent, unsent_bytes, host, waiters, mapping: None }
    }
}

/// Each world has keys of its own.
fn within(world: usize, key: &[u8]) -> Bytes {
    [&(world as u32).to_le_bytes(), key].concat().into()
}

fn insert(
    map: &mut BTreeMap<Bytes, Bytes>,
    key: Bytes,
    value: Bytes,
    budget: &mut Budget,
) -> Result<(), Refusal> {
    if key.len() > MAX_KEY + size_of::<u32>() {
        return Err(Refusal::Invalid);
    }
    budget.charge(&key, map.get(&key), value.len())?;
    map.insert(key, value);
    Ok(())
}
