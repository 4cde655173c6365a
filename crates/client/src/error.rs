//! Why a call failed.

use std::time::Duration;

use hub::protocol::{Ending, Refusal};
use plan::Rank;

/// The outcome of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// What a hook fails with. Any error, or a string, turns into it with `?` or `into`.
pub type HookError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Its time ran out. The job is as usable as before.
    #[error("waited {timeout:.1?} for {what}")]
    Timeout {
        /// What it waited for.
        what: String,
        /// How long.
        timeout: Duration,
    },
    /// It involves a rank, or a tool, that has ended.
    #[error("{message}")]
    Dead {
        /// Which.
        rank: u32,
        /// Its name, its host and its end, in words.
        message: String,
    },
    /// The receive was cancelled.
    #[error("the receive was cancelled")]
    Cancelled,
    /// The check given to [`Job::set_interrupt`](crate::Job::set_interrupt) broke off its wait.
    #[error("interrupted")]
    Interrupted,
    /// It makes no sense, or passes a limit.
    #[error("{0}")]
    Invalid(String),
    /// A hook failed after a snapshot, with these words.
    #[error("a hook failed after the snapshot: {0}")]
    Hook(String),
    /// The job's daemon cannot be reached, or no longer can.
    #[error("{0}")]
    Detached(String),
}

impl Error {
    pub(crate) fn dead(rank: Rank, ending: &Ending) -> Self {
        let ending = Ending { ranks: [rank].into_iter().collect(), ..ending.clone() };
        Self::Dead { rank: rank.0, message: ending.to_string() }
    }

    pub(crate) fn detached(what: &str) -> impl FnOnce(std::io::Error) -> Self {
        move |error| Self::Detached(format!("cannot {what}: {error}"))
    }

    pub(crate) fn refused(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Ended(rank, ending) => Self::dead(rank, &ending),
            Refusal::Invalid(why) => Self::Invalid(why),
            Refusal::NotFound => Self::Invalid("the key has no value".into()),
        }
    }
}
