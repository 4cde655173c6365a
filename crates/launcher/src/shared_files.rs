//! The launcher's part in the files that a job's ranks share: their place, and whether they allow another size.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use proto::request::SHARED_FILES;
use proto::text::typed;
use proto::{Error, SHARED_PREFIX, Spec};

use crate::checkpoint_dir::SavedJob;
use crate::stderr::warn;

/// [`Spec::shared_directory`], for as long as the launcher runs.
pub(crate) struct SharedDirectory(PathBuf);

impl SharedDirectory {
    /// Removes those of launchers that were killed. `None` where the job has none, or the snapshots are in no directory.
    pub fn make(spec: &Spec) -> Option<Self> {
        let path = spec.shared_directory()?;
        for entry in fs::read_dir(path.parent()?).ok()?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(SHARED_PREFIX.as_bytes()) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        DirBuilder::new().mode(0o700).create(&path).ok().map(|()| Self(path))
    }
}

impl Drop for SharedDirectory {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// Whether any number of ranks can go on from `found`: its program has saved files that all ranks share.
pub(crate) fn is_resizable(found: &SavedJob) -> bool {
    let point = found.record.point(&found.snapshot);
    let is_shared = |part| found.snapshot.part(part).is_ok_and(|part| part.bytes(SHARED_FILES).is_ok());
    point.spec.saves_itself() && point.exited.is_empty() && point.parts.iter().any(is_shared)
}

/// Refuses to go on from `found` with another number of `ranks` than it has, unless its program allows that, or the
/// user `insists`.
pub(crate) fn require_resizable(found: &SavedJob, ranks: u32, insists: bool) -> Result<(), Error> {
    let (snapshot, point) = (&found.snapshot, found.record.point(&found.snapshot));
    let saved = point.spec.job.placement.size();
    let (why, help) = if ranks == saved {
        return Ok(());
    } else if !point.spec.saves_itself() {
        ("it has memory images", format!("keep the number at {saved}"))
    } else if point.spec.job.programs.len() > 1 {
        ("it has several programs", "leave their numbers as they were".into())
    } else if !point.exited.is_empty() {
        ("some of them had exited", format!("keep the number at {saved}"))
    } else if insists || is_resizable(found) {
        warn(format!(
            "snapshot {} was taken with -n {saved}, and the job goes on with -n {ranks}",
            point.seq
        ));
        return Ok(());
    } else {
        let directory = typed(snapshot.path.parent().unwrap_or(&snapshot.path));
        let help = format!(
            "keep the number at {saved}; if the program can go on from other ranks' files, run \
             `rankrun restart {directory} -n {ranks} --force`"
        );
        ("each has saved files of its own", help)
    };
    Err(Error::launcher(format!("the job's number of ranks cannot change from {saved} to {ranks}: {why}"))
        .help(help))
}
