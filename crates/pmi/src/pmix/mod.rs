//! PMIx, which Open MPI speaks: the handshake, and what each command does.
//!
//! Only the `v3` encoding is offered. Every client from 3.2 on has it, and with a single encoding a
//! value can go from one rank to another as the bytes that it came in.

mod code;
mod dynamic;
mod event;
mod framing;
mod job_data;
mod pack;
mod request;
mod unpack;
mod user_namespace;
mod values;

use std::collections::BTreeMap;

use bytes::Bytes;
use plan::{HostId, Rank, RankSet};

pub(crate) use self::event::{announce_death, raise};
use self::framing::HEADER;
use self::pack::{Packer, Value};
use self::request::{GetRequest, Handshake, Member, Request};
use self::unpack::Error;
use self::user_namespace::UserNamespace;
use self::values::{ClientCache, ValuePacker};
use crate::client::{Caller, ClientId, Get, ReplyTo, Stage};
use crate::error::{Refusal, Violation};
use crate::job::Job;
use crate::job_request::{Event, JobRequest};
use crate::limits::{MAX_HANDSHAKE, MAX_MESSAGE};
use crate::saved;
use crate::service::{Completion, Service};

/// What a host's PMIx clients share. None of it is saved.
#[derive(Debug, Default)]
pub(crate) struct FrontEnd {
    /// The index of the last world whose job data was asked for, and that data.
    job_data: Option<(usize, Bytes)>,
    /// The hosts by name, once a client has asked about one. MPICH goes on to ask about all.
    hosts: BTreeMap<Vec<u8>, HostId>,
    user_namespace: UserNamespace,
}

/// One client that has passed the handshake.
#[derive(Debug)]
pub(crate) struct Session {
    rank: Rank,
    /// The major version of its libpmix.
    release: u8,
    /// Whether it has registered for events.
    listens: bool,
    cache: ClientCache,
}

impl Session {
    pub fn rank(&self) -> Rank {
        self.rank
    }

    pub fn listens(&self) -> bool {
        self.listens
    }

    pub fn save(&self) -> saved::PmixSession {
        let &Self { rank, release, listens, cache: ClientCache { ref sent, last_read } } = self;
        saved::PmixSession { rank, release, listens, sent: sent.clone(), last_read }
    }

    pub fn restore(
        saved::PmixSession { rank, release, listens, sent, last_read }: saved::PmixSession,
    ) -> Self {
        Self { rank, release, listens, cache: ClientCache { sent, last_read } }
    }
}

/// Serves the handshake at the start of `input`, if it is whole. Returns its length and the client's session.
pub(crate) fn handshake(
    service: &mut Service,
    client: ClientId,
    input: &[u8],
) -> Result<Option<(usize, Session)>, Violation> {
    // This one header is in the host's byte order, and the answer has no header at all.
    let Some((_, body)) = framing::read(input, u32::from_ne_bytes, MAX_HANDSHAKE)? else { return Ok(None) };
    let session = identify(service, body).inspect_err(|_| {
        service.outbox().send(client, code::status(Err(Refusal::Unsupported)).to_be_bytes().to_vec());
    })?;
    service.set_stage(session.rank, Stage::Initialized);
    service.outbox().send(client, [0, session.rank.0].map(u32::to_be_bytes).concat());
    Ok(Some((HEADER + body.len(), session)))
}

fn identify(service: &Service, handshake: &[u8]) -> Result<Session, Violation> {
    let Handshake { namespace, rank, release } = Handshake::parse(handshake)?;
    let world = service
        .job()
        .world_named(namespace)
        .ok_or(Violation::Refused("the client belongs to another job"))?;
    let rank = world.rank(rank.0).filter(|&rank| service.ranks().is_local(rank));
    let rank = rank.ok_or(Violation::Refused("the client's rank is not on this host"))?;
    Ok(Session { rank, release, listens: false, cache: ClientCache::default() })
}

impl FrontEnd {
    pub fn user_namespace(&mut self) -> &mut UserNamespace {
        &mut self.user_namespace
    }

