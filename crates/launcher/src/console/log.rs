//! A *log* is a regular file that stdout or stderr leads to. Others write to it too, and the next run's shell may
//! empty it. So the checkpoint directory has a *copy* of the ranks' bytes, and a list of *runs*, which says where in the
//! log each unbroken stretch of them lies.
//!
//! Bytes enter the copy and the list before they enter the log, so a launcher that is killed leaves none unlisted.

use std::fs::{DirBuilder, File};
use std::io::{self, BufReader, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use snapshot::Workspace;

use super::mark::{self, Mark, Slice};

/// In the checkpoint directory. It has a directory for each log, with these files.
const DIRECTORY: &str = "rankrun.streams";
pub(super) const COPY: &str = "copy";
pub(super) const RUNS: &str = "runs";

/// An entry of the list: an offset in the copy, then that byte's offset in the log. It replaces the earlier entries
/// for that byte and all later ones.
const ENTRY_BYTES: u64 = 16;
const MAX_RUNS: u64 = 4 << 20;
/// In place of an offset in the log, for bytes that are not in it.
pub(super) const NOWHERE: u64 = u64::MAX;
/// How much of what others write at the same moment is searched for the ranks' bytes.
pub(super) const MAX_SEARCHED: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub(super) struct Log {
    pub path: PathBuf,
    /// The description that the launcher was given, whose offset others may share.
    pub given: Arc<File>,
    /// Where its copy is.
    pub directory: PathBuf,
    pub workspace: Workspace,
}

#[derive(Clone, Debug)]
pub(super) struct Run {
    pub copy: Range<u64>,
    /// Where in the log it starts.
    pub offset: u64,
}

/// Removes the copies that another job has left in this checkpoint directory.
pub fn forget_streams(checkpoints: &Workspace) {
    remove(checkpoints, &checkpoints.path().join(DIRECTORY));
}

/// Gets the copies from the storage, if the workspace is mirrored.
pub fn fetch_streams(checkpoints: &Workspace) -> Result<(), snapshot::Error> {
    checkpoints.fetch(&checkpoints.path().join(DIRECTORY))
}

/// What stays does no harm: only bytes that a log still has are ever removed from it.
pub(super) fn remove(checkpoints: &Workspace, directory: &Path) {
    let _ = (checkpoints.forget(directory), std::fs::remove_dir_all(directory));
}

pub(super) fn directory_for(log: &Path, checkpoints: &Workspace) -> PathBuf {
    checkpoints.path().join(DIRECTORY).join(&blake3::hash(log.as_os_str().as_encoded_bytes()).to_hex()[..16])
}

impl Log {
    /// The log that `fd` leads to, if that is a regular file with a name.
    pub fn of(fd: BorrowedFd<'_>, checkpoints: &Workspace) -> Option<Self> {
        let given = File::from(fd.try_clone_to_owned().ok()?);
        given.metadata().ok().filter(|metadata| metadata.is_file() && metadata.nlink() > 0)?;
        let path = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())).ok()?;
        Some(Self {
            directory: directory_for(&path, checkpoints),
            workspace: checkpoints.clone(),
            given: given.into(),
            path,
        })
    }

    /// Opens the log anew, to be read and appended to.
    pub fn reopen(&self) -> io::Result<File> {
        File::options().read(true).append(true).open(format!("/proc/self/fd/{}", self.given.as_raw_fd()))
    }

    /// Opens one of the files in [`Self::directory`], if it is there.
    pub fn open(&self, name: &str) -> io::Result<Option<File>> {
        match File::options().read(true).write(true).open(self.directory.join(name)) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    pub fn create(&self, name: &str) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        let path = self.directory.join(name);
        File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
    }

    /// `None` if there is no copy to be read.
    pub fn end_of_copy(&self) -> Option<Mark> {
        Mark::at_end(&self.open(COPY).ok()??).ok()
    }

    /// The runs of a copy of `length` bytes that the log should have, in the copy's order.
    pub fn runs(&self, length: u64) -> io::Result<Vec<Run>> {
        let Some(list) = self.open(RUNS)? else { return Ok(Vec::new()) };
        let entries = (list.metadata()?.len() / ENTRY_BYTES).min(MAX_RUNS);
        let (mut list, mut runs) = (BufReader::new(list), Vec::<Run>::new());
        let mut number = || {
            let mut bytes = [0; 8];
            list.read_exact(&mut bytes).map(|()| u64::from_le_bytes(bytes))
        };
        for _ in 0..entries {
            let (start, offset) = (number()?, number()?);
            runs.truncate(runs.partition_point(|run| run.copy.start < start));
            runs.last_mut().into_iter().for_each(|run| run.copy.end = start.min(length));
            runs.push(Run { copy: start..length, offset });
        }
        runs.retain(|run| run.offset <= i64::MAX as u64 && !run.copy.is_empty());
        Ok(runs)
    }

    /// Gives the storage what these files have gained or lost, if the workspace is mirrored.
    pub fn push(&self, names: &[&str]) -> io::Result<()> {
        names
            .iter()
            .try_for_each(|name| self.workspace.push(&self.directory.join(name)))
            .map_err(io::Error::other)
    }

    /// Makes the log and its copy durable.
    pub fn sync(&self) -> io::Result<()> {
        self.push(&[RUNS, COPY])?;
        let Some(copy) = self.open(COPY)? else { return Ok(()) };
        copy.sync_data()?;
        self.open(RUNS)?.map_or(Ok(()), |list| list.sync_data())?;
        self.directory.ancestors().take(3).try_for_each(|directory| File::open(directory)?.sync_all())?;
        self.given.sync_data()
    }
}

