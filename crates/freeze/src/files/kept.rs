//! Files that stay where they are: programs, libraries, inputs and outputs.
//!
//! The image only notes how each looked. Taking them back is the journal's job. A snapshot without a journal, as
//! in format 1, can only have its outputs cut back to their old length.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;
use snapshot::path::{As, Raw, Same};
use sys::stat::Stat;

use super::hashes::{MAX_HASHED, hash_of, known_hash};
use crate::error::{During, Error, Result};
use crate::findings::Findings;

/// The bits of a mode that let a file's owner read and write.
const OWNER_ACCESS: u32 = 0o600;
/// How often a file is unlocked to be opened. Another host may lock it again in between.
const UNLOCK_TRIES: usize = 100;

/// How the job depends on a file. A file with several uses counts as the last in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Use {
    Read,
    /// Its pages stand in for memory that was not saved, so it must not change at all.
    Mapped,
    Appended,
    Written,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct KeptFiles(#[serde(with = "As::<BTreeMap<Raw, Same>>")] BTreeMap<PathBuf, Kept>);

#[derive(Debug, Serialize, Deserialize)]
struct Kept {
    used: Use,
    size: u64,
    modified: (i64, i64),
    hash: Option<ByteArray<32>>,
    /// Its mode, if that denies its owner, this user, a right that the job may have had when it opened the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    locked_as: Option<u32>,
    /// Whether the image has a copy, for a host that lacks the file.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_copy: bool,
}

impl KeptFiles {
    pub fn contains(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    /// How many the job has mapped, or may have.
    pub fn count_mapped(&self) -> usize {
        self.0.values().filter(|kept| kept.used == Use::Mapped).count()
    }

    pub fn has_copy(&self, path: &Path) -> bool {
        self.0.get(path).is_some_and(|kept| kept.has_copy)
    }

    pub fn note_copy(&mut self, path: &Path) {
        self.0.entry(path.to_owned()).and_modify(|kept| kept.has_copy = true);
    }

    pub fn note(&mut self, path: &Path, used: Use) -> Result<()> {
        // What the kernel makes up on each read has no size or date worth comparing.
        if path.starts_with("/proc") || path.starts_with("/sys") {
            return Ok(());
        }
        if self.0.get(path).is_none_or(|kept| kept.used < used) {
            let kept = Kept::examine(path, used).during(format_args!("examine {}", path.display()))?;
            let has_copy = self.0.get(path).is_some_and(|earlier| earlier.has_copy);
            self.0.insert(path.to_owned(), Kept { has_copy, ..kept });
        }
        Ok(())
    }

    /// Opens a file as the job had it open.
    pub fn open(&self, path: &Path, flags: OFlags) -> Result<File> {
        open(path, flags, self.0.get(path).and_then(|kept| kept.locked_as)).map_err(|error| {
            let why = format!("{} cannot be opened: {error}", path.display());
            Error::unfit(why, "put back the file that the job was using, with its permissions")
        })
    }

    pub fn check(&self) -> Findings {
        let mut findings = Findings::default();
        for (path, kept) in &self.0 {
            if let Err(what) = kept.check(path, &mut findings) {
                let why = format!("{} {what}", path.display());
                let help = "put back the very program and libraries that the job was running, dates included";
                let error =
                    if kept.used == Use::Mapped { Error::unfit(why, help) } else { Error::Outdated { why } };
                findings.unusable.push((path.clone(), error));
            }
        }
        findings
    }
}

impl Kept {
    /// An error says what is wrong with the file.
    fn check(&self, path: &Path, findings: &mut Findings) -> Result<(), String> {
        let now = match Stat::fresh(path) {
            Err(error) if self.has_copy && error.kind() == io::ErrorKind::NotFound => {
                findings.remade.push(path.to_owned());
                return Ok(());
            }
            now => now.map_err(|error| format!("cannot be found: {error}"))?,
        };
        if self.used >= Use::Appended {
            findings.outputs.push((path.to_owned(), self.size));
        }
        if now.size == self.size && (now.modified.0, now.modified.1.into()) == self.modified {
            return Ok(());
        }
        let intact = match self.hash {
            Some(hash) => hash_of(path, self.size).is_ok_and(|now| now == hash),
            None => self.used == Use::Appended && now.size > self.size,
        };
        if self.used == Use::Mapped && !(intact && now.size == self.size) {
            return Err("has changed since the snapshot".into());
        } else if self.used == Use::Read && !intact && is_shell_script(path) {
            return Err("has been edited, and the shell that has it open would go on in mid-line".into());
        } else if now.size < self.size {
            return Err(format!("has {} bytes, but had {} at the snapshot", now.size, self.size));
        }
        if !intact {
            findings.changed_in_place.push((path.to_owned(), self.used == Use::Read));
        }
        Ok(())
    }

    fn examine(path: &Path, used: Use) -> io::Result<Self> {
        let found = fs::metadata(path)?;
        let is_own = found.uid() == rustix::process::geteuid().as_raw();
        let locked_as = Some(found.mode() & 0o7777).filter(|mode| is_own && !mode & OWNER_ACCESS != 0);
        if used >= Use::Appended {
            // A snapshot that outlived a crash would be useless if the output before it had not.
            File::open(path).or_else(|_| open(path, OFlags::WRONLY, locked_as))?.sync_data()?;
        }
        let metadata = fs::metadata(path)?;
        let size = metadata.len();
        let known = known_hash(&metadata).filter(|_| used == Use::Mapped);
        let hash = known.or_else(|| (size <= MAX_HASHED).then(|| hash_of(path, size).ok())?);
        Ok(Self {
            used,
            size,
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            hash,
            locked_as,
            has_copy: false,
        })
    }
}

/// Whether a restore could open a file.
pub fn can_open(path: &Path, metadata: &fs::Metadata, to_write: bool) -> bool {
    let access = if to_write { Access::WRITE_OK } else { Access::READ_OK };
    metadata.uid() == rustix::process::geteuid().as_raw() || rustix::fs::access(path, access).is_ok()
}

/// A file that is still `locked_as` it was at the snapshot is unlocked for the moment of opening.
fn open(path: &Path, flags: OFlags, locked_as: Option<u32>) -> io::Result<File> {
    let try_open = || rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty());
    let set_mode = |mode| fs::set_permissions(path, Permissions::from_mode(mode));
    let mut outcome = try_open();
    for _ in 0..UNLOCK_TRIES {
        let (Err(Errno::ACCESS), Some(locked)) = (&outcome, locked_as) else { break };
        if ![locked, locked | OWNER_ACCESS].contains(&(fs::metadata(path)?.mode() & 0o7777)) {
            break;
        }
        set_mode(locked | OWNER_ACCESS)?;
        outcome = try_open();
        set_mode(locked)?;
    }
    Ok(outcome?.into())
}

fn is_shell_script(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "sh" || extension == "bash")
}
