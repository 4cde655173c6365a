//! Gathers the files that a capture meets, whether behind descriptors or mappings.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::Metadata;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use super::kept::{KeptFiles, Use, can_open};
use super::stored::StoredFiles;
use super::temporary;
use crate::error::Result;

pub struct FileCollector {
    kept: KeptFiles,
    stored: StoredFiles,
    /// The host's directories for temporary files.
    temporary: Vec<PathBuf>,
    /// A library has several mappings, in each process.
    looked_up: HashMap<(OsString, bool), (Option<Metadata>, bool)>,
}

impl FileCollector {
    pub fn new(temporary: Vec<PathBuf>) -> Self {
        Self { kept: KeptFiles::default(), stored: StoredFiles::new(), temporary, looked_up: HashMap::new() }
    }

    /// What is at `path`, and whether that is something which a restore could not open.
    pub fn look_up(&mut self, path: &Path, to_write: bool) -> (Option<Metadata>, bool) {
        let look = || {
            let found = path.metadata().ok();
            let is_closed = found.as_ref().is_some_and(|found| !can_open(path, found, to_write));
            (found, is_closed)
        };
        self.looked_up.entry((path.into(), to_write)).or_insert_with(look).clone()
    }

    /// The files whose contents go into the image.
    pub fn stored(&mut self) -> &mut StoredFiles {
        &mut self.stored
    }

    /// Notes a file that stays where it is. A small temporary file is copied too.
    pub fn keep(&mut self, process: Pid, path: &Path, used: Use) -> Result<()> {
        let is_new = !self.kept.contains(path);
        self.kept.note(path, used)?;
        // Programs and libraries are large, and the same in every snapshot.
        let wants_copy =
            is_new && used != Use::Mapped && temporary::wants_copy(process, path, &self.temporary);
        if wants_copy && self.stored.add_copy(path) {
            self.kept.note_copy(path);
        }
        Ok(())
    }

    pub fn finish(self) -> (KeptFiles, StoredFiles) {
        (self.kept, self.stored)
    }
}
