//! What a hub asks its owner to do, and the queue in which that waits.

use std::collections::VecDeque;

use bytes::Bytes;
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::frame;
use crate::mail::{Addressees, ClientId, Mail};
use crate::protocol::{HookFailure, Notice};

/// A payload up to this size goes out in one piece with its head.
const JOINED_BYTES: usize = 4 << 10;

/// Something for a hub's owner to do, in the order given.
///
/// Snapshots store the outputs that have not been polled, as they are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Output {
    /// Write to a connection.
    Send(ClientId, Bytes),
    /// Close a connection, once it has what was sent to it. The hub has forgotten it.
    Close(ClientId),
    /// Deliver mail and its payload to [`Hub::receive_mail`](crate::Hub::receive_mail).
    Mail(Addressees, Mail, Bytes),
    /// Every member here has joined this round of the fence over these ranks. Gather the data among the members'
    /// hosts, even if this is the only one, and call [`Hub::fence_done`](crate::Hub::fence_done).
    Fence(RankSet, u64, Bytes),
    /// A program wants a snapshot.
    #[serde(rename = "Wish")]
    CheckpointRequested,
    /// The ranks have answered the last hook request.
    #[serde(rename = "Tally")]
    HookSummary(HookSummary),
}

/// How the ranks of one host have answered a hook request.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HookSummary {
    /// Whether any rank there takes part.
    #[serde(rename = "has_cast")]
    pub has_participants: bool,
    /// The most safe points that a rank has reached.
    pub safe_points: u64,
    /// Whether a rank has hooks to run after the snapshot.
    pub has_hooks: bool,
    /// Whether a rank waits until the snapshot is durable.
    pub awaits_commit: bool,
    /// The first rank that could not do as asked.
    #[serde(rename = "hindrance")]
    pub failure: Option<(Rank, HookFailure)>,
    /// The ranks that had not answered when their time was up.
    pub missing: RankSet,
}

impl HookSummary {
    /// The summary of two hosts together. A lasting failure is kept in preference to [`HookFailure::Busy`].
    pub fn merge(self, other: Self) -> Self {
        let failures = self.failure.into_iter().chain(other.failure);
        Self {
            has_participants: self.has_participants || other.has_participants,
            safe_points: self.safe_points.max(other.safe_points),
            has_hooks: self.has_hooks || other.has_hooks,
            awaits_commit: self.awaits_commit || other.awaits_commit,
            failure: failures.min_by_key(|(_, failure)| matches!(failure, HookFailure::Busy(_))),
            missing: RankSet::of_runs(self.missing.runs().chain(other.missing.runs())),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Outbox(VecDeque<Output>);

impl Outbox {
    pub fn push(&mut self, output: Output) {
        self.0.push_back(output);
    }

    pub fn notify(&mut self, client: ClientId, notice: &Notice, payload: Bytes) {
        self.send(client, encode(notice, payload));
    }

    pub fn send(&mut self, client: ClientId, pieces: impl IntoIterator<Item = Bytes>) {
        self.0.extend(pieces.into_iter().map(|bytes| Output::Send(client, bytes)));
    }

    pub fn pop(&mut self) -> Option<Output> {
        self.0.pop_front()
    }

    pub fn save(&self) -> Vec<Output> {
        self.0.iter().cloned().collect()
    }

    pub fn restore(outputs: Vec<Output>) -> Self {
        Self(outputs.into())
    }
}

/// A frame in one piece, or in two where its payload is worth sharing.
pub(crate) fn encode(notice: &Notice, payload: Bytes) -> impl Iterator<Item = Bytes> + Clone + use<> {
    match payload.len() {
        ..=JOINED_BYTES => [frame::whole(notice, &[&payload]).into()].into_iter().chain(None),
        length => [frame::start(notice, length).into()].into_iter().chain(Some(payload)),
    }
}
