//! Marks beside the manifests that say how each snapshot stands to the job's files.

use std::path::Path;

use crate::error::Error;
use crate::lock::{remove_if_present, touch};
use crate::{Lock, Snapshot, seal};

/// The job has never run beyond this snapshot.
const FINAL: &str = "final";
/// The job has gone back to an earlier one.
const SUPERSEDED: &str = "superseded";

pub(crate) fn is_superseded(snapshot: &Path) -> bool {
    snapshot.join(SUPERSEDED).exists()
}

impl Snapshot {
    /// Whether the job has stopped here, and never run on.
    pub fn is_final(&self) -> bool {
        self.path.join(FINAL).exists()
    }

    /// Whether the job has gone back to an earlier one.
    pub fn is_superseded(&self) -> bool {
        is_superseded(&self.path)
    }

    /// Notes that the job has stopped here.
    pub fn mark_final(&self) -> Result<(), Error> {
        touch(&self.path.join(FINAL)).map(drop)
    }
}

impl Lock {
    /// Makes snapshot `seq` the job's newest, and the job unfinished. The later ones no longer fit its files.
    pub fn go_on_from(&self, seq: u64) -> Result<(), Error> {
        for later in self.numbers()?.into_iter().filter(|&later| later >= seq) {
            let path = self.path_of(later);
            remove_if_present(&path.join(FINAL))?;
            if later == seq {
                remove_if_present(&path.join(SUPERSEDED))?;
            } else {
                touch(&path.join(SUPERSEDED))?;
            }
            seal::sync_directory(&path)?;
        }
        if self.is_finished() {
            self.set_finished(false)?;
        }
        Ok(())
    }
}
