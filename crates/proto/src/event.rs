//! What happens to a job, as the coordinator tells it, and the words for the user.

use std::path::PathBuf;
use std::time::Duration;

use plan::{Rank, RankSet};

use crate::control::JobState;
use crate::error::Error;
use crate::options::Cost;
use crate::rank::{Ending, Usage};
use crate::request::Cut;
use crate::text::{self, list, period, point};

/// Work that may take long enough for a progress bar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Counted in hosts.
    StartingHosts,
    /// Counted in bytes, as are the rest.
    Shipping,
    /// Writing a snapshot.
    Saving,
    /// Reading a snapshot, or taking files back.
    Restoring,
}

/// Something that has happened to a job.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "`Event::message` shows what each field means")]
pub enum Event {
    /// `rankrun ps` now shows this.
    StateChanged(JobState),
    /// The activity has come so far.
    Progress { activity: Activity, done: u64, total: u64 },
    /// The activity is over.
    ProgressEnded,
    /// Something is amiss, and the job goes on.
    Warning(Error),

    /// MPI uses this network, through the libfabric layer.
    Network(String),
    /// A host has missed heartbeats.
    HostSilent { host: String, silence: Duration, limit: Duration },
    /// A silent host is back.
    HostHeard { host: String },
    /// A host is lost. Unless the job `goes_on` without its ranks, the user hears of that as the attempt's failure.
    HostLost { host: String, ranks: RankSet, why: String, goes_on: bool },
    /// Likewise, a rank has failed.
    RankFailed { rank: Rank, host: String, ending: Ending, goes_on: bool },
    /// Likewise, the job makes no progress.
    Hung { hang: Hang, goes_on: bool },
    /// An attempt is about to end, and its ranks have used this.
    Used(Vec<(Rank, Usage)>),
    /// Ranks have waited long in a fence for the `missing`.
    FenceStalled { job: String, waited: Duration, missing: RankSet, hosts: String },
    /// The ranks are slow to end after Ctrl-C. Only a person at a terminal is told.
    GracePeriod(Duration),
    /// Processes have outlived SIGKILL.
    Unkillable { host: String, pids: Vec<u32> },
    /// The launcher waits no longer for these hosts.
    ShutdownUnconfirmed { hosts: String },

    /// The job is being saved, since its allocation has only so long left.
    AllocationEnding(Duration),
    /// A snapshot is durable.
    Snapshot { seq: u64, cost: Cost, bytes: u64, new_bytes: u64 },
    /// A snapshot was not taken. `is_news` is false if a command has been told, or the user has heard it before.
    SnapshotFailed { error: Error, is_news: bool },
    /// A snapshot holds this connection to something outside the job.
    OutsideConnection(String),
    /// The journal lacks a change, so a snapshot is taken after `wait`.
    ChangeUnrecorded { why: String, wait: Duration },

    /// A snapshot cannot be used.
    SnapshotPassedOver { seq: u64, damage: Error },
    /// This earlier snapshot is tried instead.
    FallingBack { seq: u64 },
    /// The job starts again from this snapshot, on these machines, as it was asked to.
    Moving { snapshot: u64, machines: String },
    /// The job starts again on the machines that it was to leave.
    MoveFailed(Error),
    /// The job has failed, and starts again.
    Recovering(Recovery),
    /// The job starts again on more or fewer hosts than it had, and with so many `ranks` where it `had` others.
    Resized { ranks: u32, had: u32, hosts: String },
    /// Files were taken back to `snapshot`. There are `unlisted` more.
    FilesUndone { snapshot: u64, files: Vec<PathBuf>, unlisted: usize, kept_in: Vec<PathBuf> },
    /// The user has forced a restart although the files cannot be taken back.
    FilesNotUndone { snapshot: u64, why: String },
    /// Files that the job has open differ in a way that cannot be undone.
    FilesChanged(Vec<PathBuf>),
    /// Files were cut back, for want of a journal.
    FilesCutBack(Vec<Cut>),
}

/// A job that makes no progress.
#[derive(Clone, Debug, PartialEq)]
pub struct Hang {
    /// The ranks that the others wait for.
    pub ranks: RankSet,
    /// Their hosts.
    pub hosts: String,
    /// Where they and the others are, for the user.
    pub report: Error,
}

/// How a job starts again after a failure.
#[derive(Clone, Debug, PartialEq)]
pub struct Recovery {
    /// What ended the last attempt.
    pub failure: Error,
    /// Whether that came no later than the failure before, so that the job goes further back.
    pub is_repeat: bool,
    /// Where it goes back to; 0 is its start.
    pub snapshot: u64,
    /// Where it runs.
    pub machines: String,
    /// How much running time is lost, if the ranks ran at all.
    pub lost: Option<Duration>,
    /// Which restart this is, of how many. Replacing a machine that does not come up uses none.
    pub restart: Option<(u32, u32)>,
}

