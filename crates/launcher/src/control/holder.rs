//! Which job has a checkpoint directory, so that any host that shares the directory can name it.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use proto::{Error, JobSpec};
use serde::{Deserialize, Serialize};
use snapshot::Catalog;
use snapshot::storage::LockState;

use super::mailbox;

const KEY: &str = "rankrun.holder";
const SQUEUE_TIMEOUT: Duration = Duration::from_secs(30);

/// The job whose launcher last took a checkpoint directory.
#[derive(Serialize, Deserialize)]
pub(crate) struct Holder {
    pub id: String,
    name: String,
    /// Where its launcher runs.
    pub host: String,
    #[serde(default)]
    slurm_job: Option<String>,
}

impl Holder {
    /// A job runs as well without this note, so a full disk does not stop it here.
    pub fn announce(job: &JobSpec, directory: &Catalog) {
        let (host, slurm_job) = (crate::locate::this_host(), std::env::var("SLURM_JOB_ID").ok());
        let holder = Self { id: job.id.clone(), name: job.name.clone(), host, slurm_job };
        if mailbox::post(directory, KEY, &holder).is_err() {
            let _ = directory.storage().delete(KEY);
        }
    }

    /// The job that has `directory` now. One on another host may have died unnoticed.
    pub fn of(directory: &Catalog) -> Option<Self> {
        Self::last_of(directory).filter(|_| directory.storage().lock_state() != LockState::Free)
    }

    pub fn last_of(directory: &Catalog) -> Option<Self> {
        mailbox::read(directory, KEY)
    }

    /// Fails if it is silent because Slurm has suspended it. It would wake, and write to its successor's files.
    pub fn require_not_suspended(&self, directory: &Path) -> Result<(), Error> {
        let Some(job) = self.slurm_job.as_ref().filter(|job| crate::batch::is_suspended(job, SQUEUE_TIMEOUT))
        else {
            return Ok(());
        };
        let what =
            format!("{} is in use by another job, which Slurm has suspended: {self}", directory.display());
        Err(Error::launcher(what).help(format!("wait for it to go on, or end it with `scancel {job}`")))
    }

    /// Why no other job can have `directory`.
    pub fn refusal(&self, directory: &Path) -> Error {
        let directory = proto::text::typed(directory);
        Error::launcher(format!("{directory} is in use by another job, which is still running: {self}")).help(format!("save and stop it with `rankrun checkpoint {directory} --term`, end it with `rankrun kill {directory}`, or use another directory"))
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {} ({}), started on {}", self.name, self.id, self.host)
    }
}
