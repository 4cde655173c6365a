//! How much to send in reply to a PMIx get.
//!
//! A client keeps all that it is sent, so a reply has what is new to that client and no more. A get's
//! cost is mostly the round trip, so a client that reads rank after rank is sent the next ranks too.

use std::collections::BTreeMap;

use plan::Rank;

use super::job_data::rank_facts;
use super::pack::Packer;
use super::user_namespace::UserNamespace;
use crate::client::GetMode;
use crate::service::{Read, Service};
use crate::store::Table;

const READ_AHEAD_RANKS: u32 = 256;
const READ_AHEAD_BYTES: usize = 512 << 10;

/// What one client has been sent.
#[derive(Debug, Default)]
pub struct ClientCache {
    /// For each rank, the newest tick.
    pub sent: BTreeMap<Rank, u64>,
    /// The last rank whose values it was sent.
    pub last_read: Option<Rank>,
}

/// Packs a reply from the store as it is, and notes in `cache` what it has packed.
pub struct ValuePacker<'a> {
    pub service: &'a Service,
    pub user_namespace: &'a UserNamespace,
    /// The client's rank.
    pub reader: Rank,
    pub cache: &'a mut ClientCache,
}

impl ValuePacker<'_> {
    /// `None` if the store has nothing of the rank.
    pub fn pack(&mut self, Read { rank, key, mode }: Read) -> Option<Packer> {
        let (job, store, mut reply) = (self.service.job(), self.service.store(), Packer::reply());
        let table = store.table(rank);
        if mode == GetMode::RefreshCommand {
            table.inspect(|table| self.pack_changes(&mut reply, rank, table, None));
            return Some(reply);
        }
        let (table, key) = (table?, key.as_deref());
        // Even if the key is missing the rest is sent: libpmix parks other gets for this rank behind
        // this one, and would fail them all on an error. It reports the missing key by itself.
        self.pack_rank(&mut reply, rank, table, key);

        // A step of two is a client passing over its own rank.
        let size = job.size();
        let previous = self.cache.last_read.replace(rank);
        let in_order = previous.is_some_and(|last| matches!((rank.0 + size - last.0) % size, 1 | 2));
        let Some(key) = key.filter(|_| in_order) else { return Some(reply) };
        for next in (rank.0 + 1..job.world_of(rank).ranks.end.min(rank.0 + READ_AHEAD_RANKS)).map(Rank) {
            if next == self.reader {
                continue;
            }
            let table = store.table(next).filter(|table| {
                table.get(key).is_some() && store.is_current(next, job.placement.host_of(next))
            });
            let Some(table) = table else { break };
            let changes: usize = table.since(self.sent_until(next)).map(|entry| entry.value.len()).sum();
            if reply.len() + changes > READ_AHEAD_BYTES {
                break;
            }
            self.pack_rank(&mut reply, next, table, None);
            self.cache.last_read = Some(next);
        }
        Some(reply)
    }

    fn pack_rank(&mut self, reply: &mut Packer, rank: Rank, table: &Table, key: Option<&[u8]>) {
        let (job, ranks) = (self.service.job(), self.service.ranks());
        reply.rank_blob(&job.world_of(rank), rank, |blob| {
            // libpmix never asks for a rank's host, but Open MPI wants it to name a peer in its errors.
            if !self.cache.sent.contains_key(&rank) && !ranks.is_local(rank) {
                blob.pairs(&rank_facts(job, rank));
            }
            self.pack_changes(blob, rank, table, key);
        });
    }

    /// Packs what this client has not been sent of `table`, and the value of `key` in any case.
    fn pack_changes(&mut self, packer: &mut Packer, rank: Rank, table: &Table, key: Option<&[u8]>) {
        let sent = self.sent_until(rank);
        let again = key.and_then(|key| table.get(key)).filter(|entry| entry.tick <= sent);
        for entry in again.into_iter().chain(table.since(sent)) {
            packer.entry(&self.user_namespace.for_sending(entry));
            self.cache.sent.insert(rank, entry.tick.max(sent));
        }
    }

    fn sent_until(&self, rank: Rank) -> u64 {
        self.cache.sent.get(&rank).copied().unwrap_or(0)
    }
}
