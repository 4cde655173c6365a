//! What commands ask of a launcher, and what it replies.

use std::path::PathBuf;

use plan::{HostList, RankSet};
use serde::{Deserialize, Serialize};
use wire::{Settings, Thread};

use crate::failure::Failure;

/// Where a job is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    /// Its hosts are coming up.
    Starting,
    /// Its ranks run.
    Running,
    /// A snapshot of them is being taken.
    Saving,
    /// Its launcher is stopped, as by Ctrl-Z.
    Stopped,
    /// Its ranks have ended, or are being ended.
    Ending,
}

/// Where a rank is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RankState {
    /// It has no process yet.
    Starting,
    /// It has one.
    Running,
    /// It exited with status 0.
    Exited,
    /// It ended in another way.
    Failed,
}

/// One rank, as `rankrun ps JOB` shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankStatus {
    /// Its number.
    pub rank: u32,
    /// Where it runs.
    pub host: String,
    /// Its pid, as that host sees it.
    pub pid: Option<u32>,
    /// How it is.
    pub state: RankState,
}

/// Ranks that have the same threads, or the same reason why theirs cannot be read.
pub type StackGroup = (RankSet, Result<Vec<Thread>, String>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    State,
    Ranks,
    /// One that ends the job is answered by the launcher's exit.
    Kill(i32),
    Stacks,
    Settings,
    Checkpoint {
        stop: bool,
    },
    Migrate {
        off: HostList,
        onto: Option<HostList>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Done,
    Refused(String),
    /// It was tried, and this says why it did not work.
    Failed(String),
    /// Another snapshot is in progress, and this one will follow it.
    Queued,
    /// So many bytes of so many are done.
    Progress(u64, u64),
    Saved(Saved),
    Settings(Box<Settings>),
    /// With the number of machines.
    State(JobState, u32),
    Ranks(Vec<RankStatus>),
    Stacks(Vec<StackGroup>),
}

/// A snapshot that is durable.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saved {
    /// Its number.
    pub seq: u64,
    /// Its directory.
    #[serde(with = "wire::path")]
    pub path: PathBuf,
    /// Its size on disk.
    pub bytes: u64,
}

impl Saved {
    pub(super) fn from_reply(reply: Reply) -> Result<Self, Failure> {
        match reply {
            Reply::Saved(saved) => Ok(saved),
            Reply::Refused(why) | Reply::Failed(why) => Err(Failure::launcher(why)),
            _ => Err(Failure::launcher("the job ended before it could be saved")),
        }
    }
}
