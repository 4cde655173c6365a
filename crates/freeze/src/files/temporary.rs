//! Files in a host's directories for temporary files, which another host or allocation will lack.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, Metadata};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw, Same};

use super::kept::KeptFiles;
use super::names::{is_ours, taken};
use super::stored::StoredFiles;
use crate::error::Result;

/// A larger file is not copied into the image.
const MAX_COPIED: u64 = 32 << 20;
/// The most that is taken along of closed files. Each takes a descriptor meanwhile.
const BUDGET: Budget = Budget { names: 4096, files: 256, bytes: 64 << 20 };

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
pub struct MadeFiles(#[serde(with = "As::<BTreeMap<Raw, Same>>")] BTreeMap<PathBuf, Made>);

#[derive(Debug, Serialize, Deserialize)]
enum Made {
    Directory {
        mode: u32,
    },
    /// Its contents are among the stored files.
    File {
        mode: u32,
        modified: SystemTime,
    },
    Link(#[serde(with = "As::<Raw>")] PathBuf),
}

#[derive(Clone, Copy)]
struct Budget {
    names: usize,
    files: usize,
    bytes: u64,
}

impl MadeFiles {
    /// Copies what has these `names`. A directory goes whole or not at all, or the job might work on a part of it.
    pub fn capture(names: BTreeSet<&PathBuf>, kept: &KeptFiles, stored: &mut StoredFiles) -> Self {
        let (mut made, mut budget) = (Self::default(), BUDGET);
        for top in
            names.iter().filter(|name| !name.ancestors().skip(1).any(|it| names.contains(&it.to_owned())))
        {
            let is_stored = |path: &Path, found: &Metadata| kept.has_copy(path) || stored.contains(found);
            let Some((tree, left)) = walk(top, budget, is_stored) else { continue };
            budget = left;
            for (path, entry, needs_copy) in tree {
                if !needs_copy || stored.add_copy(&path) {
                    made.0.insert(path, entry);
                }
            }
        }
        made
    }

    pub fn names(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.keys()
    }

    /// Those that a restore will make. It refuses another user's file under a name that was private to the job.
    pub fn missing(&self) -> Result<Vec<PathBuf>> {
        let check = |(path, made): (&PathBuf, &Made)| match fs::symlink_metadata(path) {
            Ok(found) if !is_ours(&found) => made.is_private().then(|| Err(taken(path))),
            Ok(_) => None,
            Err(_) => Some(Ok(path.clone())),
        };
        self.0.iter().filter_map(check).collect()
    }

    /// The files that are here in a version from before the saved one.
    pub fn superseded(&self) -> Vec<PathBuf> {
        let is_older = |path, made: &Made| {
            fs::symlink_metadata(path).is_ok_and(|it| is_ours(&it) && made.supersedes(&it))
        };
        self.0.iter().filter(|(path, made)| is_older(*path, made)).map(|(path, _)| path.clone()).collect()
    }

    /// Makes the directories and links. What cannot be made, as in another allocation's directory, stays missing: the
    /// job may never need it.
    pub fn prepare(&self) {
        for (path, made) in &self.0 {
            let _ = match made {
                Made::Directory { mode } => DirBuilder::new().recursive(true).mode(*mode).create(path),
                Made::Link(target) => std::os::unix::fs::symlink(target, path),
                Made::File { .. } => Ok(()),
            };
        }
    }
}

impl Made {
    fn is_private(&self) -> bool {
        matches!(self, Self::Directory { mode } | Self::File { mode, .. } if mode & 0o077 == 0)
    }

    /// Whether `found` is an earlier version, which the job left on this host before it moved.
    fn supersedes(&self, found: &Metadata) -> bool {
        matches!(self, Self::File { modified, .. } if found.is_file() && found.modified().is_ok_and(|it| it < *modified))
    }
}

/// All that this user has at and below `top`, with whether each has yet to be copied, unless that exceeds `budget`,
/// or would not come back as it is. Gives what is left of the budget too.
#[allow(clippy::type_complexity, reason = "the comment names the parts")]
fn walk(
    top: &Path,
    mut budget: Budget,
    is_stored: impl Fn(&Path, &Metadata) -> bool,
) -> Option<(Vec<(PathBuf, Made, bool)>, Budget)> {
    let (mut tree, mut due) = (Vec::new(), vec![top.to_owned()]);
    while let Some(path) = due.pop() {
        let Some(found) = fs::symlink_metadata(&path).ok().filter(is_ours) else { continue };
        let (mode, needs_copy) = (found.mode() & 0o7777, found.is_file() && !is_stored(&path, &found));
        let is_linked = found.is_file() && found.nlink() > 1;
        if is_linked || found.file_type().is_fifo() || found.is_dir() && mode & 0o700 != 0o700 {
            return None;
        }
        budget.names = budget.names.checked_sub(1)?;
        if needs_copy {
            budget.files = budget.files.checked_sub(1)?;
            budget.bytes = budget.bytes.checked_sub(found.len()).filter(|_| found.len() <= MAX_COPIED)?;
        }
        let made = if found.is_dir() {
            due.extend(fs::read_dir(&path).ok()?.flatten().take(BUDGET.names).map(|entry| entry.path()));
            Made::Directory { mode }
        } else if found.is_file() {
            Made::File { mode, modified: found.modified().ok()?.max(SystemTime::UNIX_EPOCH) }
        } else if let Ok(target) = fs::read_link(&path) {
            Made::Link(target)
        } else {
            continue;
        };
        tree.push((path, made, needs_copy));
    }
    Some((tree, budget))
}
