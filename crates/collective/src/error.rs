//! What can go wrong, in words that name the rank at fault.

use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limits::MAX_BLAMED;

/// The result of a call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Ranks are those of the context that was called.
///
/// Once a collective has failed, its context is broken on all ranks, and later calls return the same error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// The call's arguments make no sense, or pass a [limit](crate::limits).
    #[error("{0}")]
    Invalid(String),
    /// A rank has ended, or cannot be reached.
    #[error("rank {rank} is lost: {cause}\n  help: look at that rank's output, and at its host")]
    Lost {
        /// That rank.
        rank: usize,
        /// How it showed.
        cause: String,
    },
    /// Nothing came for as long as the timeout allows.
    #[error("timed out after {waited:?} waiting for {}\n  help: {help}", list(ranks))]
    Timeout {
        /// Those that were silent, or the first [`MAX_BLAMED`] of them.
        ranks: Vec<usize>,
        /// The timeout.
        waited: Duration,
        /// What to try.
        help: String,
    },
    /// Two ranks made different calls.
    #[error(
        "ranks disagree: rank {} {}, but rank {} {}\n  help: all ranks must make the same calls, in the same order",
        ranks[0], calls[0], ranks[1], calls[1]
    )]
    Disagreement {
        /// The two.
        ranks: [usize; 2],
        /// What each did.
        calls: [String; 2],
    },
    /// A rank called [`Context::abort`](crate::Context::abort), or was interrupted in a collective.
    #[error(
        "rank {rank} aborted the context\n  help: look at that rank's output; to go on, make a new context"
    )]
    Aborted {
        /// That rank.
        rank: usize,
    },
    /// The [interrupt hook](crate::Options::interrupt) ended a wait.
    #[error("interrupted")]
    Interrupted,
    /// [`Transfer::cancel`](crate::Transfer::cancel) was called.
    #[error("the transfer was cancelled")]
    Cancelled,
    /// A message was longer than the buffer for it, and has been dropped.
    #[error(
        "rank {rank} sent {length} bytes to a buffer of {capacity}\n  help: receive into a larger buffer"
    )]
    TooLong {
        /// The sender.
        rank: usize,
        /// The message's bytes.
        length: usize,
        /// The buffer's bytes.
        capacity: usize,
    },
    /// The store failed.
    #[error("{0}")]
    Store(String),
    /// The operating system refused something.
    #[error("{0}")]
    System(String),
}

impl Error {
    /// The ranks that the error is about.
    pub fn ranks(&self) -> &[usize] {
        match self {
            Self::Lost { rank, .. } | Self::Aborted { rank } | Self::TooLong { rank, .. } => {
                std::slice::from_ref(rank)
            }
            Self::Timeout { ranks, .. } => ranks,
            Self::Disagreement { ranks, .. } => ranks,
            _ => &[],
        }
    }

    pub(crate) fn timeout(ranks: impl IntoIterator<Item = usize>, waited: Duration, help: &str) -> Self {
        Self::Timeout { ranks: ranks.into_iter().take(MAX_BLAMED).collect(), waited, help: help.into() }
    }

    /// Puts the lower rank first, so that the words do not depend on who noticed.
    pub(crate) fn disagreement(one: (usize, String), other: (usize, String)) -> Self {
        let (low, high) = if one.0 < other.0 { (one, other) } else { (other, one) };
        Self::Disagreement { ranks: [low.0, high.0], calls: [low.1, high.1] }
    }

    /// For `map_err`: `what` is a verb phrase.
    pub(crate) fn cannot<E: Display>(what: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System(format!("cannot {what}: {cause}"))
    }
}

impl From<store::Error> for Error {
    fn from(error: store::Error) -> Self {
        match error {
            store::Error::Interrupted => Self::Interrupted,
            store::Error::Invalid(problem) => Self::Invalid(problem),
            other => Self::Store(other.to_string()),
        }
    }
}

impl From<client::Error> for Error {
    fn from(error: client::Error) -> Self {
        store::Error::from(error).into()
    }
}

fn list(ranks: &[usize]) -> String {
    ranks.iter().map(|rank| format!("rank {rank}")).collect::<Vec<_>>().join(", ")
}

/// Returns [`Error::Invalid`], with a formatted message, unless a condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;
