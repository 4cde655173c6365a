//! Which job has a checkpoint directory, so that any host that shares the directory can name it.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use snapshot::Catalog;
use wire::Spec;

use super::mailbox;
use crate::failure::Failure;

const FILE: &str = "rankrun.holder";

/// The job whose launcher last took a checkpoint directory.
#[derive(Serialize, Deserialize)]
pub(crate) struct Holder {
    pub id: String,
    name: String,
    /// Where its launcher runs.
    pub host: String,
}

impl Holder {
    /// A job runs as well without this note, so a full disk does not stop it here.
    pub fn announce(spec: &Spec, directory: &Path) {
        let holder = Self { id: spec.id.clone(), name: spec.name.clone(), host: crate::this_host() };
        if mailbox::post(&directory.join(FILE), &holder).is_err() {
            let _ = std::fs::remove_file(directory.join(FILE));
        }
    }

    /// The job that has `directory` now.
    pub fn of(directory: &Catalog) -> Option<Self> {
        mailbox::read(&directory.path().join(FILE)).filter(|_| mailbox::is_in_use(directory))
    }

    /// Why no other job can have `directory`.
    pub fn refusal(&self, directory: &Path) -> Failure {
        Failure::launcher(format!(
            "{0} is in use by another job, which is still running: {self}\n  \
             help: save and stop it with `rankrun checkpoint {0} --term`, end it with `rankrun kill {0}`, or use another directory",
            directory.display()
        ))
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {} ({}), started on {}", self.name, self.id, self.host)
    }
}
