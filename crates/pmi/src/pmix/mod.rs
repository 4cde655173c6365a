//! PMIx, which Open MPI speaks: the handshake, the framing, and what each command does.
//!
//! Only the `v3` encoding is offered. Every client from 3.2 on has it, and with a single encoding a
//! value can go from one rank to another as the bytes that it came in.

mod code;
mod dynamic;
mod event;
mod job_data;
mod pack;
mod request;
mod unpack;
mod user_namespace;
mod values;

use std::collections::BTreeMap;

use bytes::Bytes;
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

pub(crate) use self::dynamic::Meeting;
use self::pack::{Packer, Value};
use self::request::{Handshake, Member, Request};
use self::unpack::Error;
pub(crate) use self::user_namespace::UserNamespace;
use crate::limits::{MAX_CLEANUPS, MAX_HANDSHAKE, MAX_MESSAGE};
use crate::output::{ClientId, Output};
use crate::question::{Event, Question};
use crate::server::{Caller, Protocol, Refusal, ReplyTo, Server, Stage, Violation};

/// A client index, a tag, the body's length and four bytes of padding.
const HEADER: usize = 16;
/// A reply up to this size is worth copying to join it to its header.
const SMALL_REPLY: usize = 16 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Session {
    pub rank: Rank,
    /// The first number of its version.
    release: u8,
    /// Whether it has registered for events.
    listens: bool,
    /// For each rank, the newest tick that this client has been sent. It keeps what it is sent.
    sent: BTreeMap<Rank, u64>,
    /// The last rank whose values it was sent.
    last_read: Option<Rank>,
}

/// The tag and body of the message at the start of `input`, if it is whole.
fn frame(input: &[u8], word: fn([u8; 4]) -> u32, limit: usize) -> Result<Option<(u32, &[u8])>, Violation> {
    let Some((header, rest)) = input.split_first_chunk::<HEADER>() else { return Ok(None) };
    let (words, _) = header.as_chunks();
    let (tag, length) = (word(words[1]), word(words[2]) as usize);
    if length > limit {
        return Err(Violation::TooLong(limit));
    }
    Ok(rest.get(..length).map(|body| (tag, body)))
}

impl Server {
    /// Serves the handshake at the start of `input`, if it is whole, and returns its length.
    pub(crate) fn serve_pmix_handshake(
        &mut self,
        client: ClientId,
        input: &[u8],
    ) -> Result<Option<usize>, Violation> {
        // This one header is in the host's byte order, and the answer has no header at all.
        let Some((_, body)) = frame(input, u32::from_ne_bytes, MAX_HANDSHAKE)? else { return Ok(None) };
        let (rank, release) = self.identify(body).inspect_err(|_| {
            self.outbox.send(client, code::status(Err(Refusal::Unsupported)).to_be_bytes().to_vec());
        })?;
        self.set_protocol(
            client,
            Protocol::Pmix(Session { rank, release, listens: false, sent: BTreeMap::new(), last_read: None }),
        );
        self.set_stage(rank, Stage::Initialized);
        self.send(client, [0, rank.0].map(u32::to_be_bytes).concat());
        Ok(Some(HEADER + body.len()))
    }

    /// The client's rank, and its release.
    fn identify(&self, handshake: &[u8]) -> Result<(Rank, u8), Violation> {
        let Handshake { namespace, rank, release } = Handshake::parse(handshake)?;
        let world =
            self.job.world_named(namespace).ok_or(Violation::Refused("the client belongs to another job"))?;
        let rank = world.rank(rank.0).filter(|rank| self.local.contains_key(rank));
        Ok((rank.ok_or(Violation::Refused("the client's rank is not on this host"))?, release))
    }

    /// Serves the request at the start of `input`, if it is whole, and returns its length.
    pub(crate) fn serve_pmix(
        &mut self,
        client: ClientId,
        rank: Rank,
        input: &[u8],
    ) -> Result<Option<usize>, Violation> {
        let Some((tag, body)) = frame(input, u32::from_be_bytes, MAX_MESSAGE)? else { return Ok(None) };
        let caller = Caller { client, rank, reply_to: ReplyTo::Pmix { tag } };
        match Request::parse(body) {
            Ok(request) => self.pmix_request(caller, request),
            Err(Error::Refused(refusal)) => self.answer_pmix(&caller, Err(refusal)),
            Err(Error::Malformed(why)) => return Err(Violation::Malformed(why)),
        }
        Ok(Some(HEADER + body.len()))
    }

