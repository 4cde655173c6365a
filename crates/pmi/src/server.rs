//! The server as its owner sees it: connections, each served by the front end for its protocol.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use bytes::{Buf, Bytes, BytesMut};
use plan::{HostSet, Placement, Rank, RankSet};

use crate::client::{ClientId, ReplyTo, Stage};
use crate::error::{FetchError, Violation};
use crate::exchange::Update;
use crate::fields::Served;
use crate::job::{Job, Program, Spawned, Topology};
use crate::job_request::{Event, JobReply};
use crate::limits::{MAX_CLIENTS_PER_RANK, MAX_QUEUED};
use crate::output::Output;
use crate::service::Service;
use crate::{environment, pmi1, pmi2, pmix, saved};

/// Room for connections that have yet to say who they are, beyond what the ranks may have.
const SPARE_CLIENTS: usize = 64;
/// The buffer of a message up to this size is kept for the next one.
const KEPT_BUFFER: usize = 4 << 20;

/// The PMIx, PMI-1 and PMI-2 server for one host's ranks.
///
/// Drain [`Self::poll`] after every call that changes it.
#[derive(Debug)]
pub struct Server {
    service: Service,
    pmix: pmix::FrontEnd,
    connections: BTreeMap<ClientId, Connection>,
    next_client: u64,
}

#[derive(Debug)]
struct Connection {
    /// The start of a message whose end has not come.
    unread: BytesMut,
    protocol: Protocol,
}

#[derive(Debug)]
enum Protocol {
    PmixHandshake,
    Pmix(pmix::Session),
    Pmi1(pmi1::Session),
    Pmi2(Rank),
}

impl Server {
    /// A server with no clients yet.
    pub fn new(job: Job) -> Self {
        Self {
            service: Service::new(job),
            pmix: pmix::FrontEnd::default(),
            connections: BTreeMap::new(),
            next_client: 0,
        }
    }

    /// The server's state, for a snapshot. Values are shared with the server, not copied.
    pub fn save(&self) -> saved::Server {
        let Self { service, pmix: _, connections, next_client } = self;
        service.save(
            connections.iter().map(|(&client, connection)| (client, connection.save())).collect(),
            *next_client,
        )
    }

    /// The server that was [saved](Self::save). Its clients keep their ids.
    pub fn restore(saved: saved::Server) -> Self {
        let (service, connections, next_client) = Service::restore(saved);
        let connections =
            connections.into_iter().map(|(client, saved)| (client, Connection::restore(saved))).collect();
        Self { service, pmix: pmix::FrontEnd::default(), connections, next_client }
    }

    /// Hands clients this host's hwloc XML, which is also in the file `xml_path`, to spare them discovering it.
    pub fn set_topology(&mut self, xml: String, xml_path: String) {
        self.service.set_topology(Topology { xml, path: xml_path });
        self.pmix.forget_job_data();
    }

    /// Names the user namespace that this host's ranks were restored in.
    pub fn set_user_namespace(&mut self, id: u64) {
        self.pmix.user_namespace().set_id(id);
    }

    /// Whether a client has been sent the id of a user namespace since the last call. A restart cannot correct that copy.
    pub fn has_sent_user_namespace(&mut self) -> bool {
        self.pmix.user_namespace().take_was_sent()
    }

    /// Whether the ranks have begun to wire up as MPICH 4 does, with a broadcast through the store.
    pub fn has_mpich_broadcast(&self) -> bool {
        self.service.has_mpich_broadcast()
    }

    /// The variables that lead a local rank's MPI, whichever it is, to this server, and those that scripts read.
    ///
    /// Inherited `PMIX_SERVER_URI*` variables must be removed: a client takes the newest that it finds.
    pub fn environment(&self, rank: Rank, pmix: SocketAddr, pmi_fd: i32) -> Vec<(String, String)> {
        environment::variables(&self.service, rank, pmix, pmi_fd)
    }

    /// Adds a world, whose `programs` are the last of the new `placement`. Call it on every host before the world starts.
    pub fn grow(
        &mut self,
        placement: Placement,
        programs: Vec<Program>,
        world: Spawned,
        oversubscribed: bool,
    ) {
        self.service.grow(placement, programs, world, oversubscribed);
    }

    /// Changes `MPI_UNIVERSE_SIZE`, for the ranks that start from now on.
    pub fn set_universe(&mut self, size: u32) {
        self.service.set_universe(size);
    }

    /// Adds a PMIx connection. The caller must have checked the peer's uid: PMIx's credential is a mere claim.
    pub fn connect_pmix(&mut self) -> ClientId {
        self.connect(Protocol::PmixHandshake)
    }

