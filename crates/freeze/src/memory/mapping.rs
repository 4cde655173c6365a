//! One mapping: what backs it, which of its pages must be saved, and how to make it again.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use procfs::process::{MMPermissions, MMapPath, MemoryMap, VmFlags};
use serde::{Deserialize, Serialize};

use super::pages;
use crate::address::Address;
use crate::path::{As, Raw};

use crate::capture::Shared;
use crate::descriptor::way_out;
use crate::error::{During, Error, Result};
use crate::files::Identity;
use crate::files::kept::Use;
use crate::files::stored::{Recreated, StoredId};
use crate::remote::Remote;
use crate::stop::Stopped;

const ADVICE: [(VmFlags, i32); 6] = [
    (VmFlags::DC, libc::MADV_DONTFORK),
    (VmFlags::WF, libc::MADV_WIPEONFORK),
    (VmFlags::DD, libc::MADV_DONTDUMP),
    (VmFlags::HG, libc::MADV_HUGEPAGE),
    (VmFlags::NH, libc::MADV_NOHUGEPAGE),
    (VmFlags::MG, libc::MADV_MERGEABLE),
];
const PROTECTION: [(MMPermissions, i32); 3] = [
    (MMPermissions::READ, libc::PROT_READ),
    (MMPermissions::WRITE, libc::PROT_WRITE),
    (MMPermissions::EXECUTE, libc::PROT_EXEC),
];

#[derive(Debug, Serialize, Deserialize)]
pub struct Mapping {
    start: Address,
    length: u64,
    protection: i32,
    /// For `mmap`.
    flags: i32,
    /// For `madvise`.
    advice: Vec<i32>,
    backing: Backing,
    offset: u64,
    /// Whether pages are loaded into it, for which it has to be writable at first.
    loaded: bool,
}

#[derive(Debug, Serialize, Deserialize)]
enum Backing {
    Anonymous,
    Kept {
        #[serde(with = "As::<Raw>")]
        path: PathBuf,
        writable: bool,
    },
    Stored(StoredId),
    Segment(i32),
}

/// Which pages of a mapping go into the image as the process's own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Saved {
    Nothing,
    TouchedPages,
    ModifiedPages,
    Everything,
}

impl Mapping {
    pub fn capture(
        process: &Stopped,
        map: &MemoryMap,
        leader: &Remote,
        shared: &mut Shared,
    ) -> Result<(Self, Saved)> {
        let (backing, mut saved) = classify(process, map, leader, shared)?;
        let counted = |field| map.extension.map.get(field).is_none_or(|&bytes| bytes > 0);
        if saved != Saved::Everything && !counted("Anonymous") && !counted("Swap") {
            // Spares us the page map of a reservation, which may span terabytes.
            saved = Saved::Nothing;
        }
        let has = |flag| map.extension.vm_flags.contains(flag);
        let flag_if = |condition, flag| if condition { flag } else { 0 };
        let mapping = Self {
            start: Address(map.address.0),
            length: map.address.1 - map.address.0,
            protection: PROTECTION.iter().map(|&(bit, flag)| flag_if(map.perms.contains(bit), flag)).sum(),
            flags: if map.perms.contains(MMPermissions::SHARED) {
                libc::MAP_SHARED
            } else {
                libc::MAP_PRIVATE
            } | flag_if(has(VmFlags::GD), libc::MAP_GROWSDOWN)
                | flag_if(has(VmFlags::NR), libc::MAP_NORESERVE),
            advice: ADVICE.iter().filter(|&&(flag, _)| has(flag)).map(|&(_, advice)| advice).collect(),
            backing,
            offset: map.offset,
            loaded: saved != Saved::Nothing,
        };
        Ok((mapping, saved))
    }

    pub fn range(&self) -> Range<Address> {
        self.start..self.start + self.length
    }

    pub fn is_shared_memory(&self) -> bool {
        matches!(self.backing, Backing::Stored(_) | Backing::Segment(_))
    }

    pub fn open_file(&self, files: &mut MappedFiles) -> Result<()> {
        match &self.backing {
            Backing::Kept { path, writable } => files.open(path, *writable),
            _ => Ok(()),
        }
    }

    pub fn create(&self, process: &Remote, files: &MappedFiles) -> Result<()> {
        let map = |flags: i32, descriptor: u64, offset| {
            let flags = (self.flags | flags | libc::MAP_FIXED_NOREPLACE) as u64;
            let protection = self.first_protection() as u64;
            process.call(libc::SYS_mmap, &[self.start.0, self.length, protection, flags, descriptor, offset])
        };
        match &self.backing {
            Backing::Anonymous => map(libc::MAP_ANONYMOUS, u64::MAX, 0),
            Backing::Kept { path, writable } => map(0, files.number(path, *writable)?, self.offset),
            Backing::Stored(id) => map(0, files.stored.get(*id)?.as_raw_fd() as u64, self.offset),
            Backing::Segment(id) => process.call(libc::SYS_shmat, &[*id as u64, self.start.0, 0]),
        }?;
        for &advice in &self.advice {
            match process.call(libc::SYS_madvise, &[self.start.0, self.length, advice as u64]) {
                // This kernel may be built without huge pages or merging, and they are only hints.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
                outcome => drop(outcome?),
            }
        }
        Ok(())
    }

