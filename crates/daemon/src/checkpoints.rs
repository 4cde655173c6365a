//! The job's checkpoint directory, as this host sees it. It may be another than the launcher's, or missing.

use std::path::Path;

use journal::Journal;
use proto::{Error, Spec};
use snapshot::storage::Directory;

pub(crate) fn directory(spec: &Spec) -> Result<&Path, Error> {
    spec.attempt.checkpoints.as_deref().ok_or_else(Error::unshared_directory)
}

/// Where parts are written and read, if this host shares that.
pub(crate) fn storage(spec: &Spec) -> Result<Directory, Error> {
    directory(spec).map(Directory::at)
}

/// The journal in `directory`, if that is the launcher's, which has this `id`. This may wait for a disk.
pub(crate) fn shared_journal(directory: &Path, id: &Option<String>) -> Option<Journal> {
    let journal = Journal::within(directory);
    (directory.is_dir() && journal.id() == *id).then_some(journal)
}
