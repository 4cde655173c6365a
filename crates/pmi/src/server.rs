//! The server as its owner sees it: connections, the bytes that arrive on them, and each rank's stage.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, Bytes, BytesMut};
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::fence::Fences;
use crate::get::Wanted;
use crate::job::Job;
use crate::keyspace::Keyspace;
use crate::limits::{MAX_CLIENTS_PER_RANK, MAX_PENDING, MAX_QUEUED};
use crate::output::{ClientId, Outbox, Output};
use crate::question::Questions;
use crate::store::Store;
use crate::{pmi1, pmix};

/// Room for connections that have yet to say who they are, beyond what the ranks may have.
const SPARE_CLIENTS: usize = 64;
/// The buffer of a message up to this size is kept for the next one.
const KEPT_BUFFER: usize = 4 << 20;

/// The PMIx, PMI-1 and PMI-2 server for one host's ranks.
///
/// Drain [`Self::poll`] after every call that changes it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Server {
    pub(crate) job: Job,
    pub(crate) topology: Option<Topology>,
    /// What every PMIx client of a world is told first, packed when the first one asks.
    #[serde(skip)]
    pub(crate) job_data: Option<(usize, Bytes)>,
    #[serde(skip)]
    pub(crate) user_namespace: pmix::UserNamespace,
    pub(crate) questions: Questions,
    /// The ranks that have died in a job that goes on.
    pub(crate) dead: BTreeSet<Rank>,
    pub(crate) local: BTreeMap<Rank, LocalRank>,
    pub(crate) clients: BTreeMap<ClientId, Client>,
    next_client: u64,
    pub(crate) store: Store,
    pub(crate) keyspace: Keyspace,
    pub(crate) fences: Fences,
    /// The ranks whose data is being fetched.
    pub(crate) wanted: BTreeMap<Rank, Wanted>,
    pub(crate) cleanups: u32,
    pub(crate) outbox: Outbox,
}

