//! What a server asks its owner to do, and the queue in which that waits.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::client::ClientId;
use crate::job_request::JobRequest;

/// Something for the server's owner to do, in the order given.
///
/// Snapshots store the outputs that have not been polled, as they are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    /// Write to a connection. One reply may take several of these.
    Send {
        /// The connection.
        client: ClientId,
        /// What to write.
        bytes: Bytes,
    },
    /// Close a connection that broke the protocol or a limit. The server has already forgotten it.
    Close {
        /// The connection.
        client: ClientId,
        /// What it did, for people to read.
        reason: String,
    },
    /// Every local member has joined a fence. Gather `data` among the members' hosts, even if this is
    /// the only one, and call [`Server::fence_done`](crate::Server::fence_done).
    Fence {
        /// The members.
        ranks: RankSet,
        /// Counts the fences over this set from 0, alike on every host.
        round: u64,
        /// Empty if the host has no news. A fence that does not collect has a few dozen bytes at most.
        data: Bytes,
    },
    /// Get [`Server::rank_data`](crate::Server::rank_data) from the rank's host, which may be this one,
    /// once there is any, and call [`Server::fetched`](crate::Server::fetched).
    Fetch {
        /// Whose data. It is not asked for again until this is answered.
        rank: Rank,
        /// When to give up.
        timeout: Option<Duration>,
    },
    /// A local rank has committed, so fetches that wait for it can be answered.
    Committed(Rank),
    /// Have the launcher answer, and call [`Server::answered`](crate::Server::answered).
    #[serde(rename = "Ask")]
    JobRequest {
        /// Identifies the request.
        ticket: u64,
        /// Who asks.
        rank: Rank,
        /// The request.
        #[serde(rename = "question")]
        request: JobRequest,
    },
    /// End the job.
    Abort {
        /// Who asks.
        rank: Rank,
        /// The job's exit status.
        code: i32,
        /// The rank's own words; may be empty.
        message: String,
    },
    /// Remove a path when the job ends.
    Cleanup {
        /// An absolute path.
        path: String,
        /// Whether it is a directory.
        directory: bool,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    queue: VecDeque<Output>,
    bytes: usize,
}

impl Outbox {
    pub fn push(&mut self, output: Output) {
        self.bytes += weight(&output);
        self.queue.push_back(output);
    }

    pub fn send(&mut self, client: ClientId, bytes: impl Into<Bytes>) {
        self.push(Output::Send { client, bytes: bytes.into() });
    }

    pub fn pop(&mut self) -> Option<Output> {
        self.queue.pop_front().inspect(|output| self.bytes -= weight(output))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn queued(&self) -> impl Iterator<Item = &Output> {
        self.queue.iter()
    }
}

impl FromIterator<Output> for Outbox {
    fn from_iter<I: IntoIterator<Item = Output>>(outputs: I) -> Self {
        let queue = VecDeque::from_iter(outputs);
        Self { bytes: queue.iter().map(weight).sum(), queue }
    }
}

/// Roughly the memory that `output` takes.
fn weight(output: &Output) -> usize {
    64 + if let Output::Send { bytes, .. } = output { bytes.len() } else { 0 }
}
