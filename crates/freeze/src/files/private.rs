//! The job's private directories, which are saved whole and put back at the same paths.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw, Same};

use super::names::{free_name, is_ours, taken};
use super::stored::StoredFiles;
use crate::error::{During, Error, Result};

/// The most entries that a host's private directories may have between them.
const MAX_ENTRIES: usize = 1 << 16;

/// The directories and links. Regular files are stored files; sockets and FIFOs come back with their holders.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PrivateDirectories {
    #[serde(with = "As::<Vec<Raw>>")]
    roots: Vec<PathBuf>,
    /// With their modes, parents first.
    #[serde(with = "As::<Vec<(Raw, Same)>>")]
    directories: Vec<(PathBuf, u32)>,
    /// With their targets.
    #[serde(with = "As::<Vec<(Raw, Raw)>>")]
    links: Vec<(PathBuf, PathBuf)>,
}

impl PrivateDirectories {
    pub fn capture(roots: &[PathBuf], store: &mut StoredFiles) -> Result<Self> {
        let roots: Vec<_> = roots.iter().filter(|root| root.is_dir()).cloned().collect();
        let mut unvisited = roots.clone();
        let mut saved = Self { roots, ..Self::default() };
        for visited in 0.. {
            let Some(path) = unvisited.pop() else { break };
            if visited + unvisited.len() > MAX_ENTRIES {
                let what = format!("they hold more than {MAX_ENTRIES} files");
                return Err(Error::refused(
                    "the job's session directories",
                    what,
                    "keep such files elsewhere",
                ));
            }
            let metadata = fs::symlink_metadata(&path).during(format_args!("read {}", path.display()))?;
            if metadata.is_dir() {
                for entry in fs::read_dir(&path).during(format_args!("list {}", path.display()))? {
                    unvisited.push(entry?.path());
                }
                saved.directories.push((path, metadata.mode() & 0o777));
            } else if metadata.is_symlink() {
                let target = fs::read_link(&path)?;
                saved.links.push((path, target));
            } else if metadata.is_file() {
                store.add_named(&path)?;
            }
        }
        Ok(saved)
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.roots.iter().any(|root| path.starts_with(root))
    }

    pub fn has_fabric_layer(&self) -> bool {
        let is_saved = |wanted: &Path| self.directories.iter().any(|(path, _)| path == wanted);
        self.roots.iter().any(|root| is_saved(fabric::Directory::within(root).path()))
    }

    /// Adds the roots to `created`.
    pub fn restore(&self, created: &mut Vec<PathBuf>) -> Result<()> {
        // What the job made there after the snapshot would be in its way when it makes it again.
        for root in &self.roots {
            if fs::symlink_metadata(root).is_ok_and(|found| found.is_dir() && is_ours(&found)) {
                fs::remove_dir_all(root).during(format_args!("clear {}", root.display()))?;
            }
        }
        for (path, mode) in &self.directories {
            let made = DirBuilder::new().recursive(true).mode(mode | 0o700).create(path);
            made.during(format_args!("create {}", path.display()))?;
            // The name has been public since the job first ran, so somebody may have got there first.
            let found = fs::symlink_metadata(path)?;
            if !found.is_dir() || !is_ours(&found) {
                return Err(taken(path));
            }
            created.extend(self.roots.iter().find(|&root| root == path).cloned());
        }
        for (path, target) in &self.links {
            free_name(path)?;
            symlink(target, path)?;
        }
        Ok(())
    }
}