/// How far a rank has come, as far as the server knows. It may initialize again after finalizing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// It has not spoken yet, and may be no MPI program at all.
    #[default]
    Unconnected,
    /// It has introduced itself, so others may count on it.
    Initialized,
    /// It has taken its leave.
    Finalized,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Topology {
    pub xml: String,
    pub path: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct LocalRank {
    pub stage: Stage,
    pub exited: bool,
    /// Requests that have no answer yet. They count against the rank, since they outlive a connection.
    pub pending: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Client {
    /// The start of a message whose end has not come.
    unread: BytesMut,
    pub protocol: Protocol,
    /// The PMI-1 request to spawn that is being read.
    pub spawn: pmi1::Spawn,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Protocol {
    PmixHandshake,
    Pmix(pmix::Session),
    Pmi1(pmi1::Session),
    Pmi2(Rank),
}

/// Who waits for an answer, and what their protocol needs to give it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Caller {
    pub client: ClientId,
    pub rank: Rank,
    pub reply_to: ReplyTo,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ReplyTo {
    Pmix {
        tag: u32,
    },
    /// A fence whose reply has more than a status.
    Meeting {
        tag: u32,
        meeting: pmix::Meeting,
    },
    Pmi1,
    Pmi2 {
        thread: Option<Bytes>,
    },
}

/// Input after which a connection cannot go on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Violation {
    #[error("malformed message: {0}")]
    Malformed(&'static str),
    #[error("a message is longer than the limit of {0} bytes")]
    TooLong(usize),
    #[error("handshake refused: {0}")]
    Refused(&'static str),
    #[error("too many {0}")]
    TooMany(&'static str),
}

/// A well-formed request that is turned down, after which the connection goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    /// What it names is not there.
    NotFound,
    /// Its time has run out.
    TimedOut,
    /// It is of a kind that is not served.
    Unsupported,
    /// It makes no sense.
    Invalid,
    /// The name that it would publish is taken.
    Duplicate,
    /// It involves a rank that has died.
    Dead,
    /// It would pass one of the [`limits`](crate::limits).
    Exhausted,
}

impl Server {
    /// A server with no clients yet.
    pub fn new(job: Job) -> Self {
        Self {
            local: job.placement.ranks_on(job.host).iter().map(|rank| (rank, LocalRank::default())).collect(),
            job,
            topology: None,
            job_data: None,
            user_namespace: pmix::UserNamespace::default(),
            questions: Questions::default(),
            dead: BTreeSet::new(),
            clients: BTreeMap::new(),
            next_client: 0,
            store: Store::default(),
            keyspace: Keyspace::default(),
            fences: Fences::default(),
            wanted: BTreeMap::new(),
            cleanups: 0,
            outbox: Outbox::default(),
        }
    }

    /// Hands clients this host's hwloc XML, which is also in the file `xml_path`, to spare them discovering it.
    pub fn set_topology(&mut self, xml: String, xml_path: String) {
        self.topology = Some(Topology { xml, path: xml_path });
        self.job_data = None;
    }

    /// Adds a PMIx connection. The caller must have checked the peer's uid: PMIx's credential is a mere claim.
    pub fn connect_pmix(&mut self) -> ClientId {
        self.connect(Protocol::PmixHandshake)
    }

    /// Adds the connection that a local rank has as `PMI_FD`, for PMI-1 or PMI-2.
    pub fn connect_pmi(&mut self, rank: Rank) -> ClientId {
        assert!(self.local.contains_key(&rank), "rank {rank} is not on this host");
        self.connect(Protocol::Pmi1(pmi1::Session::new(rank)))
    }

    fn connect(&mut self, protocol: Protocol) -> ClientId {
        let client = ClientId(self.next_client);
        self.next_client += 1;
        if self.clients.len() < self.local.len() * MAX_CLIENTS_PER_RANK + SPARE_CLIENTS {
            self.clients
                .insert(client, Client { unread: BytesMut::new(), protocol, spawn: Default::default() });
        } else {
            self.close(client, &Violation::TooMany("connections"));
        }
        client
    }

    /// Takes bytes from a connection, cut anywhere. Those of a closed connection are ignored.
    pub fn receive(&mut self, client: ClientId, bytes: &[u8]) {
        let Some(state) = self.clients.get_mut(&client) else { return };
        let mut unread = std::mem::take(&mut state.unread);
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
        match (outcome, self.clients.get_mut(&client)) {
            (Err(violation), _) => self.close(client, &violation),
            (Ok(()), Some(state)) => state.unread = unread,
            (Ok(()), None) => {}
        }
    }

    /// Serves every whole message in `input`, and says how many bytes those were.
    fn serve(&mut self, client: ClientId, input: &[u8]) -> Result<usize, Violation> {
        let mut used = 0;
        while let Some(state) = self.clients.get(&client).filter(|_| used < input.len()) {
            if self.outbox.bytes() > MAX_QUEUED {
                return Err(Violation::TooMany("replies are waiting to be sent"));
            }
            let rest = &input[used..];
            let length = match &state.protocol {
                Protocol::PmixHandshake => self.serve_pmix_handshake(client, rest),
                Protocol::Pmix(session) => self.serve_pmix(client, session.rank, rest),
                Protocol::Pmi1(session) => self.serve_pmi1(client, *session, rest),
                Protocol::Pmi2(rank) => self.serve_pmi2(client, *rank, rest),
            };
            let Some(length) = length? else { break };
            used += length;
        }
        Ok(used)
    }

    fn close(&mut self, client: ClientId, violation: &Violation) {
        self.disconnected(client);
        self.outbox.push(Output::Close { client, reason: violation.to_string() });
    }

    /// Forgets a connection. What its rank committed stays, and so does its place in fences.
    /// Returns the rank if that was its last PMIx connection, and it had not finalized.
    pub fn disconnected(&mut self, client: ClientId) -> Option<Rank> {
        let rank_of = |client: &Client| {
            if let Protocol::Pmix(session) = &client.protocol { Some(session.rank) } else { None }
        };
        let rank =
            rank_of(&self.clients.remove(&client)?).filter(|&rank| self.stage(rank) == Stage::Initialized)?;
        self.clients.values().all(|other| rank_of(other) != Some(rank)).then_some(rank)
    }

    /// Notes that a local rank is gone, so that nobody waits for data that it will never give.
    pub fn rank_exited(&mut self, rank: Rank) {
        let Some(state) = self.local.get_mut(&rank) else { return };
        state.exited = true;
        self.retry_gets(rank);
        self.answer_attribute_waiters();
    }

    /// The next thing to do, if any.
    pub fn poll(&mut self) -> Option<Output> {
        self.outbox.pop()
    }

    /// How far a local rank has come.
    pub fn stage(&self, rank: Rank) -> Stage {
        self.local.get(&rank).map_or(Stage::Unconnected, |state| state.stage)
    }

    pub(crate) fn set_stage(&mut self, rank: Rank, stage: Stage) {
        self.local.entry(rank).and_modify(|state| state.stage = stage);
    }

    pub(crate) fn set_protocol(&mut self, client: ClientId, protocol: Protocol) {
        self.clients.entry(client).and_modify(|state| state.protocol = protocol);
    }

    pub(crate) fn local_among(&self, ranks: &RankSet) -> RankSet {
        self.local.keys().copied().filter(|&rank| ranks.contains(rank)).collect()
    }

    /// Counts a request that must wait. Every success is matched by one [`Self::release`].
    pub(crate) fn hold(&mut self, caller: &Caller) -> Result<(), Refusal> {
        let state = self.local.get_mut(&caller.rank).filter(|state| state.pending < MAX_PENDING);
        state.map(|state| state.pending += 1).ok_or(Refusal::Exhausted)
    }

    pub(crate) fn release(&mut self, caller: &Caller) {
        self.local.entry(caller.rank).and_modify(|state| state.pending -= 1);
    }

    /// Sends unless the client has gone, as it may have while its request waited.
    pub(crate) fn send(&mut self, client: ClientId, bytes: impl Into<Bytes>) {
        if self.clients.contains_key(&client) {
            self.outbox.send(client, bytes);
        }
    }

    /// Asks for the job to end, in a rank's words, which are made safe to print.
    pub(crate) fn abort(&mut self, rank: Rank, code: i32, words: &[u8]) {
        let words = String::from_utf8_lossy(&words[..words.len().min(1024)]);
        let message = words.trim().replace(char::is_control, " ");
        self.outbox.push(Output::Abort { rank, code, message });
    }
}
