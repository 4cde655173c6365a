//! What a run leaves behind.

use std::time::Duration;

use proto::control::Response;
use proto::{Error, Event};
use snapshot::storage::Memory;
use wire::DaemonId;

/// A moment at which a fault can be injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// When it was taken.
    pub time: Duration,
    /// That of the request, order or task, or `Boot`.
    pub name: &'static str,
    /// Who took it.
    pub kind: StepKind,
}

/// Who takes a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepKind {
    /// This daemon, which replies.
    Request(DaemonId),
    /// This daemon, which does not.
    Order(DaemonId),
    /// The driver, which replies.
    Task,
}

/// How a run went.
#[derive(Debug, Default)]
pub struct Record {
    /// Why the job failed or stopped, if it did.
    pub error: Option<Error>,
    /// Every step, in order.
    pub steps: Vec<Step>,
    /// All that the coordinator told of.
    pub events: Vec<Event>,
    /// For each time that the ranks began to run, their snapshot and their machines. Snapshot 0 is the start.
    pub starts: Vec<(u64, String)>,
    /// What each command was told.
    pub responses: Vec<Vec<Response>>,
    /// The checkpoint directory.
    pub storage: Memory,
}

impl Record {
    /// The launcher's exit status.
    pub fn status(&self) -> u8 {
        self.error.as_ref().map_or(0, Error::status)
    }
}
