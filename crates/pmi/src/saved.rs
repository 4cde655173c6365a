//! A server as a snapshot stores it.
//!
//! The names of fields and variants here are the format, and `crates/samples` pins them. The live types explain what
//! the fields mean. Each converts itself without `..`, so a new field does not compile until it is saved or left out
//! on purpose. The plain values that are imported below are stored as they are, and are pinned in the same way.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use plan::{HostId, Placement, Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::client::{Caller, ClientId, Get, Stage};
use crate::exchange::Entry;
use crate::job::{self, Spawned};
use crate::job_request::App;
use crate::output::Output;

/// All that a [`Server`](crate::Server) needs to go on after a restart.
#[derive(Debug, Serialize, Deserialize)]
pub struct Server {
    pub(crate) job: Job,
    pub(crate) topology: Option<Topology>,
    #[serde(rename = "questions")]
    pub(crate) job_requests: JobRequests,
    pub(crate) dead: BTreeSet<Rank>,
    pub(crate) local: BTreeMap<Rank, LocalRank>,
    #[serde(rename = "clients")]
    pub(crate) connections: BTreeMap<ClientId, Connection>,
    pub(crate) next_client: u64,
    pub(crate) store: Store,
    pub(crate) keyspace: Keyspace,
    pub(crate) fences: Fences,
    #[serde(rename = "wanted")]
    pub(crate) fetches: BTreeMap<Rank, Fetch>,
    pub(crate) cleanups: u32,
    pub(crate) outbox: Outbox,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Job {
    pub namespace: String,
    pub placement: Placement,
    pub host: HostId,
    pub programs: Vec<Program>,
    pub spawned: Vec<Spawned>,
    pub universe: u32,
    pub session_dir: String,
    pub oversubscribed: bool,
    pub bindings: Vec<Binding>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Program {
    pub argv: Vec<String>,
    pub wdir: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Binding {
    pub cpuset: String,
    pub locality: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Topology {
    pub xml: String,
    pub path: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct JobRequests {
    pub open: BTreeMap<u64, (Caller, String)>,
    pub tickets: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LocalRank {
    pub stage: Stage,
    pub exited: bool,
    pub pending: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Connection {
    pub unread: Bytes,
    pub protocol: Protocol,
    /// Empty unless the protocol is PMI-1.
    pub spawn: Spawn,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Protocol {
    PmixHandshake,
    Pmix(PmixSession),
    Pmi1(Pmi1Session),
    Pmi2(Rank),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PmixSession {
    pub rank: Rank,
    pub release: u8,
    pub listens: bool,
    pub sent: BTreeMap<Rank, u64>,
    pub last_read: Option<Rank>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Pmi1Session {
    pub rank: Rank,
    pub initialized: bool,
    pub is_spawning: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Spawn {
    pub apps: Vec<App>,
    pub keys: Vec<(Bytes, Bytes)>,
    pub fields: BTreeMap<String, Bytes>,
    pub bytes: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Store {
    pub clock: u64,
    pub own: BTreeMap<Rank, Committed>,
    pub copies: BTreeMap<Rank, Replica>,
    pub fenced_at: BTreeMap<HostId, u64>,
    pub budget: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Committed {
    pub same_host: Table,
    pub other_hosts: Table,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Replica {
    pub table: Table,
    pub complete_at: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Table {
    pub ticks: BTreeMap<Bytes, u64>,
    pub entries: BTreeMap<u64, Entry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Keyspace {
    pub job: BTreeMap<Bytes, Bytes>,
    pub unsent: BTreeSet<Bytes>,
    pub unsent_bytes: usize,
    pub host: BTreeMap<Bytes, Bytes>,
    pub waiters: Vec<(Bytes, Caller)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Fences {
    pub series: BTreeMap<RankSet, Series>,
    pub runs: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Series {
    pub local_members: usize,
    pub done: u64,
    pub open: Vec<Round>,
    pub collected_at: u64,
    pub announced_at: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Round {
    pub joined: BTreeMap<Rank, Caller>,
    pub collect: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Fetch {
    pub early: Vec<Get>,
    pub late: Vec<Get>,
    pub timeout: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Outbox {
    pub queue: Vec<Output>,
    pub bytes: usize,
}

impl From<job::Job> for Job {
    fn from(job: job::Job) -> Self {
        let job::Job {
            namespace,
            placement,
            host,
            programs,
            spawned,
            universe,
            session_dir,
            oversubscribed,
            bindings,
        } = job;
        let programs =
            programs.into_iter().map(|job::Program { argv, wdir }| Program { argv, wdir }).collect();
        let bindings = bindings
            .into_iter()
            .map(|job::Binding { cpuset, locality }| Binding { cpuset, locality })
            .collect();
        Self {
            namespace,
            placement,
            host,
            programs,
            spawned,
            universe,
            session_dir,
            oversubscribed,
            bindings,
        }
    }
}

impl From<Job> for job::Job {
    fn from(job: Job) -> Self {
        let Job {
            namespace,
            placement,
            host,
            programs,
            spawned,
            universe,
            session_dir,
            oversubscribed,
            bindings,
        } = job;
        let programs =
            programs.into_iter().map(|Program { argv, wdir }| job::Program { argv, wdir }).collect();
        let bindings = bindings
            .into_iter()
            .map(|Binding { cpuset, locality }| job::Binding { cpuset, locality })
            .collect();
        Self {
            namespace,
            placement,
            host,
            programs,
            spawned,
            universe,
            session_dir,
            oversubscribed,
            bindings,
        }
    }
}
