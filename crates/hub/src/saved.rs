//! A hub as a snapshot stores it.
//!
//! The names of fields and variants here are the format, and `crates/samples` pins them. The live types explain what
//! the fields mean. Each converts itself without `..`, so a new field does not compile until it is saved or left out
//! on purpose. The plain values that are imported below are stored as they are, and are pinned in the same way.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::ops::Range;

use bytes::Bytes;
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::mail::{Caller, ClientId};
use crate::output::{HookSummary, Output};
use crate::protocol::{Ending, HookRequest, JobInfo, Key, Refusal};

/// All that a [`Hub`](crate::Hub) needs to go on after a restart.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hub {
    #[serde(rename = "facts")]
    pub(crate) job: JobInfo,
    pub(crate) host: String,
    pub(crate) tools: Range<u32>,
    #[serde(rename = "residents")]
    pub(crate) endpoints: BTreeMap<Rank, Endpoint>,
    #[serde(rename = "clients")]
    pub(crate) connections: BTreeMap<ClientId, Connection>,
    pub(crate) next_client: u64,
    pub(crate) losses: Vec<Ending>,
    pub(crate) values: Values,
    pub(crate) fences: Fences,
    #[serde(rename = "cues")]
    pub(crate) hooks: Hooks,
    pub(crate) outputs: Vec<Output>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    #[serde(rename = "principal")]
    pub primary: Option<ClientId>,
    pub processes: usize,
    #[serde(rename = "early")]
    pub undelivered: Vec<Bytes>,
    pub owed: BTreeMap<Rank, u64>,
    pub forfeited: BTreeMap<Rank, u64>,
    pub watchers: BTreeSet<Rank>,
    pub pingers: BTreeSet<Caller>,
    pub is_pinged: bool,
    #[serde(rename = "is_engaged")]
    pub takes_part: bool,
    pub ending: Option<Ending>,
    pub restored_from: Option<OsString>,
    pub has_attached: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Connection {
    #[serde(rename = "reader")]
    pub unread: Bytes,
    pub rank: Option<Rank>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Values {
    #[serde(rename = "keepers")]
    pub homes: u32,
    pub clock: u64,
    pub own: BTreeMap<Key, (u64, Bytes)>,
    pub copies: BTreeMap<Rank, Copies>,
    pub bytes: usize,
    pub waiting: BTreeSet<(Key, Caller)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Copies {
    pub clock: u64,
    pub values: BTreeMap<String, Bytes>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Fences {
    pub series: BTreeMap<RankSet, Series>,
    pub open: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Series {
    pub members: Vec<Rank>,
    pub done: u64,
    pub open: Vec<Round>,
    #[serde(rename = "told")]
    pub sent_until: u64,
    pub broken: Option<(u64, Refusal)>,
    #[serde(rename = "inquirers")]
    pub watchers: BTreeSet<Rank>,
    #[serde(rename = "has_inquired")]
    pub is_watching: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Round {
    pub joined: BTreeMap<Rank, Caller>,
    pub collect: bool,
    pub is_overtaken: bool,
    pub data: Option<Bytes>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hooks {
    pub serial: u64,
    pub current: Option<HookRequest>,
    #[serde(rename = "cast")]
    pub participants: BTreeSet<Rank>,
    pub due: Option<(BTreeSet<Rank>, HookSummary)>,
    #[serde(rename = "latecomer")]
    pub late_rank: Option<Rank>,
}
