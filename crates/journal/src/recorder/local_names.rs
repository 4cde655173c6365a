//! The names that a job has made in places that only its host has, so that a snapshot can take them along.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// The most names that are remembered in one kind of place.
const MAX_NAMES: usize = 1 << 16;

/// The names in some directories.
#[derive(Debug, Default)]
pub struct LocalNames {
    within: Vec<PathBuf>,
    except: Vec<PathBuf>,
    names: BTreeSet<PathBuf>,
    /// How many have been offered since `names` was last weeded. Weeding is slow, so it waits for many.
    offered: usize,
}

impl LocalNames {
    /// Takes the names `within` these directories, `except` in those. An exception for all of a directory is ignored.
    pub fn new(within: Vec<PathBuf>, except: Vec<PathBuf>) -> Self {
        Self { within, except, ..Self::default() }
    }

    pub(super) fn offer(&mut self, name: &Path) {
        let is_excepted =
            |root: &Path| self.except.iter().any(|it| name.starts_with(it) && !root.starts_with(it));
        if !self.within.iter().any(|root| name.starts_with(root) && !is_excepted(root)) {
            return;
        }
        self.offered += 1;
        if self.names.len() == MAX_NAMES && self.offered > MAX_NAMES / 2 {
            self.names.retain(|name| name.exists());
            self.offered = 0;
        }
        self.names.extend((self.names.len() < MAX_NAMES).then(|| name.to_owned()));
    }

    /// Some may have gone since. Looking could wait for a disk.
    pub(super) fn list(&self) -> Vec<PathBuf> {
        self.names.iter().cloned().collect()
    }
}
