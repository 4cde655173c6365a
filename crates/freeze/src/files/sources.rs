//! Where a restore finds the job's files: in their old places, or made again from the image.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::OFlags;

use super::kept::KeptFiles;
use super::reopen;
use super::stored::{Recreated, StoredId};
use crate::error::Result;

#[derive(Clone, Copy)]
pub struct FileSources<'a> {
    kept: &'a KeptFiles,
    stored: &'a Recreated<'a>,
}

impl<'a> FileSources<'a> {
    pub fn new(kept: &'a KeptFiles, stored: &'a Recreated<'a>) -> Self {
        Self { kept, stored }
    }

    /// Opens a file that has stayed where it was, or else its copy.
    pub fn open(self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        match self.stored.instead_of(path) {
            Some(copy) => Ok(reopen(copy, flags)?),
            None => self.kept.open(path, flags).map(Into::into),
        }
    }

    pub fn stored(self, id: StoredId) -> Result<&'a File> {
        self.stored.get(id)
    }
}
