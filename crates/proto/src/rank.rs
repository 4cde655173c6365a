//! What is seen of a rank from outside: its streams, its end and its call stacks.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use plan::Rank;
use serde::{Deserialize, Serialize};

use crate::error::Kind;

/// Stdout or stderr.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Channel {
    /// Descriptor 1.
    Stdout,
    /// Descriptor 2.
    Stderr,
}

/// One rank's stdout or stderr.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stream(pub Rank, pub Channel);

/// The end of a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exit {
    /// Which.
    pub rank: Rank,
    /// How.
    pub ending: Ending,
    /// Whether it was still well at its host's census, so that it cannot have caused the first failure.
    pub late: bool,
    /// Whether it had begun to use MPI and not finalized.
    pub unfinalized: bool,
    /// The end of its stderr.
    pub last_words: Bytes,
}

/// How a rank ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// It exited with this status.
    Status(u8),
    /// This signal killed it.
    Signal(i32),
    /// SIGKILL killed it, and the kernel has killed a process for memory since the job began.
    OutOfMemory,
    /// It asked to end the job with this code and these words. It may still run.
    Abort(i32, String),
}

impl Ending {
    /// The kind of failure that it is for the job.
    pub fn kind(&self) -> Kind {
        match *self {
            Self::Status(0) => Kind::Unfinalized,
            Self::Status(status) => Kind::Exit(status),
            Self::Signal(signal) => Kind::Signal(signal),
            Self::OutOfMemory => Kind::Signal(libc::SIGKILL),
            // A status has eight bits, and a failure must not turn into success for that.
            Self::Abort(code, _) => Kind::Exit((code as u8).max(u8::from(code != 0))),
        }
    }
}

/// What the rank did, to follow its name.
impl fmt::Display for Ending {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(out, "exited with status {status}"),
            Self::Signal(signal) => write!(out, "was killed by {}", sys::signal::name(*signal)),
            Self::OutOfMemory => write!(out, "was killed by the kernel, which ran out of memory"),
            Self::Abort(code, words) if words.is_empty() || words == "N/A" => {
                write!(out, "aborted the job with code {code}")
            }
            Self::Abort(code, words) => write!(out, "aborted the job with code {code}: {words}"),
        }
    }
}

/// What a rank and its children have used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Since it was started or restored.
    pub cpu: Duration,
    /// What their processes have in RAM now. Memory that they share counts for each.
    pub memory: u64,
    /// The most that one of their processes has had, or that they were seen to have together.
    pub peak_memory: u64,
    /// The process that runs the program, below any shell or other wrapper, unless it has ended.
    pub program: Option<u32>,
}

/// The call stack of one thread of a rank, or of a process below it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Thread {
    /// The name of its process.
    pub process: String,
    /// Its functions, innermost first.
    pub frames: Vec<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_abort_code_that_is_a_multiple_of_256_still_fails() {
        let statuses = [0, 7, 256, -1].map(|code| Ending::Abort(code, String::new()).kind().status());
        assert_eq!(statuses, [0, 7, 1, 255]);
    }
}