impl Run {
    /// The part of it that lies within `range` of the copy.
    pub fn within(&self, range: Range<u64>) -> Option<Self> {
        let copy = self.copy.start.max(range.start)..self.copy.end.min(range.end);
        (!copy.is_empty()).then(|| Self { offset: self.offset + (copy.start - self.copy.start), copy })
    }

    pub fn length(&self) -> u64 {
        self.copy.end - self.copy.start
    }
}

/// Adds to a log's copy, and to its list of runs.
pub(super) struct Copier {
    log: File,
    copy: File,
    list: File,
    /// The offsets, in the copy and in the log, at which the last run would go on.
    next: Option<(u64, u64)>,
}

impl Copier {
    pub fn open(log: &Log) -> io::Result<Self> {
        Ok(Self { log: log.reopen()?, copy: log.create(COPY)?, list: log.create(RUNS)?, next: None })
    }

    /// Adds `bytes`, which are about to be written to `fd`, to a copy of length `at`.
    pub fn add(&mut self, at: u64, bytes: &[u8], fd: BorrowedFd<'_>) -> io::Result<()> {
        if self.next.is_none() && self.copy.metadata()?.len() != at {
            return Err(io::Error::other("the copy has an unexpected length"));
        }
        self.announce(at, bytes, fd)?;
        self.copy.write_all_at(bytes, at)
    }

    /// Lists the copy's `bytes` from `at` on as lying where the next write to `fd` goes.
    fn announce(&mut self, at: u64, bytes: &[u8], fd: BorrowedFd<'_>) -> io::Result<()> {
        let appends = rustix::fs::fcntl_getfl(fd)?.contains(OFlags::APPEND);
        let offset = if appends { self.log.metadata()?.len() } else { rustix::fs::tell(fd)? };
        if self.next != Some((at, offset)) {
            self.list(at, offset)?;
        }
        self.next = Some((at + bytes.len() as u64, offset + bytes.len() as u64));
        Ok(())
    }

    /// Corrects the list if another's write came before that of `bytes`, which were added last.
    pub fn confirm(&mut self, bytes: &[u8], fd: BorrowedFd<'_>) -> io::Result<()> {
        let (end, length) = (rustix::fs::tell(fd)?, bytes.len() as u64);
        let Some((next, expected)) = self.next.filter(|&(_, expected)| expected < end) else { return Ok(()) };
        // Whoever shares the description may have moved its offset again by now.
        let start = (expected - length).max(end.saturating_sub(length + MAX_SEARCHED));
        let found = memchr::memmem::rfind(&mark::read(&self.log, start..end)?, bytes);
        let offset = found.map_or(NOWHERE, |found| start + found as u64);
        self.next = Some((next, offset.saturating_add(length)));
        self.list(next - length, offset)
    }

    /// Lists the copy's bytes from `at` on as lying at `offset`.
    pub fn list(&mut self, at: u64, offset: u64) -> io::Result<()> {
        // An entry that was half written is overwritten.
        let entries = self.list.metadata()?.len() / ENTRY_BYTES;
        if entries >= MAX_RUNS {
            return Err(io::Error::other(format!("others have written to the file {MAX_RUNS} times")));
        }
        self.list.write_all_at(&[at.to_le_bytes(), offset.to_le_bytes()].concat(), entries * ENTRY_BYTES)
    }

    /// Writes `range` of the copy to the log again.
    pub fn write_again(&mut self, range: Range<u64>, mut to: &File) -> io::Result<()> {
        let (mut at, mut buffer) = (range.start, vec![0; 1 << 20]);
        while let length @ 1.. = Slice(&self.copy, at..range.end).read(&mut buffer)? {
            self.announce(at, &buffer[..length], to.as_fd())?;
            to.write_all(&buffer[..length])?;
            self.confirm(&buffer[..length], to.as_fd())?;
            at += length as u64;
        }
        Ok(())
    }
}
