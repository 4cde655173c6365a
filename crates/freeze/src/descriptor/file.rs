//! Open files, directories and stateless devices: a path or a stored file, and an offset.

use std::os::fd::{AsFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use rustix::fs::{OFlags, SeekFrom};
use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw};

use super::census::Held;
use super::{Descriptions, Id, Opened, Slot};
use crate::capture::Shared;
use crate::error::{During, Result};
use crate::files::kept::{Use, can_open};
use crate::files::stored::StoredId;
use crate::files::{Files, reopen};
use crate::proc_links;
use crate::remote::Remote;

#[derive(Debug, Serialize, Deserialize)]
pub struct OpenFile {
    id: Id,
    target: Target,
    offset: u64,
}

#[derive(Debug, Serialize, Deserialize)]
enum Target {
    Kept(#[serde(with = "As::<Raw>")] PathBuf),
    Stored(StoredId),
}

impl OpenFile {
    pub fn capture(held: &Held, shared: &mut Shared) -> Result<Self> {
        let (kind, path) = (held.metadata.file_type(), &held.shown_as);
        let target = if kind.is_file() && path.is_absolute() {
            match shared.store.offer_open(held.as_fd(), &held.metadata, path, held.is_writable())? {
                Some(stored) => Target::Stored(stored),
                None => {
                    let used = match (held.is_writable(), held.flags.contains(OFlags::APPEND)) {
                        (false, _) => Use::Read,
                        (true, true) => Use::Appended,
                        (true, false) => Use::Written,
                    };
                    if !can_open(path, &held.metadata, held.is_writable()) {
                        let what = format!("{}, which this user may not open again", path.display());
                        return Err(held.refused(what, "give the user access to it"));
                    }
                    held.places
                        .iter()
                        .take(1)
                        .try_for_each(|place| shared.keep(place.process, path, used))?;
                    Target::Kept(path.clone())
                }
            }
        } else if kind.is_dir() && path.exists()
            || kind.is_char_device() && is_stateless(held.metadata.rdev())
        {
            Target::Kept(path.clone())
        } else {
            return Err(held.refused_as_unknown());
        };
        Ok(Self { id: held.id, target, offset: rustix::fs::tell(held).unwrap_or(0) })
    }

    pub fn restore(&self, all: &Descriptions, files: Files, opened: &mut Opened) -> Result<()> {
        // An `O_TMPFILE` file goes on showing that flag, which includes `O_DIRECTORY`.
        let flags = all.flags(self.id) - OFlags::TMPFILE - OFlags::NOFOLLOW;
        let file = match &self.target {
            Target::Stored(id) => reopen(files.stored.get(*id)?, flags).during("reopen a stored file")?,
            Target::Kept(path) => files.open(path, flags)?,
        };
        if self.offset != 0 {
            rustix::fs::seek(&file, SeekFrom::Start(self.offset))?;
        }
        opened.insert(self.id, file)
    }
}

/// `/dev/null`, `zero`, `full`, `random` and `urandom`.
fn is_stateless(device: u64) -> bool {
    rustix::fs::major(device) == 1 && [3, 5, 7, 8, 9].contains(&rustix::fs::minor(device))
}

/// A file under `/proc`, which a restarted job has its own mount of.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProcessFile {
    #[serde(with = "As::<Raw>")]
    path: PathBuf,
    offset: u64,
}

impl ProcessFile {
    pub fn capture(held: &Held) -> Option<Self> {
        let saved = || Self {
            path: proc_links::portable(&held.shown_as),
            offset: rustix::fs::tell(held).unwrap_or(0),
        };
        held.shown_as.starts_with("/proc").then(saved)
    }

    pub(super) fn restore(&self, process: &Remote, flags: OFlags, number: RawFd, slot: &Slot) -> Result<()> {
        let path = process.stage_path(&proc_links::local(&self.path, process.pid()))?;
        let arguments = [libc::AT_FDCWD as u64, path, flags.bits().into()];
        let file = process
            .call(libc::SYS_openat, &arguments)
            .during(format_args!("open {}", self.path.display()))?;
        if self.offset != 0 {
            process.call(libc::SYS_lseek, &[file, self.offset, libc::SEEK_SET as u64])?;
        }
        slot.adopt(process, file, number)
    }
}