    /// Has the job data packed anew for the next client.
    pub fn forget_job_data(&mut self) {
        self.job_data = None;
    }

    /// Serves the request at the start of `input`, if it is whole, and returns its length.
    pub fn serve(
        &mut self,
        service: &mut Service,
        client: ClientId,
        session: &mut Session,
        input: &[u8],
    ) -> Result<Option<usize>, Violation> {
        let Some((tag, body)) = framing::read(input, u32::from_be_bytes, MAX_MESSAGE)? else {
            return Ok(None);
        };
        let caller = Caller { client, rank: session.rank, reply_to: ReplyTo::Pmix { tag } };
        match Request::parse(body) {
            Ok(request) => self.serve_request(service, session, caller, request),
            Err(Error::Refused(refusal)) => reply_status(service, &caller, Err(refusal)),
            Err(Error::Malformed(why)) => return Err(Violation::Malformed(why)),
        }
        Ok(Some(HEADER + body.len()))
    }

    fn serve_request(
        &mut self,
        service: &mut Service,
        session: &mut Session,
        caller: Caller,
        request: Request<'_>,
    ) {
        let outcome = match request {
            Request::JobData => {
                let world = service.job().world_of(caller.rank);
                let known = self.job_data.take().filter(|(index, _)| *index == world.index);
                let data = known.map_or_else(|| job_data::pack(service, &world), |(_, data)| data);
                self.job_data = Some((world.index, data.clone()));
                return reply(service, &caller, data);
            }
            Request::Resolve { host, namespace } => match self.resolve(service.job(), host, namespace) {
                Some(body) => return reply(service, &caller, body.finish()),
                None => Err(Refusal::NotFound),
            },
            Request::Abort { code, message } => return service.abort(caller.rank, code, message),
            Request::Commit(values) => service.commit(caller.rank, &values),
            Request::Job(request) => return service.ask_launcher(caller, request, ""),
            Request::Notify { status, range: range @ event::range::HOST..=event::range::GLOBAL, details } => {
                let event =
                    Event { source: caller.rank, status, range, details: Bytes::copy_from_slice(details) };
                return service.ask_launcher(caller, JobRequest::Raise(event), "");
            }
            Request::Notify { .. } => Err(Refusal::Unsupported),
            Request::Fence { members, collect, collective } => match rank_set(service, caller.rank, &members)
            {
                Ok(ranks) => {
                    let reply_to = match (caller.reply_to, collective) {
                        (ReplyTo::Pmix { tag }, Some(collective)) => {
                            ReplyTo::PmixCollective { tag, collective }
                        }
                        (reply_to, _) => reply_to,
                    };
                    return service.fence(Caller { reply_to, ..caller }, ranks, collect);
                }
                Err(refusal) => Err(refusal),
            },
            Request::Get(request) => return get(service, caller, request),
            Request::Finalize => {
                service.set_stage(caller.rank, Stage::Finalized);
                Ok(())
            }
            Request::RegisterEvents => return listen(service, session, &caller),
            // Clients expect no reply, and complain of one.
            Request::DeregisterEvents => return,
            Request::CountProcessSets => {
                let mut body = Packer::reply();
                body.infos(&[(code::PROCESS_SETS, Value::Size(0))]);
                return reply(service, &caller, body.finish());
            }
            Request::Cleanup(paths) => service.register_cleanup(&paths),
        };
        reply_status(service, &caller, outcome);
    }

    /// The ranks of a world on `host`, or else its hosts. Asked about all worlds, a client looks for itself.
    fn resolve(&mut self, job: &Job, host: Option<&[u8]>, namespace: &[u8]) -> Option<Packer> {
        let world = job.world_named(namespace)?;
        let Some(name) = host else { return Some(job_data::resolve_hosts(job, &world)) };
        if self.hosts.is_empty() {
            let names = job.placement.hosts().iter().map(|host| host.name.into_bytes());
            self.hosts.extend(names.zip((0..).map(HostId)));
        }
        Some(job_data::resolve_peers(job, &world, self.hosts.get(name).copied()))
    }

