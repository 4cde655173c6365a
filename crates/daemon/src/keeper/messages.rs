//! What a daemon and its keeper tell each other.

use std::ffi::OsString;

use bytes::Bytes;
use plan::{Rank, RankSet};
use proto::request::{Reply, Request};
use proto::{Ending, Error, Go};
use serde::{Deserialize, Serialize};

use super::preflight::Preflight;
use crate::reply::ReplyTo;

/// From the daemon.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Renews the lease.
    Alive,
    /// Serve this request of the launcher's. `Examine` comes with the listener for the host's resolver.
    Request(ReplyTo, Box<Request>),
    /// Ranks are about to be spawned. The string names the interface that reaches the other hosts.
    Begin(Go, Option<String>),
    /// Spawn this rank, with these wire-up variables.
    Spawn(Rank, Vec<(String, String)>),
    /// Remove this path at the end.
    Remove(String),
    Signal(i32),
    /// For the next `Settle`: the labels of the daemon's descriptors, which come with this.
    Descriptors(Vec<u64>),
    /// For the next `SaveImages`: the daemon's record, and what the ranks have made that only this host has.
    DaemonState {
        record: Bytes,
        local_files: Vec<OsString>,
    },
    /// For the next `SaveFiles`: the ranks that have written files.
    Savers(RankSet),
    Thaw,
    DropPart,
    Release,
    /// Kill everything, remove the job's files, answer `Swept` and exit.
    Sweep,
}

/// To the daemon.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// Comes first, unasked.
    Preflight(Result<Box<Preflight>, Error>),
    Reply(ReplyTo, Result<Box<Reply>, Error>),
    /// So many bytes of so many are done.
    Progress(ReplyTo, u64, u64),
    Log(String),
    /// This rank runs with this pid. Its [`RankStreams`](super::RankStreams) come with this.
    Spawned(Rank, u32),
    Failed(Error),
    /// This rank has ended. It is `late` if it was still well at the census.
    Exited {
        rank: Rank,
        ending: Ending,
        late: bool,
    },
    /// The labels of restored descriptors, which come with this.
    Descriptors(Vec<u64>),
    /// The daemon's record, the session directory that the restored ranks know, and their pids. It follows all the
    /// descriptors.
    Restored(Bytes, OsString, Vec<(Rank, u32)>),
    /// For [`proto::Report::Network`].
    Network(Result<String, Error>),
    Thawed,
    Released,
    /// Restored ranks had asked for this path to be removed at the end.
    Registered(String),
    /// The keeper has made this path, and it is to be removed at the end.
    Created(OsString),
    /// These processes could not be killed.
    Swept(Vec<u32>),
    /// Before that: the processes that have left the ranks' session, and are about to be killed.
    Detached(String),
}
