//! The files that a job uses. Each is either kept where it is, or stored in the image.

pub mod collector;
pub mod hashes;
pub mod kept;
pub mod names;
pub mod private;
pub mod sources;
pub mod stored;
pub mod temporary;

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{Mode, OFlags};

/// What tells one file from another, whatever names it has or has lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub device: u64,
    pub inode: u64,
}

impl From<&Metadata> for Identity {
    fn from(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

/// Opens a new description of the same file or pipe, even if that has no name.
pub fn reopen(file: impl AsFd, flags: OFlags) -> io::Result<OwnedFd> {
    let link = format!("/proc/self/fd/{}", file.as_fd().as_raw_fd());
    Ok(rustix::fs::open(link, flags | OFlags::CLOEXEC, Mode::empty())?)
}

/// Opens a description whose offset and flags are not shared with the job.
pub fn reopen_to_read(file: impl AsFd) -> io::Result<File> {
    reopen(file, OFlags::RDONLY).map(File::from)
}
