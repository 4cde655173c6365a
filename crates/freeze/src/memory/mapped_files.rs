//! The files that a restore maps, each opened once for all processes to inherit.

use std::collections::hash_map::{Entry, HashMap};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::error::{Error, Result};
use crate::files::sources::FileSources;
use crate::files::stored::StoredId;

pub struct MappedFiles<'a> {
    all: FileSources<'a>,
    kept: HashMap<(PathBuf, bool), OwnedFd>,
}

impl<'a> MappedFiles<'a> {
    pub fn new(all: FileSources<'a>) -> Self {
        Self { all, kept: HashMap::new() }
    }

    pub(super) fn open(&mut self, path: &Path, writable: bool) -> Result<()> {
        if let Entry::Vacant(entry) = self.kept.entry((path.to_owned(), writable)) {
            entry.insert(self.all.open(path, if writable { OFlags::RDWR } else { OFlags::RDONLY })?);
        }
        Ok(())
    }

    pub(super) fn number_of_stored(&self, id: StoredId) -> Result<u64> {
        Ok(self.all.stored(id)?.as_raw_fd() as u64)
    }

    pub(super) fn number(&self, path: &Path, writable: bool) -> Result<u64> {
        let file = self.kept.get(&(path.to_owned(), writable));
        file.map(|file| file.as_raw_fd() as u64).ok_or_else(|| Error::failed("its file was not opened"))
    }
}