    pub fn complete(
        &self,
        service: &mut Service,
        session: &mut Session,
        caller: &Caller,
        completion: Completion,
    ) {
        let body = match (completion, &caller.reply_to) {
            (Completion::Fence(Ok((ranks, round))), ReplyTo::PmixCollective { collective, .. }) => {
                dynamic::pack_collective_reply(
                    service,
                    session.rank,
                    session.release,
                    collective,
                    &ranks,
                    round,
                )
            }
            (Completion::Fence(outcome), _) => Packer::with_status(outcome.map(drop)),
            (Completion::Get(read), _) => {
                let mut packer = ValuePacker {
                    service,
                    user_namespace: &self.user_namespace,
                    reader: session.rank,
                    cache: &mut session.cache,
                };
                let values = read.and_then(|read| packer.pack(read).ok_or(Refusal::NotFound));
                values.unwrap_or_else(|refusal| Packer::with_status(Err(refusal)))
            }
            (Completion::Job { reply, .. }, _) => dynamic::pack_job_reply(service, reply),
            // PMIx has no such request.
            (Completion::Attribute(_), _) => return,
        };
        reply(service, caller, body.finish());
    }
}

fn get(service: &mut Service, caller: Caller, GetRequest { of, key, timeout, mode }: GetRequest<'_>) {
    let job = service.job();
    // The job's own keys all came with the job data, so a wildcard has nothing more to find.
    let rank = job.world_named(of.namespace).and_then(|world| match of.rank {
        code::RANK_UNDEFINED => key.and_then(|key| service.store().owner_of(key)),
        number => world.rank(number),
    });
    let Some(rank) = rank else { return reply_status(service, &caller, Err(Refusal::NotFound)) };
    let facts = job_data::rank_facts(job, rank);
    if facts.iter().any(|(fact, _)| Some(fact.as_bytes()) == key) {
        let mut body = Packer::reply();
        body.rank_blob(&job.world_of(rank), rank, |blob| blob.pairs(&facts));
        return reply(service, &caller, body.finish());
    }
    service.get(rank, Get { caller, key: key.map(Bytes::copy_from_slice), timeout, mode });
}

/// Registers a client for events, and tells it of the ranks that have died before.
fn listen(service: &mut Service, session: &mut Session, caller: &Caller) {
    reply_status(service, caller, Ok(()));
    if !std::mem::replace(&mut session.listens, true) {
        for dead in Vec::from_iter(service.ranks().dead()) {
            announce_death(service, &[(caller.client, caller.rank)], dead);
        }
    }
}

fn rank_set(service: &Service, caller: Rank, members: &[Member<'_>]) -> Result<RankSet, Refusal> {
    let (mut runs, mut local_worlds) = (Vec::new(), BTreeMap::new());
    for &Member { namespace, rank } in members {
        let world = service.job().world_named(namespace).ok_or(Refusal::NotFound)?;
        match rank {
            code::RANK_WILDCARD => runs.push((world.ranks.start, world.ranks.end)),
            code::RANK_LOCAL_NODE | code::RANK_LOCAL_PEERS => drop(local_worlds.insert(world.index, world)),
            _ => runs.push(world.rank(rank).map(|rank| (rank.0, rank.0 + 1)).ok_or(Refusal::Invalid)?),
        }
    }
    runs.extend(
        local_worlds
            .values()
            .flat_map(|world| service.ranks().local_in(world))
            .map(|rank| (rank.0, rank.0 + 1)),
    );
    Ok(if members.is_empty() { service.job().world_of(caller).all() } else { runs.into() })
}

fn reply_status(service: &mut Service, caller: &Caller, outcome: Result<(), Refusal>) {
    reply(service, caller, Packer::with_status(outcome).finish());
}

fn reply(service: &mut Service, caller: &Caller, body: Bytes) {
    if let ReplyTo::Pmix { tag } | ReplyTo::PmixCollective { tag, .. } = caller.reply_to {
        framing::send(service.outbox(), caller.client, caller.rank, tag, body);
    }
}
