//! File systems: which hosts share one, and whether a host still has the one that it had.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw};
use sys::stat::Stat;

/// The magic numbers of those that one machine alone mounts: ext4, XFS, Btrfs, tmpfs, ramfs, overlay, ZFS, F2FS and
/// bcachefs. Any other is taken to be the same wherever it has the same path.
const LOCAL: [u32; 9] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x0102_1994,
    0x8584_58f6,
    0x794c_7630,
    0x2fc1_2fc1,
    0xf2f5_2010,
    0xca45_1a4e,
];

/// A file system, as one host sees it. Part of the snapshot format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    /// Where it is mounted.
    #[serde(with = "As::<Raw>")]
    pub root: PathBuf,
    /// `None` for a network file system.
    pub disk: Option<Disk>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Disk {
    machine: String,
    /// The kernel's boot id, and the device number that it gave.
    pub device: (String, u64),
    /// Outlasts a boot, but is the same on disks that were made from one image.
    id: u64,
    holds_journal: bool,
}

/// Whether `path` is on a file system that one machine alone mounts.
pub fn is_on_disk(path: &Path) -> io::Result<bool> {
    Ok(LOCAL.contains(&(rustix::fs::statfs(path)?.f_type as u32)))
}

impl Volume {
    /// The one that holds `directory`, and has this device number.
    pub fn around(directory: &Path, device: u64, holds_journal: bool) -> io::Result<Self> {
        let is_inside = |path: &&Path| Stat::cached(path).is_ok_and(|found| found.identity.device == device);
        let root = directory.ancestors().take_while(is_inside).last().unwrap_or(directory).to_owned();
        Ok(Self { disk: is_on_disk(&root)?.then(|| Disk::at(&root, holds_journal)).transpose()?, root })
    }

    /// Whether this host has it. If not, its paths may well lead to files here, but those are others.
    pub fn is_here(&self) -> bool {
        let Some(then) = self.disk.as_ref().filter(|disk| !disk.holds_journal) else { return true };
        Disk::at(&self.root, false).is_ok_and(|now| {
            let has_moved_here = now.id == then.id && now.id != 0 && self.root != Path::new("/");
            now.machine == then.machine || now.device == then.device || has_moved_here
        })
    }
}

impl Disk {
    fn at(root: &Path, holds_journal: bool) -> io::Result<Self> {
        Ok(Self {
            machine: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            device: (sys::boot::id()?, Stat::cached(root)?.identity.device),
            id: rustix::fs::statvfs(root)?.f_fsid,
            holds_journal,
        })
    }
}