impl Event {
    /// What the user is told, if anything.
    pub fn message(&self) -> Option<String> {
        Some(match self {
            Self::StateChanged(_)
            | Self::Progress { .. }
            | Self::ProgressEnded
            | Self::Snapshot { .. }
            | Self::Used(_)
            | Self::Moving { .. }
            | Self::HostLost { goes_on: false, .. }
            | Self::RankFailed { goes_on: false, .. }
            | Self::Hung { goes_on: false, .. } => return None,
            Self::Hung { hang, .. } => hang.report.to_string(),
            Self::Warning(error) => error.to_string(),

            Self::Network(network) => format!("MPI uses {network}, through rankrun's libfabric layer"),
            Self::HostSilent { host, silence, limit } => {
                format!(
                    "{host} has been silent for {}; it counts as lost after {}",
                    period(*silence),
                    period(*limit)
                )
            }
            Self::HostHeard { host } => format!("{host} is heard again"),
            Self::HostLost { host, ranks, why, .. } => {
                format!("lost {host} with {}: {why}; any others go on", text::ranks(ranks))
            }
            Self::RankFailed { rank, host, ending, .. } => {
                format!("rank {rank} on {host} {ending}; the others go on")
            }
            Self::FenceStalled { job, waited, missing, hosts } => {
                let (waited, missing) = (period(*waited), text::ranks(missing));
                let what = format!(
                    "ranks have waited {waited} in MPI's start-up or shutdown (a fence) for {missing}"
                );
                Error::launcher(what)
                    .on(hosts)
                    .help(format!("`rankrun stacks {job}` shows what each is doing"))
                    .to_string()
            }
            Self::GracePeriod(grace) => {
                format!("the ranks have {} to end; Ctrl-C kills them at once", period(*grace))
            }
            Self::Unkillable { host, pids } => {
                let pids = Vec::from_iter(pids.iter().take(16).map(u32::to_string));
                format!("cannot kill processes on {host}: pid {}", pids.join(", "))
            }
            Self::ShutdownUnconfirmed { hosts } => {
                format!(
                    "not waiting for {hosts} to confirm the shutdown; a daemon kills its ranks when its link closes"
                )
            }

            Self::AllocationEnding(left) => {
                format!("the allocation ends in {}, so the job is being saved", period(*left))
            }
            Self::SnapshotFailed { error, is_news } => {
                is_news.then(|| error.clone().during("no snapshot was taken"))?.to_string()
            }
            Self::OutsideConnection(connection) => {
                format!(
                    "the connection of {connection} leaves the job; it stays open now, and a restart resets it"
                )
            }
            Self::ChangeUnrecorded { why, wait } => {
                let when = if wait.is_zero() { "now".into() } else { format!("in {}", period(*wait)) };
                let sequel = format!(
                    "the job runs on, but cannot go back to before this moment, so a snapshot is taken {when}"
                );
                Error::launcher("cannot record a change to the job's files")
                    .because(why)
                    .detail(sequel)
                    .to_string()
            }

            Self::SnapshotPassedOver { seq, damage } => {
                format!("passing over snapshot {seq}: {}", damage.headline())
            }
            Self::FallingBack { seq } => format!("going on from snapshot {seq}"),
            Self::MoveFailed(error) => format!("the move failed, so the job goes on where it was: {error}"),
            Self::Recovering(Recovery { failure, is_repeat, snapshot, machines, lost, restart }) => {
                let again = if *is_repeat { ", and no later than last time" } else { "" };
                let lost = lost.map(|lost| format!(", {} of work lost", period(lost))).unwrap_or_default();
                let count =
                    restart.map(|(count, most)| format!(" (restart {count} of {most})")).unwrap_or_default();
                let (what, point) = (failure.headline(), point(*snapshot));
                format!("{what}{again}; going back to {point} on {machines:.400}{lost}{count}")
            }
            Self::Resized { ranks, had, hosts } => {
                format!("the job's size goes from {had} to {ranks}, on {hosts:.400}")
            }
            Self::FilesUndone { snapshot, files, unlisted, kept_in } => {
                let kept = match &kept_in[..] {
                    [] => String::new(),
                    [only] => format!(", and what they held is kept in {}", only.display()),
                    [first, ..] => {
                        format!(", and what they held is kept in {} and its like", first.display())
                    }
                };
                let files = list(files.iter().map(|file| file.display()), *unlisted);
                format!("these files are taken back to {}{kept}:{files}", point(*snapshot))
            }
            Self::FilesNotUndone { snapshot, why } => {
                format!(
                    "the job's files are not taken back to {}, so its results may be wrong: {why}",
                    point(*snapshot)
                )
            }
            Self::FilesChanged(files) => {
                let files = list(files.iter().map(|file| file.display()), 0);
                format!(
                    "these files may have been changed in place since the snapshot, which cannot be undone:{files}"
                )
            }
            Self::FilesCutBack(cuts) => {
                let describe = |Cut { file, bytes, kept_as }: &Cut| {
                    format!("{}, whose last {bytes} bytes are kept as {}", file.display(), kept_as.display())
                };
                format!(
                    "these files are cut back to their length at the snapshot:{}",
                    list(cuts.iter().map(describe), 0)
                )
            }
        })
    }
}
