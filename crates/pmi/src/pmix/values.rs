//! PMIx gets: whose values are meant, and how much to send.
//!
//! A client keeps all that it is sent, so a reply has what is new to that client and no more. Its
//! cost is mostly the round trip, so a client that reads rank after rank is sent the next ones too.

use bytes::Bytes;
use plan::Rank;

use super::pack::Packer;
use super::request::GetRequest;
use super::{Session, code};
use crate::get::{Get, Mode};
use crate::server::{Caller, Protocol, Refusal, Server};
use crate::store::Table;

const READ_AHEAD_RANKS: u32 = 256;
const READ_AHEAD_BYTES: usize = 512 << 10;

impl Server {
    pub(super) fn pmix_get(&mut self, caller: Caller, request: GetRequest<'_>) {
        let GetRequest { of, key, timeout, mode } = request;
        // The job's own keys all came with the job data, so a wildcard has nothing more to find.
        let rank = self.job.world_named(of.namespace).and_then(|world| match of.rank {
            code::RANK_UNDEFINED => key.and_then(|key| self.store.owner_of(key)),
            number => world.rank(number),
        });
        let Some(rank) = rank else { return self.answer_pmix(&caller, Err(Refusal::NotFound)) };
        let facts = self.rank_facts(rank);
        if facts.iter().any(|(fact, _)| Some(fact.as_bytes()) == key) {
            let mut reply = Packer::reply();
            reply.rank_blob(&self.job.world_of(rank), rank, |blob| blob.pairs(&facts));
            return self.reply_pmix(&caller, reply.finish());
        }
        self.get(rank, Get { caller, key: key.map(Bytes::copy_from_slice), timeout, mode });
    }

    /// Answers from the store as it is.
    pub(crate) fn answer_get(&mut self, rank: Rank, get: &Get) {
        let Some(mut client) = self.clients.remove(&get.caller.client) else { return };
        let reply = match &mut client.protocol {
            Protocol::Pmix(session) => self.pack_values(session, rank, get),
            _ => None,
        };
        self.clients.insert(get.caller.client, client);
        match reply {
            Some(reply) => self.reply_pmix(&get.caller, reply.finish()),
            None => self.answer_pmix(&get.caller, Err(Refusal::NotFound)),
        }
    }

    fn pack_values(&self, session: &mut Session, rank: Rank, get: &Get) -> Option<Packer> {
        let mut reply = Packer::reply();
        let table = self.store.table(rank);
        if get.mode == Mode::RefreshCommand {
            table.inspect(|table| self.pack_news(&mut reply, session, rank, table, None));
            return Some(reply);
        }
        let (table, key) = (table?, get.key.as_deref());
        // Even if the key is missing the rest is sent: libpmix parks other gets for this rank behind
        // this one, and would fail them all on an error. It reports the missing key by itself.
        self.pack_rank(&mut reply, session, rank, table, key);

        // A step of two is a client passing over its own rank.
        let size = self.job.size();
        let previous = session.last_read.replace(rank);
        let in_order = previous.is_some_and(|last| matches!((rank.0 + size - last.0) % size, 1 | 2));
        let Some(key) = key.filter(|_| in_order) else { return Some(reply) };
        for next in (rank.0 + 1..self.job.world_of(rank).ranks.end.min(rank.0 + READ_AHEAD_RANKS)).map(Rank) {
            if next == session.rank {
                continue;
            }
            let table =
                self.store.table(next).filter(|table| table.get(key).is_some() && self.is_current(next));
            let Some(table) = table else { break };
            let news: usize = table.since(session.sent_until(next)).map(|entry| entry.value.len()).sum();
            if reply.len() + news > READ_AHEAD_BYTES {
                break;
            }
            self.pack_rank(&mut reply, session, next, table, None);
            session.last_read = Some(next);
        }
        Some(reply)
    }

    fn pack_rank(
        &self,
        reply: &mut Packer,
        session: &mut Session,
        rank: Rank,
        table: &Table,
        key: Option<&[u8]>,
    ) {
        reply.rank_blob(&self.job.world_of(rank), rank, |blob| {
            // libpmix never asks for a rank's host, but Open MPI wants it to name a peer in its errors.
            if !session.sent.contains_key(&rank) && !self.local.contains_key(&rank) {
                blob.pairs(&self.rank_facts(rank));
            }
            self.pack_news(blob, session, rank, table, key);
        });
    }

    /// Packs what this client has not been sent of `table`, and the value of `key` in any case.
    fn pack_news(
        &self,
        packer: &mut Packer,
        session: &mut Session,
        rank: Rank,
        table: &Table,
        key: Option<&[u8]>,
    ) {
        let sent = session.sent_until(rank);
        let again = key.and_then(|key| table.get(key)).filter(|entry| entry.tick <= sent);
        for entry in again.into_iter().chain(table.since(sent)) {
            packer.entry(&self.user_namespace.for_sending(entry));
            session.sent.insert(rank, entry.tick.max(sent));
        }
    }
}

impl Session {
    fn sent_until(&self, rank: Rank) -> u64 {
        self.sent.get(&rank).copied().unwrap_or(0)
    }
}
