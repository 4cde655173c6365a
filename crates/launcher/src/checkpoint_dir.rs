//! A job's checkpoint directory, held by its launcher: whose it is, and where to go on from.

use std::ops::Deref;
use std::time::{Duration, Instant};

use journal::Journal;
use proto::text::period;
use proto::{CheckpointMode, CommandLine, Error, JobSpec};
use snapshot::{LEASE_TIME, Lock, LockWatch, RENEWAL_INTERVAL, Snapshot, Verify};

use crate::console;
use crate::control::Holder;
use crate::location::Location;
use crate::saved::Record;
use crate::stderr::warn;

/// The key of the object that says which job the directory is for.
const COMMAND: &str = "rankrun.command";
/// The key of the object that says which task of a Slurm array it is for, if any.
const ARRAY_TASK: &str = "rankrun.array-task";
/// The most that is read of those.
const MAX_NOTE: u64 = 64 << 20;
/// A launcher that has just been killed, or a `rankrun checkpoint`, may hold the lock for a moment.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

/// A snapshot to go on from, and the launcher's record in it.
#[derive(Debug)]
pub(crate) struct SavedJob {
    pub snapshot: Snapshot,
    pub record: Record,
}

impl SavedJob {
    pub fn of(snapshot: Snapshot) -> Result<Self, Error> {
        Ok(Self { record: Record::read(&snapshot)?, snapshot })
    }
}

#[derive(Debug)]
pub(crate) struct CheckpointDir(Lock, Location);

impl Deref for CheckpointDir {
    type Target = Lock;

    fn deref(&self) -> &Lock {
        &self.0
    }
}

impl CheckpointDir {
    /// If another host has it, waits for that host's next sign of life, or else for its lease to expire. A dry run
    /// ends no lease.
    pub fn take(catalog: &Location, is_dry_run: bool) -> Result<Self, Error> {
        let (mut watch, deadline, mut has_warned) =
            (LockWatch::new(&**catalog.storage()), Instant::now() + LOCK_TIMEOUT, false);
        let require_not_suspended =
            || Holder::last_of(catalog).map_or(Ok(()), |holder| holder.require_not_suspended(catalog.path()));
        loop {
            let busy = match Lock::take(catalog) {
                Err(busy @ snapshot::Error::Busy { .. }) => busy,
                outcome => return Self(outcome?, catalog.clone()).fetch(),
            };
            match watch.is_held(Instant::now()) {
                Some(true) if Instant::now() > deadline => {
                    return Err(Holder::last_of(catalog).map_or(busy.into(), |it| it.refusal(catalog.path())));
                }
                Some(false) if is_dry_run && watch.silence() >= LEASE_TIME => {
                    let what =
                        format!("{} is locked by a job that gives no sign of life", catalog.path().display());
                    return Err(Error::launcher(what).help("a restart without --dry-run takes the lock over"));
                }
                Some(false) if watch.silence() >= LEASE_TIME => {
                    require_not_suspended()?;
                    watch.end_expired_lease()?;
                }
                None if watch.silence() > RENEWAL_INTERVAL * 2
                    && !std::mem::replace(&mut has_warned, true) =>
                {
                    require_not_suspended()?;
                    let holder =
                        Holder::last_of(catalog).map_or("a job on another host".into(), |it| it.to_string());
                    let (path, limit) = (catalog.path().display(), period(LEASE_TIME));
                    warn(format!(
                        "{path} is locked by {holder}, which gives no sign of life; after {limit} it counts as dead"
                    ));
                }
                _ => {}
            }
            std::thread::sleep(LOCK_TIMEOUT / 10);
        }
    }

    fn fetch(self) -> Result<Self, Error> {
        self.journal().fetch().map_err(|error| Error::of_journal("cannot read the journal", error))?;
        console::fetch_streams(self.1.workspace())?;
        Ok(self)
    }

    pub fn location(&self) -> &Location {
        &self.1
    }

    pub fn journal(&self) -> Journal {
        Journal::of(self.1.workspace())
    }

    /// The newest good snapshot, below `before` if that is given. `pass_over` hears of the damaged ones above it.
    pub fn newest(
        &self,
        before: Option<u64>,
        mut pass_over: impl FnMut(u64, Error),
    ) -> Result<Option<SavedJob>, Error> {
        let newest = self.newest_good(before, Verify::Metadata)?;
        for (seq, error) in newest.skipped {
            if !matches!(error, snapshot::Error::Incomplete { .. }) {
                pass_over(seq, error.into());
            }
        }
        newest.good.map(SavedJob::of).transpose()
    }

    /// Makes the directory that of a job which starts afresh.
    pub fn dedicate(&self, job: &JobSpec) -> Result<(), Error> {
        self.storage().put(COMMAND, &wire::encode(&CommandLine::of(job)))?;
        if array_task(job).is_some() || self.storage().has(ARRAY_TASK) {
            self.storage().put(ARRAY_TASK, array_task(job).unwrap_or_default().as_bytes())?;
        }
        Ok(self.set_finished(false)?)
    }

    /// Refuses a job other than the `saved` one, or else the one that the directory was dedicated to.
    pub fn require_same(&self, job: &JobSpec, saved: Option<&JobSpec>) -> Result<(), Error> {
        self.require_same_task(job, saved)?;
        let noted = || wire::decode(&self.note(COMMAND)?).ok();
        let given = CommandLine::of(job);
        // Its snapshot says whether such a job's size may change.
        let line_of = |saved: &JobSpec| match (saved.mode, saved.programs.len()) {
            (Some(CheckpointMode::App), 1) if !self.is_finished() => CommandLine::of(saved).sized_as(&given),
            _ => CommandLine::of(saved),
        };
        saved.map(line_of).or_else(noted).and_then(|saved| saved.contrast(&given)).map_or(
            Ok(()),
            |contrast| {
                let error = Error::launcher(format!("{} is for another command line", self.path().display()));
                Err(error.detail(contrast).help("give the saved one, or another --checkpoint-dir"))
            },
        )
    }

    fn note(&self, key: &str) -> Option<Vec<u8>> {
        self.storage().get(key, MAX_NOTE).ok()?
    }

    /// The tasks of a Slurm array share a command line, and each would take another's work for its own.
    fn require_same_task(&self, job: &JobSpec, saved: Option<&JobSpec>) -> Result<(), Error> {
        let noted = || String::from_utf8(self.note(ARRAY_TASK)?).ok().filter(|task| !task.is_empty());
        let has_job = saved.is_some() || self.storage().has(COMMAND);
        match (saved.map_or_else(noted, array_task), array_task(job)) {
            (owner, Some(given)) if has_job && owner.as_ref() != Some(&given) => {
                let owner = owner.map_or("a job outside any".into(), |task| format!("task {task} of a"));
                let what =
                    format!("{} is for {owner} Slurm array, and this is task {given}", self.path().display());
                Err(Error::launcher(what).help(
                    "put $SLURM_ARRAY_TASK_ID in the directory's name, or unset it if the tasks take turns at one job",
                ))
            }
            _ => Ok(()),
        }
    }
}

fn array_task(job: &JobSpec) -> Option<String> {
    let (_, task) = job.environment.iter().find(|(name, _)| name == "SLURM_ARRAY_TASK_ID")?;
    Some(task.to_string_lossy().into_owned())
}
