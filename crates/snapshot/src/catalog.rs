//! Reading a job's storage: which snapshots it has, and which of them are good.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::Error;
use crate::part::workers::in_parallel;
use crate::storage::{Directory, SharedStorage, Storage};
use crate::{Manifest, PartReader, PartSummary, key};

/// One job's snapshots. Reading needs no lock; writing needs a [`Lock`](crate::Lock).
#[derive(Clone, Debug)]
pub struct Catalog {
    storage: SharedStorage,
    path: PathBuf,
}

/// One entry of [`Catalog::list`].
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
    /// What messages call it.
    pub path: PathBuf,
    /// What it consists of.
    pub manifest: Manifest,
    storage: SharedStorage,
}

/// How much of a snapshot to verify.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verify {
    /// Every part's length and metadata. Enough before a restore, which verifies data as it loads it.
    Metadata,
    /// Every byte.
    Data,
}

/// The outcome of [`Catalog::newest_good`].
#[derive(Debug)]
pub struct Newest {
    /// The newest snapshot that passed, if any did.
    pub good: Option<Snapshot>,
    /// The newer ones that did not, newest first.
    pub skipped: Vec<(u64, Error)>,
}

impl Catalog {
    /// The snapshots in `storage`.
    pub fn new(storage: impl Storage + 'static) -> Self {
        Self { path: storage.name(""), storage: Arc::new(storage) }
    }

    /// The snapshots in a directory that exists.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Directory::open(path).map(Self::new)
    }

    /// If this is really one snapshot of another catalog: where that catalog is, and the snapshot's number.
    pub fn enclosing(&self) -> Result<Option<(&Path, u64)>, Error> {
        let seq = self.path.file_name().and_then(|name| key::seq_of(name.to_str()?));
        match self.path.parent().zip(seq) {
            Some(enclosing) if self.numbers()?.is_empty() => Ok(Some(enclosing)),
            _ => Ok(None),
        }
    }

    /// Where the snapshots are kept.
    pub fn storage(&self) -> &SharedStorage {
        &self.storage
    }

    /// What messages call the storage. For a directory it is the absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What messages call snapshot `seq`.
    pub fn path_of(&self, seq: u64) -> PathBuf {
        self.storage.name(&key::snapshot(seq))
    }

    /// Whether the job that wrote here ran to its end.
    pub fn is_finished(&self) -> bool {
        self.storage.has(key::FINISHED)
    }

    /// Every snapshot, complete or not, oldest first.
    pub fn list(&self) -> Result<Vec<Listed>, Error> {
        let read = |seq| Listed { seq, manifest: Manifest::read(&*self.storage, seq) };
        let all = self.numbers()?.into_iter().map(read);
        Ok(all.filter(|listed| !matches!(listed.manifest, Err(Error::Missing { .. }))).collect())
    }

    /// The number of the oldest complete snapshot.
    pub fn oldest(&self) -> Result<Option<u64>, Error> {
        Ok(self.numbers()?.into_iter().find(|&seq| self.snapshot(seq).is_ok()))
    }

    /// Whether any snapshot was ever completed here, be it damaged now.
    pub fn has_snapshots(&self) -> Result<bool, Error> {
        Ok(self.list()?.iter().any(|listed| !matches!(listed.manifest, Err(Error::Incomplete { .. }))))
    }

    /// The complete snapshot with this number.
    pub fn snapshot(&self, seq: u64) -> Result<Snapshot, Error> {
        Ok(self.with_manifest(seq, Manifest::read(&*self.storage, seq)?))
    }

    pub(crate) fn with_manifest(&self, seq: u64, manifest: Manifest) -> Snapshot {
        Snapshot { seq, path: self.path_of(seq), manifest, storage: self.storage.clone() }
    }

    /// The newest snapshot that is neither damaged nor superseded, among those numbered below `before` if that is given.
    pub fn newest_good(&self, before: Option<u64>, verify: Verify) -> Result<Newest, Error> {
        let mut skipped = Vec::new();
        for seq in self.numbers()?.into_iter().rev().filter(|&seq| before.is_none_or(|before| seq < before)) {
            match self.snapshot(seq).and_then(|snapshot| snapshot.verify(verify).map(|()| snapshot)) {
                Ok(snapshot) if snapshot.is_superseded() => {}
                Ok(snapshot) => return Ok(Newest { good: Some(snapshot), skipped }),
                Err(Error::Missing { .. }) => {}
                Err(error) if error.is_damage() => skipped.push((seq, error)),
                Err(error) => return Err(error),
            }
        }
        Ok(Newest { good: None, skipped })
    }

    pub(crate) fn numbers(&self) -> Result<Vec<u64>, Error> {
        let mut numbers = Vec::from_iter(self.storage.list("")?.iter().filter_map(|name| key::seq_of(name)));
        numbers.sort_unstable();
        Ok(numbers)
    }
}

impl Snapshot {
    /// Opens one of the parts that the manifest lists.
    pub fn part(&self, summary: &PartSummary) -> Result<PartReader, Error> {
        PartReader::open(&*self.storage, self.seq, summary)
    }

    /// Looks for damage in every part.
    pub fn verify(&self, verify: Verify) -> Result<(), Error> {
        match verify {
            Verify::Metadata => self.keys().map(drop),
            Verify::Data => self.manifest.parts.iter().try_for_each(|summary| self.part(summary)?.verify()),
        }
    }

    /// The objects that its parts are read from. Verifies their metadata.
    pub(crate) fn keys(&self) -> Result<Vec<String>, Error> {
        let open = |summary: &PartSummary, _: &mut _| {
            Ok(Vec::from_iter(self.part(summary)?.keys().map(String::from)))
        };
        let mut keys = Vec::new();
        in_parallel(&self.manifest.parts, self.storage.transfers(), open, |_, more| keys.extend(more))?;
        Ok(keys)
    }

    /// Whether the job has stopped here, and never run on.
    pub fn is_final(&self) -> bool {
        self.storage.has(&key::final_mark(self.seq))
    }

    /// Notes that the job has stopped here.
    pub fn mark_final(&self) -> Result<(), Error> {
        self.storage.put(&key::final_mark(self.seq), &[])
    }

    /// Whether the job has gone back to an earlier snapshot.
    pub fn is_superseded(&self) -> bool {
        self.storage.has(&key::superseded_mark(self.seq))
    }
}
