//! Changing a checkpoint directory, which one job at a time may do: begin, commit, prune.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::ops::Deref;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::{At, Error};
use crate::{Directory, FORMAT_VERSION, Manifest, PartSummary, Scrutiny, Snapshot, lineage, manifest, seal};

/// The right to write to a [`Directory`]. The kernel takes it back when its holder dies.
#[derive(Debug)]
pub struct Lock {
    directory: Directory,
    _file: File,
}

/// A snapshot whose parts are being written. Dropping it abandons it, and removes what was written.
#[derive(Debug)]
pub struct Pending {
    seq: u64,
    path: PathBuf,
    committed: bool,
}

impl Lock {
    pub(crate) fn take(directory: Directory) -> Result<Self, Error> {
        let path = directory.path().join("lock");
        let file = touch(&path)?;
        match file.try_lock() {
            Ok(()) => Ok(Self { directory, _file: file }),
            Err(TryLockError::WouldBlock) => Err(Error::Busy { path: directory.path().to_owned() }),
            Err(TryLockError::Error(error)) => Err(error).at("lock", &path),
        }
    }

    /// Starts the next snapshot.
    pub fn begin(&self) -> Result<Pending, Error> {
        let seq = self.numbers()?.last().map_or(1, |last| last.saturating_add(1));
        let path = self.path_of(seq);
        DirBuilder::new().mode(0o700).create(&path).at("create", &path)?;
        let pending = Pending { seq, path, committed: false };
        seal::sync_directory(self.path())?;
        Ok(pending)
    }

    /// Removes every snapshot older than the newest `keep` good ones, and unfinished ones that a good one
    /// has overtaken. One that is superseded does not count as good. At least one is kept. So are those that are
    /// `spared`. Returns the numbers removed.
    pub fn prune(&self, keep: usize, spared: &[u64]) -> Result<Vec<u64>, Error> {
        let (mut kept, mut removed) = (0, Vec::new());
        for seq in self.numbers()?.into_iter().rev() {
            if kept < keep.max(1) {
                match self.snapshot(seq).and_then(|snapshot| snapshot.verify(Scrutiny::Metadata)) {
                    Err(Error::Incomplete { .. }) if kept > 0 => {}
                    verdict => {
                        kept += usize::from(verdict.is_ok() && !lineage::is_superseded(&self.path_of(seq)));
                        continue;
                    }
                }
            }
            if !spared.contains(&seq) {
                remove(&self.path_of(seq))?;
                removed.push(seq);
            }
        }
        Ok(removed)
    }

    /// Records whether the job ran to its end.
    pub fn set_finished(&self, finished: bool) -> Result<(), Error> {
        let marker = self.finished_marker();
        if finished {
            touch(&marker)?;
        } else {
            remove_if_present(&marker)?;
        }
        seal::sync_directory(self.path())
    }
}

impl Deref for Lock {
    type Target = Directory;

    fn deref(&self) -> &Directory {
        &self.directory
    }
}

impl Pending {
    /// The number that the snapshot will have.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// The directory in which hosts create their parts.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Completes the snapshot, atomically and durably. Every part must have been finished.
    pub fn commit(
        mut self,
        ranks: u32,
        parts: Vec<PartSummary>,
        launcher: Vec<u8>,
    ) -> Result<Snapshot, Error> {
        let bytes = parts.iter().map(|part| part.bytes).sum();
        let created = SystemTime::now();
        let manifest = Manifest { version: FORMAT_VERSION, created, ranks, bytes, parts, launcher };
        manifest.write(&self.path)?;
        self.committed = true;
        Ok(Snapshot { seq: self.seq, path: self.path.clone(), manifest })
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.committed {
            // What cannot be removed now has no manifest, so a later prune takes it.
            let _ = remove(&self.path);
        }
    }
}

/// The manifest goes first, so that a half-removed snapshot reads as incomplete and not as damaged.
fn remove(snapshot: &Path) -> Result<(), Error> {
    remove_if_present(&snapshot.join(manifest::NAME))?;
    fs::remove_dir_all(snapshot).at("remove", snapshot)
}

pub(crate) fn remove_if_present(path: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.at("remove", path),
    }
}

pub(crate) fn touch(path: &Path) -> Result<File, Error> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path).at("create", path)
}
