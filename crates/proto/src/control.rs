//! What commands ask of a running job's launcher, and what it responds.

use std::path::PathBuf;

use plan::{HostList, RankSet};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::rank::{Thread, Usage};
use crate::settings::Settings;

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
    /// What it has used, unless it has yet to start or its host is slow to say.
    pub usage: Option<Usage>,
}

/// One step of a script, as `rankrun ps JOB` shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepStatus {
    /// Tells it from all other jobs.
    pub id: String,
    /// What people call it.
    pub name: String,
    /// How it is.
    pub state: StepState,
    /// How many ranks it has.
    pub ranks: u32,
    /// The names of its hosts, once it has any.
    pub hosts: Option<String>,
}

/// Where a step is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StepState {
    /// Too few slots are free.
    Waiting,
    /// It has its slots.
    Running,
}

/// Ranks that have the same threads, or the same reason why theirs cannot be read.
pub type StackGroup = (RankSet, Result<Vec<Thread>, String>);

/// From a command. Each names the last [`Response`] that it gets, unless it is refused or fails.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControlRequest {
    /// Gets [`Response::State`].
    State,
    /// Gets [`Response::Ranks`].
    Ranks,
    /// Gets [`Response::Stacks`].
    Stacks,
    /// Gets [`Response::Steps`], or [`Response::Done`] from a job that is no script.
    Steps,
    /// Gets [`Response::Settings`].
    Settings,
    /// Gets [`Response::Way`] to the machine of this rank.
    Way(u32),
    /// Send this signal. Gets [`Response::Done`], but for a signal that ends the job: the launcher's exit answers that.
    Kill(i32),
    /// Gets [`Response::Saved`].
    Checkpoint {
        /// Whether the job then ends.
        stop: bool,
    },
    /// Gets [`Response::Done`] once the ranks run again.
    Migrate {
        /// The machines to leave.
        off: HostList,
        /// Where to go, in place of the job's spares and other machines.
        onto: Option<HostList>,
    },
}

/// From the launcher.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Response {
    /// It is done, and there is nothing to tell.
    Done,
    /// It was not tried.
    Refused(Error),
    /// It was tried, and did not work.
    Failed(Error),
    /// Another snapshot is in progress, and the one that was asked for will follow it.
    Queued,
    /// So many bytes of so many are done.
    Progress(u64, u64),
    /// The snapshot is durable.
    Saved(Saved),
    /// How the job's hosts are reached.
    Settings(Box<Settings>),
    /// The command that runs another there with a terminal.
    Way(Way),
    /// With the number of machines.
    State(JobState, u32),
    /// Every rank, in order.
    Ranks(Vec<RankStatus>),
    /// Every running rank's threads.
    Stacks(Vec<StackGroup>),
    /// The steps that run or wait.
    Steps(Vec<StepStatus>),
}

/// How to get from the launcher's machine to a rank's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    /// They are one.
    Here,
    /// Through this remote shell, or else ssh, to this `user@host`.
    Shell(Option<Vec<String>>, String),
    /// By a step on this node of the Slurm job with this id.
    Slurm(String, String),
    /// The machine has joined the job by itself, or is known only to the script whose step this is.
    Unknown,
}

/// A snapshot that is durable.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saved {
    /// Its number.
    pub seq: u64,
    /// Where it is.
    #[serde(with = "crate::path")]
    pub path: PathBuf,
    /// Its size there.
    pub bytes: u64,
}