    /// Adds the connection that a local rank has as `PMI_FD`, for PMI-1 or PMI-2.
    pub fn connect_pmi(&mut self, rank: Rank) -> ClientId {
        assert!(self.service.ranks().is_local(rank), "rank {rank} is not on this host");
        self.connect(Protocol::Pmi1(pmi1::Session::new(rank)))
    }

    fn connect(&mut self, protocol: Protocol) -> ClientId {
        let client = ClientId(self.next_client);
        self.next_client += 1;
        if self.connections.len() < self.service.ranks().local().len() * MAX_CLIENTS_PER_RANK + SPARE_CLIENTS
        {
            self.connections.insert(client, Connection { unread: BytesMut::new(), protocol });
        } else {
            self.close(client, &Violation::TooMany("connections"));
        }
        client
    }

    /// Takes bytes from a connection, cut anywhere. Those of a closed connection are ignored.
    pub fn receive(&mut self, client: ClientId, bytes: &[u8]) {
        let Some(connection) = self.connections.get_mut(&client) else { return };
        let mut unread = std::mem::take(&mut connection.unread);
        // Most reads hold whole messages, which need not be copied.
        let outcome = if unread.is_empty() {
            self.serve(client, bytes).map(|used| unread.extend_from_slice(&bytes[used..]))
        } else {
            unread.extend_from_slice(bytes);
            self.serve(client, &unread).map(|used| match used {
                _ if used < unread.len() => unread.advance(used),
                // Each commit repeats the one before it, so the room will be needed again.
                ..=KEPT_BUFFER => unread.clear(),
                _ => unread = BytesMut::new(),
            })
        };
        match (outcome, self.connections.get_mut(&client)) {
            (Err(violation), _) => self.close(client, &violation),
            (Ok(()), Some(connection)) => connection.unread = unread,
            (Ok(()), None) => {}
        }
    }

    /// Serves every whole message in `input`, and says how many bytes those were.
    fn serve(&mut self, client: ClientId, input: &[u8]) -> Result<usize, Violation> {
        let mut used = 0;
        while used < input.len() {
            if self.service.outbox().bytes() > MAX_QUEUED {
                return Err(Violation::TooMany("replies are waiting to be sent"));
            }
            let length = self.serve_one(client, &input[used..]);
            self.send_completions();
            let Some(length) = length? else { break };
            used += length;
        }
        Ok(used)
    }

    /// Serves the message at the start of `input`, if it is whole, and returns its length.
    fn serve_one(&mut self, client: ClientId, input: &[u8]) -> Result<Option<usize>, Violation> {
        let Some(Connection { protocol, .. }) = self.connections.get_mut(&client) else { return Ok(None) };
        let service = &mut self.service;
        let (length, next) = match protocol {
            Protocol::Pmix(session) => return self.pmix.serve(service, client, session, input),
            Protocol::PmixHandshake => {
                let Some((length, session)) = pmix::handshake(service, client, input)? else {
                    return Ok(None);
                };
                (length, Some(Protocol::Pmix(session)))
            }
            Protocol::Pmi1(session) => {
                let Some(Served { length, changes_version }) = session.serve(service, client, input)? else {
                    return Ok(None);
                };
                (length, changes_version.then(|| Protocol::Pmi2(session.rank())))
            }
            &mut Protocol::Pmi2(rank) => {
                let Some(Served { length, changes_version }) = pmi2::serve(service, client, rank, input)?
                else {
                    return Ok(None);
                };
                (length, changes_version.then(|| Protocol::Pmi1(pmi1::Session::new(rank))))
            }
        };
        if let Some(next) = next {
            *protocol = next;
        }
        Ok(Some(length))
    }

    /// Replies to the requests that the service has completed, unless their client has gone meanwhile.
    fn send_completions(&mut self) {
        let service = &mut self.service;
        while let Some((caller, completion)) = service.next_completion() {
            let Some(connection) = self.connections.get_mut(&caller.client) else { continue };
            match (&caller.reply_to, &mut connection.protocol) {
                (ReplyTo::Pmi1, _) => pmi1::complete(service.outbox(), caller.client, completion),
                (ReplyTo::Pmi2 { .. }, _) => pmi2::complete(service.outbox(), &caller, completion),
                (_, Protocol::Pmix(session)) => self.pmix.complete(service, session, &caller, completion),
                _ => {}
            }
        }
    }

    fn close(&mut self, client: ClientId, violation: &Violation) {
        self.disconnected(client);
        self.service.outbox().push(Output::Close { client, reason: violation.to_string() });
    }

    /// Forgets a connection. What its rank committed stays, and so does its place in fences.
    /// Returns the rank if that was its last PMIx connection, and it had not finalized.
    pub fn disconnected(&mut self, client: ClientId) -> Option<Rank> {
        let Protocol::Pmix(session) = self.connections.remove(&client)?.protocol else { return None };
        let rank = Some(session.rank()).filter(|&rank| self.stage(rank) == Stage::Initialized)?;
        self.pmix_sessions().all(|(_, other)| other.rank() != rank).then_some(rank)
    }

