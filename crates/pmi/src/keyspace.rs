//! The part of the store that PMI-1 and PMI-2 see: keys that belong to the whole job, or to one host.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_CONTRIBUTION, MAX_KEY};
use crate::mapping::process_mapping;
use crate::server::{Caller, Refusal, Server};
use crate::store::Budget;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Keyspace {
    job: BTreeMap<Bytes, Bytes>,
    /// The keys put here since the last barrier, and the size of those puts.
    unsent: BTreeSet<Bytes>,
    unsent_bytes: usize,
    /// PMI-2's node attributes, and who waits for which.
    host: BTreeMap<Bytes, Bytes>,
    waiters: Vec<(Bytes, Caller)>,
    /// Worked out when first asked for, since that takes a pass over all ranks.
    #[serde(skip)]
    mapping: Option<Option<String>>,
}

impl Keyspace {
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

impl Server {
    /// Whether the ranks have begun to wire up as MPICH 4 does, with a broadcast through the store.
    pub fn has_mpich_broadcast(&self) -> bool {
        self.keyspace.job.contains_key(&within(0, b"-bcast-1-0"))
    }

    /// Sets a job-wide key, which other hosts see after the next barrier.
    pub(crate) fn put_pair(&mut self, rank: Rank, key: &[u8], value: &[u8]) -> Result<(), Refusal> {
        // These cannot be fetched later, as a rank's own values can, so they must all fit the barrier.
        let unsent_bytes = self.keyspace.unsent_bytes + key.len() + value.len() + 16;
        if unsent_bytes > MAX_CONTRIBUTION / 2 {
            return Err(Refusal::Exhausted);
        }
        let key = within(self.job.world_of(rank).index, key);
        self.keyspace.import(key.clone(), Bytes::copy_from_slice(value), &mut self.store.budget)?;
        self.keyspace.unsent.insert(key);
        self.keyspace.unsent_bytes = unsent_bytes;
        Ok(())
    }

    /// A job-wide key: one that a rank put, or one that the launcher provides.
    pub(crate) fn pair(&mut self, rank: Rank, key: &[u8]) -> Option<Bytes> {
        let world = self.job.world_of(rank);
        let provided = match key {
            b"PMI_dead_processes" => Some(
                self.dead
                    .iter()
                    .filter(|rank| world.ranks.contains(&rank.0))
                    .map(|&rank| Rank(world.own(rank)))
                    .collect::<RankSet>()
                    .to_string(),
            ),
            // In a spawned world, MPICH compares host names.
            b"PMI_process_mapping"
                if self.job.spawned.is_empty() || world.index == 0 && self.keyspace.mapping.is_some() =>
            {
                self.keyspace.mapping.get_or_insert_with(|| process_mapping(&self.job.placement)).clone()
            }
            b"PMI_hwloc_xmlfile" => self.topology.as_ref().map(|topology| topology.path.clone()),
            _ => None,
        };
        let inherited = || {
            self.job
                .spawned
                .get(world.index.checked_sub(1)?)?
                .keys
                .iter()
                .find(|(name, _)| name == key)
                .map(|(_, value)| value)
        };
        provided
            .map(Bytes::from)
            .or_else(|| self.keyspace.job.get(&within(world.index, key)).or_else(inherited).cloned())
    }

    pub(crate) fn barrier(&mut self, caller: Caller) {
        let ranks = self.job.world_of(caller.rank).all();
        self.fence(caller, ranks, true);
    }

    pub(crate) fn put_attribute(&mut self, key: &[u8], value: &[u8]) -> Result<(), Refusal> {
        let (key, value) = (Bytes::copy_from_slice(key), Bytes::copy_from_slice(value));
        insert(&mut self.keyspace.host, key, value, &mut self.store.budget)?;
        self.answer_attribute_waiters();
        Ok(())
    }

    /// Answers with a node attribute; if `wait`, not before somebody has set it or nobody can.
    pub(crate) fn get_attribute(&mut self, caller: Caller, key: &[u8], wait: bool) {
        let value = self.keyspace.host.get(key).cloned();
        if value.is_some() || !wait || key.len() > MAX_KEY {
            return self.answer_attribute(&caller, Ok(value));
        }
        if let Err(refusal) = self.hold(&caller) {
            return self.answer_attribute(&caller, Err(refusal));
        }
        self.keyspace.waiters.push((Bytes::copy_from_slice(key), caller));
        self.answer_attribute_waiters();
    }

    pub(crate) fn answer_attribute_waiters(&mut self) {
        let Keyspace { host, waiters, .. } = &mut self.keyspace;
        if waiters.is_empty() {
            return;
        }
        let mut ready: Vec<_> = waiters.extract_if(.., |(key, _)| host.contains_key(key)).collect();
        let stuck: RankSet = waiters.iter().map(|(_, caller)| caller.rank).collect();
        let any_exited = self.local.values().any(|state| state.exited);
        if any_exited && self.local.iter().all(|(&rank, state)| state.exited || stuck.contains(rank)) {
            ready.append(waiters);
        }
        for (key, caller) in ready {
            self.release(&caller);
            self.answer_attribute(&caller, Ok(self.keyspace.host.get(&key).cloned()));
        }
    }
}
