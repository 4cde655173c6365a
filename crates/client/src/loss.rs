//! A lost rank or host, as the program's handlers are told of it.

use std::fmt;

use hub::protocol::{Ending, EndingKind};

/// A rank that has failed, or the ranks of a host that is lost.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loss {
    /// The ranks.
    pub ranks: Vec<u32>,
    /// Where they ran.
    pub host: String,
    /// Whether it is the host that is lost.
    pub is_host: bool,
    /// All of that in words: `rank 3 on node2 was killed by SIGSEGV`.
    pub message: String,
}

/// Names a handler, for [`Job::remove_handler`](crate::Job::remove_handler).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HandlerId(pub u64);

impl Loss {
    pub(crate) fn of(ending: &Ending) -> Self {
        Self {
            ranks: ending.ranks.iter().map(|rank| rank.0).collect(),
            host: ending.host.clone(),
            is_host: ending.kind == EndingKind::HostLost,
            message: ending.to_string(),
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
