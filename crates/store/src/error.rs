//! Why a store did not do as asked.

use std::time::Duration;

/// Why a store did not do as asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nobody set the key in time.
    #[error(
        "nobody set {key:?} in the store within {timeout:.1?}\n  \
         help: check that every rank has started and uses the same store, or allow more time"
    )]
    Timeout {
        /// What was waited for.
        key: String,
        /// For how long.
        timeout: Duration,
    },
    /// A server or a rank did not come in time.
    #[error("{0}")]
    Absent(String),
    /// The caller's [`WaitLimit`](crate::WaitLimit) said to stop.
    #[error("interrupted while waiting for the store")]
    Interrupted,
    /// The request was wrong: a URL, an environment variable, or a key or value beyond the limits.
    #[error("{0}")]
    Invalid(String),
    /// The store cannot be reached, or failed.
    #[error("{0}")]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// An [`Error::Timeout`].
    pub fn timeout(key: &str, timeout: Duration) -> Self {
        Self::Timeout { key: key.to_owned(), timeout }
    }

    /// An [`Error::Other`], from an error or a message.
    pub fn other(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(cause.into())
    }

    /// Whether waiting longer might have helped.
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Timeout { .. } | Self::Absent(_))
    }
}
