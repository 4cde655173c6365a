//! The job's checkpoint directory, as this host sees it. It may be another than the launcher's, or missing.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use journal::Journal;
use proto::{Error, Spec};
use s3::Bucket;
use snapshot::storage::{Directory, is_url};
use snapshot::{SharedStorage, Workspace};

pub(crate) fn directory(spec: &Spec) -> Result<&Path, Error> {
    spec.attempt.checkpoints.as_deref().ok_or_else(Error::unshared_directory)
}

/// Where parts are written and read, if this host shares that.
pub(crate) fn storage(spec: &Spec) -> Result<SharedStorage, Error> {
    Ok(match &spec.attempt.object_store {
        Some(store) => Arc::new(Bucket::at(directory(spec)?, &store.variables)?),
        None => Arc::new(Directory::at(directory(spec)?)),
    })
}

/// Fails if the job has an object store that this host cannot use.
pub(crate) fn check(spec: &Spec) -> Result<(), Error> {
    let Some(store) = &spec.attempt.object_store else { return Ok(()) };
    Ok(Bucket::open(directory(spec)?, &store.variables).map(drop)?)
}

/// The journal, for the root to write.
pub(crate) fn own_journal(spec: &Spec) -> Result<Journal, Error> {
    Ok(match spec.attempt.object_store.as_ref().and_then(|store| store.mirror.as_ref()) {
        Some(mirror) => Journal::of(&Workspace::mirrored(mirror, storage(spec)?)),
        None => Journal::within(directory(spec)?),
    })
}

/// A launcher has a lock on its mirror, and removes that itself unless it is killed.
pub(crate) fn remove_if_orphaned(mirror: &Path) {
    if File::open(mirror).is_ok_and(|directory| directory.try_lock().is_ok()) {
        let _ = fs::remove_dir_all(mirror);
    }
}

/// The journal in `directory`, if that is the launcher's, which has this `id`. This may wait for a disk.
pub(crate) fn shared_journal(directory: &Path, id: &Option<String>) -> Option<Journal> {
    let journal = Journal::within(directory);
    (!is_url(directory) && directory.is_dir() && journal.id() == *id).then_some(journal)
}
