//! PMIx events: those that ranks raise for each other, and the death of a rank.

use bytes::Bytes;
use plan::Rank;

use super::code::command;
use super::pack::{Packer, Value};
use crate::question::Event;
use crate::server::{Caller, Protocol, ReplyTo, Server};

const PROCESS_ABORTED: i32 = -7;

/// Who is to hear of an event.
pub mod range {
    pub const HOST: u8 = 2;
    pub const WORLD: u8 = 3;
    pub const GLOBAL: u8 = 5;
}

impl Server {
    /// Passes an event to the clients here that listen for any, and that it is meant for.
    pub fn raise(&mut self, event: &Event) {
        let (world, is_here) = (self.job.world_of(event.source), self.local.contains_key(&event.source));
        let is_meant = |rank: Rank| match event.range {
            range::HOST => is_here,
            range::WORLD => world.ranks.contains(&rank.0),
            _ => true,
        };
        let message = self.pack_event(event.status, event.source, &event.details);
        for listener in self
            .listeners()
            .into_iter()
            .filter(|listener| listener.rank != event.source && is_meant(listener.rank))
        {
            self.reply_pmix(&listener, message.clone());
        }
    }

    /// Tells the ranks here that `rank` has died and that they are to go on. Fences with it fail from now on.
    pub fn rank_died(&mut self, rank: Rank) {
        if rank.0 < self.job.size() && self.dead.insert(rank) {
            self.listeners().iter().for_each(|listener| self.tell_of_death(listener, rank));
            self.fail_fences_with(rank);
        }
    }

    /// A client that listens late still hears of the dead.
    pub(super) fn listen(&mut self, caller: &Caller) {
        self.answer_pmix(caller, Ok(()));
        if let Some(Protocol::Pmix(session)) =
            self.clients.get_mut(&caller.client).map(|client| &mut client.protocol)
            && !std::mem::replace(&mut session.listens, true)
        {
            let listener = Caller { reply_to: ReplyTo::Pmix { tag: 0 }, ..*caller };
            self.dead.clone().into_iter().for_each(|rank| self.tell_of_death(&listener, rank));
        }
    }

    fn listeners(&self) -> Vec<Caller> {
        let listener = |(&client, state): (_, &crate::server::Client)| match &state.protocol {
            Protocol::Pmix(session) if session.listens => {
                Some(Caller { client, rank: session.rank, reply_to: ReplyTo::Pmix { tag: 0 } })
            }
            _ => None,
        };
        self.clients.iter().filter_map(listener).collect()
    }

    fn tell_of_death(&mut self, listener: &Caller, rank: Rank) {
        let (world, mut details) = (self.job.world_of(rank), Packer::default());
        details.infos(&[("pmix.evproc", Value::Process(&world.namespace, world.own(rank)))]);
        self.reply_pmix(listener, self.pack_event(PROCESS_ABORTED, rank, &details.finish()));
    }

    fn pack_event(&self, status: i32, source: Rank, details: &[u8]) -> Bytes {
        let (world, mut message) = (self.job.world_of(source), Packer::default());
        message
            .item()
            .raw(&[command::NOTIFY])
            .item()
            .word(status as u32)
            .item()
            .string(&world.namespace)
            .word(world.own(source))
            .raw(details);
        message.finish()
    }
}
