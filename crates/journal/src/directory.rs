//! A checkpoint directory's journal: its intervals, and which of them follow a snapshot.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use snapshot::Workspace;

use crate::entry::Header;
use crate::error::{At, Error, Result};
use crate::frame::{self, Reader};

/// In each interval's directory.
pub(crate) const LOG: &str = "log";
const ID: &str = "id";
/// Is there once the job has changed any file, and outlives pruning.
const CHANGED: &str = "changed";

/// Only the holder of the checkpoint directory's lock, and its daemons, may change it.
#[derive(Clone, Debug)]
pub struct Journal {
    path: PathBuf,
    workspace: Workspace,
}

/// The intervals from some snapshot up to now.
#[derive(Clone, Debug, Default)]
pub struct Chain {
    /// Newest first.
    pub intervals: Vec<u64>,
    /// Whether the last began at that snapshot. If not, these are all that the job has had.
    pub is_whole: bool,
    /// The one before them.
    pub previous: Option<u64>,
}

impl Journal {
    /// The journal in a checkpoint directory. It need not exist.
    pub fn within(checkpoints: &Path) -> Self {
        Self::of(&Workspace::at(checkpoints))
    }

    /// Likewise, in a directory that may be mirrored. Its intervals then hold nothing but their logs.
    pub fn of(workspace: &Workspace) -> Self {
        Self { path: workspace.path().join("journal"), workspace: workspace.clone() }
    }

    /// Gets all of it from the storage, if it is mirrored.
    pub fn fetch(&self) -> Result<()> {
        Ok(self.workspace.fetch(&self.path)?)
    }

    /// Likewise, for one interval.
    pub fn fetch_interval(&self, interval: u64) -> Result<()> {
        Ok(self.workspace.fetch(&self.path_of(interval))?)
    }

    /// Gives the storage what an interval's log has gained or lost, if the journal is mirrored.
    pub fn push(&self, interval: u64) -> Result<()> {
        let files = [self.path.join(CHANGED), self.path_of(interval).join(LOG)];
        Ok(files.iter().try_for_each(|file| self.workspace.push(file))?)
    }

    /// Its directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The directory of one interval.
    pub fn path_of(&self, interval: u64) -> PathBuf {
        self.path.join(format!("{interval:06}"))
    }

    /// The interval that the job is in, or ended in.
    pub fn newest(&self) -> Result<Option<u64>> {
        Ok(self.intervals()?.pop())
    }

    /// What tells it from others. A host that does not share the checkpoint directory may have another at its path.
    pub fn id(&self) -> Option<String> {
        fs::read_to_string(self.path.join(ID)).ok()
    }

    /// The checkpoint directory in which its newest interval was begun. It may have been moved or copied since.
    pub fn home(&self) -> Option<PathBuf> {
        Some(self.open(self.newest().ok()??).ok()?.0.home)
    }

    /// Where a host notes its progress in undoing the intervals up to `newest`.
    pub fn rollback_file(&self, newest: u64, host: u32) -> PathBuf {
        self.path.join(format!("rollback-{newest}-{host}"))
    }

    /// Whether the job has ever changed a file.
    pub fn has_changes(&self) -> bool {
        self.path.join(CHANGED).exists()
    }

    pub(crate) fn note_changes(&self) -> Result<()> {
        let path = self.path.join(CHANGED);
        File::create(&path).map(drop).at("create", &path)
    }

