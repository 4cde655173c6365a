//! The job's checkpoint directory, as this host sees it. It may be another than the launcher's, or missing.

use std::io;
use std::path::Path;

use journal::Journal;
use proto::{Bootstrap, Error, Spec};
use snapshot::storage::Directory;
use snapshot::{RENEWAL_INTERVAL, SharedStorage};
use wire::DaemonId;

pub(crate) fn directory(spec: &Spec) -> Result<&Path, Error> {
    spec.attempt.checkpoints.as_deref().ok_or_else(Error::unshared_directory)
}

/// Where parts are written and read, if this host shares that.
pub(crate) fn storage(spec: &Spec) -> Result<SharedStorage, Error> {
    Ok(std::sync::Arc::new(Directory::at(directory(spec)?)))
}

/// The journal in `directory`, if that is the launcher's, which has this `id`. This may wait for a disk.
pub(crate) fn shared_journal(directory: &Path, id: &Option<String>) -> Option<Journal> {
    let journal = Journal::within(directory);
    (directory.is_dir() && journal.id() == *id).then_some(journal)
}

/// Renews the launcher's lease from a thread, until it is lost. The root daemon does so, since it runs on while its
/// launcher is stopped.
pub(crate) fn keep_lease(
    Bootstrap { spec, identity, .. }: &Bootstrap,
    on_loss: impl FnOnce(Error) + Send + 'static,
) -> io::Result<()> {
    let lease = spec.attempt.lease.filter(|_| identity.daemon == DaemonId::ROOT);
    let Some((storage, lease)) = storage(spec).ok().zip(lease) else { return Ok(()) };
    let keep = move || {
        while storage.renew_lease(lease) {
            std::thread::sleep(RENEWAL_INTERVAL);
        }
        on_loss(snapshot::Error::LockLost { path: storage.name("") }.into());
    };
    sys::signal::spawn_with_signals_blocked("lease", keep).map(drop)
}
