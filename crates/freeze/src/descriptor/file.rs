//! Open files, directories and stateless devices: a path or a stored file, and an offset.

use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use rustix::fs::{OFlags, SeekFrom};
use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw};

use super::description::{Description, Id};
use super::opened::Opened;
use crate::error::{During, Result};
use crate::files::collector::FileCollector;
use crate::files::kept::{Use, can_open};
use crate::files::reopen;
use crate::files::sources::FileSources;
use crate::files::stored::StoredId;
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
    pub fn capture(description: &Description, files: &mut FileCollector) -> Result<Self> {
        let (kind, path) = (description.metadata().file_type(), description.shown_as());
        let target = if kind.is_file() && path.is_absolute() {
            match files.stored().offer_open(
                description.as_fd(),
                description.metadata(),
                path,
                description.is_writable(),
            )? {
                Some(stored) => Target::Stored(stored),
                None => {
                    let used = match (description.is_writable(), description.flags().contains(OFlags::APPEND))
                    {
                        (false, _) => Use::Read,
                        (true, true) => Use::Appended,
                        (true, false) => Use::Written,
                    };
                    if !can_open(path, description.metadata(), description.is_writable()) {
                        let what = format!("{}, which this user may not open again", path.display());
                        return Err(description.refused(what, "give the user access to it"));
                    }
                    description
                        .descriptors()
                        .iter()
                        .take(1)
                        .try_for_each(|descriptor| files.keep(descriptor.process, path, used))?;
                    Target::Kept(path.to_owned())
                }
            }
        } else if kind.is_dir() && path.exists()
            || kind.is_char_device() && is_stateless(description.metadata().rdev())
        {
            Target::Kept(path.to_owned())
        } else {
            return Err(description.refused_as_unknown());
        };
        Ok(Self { id: description.id(), target, offset: rustix::fs::tell(description).unwrap_or(0) })
    }

    pub fn restore(&self, files: FileSources, opened: &mut Opened) -> Result<()> {
        // An `O_TMPFILE` file goes on showing that flag, which includes `O_DIRECTORY`.
        let flags = opened.flags(self.id) - OFlags::TMPFILE - OFlags::NOFOLLOW;
        let file = match &self.target {
            Target::Stored(id) => reopen(files.stored(*id)?, flags).during("reopen a stored file")?,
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
    pub fn capture(description: &Description) -> Option<Self> {
        let saved = || Self {
            path: proc_links::portable(description.shown_as()),
            offset: rustix::fs::tell(description).unwrap_or(0),
        };
        description.shown_as().starts_with("/proc").then(saved)
    }

    /// Has a process open it, and returns the descriptor's number.
    pub fn open(&self, process: &Remote, flags: OFlags) -> Result<u64> {
        let path = process.stage_path(&proc_links::local(&self.path, process.pid()))?;
        let arguments = [libc::AT_FDCWD as u64, path, flags.bits().into()];
        let file = process
            .call(libc::SYS_openat, &arguments)
            .during(format_args!("open {}", self.path.display()))?;
        if self.offset != 0 {
            process.call(libc::SYS_lseek, &[file, self.offset, libc::SEEK_SET as u64])?;
        }
        Ok(file)
    }
}