    fn pmix_request(&mut self, caller: Caller, request: Request<'_>) {
        let outcome = match request {
            Request::JobData => {
                let world = self.job.world_of(caller.rank);
                let known = self.job_data.take().filter(|(index, _)| *index == world.index);
                let data = known.map_or_else(|| self.pack_job_data(&world), |(_, data)| data);
                self.job_data = Some((world.index, data.clone()));
                return self.reply_pmix(&caller, data);
            }
            Request::Abort { code, message } => return self.abort(caller.rank, code, message),
            Request::Commit(values) => {
                let outcome = self.store.commit(caller.rank, &values);
                self.outbox.push(Output::Committed(caller.rank));
                self.retry_gets(caller.rank);
                outcome
            }
            Request::Ask(question) => return self.ask(caller, question, ""),
            Request::Notify { status, range: range @ event::range::HOST..=event::range::GLOBAL, details } => {
                let event =
                    Event { source: caller.rank, status, range, details: Bytes::copy_from_slice(details) };
                return self.ask(caller, Question::Raise(event), "");
            }
            Request::Notify { .. } => Err(Refusal::Unsupported),
            Request::Fence { members, collect, meeting } => match self.rank_set(caller.rank, &members) {
                Ok(ranks) => {
                    let reply_to = match (caller.reply_to, meeting) {
                        (ReplyTo::Pmix { tag }, Some(meeting)) => ReplyTo::Meeting { tag, meeting },
                        (reply_to, _) => reply_to,
                    };
                    return self.fence(Caller { reply_to, ..caller }, ranks, collect);
                }
                Err(refusal) => Err(refusal),
            },
            Request::Get(request) => return self.pmix_get(caller, request),
            Request::Finalize => {
                self.set_stage(caller.rank, Stage::Finalized);
                Ok(())
            }
            Request::RegisterEvents => return self.listen(&caller),
            // Clients expect no reply, and complain of one.
            Request::DeregisterEvents => return,
            Request::CountProcessSets => {
                let mut reply = Packer::reply();
                reply.infos(&[(code::PROCESS_SETS, Value::Size(0))]);
                return self.reply_pmix(&caller, reply.finish());
            }
            Request::Cleanup(paths) => self.register_cleanup(&paths),
        };
        self.answer_pmix(&caller, outcome);
    }

    fn rank_set(&self, caller: Rank, members: &[Member<'_>]) -> Result<RankSet, Refusal> {
        let (mut runs, mut local_worlds) = (Vec::new(), BTreeMap::new());
        for &Member { namespace, rank } in members {
            let world = self.job.world_named(namespace).ok_or(Refusal::NotFound)?;
            match rank {
                code::RANK_WILDCARD => runs.push((world.ranks.start, world.ranks.end)),
                code::RANK_LOCAL_NODE | code::RANK_LOCAL_PEERS => {
                    drop(local_worlds.insert(world.index, world))
                }
                _ => runs.push(world.rank(rank).map(|rank| (rank.0, rank.0 + 1)).ok_or(Refusal::Invalid)?),
            }
        }
        runs.extend(
            local_worlds.values().flat_map(|world| self.local_in(world)).map(|rank| (rank.0, rank.0 + 1)),
        );
        Ok(if members.is_empty() { self.job.world_of(caller).all() } else { runs.into() })
    }

    fn register_cleanup(&mut self, paths: &[(&str, bool)]) -> Result<(), Refusal> {
        if paths.len() > (MAX_CLEANUPS - self.cleanups) as usize {
            return Err(Refusal::Exhausted);
        }
        self.cleanups += paths.len() as u32;
        for &(path, directory) in paths {
            self.outbox.push(Output::Cleanup { path: path.to_owned(), directory });
        }
        Ok(())
    }

    /// Replies with a status and nothing else.
    pub(crate) fn answer_pmix(&mut self, caller: &Caller, outcome: Result<(), Refusal>) {
        self.reply_pmix(caller, Packer::with_status(outcome).finish());
    }

    fn reply_pmix(&mut self, caller: &Caller, body: Bytes) {
        let (ReplyTo::Pmix { tag } | ReplyTo::Meeting { tag, .. }) = caller.reply_to else { return };
        let header = [caller.rank.0, tag, body.len() as u32, 0].map(u32::to_be_bytes).concat();
        if body.len() <= SMALL_REPLY {
            self.send(caller.client, [&header, &body[..]].concat());
        } else {
            self.send(caller.client, header);
            self.send(caller.client, body);
        }
    }
}
