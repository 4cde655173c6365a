//! Opens the place that the user has named for a job's snapshots: a directory, or a prefix in an object store.

use std::fs::{File, Permissions};
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use proto::{AttemptSpec, Error, ObjectStore, Variables};
use s3::Bucket;
use snapshot::storage::{Directory, is_url};
use snapshot::{Catalog, Workspace};
use tempfile::TempDir;

/// Clones share the mirror, which goes with the last of them.
#[derive(Clone, Debug)]
pub(crate) struct Location {
    catalog: Catalog,
    workspace: Workspace,
    /// For an object store: what other hosts need to reach it, and the directory of the workspace.
    store: Option<Arc<(Variables, Mirror)>>,
}

/// A private directory, with a lock that tells the root daemon that its launcher is alive.
#[derive(Debug)]
struct Mirror {
    directory: TempDir,
    _lock: File,
}

/// Whether `path` may be one.
pub fn is_location(path: &Path) -> bool {
    is_url(path) || path.is_dir()
}

impl Location {
    /// One that exists.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if !is_url(path) {
            let catalog = Catalog::open(path)?;
            return Ok(Self { workspace: Workspace::at(catalog.path()), catalog, store: None });
        }
        let bucket = Bucket::open(path, &[])?;
        let mirror = Mirror::new()
            .map_err(|error| Error::cannot("make a temporary directory")(error).help("set TMPDIR"))?;
        let (variables, catalog) = (bucket.variables(), Catalog::new(bucket));
        let workspace = Workspace::mirrored(mirror.directory.path(), catalog.storage().clone());
        Ok(Self { catalog, workspace, store: Some(Arc::new((variables, mirror))) })
    }

    /// Makes a directory that is missing.
    pub fn create(path: &Path) -> Result<Self, Error> {
        if !is_url(path) {
            Directory::create(path)?;
        }
        Self::open(path)
    }

    /// Like [`Self::open`], but `path` may also name one snapshot, whose number is then returned too.
    pub fn open_around(path: &Path) -> Result<(Self, Option<u64>), Error> {
        let named = Self::open(path)?;
        match named.enclosing()? {
            Some((path, seq)) => Ok((Self::open(path)?, Some(seq))),
            None => Ok((named, None)),
        }
    }

    pub fn workspace(&self) -> &Workspace {
        &self.workspace
    }

    /// Tells the daemons where it is.
    pub fn describe_in(&self, attempt: &mut AttemptSpec) {
        attempt.checkpoints = Some(self.path().to_owned());
        attempt.object_store = self.store.as_deref().map(|(variables, mirror)| ObjectStore {
            variables: variables.clone(),
            mirror: Some(mirror.directory.path().to_owned()),
        });
    }
}

/// Likewise, for a host that joins a job. It need not have the directory.
pub(crate) fn describe_for_follower(path: &Path, attempt: &mut AttemptSpec) -> Result<(), Error> {
    if is_url(path) {
        attempt.object_store =
            Some(ObjectStore { variables: Bucket::open(path, &[])?.variables(), mirror: None });
    }
    attempt.checkpoints =
        if is_url(path) { Some(PathBuf::from(path)) } else { std::path::absolute(path).ok() };
    Ok(())
}

impl Mirror {
    fn new() -> std::io::Result<Self> {
        let directory = tempfile::Builder::new()
            .prefix("rankrun-mirror-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        let lock = File::open(&directory)?;
        // Where there are no locks, the daemon gets none either.
        let _ = lock.try_lock();
        Ok(Self { directory, _lock: lock })
    }
}

impl Deref for Location {
    type Target = Catalog;

    fn deref(&self) -> &Catalog {
        &self.catalog
    }
}
