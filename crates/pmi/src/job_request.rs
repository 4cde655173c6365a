//! Requests that one host cannot serve alone: spawning, published names, and events. The launcher serves them.

use std::time::Duration;

use bytes::Bytes;
use plan::Rank;
use serde::{Deserialize, Serialize};

use crate::error::Refusal;

/// A rank's request to the whole job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobRequest {
    /// Start a world.
    Spawn {
        /// Its programs.
        apps: Vec<App>,
        /// The PMI keys that it starts with.
        keys: Vec<(Bytes, Bytes)>,
    },
    /// Make values known under names.
    Publish {
        /// Each name, with its value as the client packed it.
        names: Vec<(Bytes, Bytes)>,
        /// Whether they go when they have been read.
        once: bool,
    },
    /// Read names.
    Lookup {
        /// Which.
        names: Vec<Bytes>,
        /// How many of them to wait for.
        awaited: usize,
        /// For how long, if not for ever.
        timeout: Option<Duration>,
    },
    /// Withdraw these names of the asker's, or all of them if there are none.
    Unpublish(Vec<Bytes>),
    /// Pass an event to [`Server::raise`](crate::Server::raise) on every host.
    Raise(Event),
}

/// One program of a world that is to be spawned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct App {
    /// The program and its arguments.
    pub words: Vec<Bytes>,
    /// `NAME=VALUE` for each variable.
    pub variables: Vec<Bytes>,
    /// Its working directory; empty for its parent's.
    pub directory: Bytes,
    /// A list of hosts; empty for any.
    pub hosts: Bytes,
    /// A file of them, for when that is empty.
    #[serde(default, skip_serializing_if = "Bytes::is_empty")]
    pub hostfile: Bytes,
    /// Whether those may be hosts that the job does not have.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adds_hosts: bool,
    /// How many ranks run it.
    pub ranks: u32,
}

/// A PMIx event that a rank raises for others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub(crate) source: Rank,
    pub(crate) status: i32,
    pub(crate) range: u8,
    /// As the client packed them.
    pub(crate) details: Bytes,
}

/// The outcome of a [`JobRequest`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobReply {
    /// It was done.
    Done,
    /// It was not.
    Refused(Refusal),
    /// The world with this first rank has started.
    Spawned(Rank),
    /// The names that were found, each with its publisher and value.
    Found(Vec<(Bytes, Rank, Bytes)>),
}
