//! What servers tell each other, in fences and in answer to fetches.

use bytes::Bytes;
use plan::Rank;
use serde::{Deserialize, Serialize};

use crate::limits::MAX_STORE;
use crate::output::Output;
use crate::server::Server;
use crate::store::Entry;

/// The exit status of a job that rankrun itself could not carry on.
const LAUNCHER_FAILED: i32 = 125;

/// News from one host. With no ranks, it says only that copies from before `clock` may be out of date. It does not
/// name its host, so that hosts whose ranks have done alike say the same.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Update {
    pub clock: u64,
    /// For each rank, whatever the receiver may lack of its values.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<(Rank, Vec<Entry>)>,
    /// New keys and values of PMI's job-wide keyspace.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pairs: Vec<(Bytes, Bytes)>,
}

impl Update {
    /// Roughly its size when encoded.
    pub fn weight(&self) -> usize {
        let entries = self.ranks.iter().flat_map(|(_, entries)| entries);
        entries.map(|entry| entry.key.len() + entry.value.len() + 40).sum::<usize>() + 64
    }

    pub fn encode(&self) -> Bytes {
        let mut bytes = Vec::with_capacity(self.weight());
        rmp_serde::encode::write_named(&mut bytes, self).expect("plain data can be written to memory");
        bytes.into()
    }
}

impl Server {
    /// Whether [`Self::rank_data`] has any for a local rank.
    pub fn has_committed(&self, rank: Rank) -> bool {
        self.store.table(rank).is_some()
    }

    /// All of a local rank's data for other hosts, or `None` until it has committed.
    pub fn rank_data(&self, rank: Rank) -> Option<Bytes> {
        let ranks = vec![(rank, self.store.export(rank, 0)?)];
        Some(Update { clock: self.store.clock(), ranks, pairs: Vec::new() }.encode())
    }

    /// Takes in an encoded [`Update`], and returns its clock.
    ///
    /// Ranks would read wrong data if one were lost, so failing to take it in ends the job.
    pub(crate) fn absorb(&mut self, bytes: &[u8]) -> Option<u64> {
        let outcome = self.try_absorb(bytes);
        if let (Err(message), Some(&rank)) = (outcome.clone(), self.local.keys().next()) {
            self.outbox.push(Output::Abort { rank, code: LAUNCHER_FAILED, message });
        }
        outcome.ok()
    }

    fn try_absorb(&mut self, bytes: &[u8]) -> Result<u64, String> {
        let damaged = || "rankrun received damaged wire-up data from another host".to_owned();
        let full = |_| format!("the job's wire-up data passed rankrun's limit of {} MiB", MAX_STORE >> 20);
        let Update { clock, ranks, pairs } = rmp_serde::from_slice(bytes).map_err(|_| damaged())?;
        for (rank, entries) in ranks {
            if rank.0 >= self.job.size() {
                return Err(damaged());
            }
            if !self.local.contains_key(&rank) {
                self.store.import(rank, clock, entries).map_err(full)?;
            }
        }
        // Our own are put again in their turn, so that all hosts agree on a key that two of them set.
        for (key, value) in pairs {
            self.keyspace.import(key, value, &mut self.store.budget).map_err(full)?;
        }
        Ok(clock)
    }
}
