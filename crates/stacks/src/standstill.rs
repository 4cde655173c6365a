//! What is found out about a rank that makes no progress.

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

/// What a rank that makes no progress waits for. Of its several processes, the one that is latest here counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Wait {
    /// Anything else, such as a timer, a file or a server.
    Other,
    /// A lock, with no timeout.
    Lock,
    /// A worker of PyTorch's DataLoader.
    DataLoader,
    /// All ranks, at the end of MPI.
    Finalize,
    /// The other ranks of a collective.
    Collective,
    /// One other rank.
    Message,
    /// A signal has stopped it.
    Stopped,
}

/// A rank that makes no progress.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Standstill {
    /// What for.
    pub wait: Wait,
    /// Where, in words that follow "is in".
    pub place: String,
    /// Whether a main thread of it has woken meanwhile, as in a loop that mostly sleeps.
    pub has_woken: bool,
}

/// Where each rank stands, and where each thread that is inside MPI will return to.
pub(crate) type Diagnosis = (Vec<Standstill>, Vec<(Pid, u64)>);