    /// Gives the mapping its own protection, once its pages are loaded.
    pub fn protect(&self, process: &Remote) -> Result<()> {
        if self.protection != self.first_protection() {
            let arguments = [self.start.0, self.length, self.protection as u64];
            process.call(libc::SYS_mprotect, &arguments).during(format_args!("protect {}", self.start))?;
        }
        Ok(())
    }

    fn first_protection(&self) -> i32 {
        let writable = self.loaded || matches!(self.backing, Backing::Segment(_));
        if writable { libc::PROT_READ | libc::PROT_WRITE } else { self.protection }
    }
}

fn classify(
    process: &Stopped,
    map: &MemoryMap,
    leader: &Remote,
    shared: &mut Shared,
) -> Result<(Backing, Saved)> {
    let refuse = |name: &str| Error::refused(process, format_args!("it has mapped {name}"), way_out(name));
    let is_shared = map.perms.contains(MMPermissions::SHARED);
    let flags = map.extension.vm_flags;
    let path = match &map.pathname {
        _ if flags.intersects(VmFlags::UM | VmFlags::UW) => {
            return Err(refuse("memory served by userfaultfd"));
        }
        MMapPath::Vsys(_) => {
            return Ok((Backing::Segment(shared.segments.note(process, map, leader)?), Saved::Nothing));
        }
        MMapPath::Path(path) if !is_shared && path == Path::new("/dev/zero") => {
            return Ok((Backing::Anonymous, Saved::TouchedPages));
        }
        MMapPath::Path(path) => path.as_path(),
        MMapPath::Other(name) if name.starts_with("anon_shmem:") => Path::new("/dev/zero (deleted)"),
        MMapPath::Other(name) if !name.starts_with("anon:") => return Err(refuse(name)),
        _ => return Ok((Backing::Anonymous, Saved::TouchedPages)),
    };
    let name = path.to_string_lossy();
    let named = fs::metadata(path).ok();
    let is_special = named.as_ref().map_or(!name.ends_with(" (deleted)"), |named| !named.is_file());
    if is_special || flags.intersects(VmFlags::IO | VmFlags::PF) || name.starts_with("/[aio]") {
        return Err(refuse(&name));
    }
    // Stacked file systems show another device in the list of mappings than `stat` does.
    let listed =
        Identity { device: rustix::fs::makedev(map.dev.0 as u32, map.dev.1 as u32), inode: map.inode };
    let identity = named.as_ref().map_or(listed, Identity::from);

    if !is_shared {
        if named.is_none() || shared.store.is_transient(identity, path) {
            return Ok((Backing::Anonymous, Saved::Everything));
        }
        shared.kept.note(path, Use::Mapped)?;
        return Ok((Backing::Kept { path: path.to_owned(), writable: false }, Saved::ModifiedPages));
    }
    let range = map.offset..map.offset + (map.address.1 - map.address.0);
    let writable = flags.contains(VmFlags::MW);
    if let Some(id) = shared
        .store
        .offer_mapped(identity, path, named.is_none(), writable, range, || pages::window(map, leader))?
    {
        return Ok((Backing::Stored(id), Saved::Nothing));
    }
    shared.kept.note(path, if writable { Use::Written } else { Use::Read })?;
    Ok((Backing::Kept { path: path.to_owned(), writable }, Saved::Nothing))
}

/// The files that a restore maps, each opened once for all processes.
pub struct MappedFiles<'a> {
    stored: &'a Recreated<'a>,
    kept: HashMap<(PathBuf, bool), OwnedFd>,
}

impl<'a> MappedFiles<'a> {
    pub fn new(stored: &'a Recreated) -> Self {
        Self { stored, kept: HashMap::new() }
    }

    pub(super) fn open(&mut self, path: &Path, writable: bool) -> Result<()> {
        if let Entry::Vacant(entry) = self.kept.entry((path.to_owned(), writable)) {
            let file = File::options().read(true).write(writable).open(path);
            entry.insert(file.during(format_args!("open {}", path.display()))?.into());
        }
        Ok(())
    }

    pub(super) fn number(&self, path: &Path, writable: bool) -> Result<u64> {
        let file = self.kept.get(&(path.to_owned(), writable));
        file.map(|file| file.as_raw_fd() as u64).ok_or_else(|| Error::failed("its file was not opened"))
    }
}
