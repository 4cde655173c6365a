//! The ways in which a request, a connection or a fetch fails.

use serde::{Deserialize, Serialize};

/// Input after which a connection cannot go on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Violation {
    #[error("malformed message: {0}")]
    Malformed(&'static str),
    #[error("a message is longer than the limit of {0} bytes")]
    TooLong(usize),
    #[error("handshake refused: {0}")]
    Refused(&'static str),
    #[error("too many {0}")]
    TooMany(&'static str),
}

/// A well-formed request that is turned down, after which the connection goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    /// What it names is not there.
    NotFound,
    /// Its time has run out.
    TimedOut,
    /// It is of a kind that is not served.
    Unsupported,
    /// It makes no sense.
    Invalid,
    /// The name that it would publish is taken.
    Duplicate,
    /// It involves a rank that has died.
    Dead,
    /// It would pass one of the [`limits`](crate::limits).
    Exhausted,
}

/// Why a rank's data could not be fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FetchError {
    /// The rank ended without committing.
    Gone,
    /// The time given in [`Output::Fetch`](crate::Output::Fetch) ran out.
    TimedOut,
}
