//! Reading a checkpoint directory: which snapshots it has, and which of them are good.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::error::{At, Error};
use crate::{Lock, Manifest, PartReader, lineage, seal};

/// A checkpoint directory that belongs to this user. Reading needs no lock; writing needs a [`Lock`].
#[derive(Clone, Debug)]
pub struct Directory {
    path: PathBuf,
}

/// One entry of [`Directory::list`].
#[derive(Debug)]
pub struct Listed {
    /// The snapshot's number.
    pub seq: u64,
    /// Its manifest, or [`Error::Incomplete`] if it has none, or why that cannot be read.
    pub manifest: Result<Manifest, Error>,
}

/// A complete snapshot.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// Its number. The first is 1.
    pub seq: u64,
    /// Its directory, which holds the parts.
    pub path: PathBuf,
    /// What it consists of.
    pub manifest: Manifest,
}

/// How closely to look at a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scrutiny {
    /// Every part's length and metadata. Enough before a restore, which verifies data as it loads it.
    Metadata,
    /// Every byte.
    Data,
}

/// The outcome of [`Directory::newest_good`].
#[derive(Debug)]
pub struct Newest {
    /// The newest snapshot that passed, if any did.
    pub good: Option<Snapshot>,
    /// The newer ones that did not, newest first.
    pub skipped: Vec<(u64, Error)>,
}

impl Directory {
    /// Opens a directory that exists.
    pub fn open(path: &Path) -> Result<Self, Error> {
        // With `/.`, a plain file is an error too.
        let path = match path.join(".").canonicalize() {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Err(Error::NoDirectory { path: path.to_owned() });
            }
            resolved => resolved.at("open", path)?,
        };
        let metadata = fs::metadata(&path).at("open", &path)?;
        // Sticky and writable by all, as /tmp is.
        if metadata.mode() & 0o1002 == 0o1002 {
            return Err(Error::Public { path, user: rustix::process::geteuid().as_raw() });
        }
        seal::require_ours(&path, &metadata)?;
        // Group write access is the default under many umasks, and every file's owner is checked anyway.
        if metadata.mode() & 0o002 != 0 {
            return Err(Error::Exposed { path });
        }
        Ok(Self { path })
    }

    /// Opens a directory, or the one around a snapshot, whose number it then gives too.
    pub fn open_around(path: &Path) -> Result<(Self, Option<u64>), Error> {
        let named = Self::open(path)?;
        match (named.path.parent(), number_of(&named.path)) {
            (Some(parent), Some(seq)) if named.numbers()?.is_empty() => Ok((Self::open(parent)?, Some(seq))),
            _ => Ok((named, None)),
        }
    }

    /// Opens a directory, first creating it with mode 0700 if it is missing.
    pub fn create(path: &Path) -> Result<Self, Error> {
        if !path.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(path).at("create", path)?;
        }
        let directory = Self::open(path)?;
        if let Some(parent) = directory.path.parent() {
            // A parent that we may search but not read cannot be synced, and is no reason to refuse.
            let _ = seal::sync_directory(parent);
        }
        Ok(directory)
    }

    /// Claims the directory for one job, or fails with [`Error::Busy`].
    pub fn lock(self) -> Result<Lock, Error> {
        Lock::take(self)
    }

    /// The directory's absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where a restart keeps what it cuts off the job's files. Pruning never touches it.
    pub fn cut_tails(&self) -> PathBuf {
        self.path.join("cut-off")
    }

    /// Whether the job that wrote here ran to its end.
    pub fn is_finished(&self) -> bool {
        self.finished_marker().exists()
    }

    /// Every snapshot, complete or not, oldest first.
    pub fn list(&self) -> Result<Vec<Listed>, Error> {
        let read = |seq| Listed { seq, manifest: Manifest::read(&self.path_of(seq)) };
        Ok(self.numbers()?.into_iter().map(read).collect())
    }

    /// The complete snapshot with this number.
    pub fn snapshot(&self, seq: u64) -> Result<Snapshot, Error> {
        let path = self.path_of(seq);
        Ok(Snapshot { seq, manifest: Manifest::read(&path)?, path })
    }

    /// The newest snapshot that is neither damaged nor superseded, among those numbered below `before` if that is given.
    pub fn newest_good(&self, before: Option<u64>, scrutiny: Scrutiny) -> Result<Newest, Error> {
        let mut skipped = Vec::new();
        for seq in self.numbers()?.into_iter().rev().filter(|&seq| before.is_none_or(|before| seq < before)) {
            match self.snapshot(seq).and_then(|snapshot| snapshot.verify(scrutiny).map(|()| snapshot)) {
                Ok(snapshot) if lineage::is_superseded(&snapshot.path) => {}
                Ok(snapshot) => return Ok(Newest { good: Some(snapshot), skipped }),
                Err(error) if error.is_damage() => skipped.push((seq, error)),
                Err(error) => return Err(error),
            }
        }
        Ok(Newest { good: None, skipped })
    }

    pub(crate) fn finished_marker(&self) -> PathBuf {
        self.path.join("rankrun.finished")
    }

    /// The directory that snapshot `seq` has, or would have.
    pub fn path_of(&self, seq: u64) -> PathBuf {
        self.path.join(name_of(seq))
    }

    pub(crate) fn numbers(&self) -> Result<Vec<u64>, Error> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.path).at("list", &self.path)? {
            numbers.extend(number_of(&entry.at("list", &self.path)?.path()));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }
}

fn name_of(seq: u64) -> String {
    format!("snapshot-{seq:06}")
}

/// Only our own spelling counts: pruning must never take a user's `snapshot-1` for ours.
fn number_of(path: &Path) -> Option<u64> {
    let name = path.file_name()?.to_str()?;
    name.strip_prefix("snapshot-")?.parse().ok().filter(|&seq| name_of(seq) == name)
}

impl Snapshot {
    /// Looks for damage in every part.
    pub fn verify(&self, scrutiny: Scrutiny) -> Result<(), Error> {
        self.manifest.parts.iter().try_for_each(|summary| {
            let part = PartReader::open(&self.path, summary)?;
            match scrutiny {
                Scrutiny::Metadata => Ok(()),
                Scrutiny::Data => part.verify(),
            }
        })
    }
}