    fn pmix_sessions(&self) -> impl Iterator<Item = (ClientId, &pmix::Session)> {
        self.connections.iter().filter_map(|(&client, connection)| match &connection.protocol {
            Protocol::Pmix(session) => Some((client, session)),
            _ => None,
        })
    }

    /// The clients that have registered for PMIx events, each with its rank.
    fn listeners(&self) -> Vec<(ClientId, Rank)> {
        let listening = self.pmix_sessions().filter(|(_, session)| session.listens());
        listening.map(|(client, session)| (client, session.rank())).collect()
    }

    /// The next thing to do, if any.
    pub fn poll(&mut self) -> Option<Output> {
        self.service.outbox().pop()
    }

    /// How far a local rank has come.
    pub fn stage(&self, rank: Rank) -> Stage {
        self.service.ranks().stage(rank)
    }

    /// Notes that a local rank is gone, so that nobody waits for data that it will never give.
    pub fn rank_exited(&mut self, rank: Rank) {
        self.service.rank_exited(rank);
        self.send_completions();
    }

    /// Tells the ranks here that `rank` has died and that they are to go on. Fences with it fail from now on.
    pub fn rank_died(&mut self, rank: Rank) {
        if self.service.rank_died(rank) {
            let listeners = self.listeners();
            pmix::announce_death(&mut self.service, &listeners, rank);
            self.send_completions();
        }
    }

    /// Passes an event to the clients here that have registered for events and are in its range.
    pub fn raise(&mut self, event: &Event) {
        let listeners = self.listeners();
        pmix::raise(&mut self.service, &listeners, event);
    }

    /// Answers an [`Output::JobRequest`].
    pub fn answered(&mut self, ticket: u64, reply: JobReply) {
        self.service.launcher_replied(ticket, reply);
        self.send_completions();
    }

    /// Whether [`Self::rank_data`] has any for a local rank.
    pub fn has_committed(&self, rank: Rank) -> bool {
        self.service.store().table(rank).is_some()
    }

    /// All of a local rank's data for other hosts, or `None` until it has committed.
    pub fn rank_data(&self, rank: Rank) -> Option<Bytes> {
        let store = self.service.store();
        let ranks = vec![(rank, store.export(rank, 0)?)];
        Some(Update { clock: store.clock(), ranks, pairs: Vec::new() }.encode())
    }

    /// Answers an [`Output::Fetch`].
    pub fn fetched(&mut self, rank: Rank, result: Result<Bytes, FetchError>) {
        self.service.fetched(rank, result);
        self.send_completions();
    }

    /// Ends a round that [`Output::Fence`] began. `data` has the contributions, each with the hosts that
    /// made it, in the same order everywhere. The rounds of one set must end in order.
    pub fn fence_done(&mut self, ranks: &RankSet, round: u64, data: Vec<(HostSet, Bytes)>) {
        self.service.fence_done(ranks, round, &data);
        self.send_completions();
    }

    /// The fences that some local rank has joined and that are not done, each as its set and round.
    pub fn waiting(&self) -> Vec<(RankSet, u64)> {
        self.service.open_fences()
    }

    /// The local members of `ranks` that have not joined `round`.
    pub fn missing(&self, ranks: &RankSet, round: u64) -> RankSet {
        self.service.missing(ranks, round)
    }
}

impl Connection {
    fn save(&self) -> saved::Connection {
        let Self { unread, protocol } = self;
        let (protocol, spawn) = match protocol {
            Protocol::PmixHandshake => (saved::Protocol::PmixHandshake, None),
            Protocol::Pmix(session) => (saved::Protocol::Pmix(session.save()), None),
            Protocol::Pmi1(session) => {
                let (session, spawn) = session.save();
                (saved::Protocol::Pmi1(session), Some(spawn))
            }
            Protocol::Pmi2(rank) => (saved::Protocol::Pmi2(*rank), None),
        };
        saved::Connection {
            unread: Bytes::copy_from_slice(unread),
            protocol,
            spawn: spawn.unwrap_or_default(),
        }
    }

    fn restore(saved::Connection { unread, protocol, spawn }: saved::Connection) -> Self {
        let protocol = match protocol {
            saved::Protocol::PmixHandshake => Protocol::PmixHandshake,
            saved::Protocol::Pmix(session) => Protocol::Pmix(pmix::Session::restore(session)),
            saved::Protocol::Pmi1(session) => Protocol::Pmi1(pmi1::Session::restore(session, spawn)),
            saved::Protocol::Pmi2(rank) => Protocol::Pmi2(rank),
        };
        Self { unread: unread.into(), protocol }
    }
}
