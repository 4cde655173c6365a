//! A job as its launcher has it: the [`Spec`] that daemons get, and the options that only the launcher acts on.

use std::path::PathBuf;
use std::time::Duration;

use plan::Host;

use crate::spec::Spec;

/// A job with every rank placed.
#[derive(Clone, Debug)]
pub struct Plan {
    /// What the daemons are told.
    pub spec: Spec,
    /// How long it may take.
    pub limits: Limits,
    /// When it is saved, and what happens when it fails.
    pub policy: CheckpointPolicy,
    /// How its output is shown.
    pub presentation: Presentation,
    /// The scripts that it began with, if it has snapshots.
    pub scripts: Vec<Script>,
}

/// A job's bounds in time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// How long the whole job may take.
    pub timeout: Option<Duration>,
    /// From SIGTERM to SIGKILL.
    pub grace: Duration,
    /// For how long it may make no progress.
    pub hang_timeout: Option<Duration>,
}

/// When a job is saved, and what happens when it fails.
#[derive(Clone, Debug, Default)]
pub struct CheckpointPolicy {
    /// Where its snapshots go, as the user named it. Without this it has none.
    pub directory: Option<PathBuf>,
    /// Whether it goes on from the newest snapshot there.
    pub resume: bool,
    /// How long ranks may take to reach a safe point, and then to run their hooks, if the user said.
    pub timeout: Option<Duration>,
    /// How often it is saved unasked.
    pub every: Option<Period>,
    /// A signal that asks for a snapshot.
    pub signal: Option<i32>,
    /// How long before the end of a Slurm allocation the job is saved and stopped, if the user said.
    pub margin: Option<Duration>,
    /// How many snapshots stay.
    pub keep: usize,
    /// Whether they are compressed.
    pub compress: bool,
    /// How often the job goes back to its newest snapshot, or its start, by itself.
    pub max_restarts: u32,
    /// Machines that take the place of lost ones.
    pub spares: Vec<Host>,
    /// Files and directories that keep what the job did to them, by their real paths.
    pub no_rollback: Vec<PathBuf>,
    /// Whether files go back although others have changed them too.
    pub overwrites: bool,
}

/// The running time between snapshots.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Period {
    /// This long.
    Fixed(Duration),
    /// So long that snapshots cost the job this share of its time, which is above 0 and below 1.
    Share(f64),
}

/// What a snapshot has cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// For how long the ranks stood still, or ran their hooks.
    pub pause: Duration,
    /// For how long the work in the background kept CPUs from ranks, on the host where that was longest.
    pub interference: Duration,
    /// From its beginning until it was about to be committed.
    pub duration: Duration,
}

impl CheckpointPolicy {
    /// Whether `signal` stops the job through no wish of a person's, so that the job is saved first if it can be.
    pub fn saves_and_stops(&self, signal: i32) -> bool {
        signal == libc::SIGTERM || signal == libc::SIGHUP && self.signal != Some(signal)
    }
}

/// How the launcher shows a job's output.
#[derive(Clone, Debug, Default)]
pub struct Presentation {
    /// What each line starts with. `%r` stands for its rank, `%h` for its host and `%s` for `stdout` or `stderr`.
    pub label: Option<String>,
    /// What goes where, in place of `label` and `output`, for a job that was started as `torchrun` would.
    pub logs: Option<Logs>,
    /// A directory that takes the output, in a file for each rank and stream.
    pub output: Option<PathBuf>,
    /// What the files in that directory are called, if not `rank-N.stdout` and `rank-N.stderr`.
    pub file_names: Option<FileNames>,
    /// A format of `strftime`, for the time that stands before each label.
    pub timestamp: Option<String>,
    /// For stdout and stderr: a line that goes both ways is copied to one more file if it has any of these words.
    pub filters: [Vec<String>; 2],
    /// Whether the launcher says at the end what the job has used.
    pub has_summary: bool,
}

/// The names that another launcher gives the files of the ranks' output.
#[derive(Clone, Debug)]
pub struct FileNames {
    /// For stdout and stderr, unless that has no file. They are filled in as a label is, and `%R` stands for the rank
    /// with as many digits as the job's size has.
    pub patterns: [Option<String>; 2],
    /// Whether what goes to a file is shown too.
    pub is_shown: bool,
}

/// Where `torchrun` sends each worker's stdout and stderr.
#[derive(Clone, Debug, Default)]
pub struct Logs {
    /// Starts the label of a line that goes both ways.
    pub role: String,
    /// By local rank, the streams that go to a file alone: 1 for stdout, 2 for stderr, 3 for both.
    pub redirects: Vec<u8>,
    /// Likewise, those that go to a file and are shown too.
    pub tee: Vec<u8>,
    /// The only local ranks whose output is shown, if not all.
    pub shown: Option<Vec<u32>>,
}

/// A script on the job's command line, as it was at the start.
#[derive(Clone, Debug)]
pub struct Script {
    /// Where it is.
    pub path: PathBuf,
    /// The BLAKE3 of its contents.
    pub hash: [u8; 32],
}