    /// Begins an interval at `snapshot`, atomically and durably. All between it and `previous` count as undone.
    pub fn begin(&self, snapshot: u64, previous: Option<u64>) -> Result<u64> {
        let interval = self.newest()?.map_or(1, |newest| newest + 1);
        let (draft, mut header) = (self.path.join("draft"), Vec::new());
        let (home, began) = (self.workspace.location(), clock_gettime(ClockId::Realtime).tv_sec);
        frame::encode(&Header { snapshot, previous, home, began }, &[], &mut header);
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&draft)?;
            let mut log =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(draft.join(LOG))?;
            log.write_all(&header)?;
            log.sync_all()?;
            File::open(&draft)?.sync_all()?;
            fs::rename(&draft, self.path_of(interval))?;
            if self.id().is_none_or(|id| id.is_empty()) {
                let id = format!("{:016x}", RandomState::new().hash_one(interval));
                fs::write(self.path.join(ID), id)
                    .and_then(|()| File::open(self.path.join(ID))?.sync_all())?;
            }
            File::open(&self.path)?.sync_all()
        };
        write().at("write in", &self.path)?;
        // An earlier try may have left another header there.
        let push = |()| self.workspace.push_from(&self.path_of(interval).join(LOG), 0);
        if let Err(error) = self.workspace.push(&self.path.join(ID)).and_then(push) {
            return remove(&self.path_of(interval)).and(Err(error.into()));
        }
        Ok(interval)
    }

    /// What has to be undone to get to `snapshot`.
    pub fn since(&self, snapshot: u64) -> Result<Chain> {
        let mut chain = Chain { previous: self.newest()?, ..Chain::default() };
        while let Some(interval) = chain.previous.filter(|_| !chain.is_whole) {
            let header = self.open(interval)?.0;
            chain.intervals.push(interval);
            (chain.is_whole, chain.previous) = (header.snapshot == snapshot, header.previous);
        }
        Ok(chain)
    }

    /// Removes the intervals that were undone, and those that the snapshot `oldest` does not need.
    pub fn prune(&self, oldest: u64) -> Result<()> {
        let (mut needed, mut next) = (Vec::new(), self.newest()?);
        while let Some(interval) = next {
            needed.push(interval);
            next = match self.open(interval) {
                Ok((header, _)) => header.previous.filter(|_| header.snapshot > oldest),
                Err(Error::Incomplete { .. }) => None,
                Err(error) => return Err(error),
            };
        }
        let mut unneeded = self.intervals()?.into_iter().filter(|interval| !needed.contains(interval));
        unneeded.try_for_each(|interval| match self.remove(&self.path_of(interval)) {
            Err(Error::Io { source, .. }) if snapshot::is_held_open(&source) => Ok(()),
            outcome => outcome,
        })
    }

    /// Marks an interval whose log cannot be opened as one that cannot be undone, if that is possible.
    pub fn abandon(&self, interval: u64) {
        let _ = self.note_changes();
        let _ = fs::remove_file(self.path_of(interval).join(LOG));
    }

    /// Removes it all.
    pub fn clear(&self) -> Result<()> {
        self.remove(&self.path)
    }

    fn remove(&self, directory: &Path) -> Result<()> {
        self.workspace.forget(directory)?;
        remove(directory)
    }

    /// The space that each interval takes, with the snapshot at which it began.
    pub fn sizes(&self) -> Result<Vec<(Option<u64>, u64)>> {
        let measure = |interval| {
            // The job may prune it meanwhile.
            let files = fs::read_dir(self.path_of(interval)).into_iter().flatten().flatten();
            let sizes =
                files.filter_map(|file| file.metadata().ok()).map(|it| it.len().min(it.blocks() * 512));
            (self.open(interval).ok().map(|(header, _)| header.snapshot), sizes.sum())
        };
        Ok(self.intervals()?.into_iter().map(measure).collect())
    }

    /// The length of the newest log.
    pub fn newest_length(&self) -> u64 {
        let log =
            self.newest().ok().flatten().and_then(|newest| File::open(self.path_of(newest).join(LOG)).ok());
        log.and_then(|log| log.metadata().ok()).map_or(0, |log| log.len())
    }

    /// Waits up to `limit` for a daemon that has lost its launcher to end its ranks, and finish the newest log.
    pub fn await_writer(&self, limit: Duration) {
        let log = self.newest().ok().flatten().map(|newest| File::open(self.path_of(newest).join(LOG)));
        let (Some(Ok(log)), deadline) = (log, Instant::now() + limit) else { return };
        while matches!(log.try_lock_shared(), Err(fs::TryLockError::WouldBlock)) && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub(crate) fn open(&self, interval: u64) -> Result<(Header, Reader)> {
        let path = self.path_of(interval).join(LOG);
        let mut reader = Reader::open(&path)?;
        match reader.next::<Header>()? {
            Some((header, _)) if header.previous < Some(interval) => Ok((header, reader)),
            Some(_) => Err(Error::damaged(&path)),
            None => Err(Error::Incomplete { path, why: "incomplete" }),
        }
    }

    fn intervals(&self) -> Result<Vec<u64>> {
        let entries = match fs::read_dir(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>).at("list", &self.path)?,
        };
        let mut intervals =
            Vec::from_iter(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()));
        intervals.sort_unstable();
        Ok(intervals)
    }
}

pub(crate) fn remove(directory: &Path) -> Result<()> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.at("remove", directory),
    }
}
