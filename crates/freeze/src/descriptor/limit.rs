//! The limit on open files, since a capture or restore holds every process's descriptors at once.

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::error::{Error, Result};

/// Lifts the soft limit until it is dropped.
pub struct RaisedLimit(Rlimit);

impl RaisedLimit {
    pub fn new() -> Self {
        Self(sys::process::raise_file_limit())
    }
}

impl Drop for RaisedLimit {
    fn drop(&mut self) {
        let _ = setrlimit(Resource::Nofile, self.0);
    }
}

/// Refuses a job whose `count` files a restore could not hold all at once, under this host's limit.
pub fn require_room(count: usize) -> Result<()> {
    /// For the caller's own, and those that a restore has open for a moment.
    const RESERVE: u64 = 64;
    match rustix::process::getrlimit(Resource::Nofile).maximum {
        Some(limit) if count as u64 + RESERVE > limit => Err(Error::refused(
            "the job",
            format_args!(
                "a restart would need {} open files, and the limit is {limit}",
                count as u64 + RESERVE
            ),
            "raise the hard limit, which `ulimit -Hn` shows",
        )),
        _ => Ok(()),
    }
}
