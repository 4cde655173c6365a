//! A file's attributes from `statx`, with a choice of how much a network file system has to do for them.

use std::io;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags};
use rustix::io::Errno;

/// Seconds and nanoseconds since 1970.
pub type Time = (i64, u32);

/// What tells a file from all others on this host, also from a later one that gets its inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    /// Its file system.
    pub device: u64,
    /// Its number there.
    pub inode: u64,
    /// When it was made, if the file system keeps that.
    pub born: Option<Time>,
}

/// The attributes.
#[derive(Clone, Copy, Debug)]
pub struct Stat {
    /// Which file it is.
    pub identity: Identity,
    /// What kind of file.
    pub kind: FileType,
    /// Its permission bits.
    pub mode: u32,
    /// Its user and group.
    pub owner: (u32, u32),
    /// How many names it has.
    pub links: u32,
    /// Its length.
    pub size: u64,
    /// When its contents last changed.
    pub modified: Time,
    /// When anything about it last changed.
    pub changed: Time,
}

impl Stat {
    /// Of what `path` leads to. NFS first sends the file's unwritten data.
    pub fn of(path: &Path) -> io::Result<Self> {
        Ok(Self::ask(path, AtFlags::empty())?)
    }

    /// The same, but NFS asks its server, and so shows what other hosts have done.
    pub fn fresh(path: &Path) -> io::Result<Self> {
        Ok(Self::ask(path, AtFlags::STATX_FORCE_SYNC)?)
    }

    /// The same, from what this host knows already.
    pub fn cached(path: &Path) -> io::Result<Self> {
        Ok(Self::ask(path, AtFlags::STATX_DONT_SYNC)?)
    }

    /// Of what has this name, be it a symbolic link. `None` if nothing has.
    pub fn of_name(path: &Path) -> io::Result<Option<Self>> {
        match Self::ask(path, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    fn ask(path: &Path, flags: AtFlags) -> Result<Self, Errno> {
        let found = rustix::fs::statx(CWD, path, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let has_birth = found.stx_mask & StatxFlags::BTIME.bits() != 0;
        Ok(Self {
            identity: Identity {
                device: rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor),
                inode: found.stx_ino,
                born: has_birth.then_some((found.stx_btime.tv_sec, found.stx_btime.tv_nsec)),
            },
            kind: FileType::from_raw_mode(found.stx_mode.into()),
            mode: u32::from(found.stx_mode) & 0o7777,
            owner: (found.stx_uid, found.stx_gid),
            links: found.stx_nlink,
            size: found.stx_size,
            modified: (found.stx_mtime.tv_sec, found.stx_mtime.tv_nsec),
            changed: (found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec),
        })
    }
}
