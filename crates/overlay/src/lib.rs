//! Daemon to daemon: routing, tagged messages, liveness, fences and on-demand fetch.
//!
//! Each is a state machine that does no I/O and reads no clock. Calls go in, and `poll` says what to do.

mod algorithm;
mod fence;
mod fetch;
mod liveness;
mod router;
mod schedule;
mod tree;

pub use algorithm::FenceAlgorithm;
pub use fence::{FenceId, FenceOutput, Fences};
pub use fetch::{FetchOutput, Fetches};
pub use liveness::{Change, Liveness, Timing};
pub use router::{Output, Router, Ticket};
pub use tree::Tree;

/// Why the overlay cannot go on with something.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A peer sent what the protocol does not allow.
    #[error("a daemon sent {0}")]
    Protocol(&'static str),
    /// A peer's message cannot be read.
    #[error(transparent)]
    Wire(#[from] wire::Error),
    /// A message is over the limit.
    #[error("a message of {0} bytes is over the limit of 64 MiB")]
    Oversized(usize),
    /// Too many fences are open.
    #[error("more than {} fences are open at once", fence::MAX_OPEN)]
    TooManyFences,
}
