//! Files in a host's directories for temporary files, which another host or allocation will lack.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw, Same};

use super::kept::KeptFiles;
use super::names::{is_ours, taken};
use super::stored::StoredFiles;
use crate::error::Result;

/// A larger file is not copied into the image.
const MAX_COPIED: u64 = 32 << 20;
/// The most closed files that are copied, and the most bytes of them all. Each takes a descriptor meanwhile.
const MAX_CLOSED: (usize, u64) = (256, 64 << 20);
/// The most names that are looked at to find those.
const MAX_EXAMINED: usize = 4096;

/// Whether the image should hold a copy of a file that `process` uses. A file in the process's working
/// directory is the user's to provide, even if that directory is a temporary one.
pub fn wants_copy(process: Pid, path: &Path, directories: &[PathBuf]) -> bool {
    let Some(temporary) = directories.iter().find(|directory| path.starts_with(directory)) else {
        return false;
    };
    let is_at_work = fs::read_link(format!("/proc/{process}/cwd"))
        .is_ok_and(|own| path.starts_with(&own) && !temporary.starts_with(&own));
    !is_at_work && fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() <= MAX_COPIED)
}

/// What the job has made among temporary files, open or not. A restore makes what is missing.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct MadeFiles {
    /// With their modes.
    #[serde(with = "As::<BTreeMap<Raw, Same>>")]
    directories: BTreeMap<PathBuf, u32>,
    /// Their contents are among the stored files.
    #[serde(with = "As::<BTreeSet<Raw>>")]
    files: BTreeSet<PathBuf>,
}

impl MadeFiles {
    /// Copies what has these names, and what is in those that are directories, the shallowest first.
    pub fn capture(mut names: Vec<PathBuf>, kept: &KeptFiles, stored: &mut StoredFiles) -> Self {
        names.sort_by_key(|name| name.components().count());
        let (mut made, mut due, (mut files, mut bytes)) =
            (Self::default(), VecDeque::from(names), MAX_CLOSED);
        for _ in 0..MAX_EXAMINED {
            let Some(path) = due.pop_front() else { break };
            let Some(found) = fs::symlink_metadata(&path).ok().filter(is_ours) else { continue };
            if found.is_dir() && made.directories.insert(path.clone(), found.mode() & 0o7777).is_none() {
                let room = MAX_EXAMINED.saturating_sub(due.len());
                due.extend(
                    fs::read_dir(&path).into_iter().flatten().flatten().take(room).map(|entry| entry.path()),
                );
            } else if !found.is_file() || made.files.contains(&path) {
                continue;
            } else if kept.has_copy(&path) || stored.contains(&found) {
                made.files.insert(path);
            } else if files > 0 && found.len() <= bytes.min(MAX_COPIED) && stored.add_copy(&path) {
                (files, bytes) = (files - 1, bytes - found.len());
                made.files.insert(path);
            }
        }
        made
    }

    pub fn names(&self) -> impl Iterator<Item = &PathBuf> {
        self.directories.keys().chain(&self.files)
    }

    /// Those that a restore will make. Anyone may have taken a name in such a directory.
    pub fn missing(&self) -> Result<Vec<PathBuf>> {
        let check = |path: &PathBuf| match fs::symlink_metadata(path) {
            Ok(found) => (!is_ours(&found)).then(|| Err(taken(path))),
            Err(_) => Some(Ok(path.clone())),
        };
        self.names().filter_map(check).collect()
    }

    /// One that cannot be made, as in another allocation's directory, stays missing: the job may never need it.
    pub fn restore_directories(&self) {
        for (path, mode) in &self.directories {
            let _ = DirBuilder::new().recursive(true).mode(mode | 0o700).create(path);
        }
    }
}
