//! One mapping: what backs it, which of its pages must be saved, and how to make it again.

use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw};
use sys::maps::Map;
use sys::memory::Address;

use super::mapped_files::MappedFiles;
use super::sysv::SegmentCollector;
use super::{inheritance, pages};
use crate::error::{During, Error, Result, help_for};
use crate::files::Identity;
use crate::files::collector::FileCollector;
use crate::files::kept::Use;
use crate::files::stored::StoredId;
use crate::remote::Remote;
use crate::stopped::StoppedProcess;

const ADVICE: [(&str, i32); 6] = [
    ("dc", libc::MADV_DONTFORK),
    ("wf", libc::MADV_WIPEONFORK),
    ("dd", libc::MADV_DONTDUMP),
    ("hg", libc::MADV_HUGEPAGE),
    ("nh", libc::MADV_NOHUGEPAGE),
    ("mg", libc::MADV_MERGEABLE),
];
// The C library's bindings lack these.
const MAP_DROPPABLE: i32 = 8;
const MADV_GUARD_INSTALL: u64 = 102;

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
    /// Pages that fault on any access, whatever the protection, as below a thread's stack.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub guards: Vec<Range<u64>>,
    /// Pages that it shares with the parent's mapping at its start, and that are therefore not saved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inherited: Vec<Range<u64>>,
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
        process: &StoppedProcess,
        map: &Map,
        leader: &Remote,
        files: &mut FileCollector,
        segments: &mut SegmentCollector,
    ) -> Result<(Self, Saved)> {
        let (backing, mut saved) = classify(process, map, leader, files, segments)?;
        // The vDSO keeps its key for `getrandom` in such memory. Two restarts would draw the same numbers from it.
        let is_droppable = map.has_flag("dp");
        // Spares us the page map of a reservation, which may span terabytes.
        let is_untouched = !map.has_own_pages() && !map.has_flag("gu");
        if is_droppable || is_untouched && saved != Saved::Everything {
            saved = Saved::Nothing;
        }
        let kind = match map.is_shared {
            true if saved != Saved::Everything => libc::MAP_SHARED,
            _ if is_droppable => MAP_DROPPABLE,
            _ => libc::MAP_PRIVATE,
        };
        let if_flagged = |flag, bit| if map.has_flag(flag) { bit } else { 0 };
        let mapping = Self {
            start: Address(map.range.start),
            length: map.length(),
            protection: map.protection,
            flags: kind | if_flagged("gd", libc::MAP_GROWSDOWN) | if_flagged("nr", libc::MAP_NORESERVE),
            advice: ADVICE.iter().filter(|(flag, _)| map.has_flag(flag)).map(|&(_, advice)| advice).collect(),
            backing,
            offset: map.offset,
            loaded: saved != Saved::Nothing,
            guards: Vec::new(),
            inherited: Vec::new(),
        };
        Ok((mapping, saved))
    }

    pub fn range(&self) -> Range<Address> {
        self.start..self.start + self.length
    }

    pub fn is_shared_memory(&self) -> bool {
        matches!(self.backing, Backing::Stored(_) | Backing::Segment(_))
    }

    /// The part of this mapping that a `fork` would copy from `parents`, a mapping of the parent's with the same flags.
    pub fn part_from(&self, parents: &Self) -> Option<Range<u64>> {
        let is_plain = |it: &Self| it.is_anonymous() && it.guards.is_empty();
        let is_alike = (self.flags, &self.advice) == (parents.flags, &parents.advice);
        let is_copied =
            !self.advice.iter().any(|it| [libc::MADV_DONTFORK, libc::MADV_WIPEONFORK].contains(it));
        let fits = parents.range().contains(&self.start) && self.flags & libc::MAP_GROWSDOWN == 0;
        (is_plain(self) && is_plain(parents) && is_alike && is_copied && fits)
            .then(|| self.start.0..self.range().end.min(parents.range().end).0)
    }

    /// Makes the mapping from the `part` that a forked process has kept of its parent's. Nothing may be mapped right
    /// behind that part yet.
    pub fn create_from(&self, part: Range<u64>, process: &Remote) -> Result<()> {
        for own in inheritance::without(std::slice::from_ref(&part), &self.inherited) {
            process.call(libc::SYS_madvise, &[own.start, own.end - own.start, libc::MADV_DONTNEED as u64])?;
        }
        process.call(libc::SYS_mremap, &[self.start.0, part.end - part.start, self.length, 0])?;
        process.call(libc::SYS_mprotect, &[self.start.0, self.length, self.first_protection() as u64])?;
        Ok(())
    }

    pub fn is_code(&self) -> bool {
        self.protection & libc::PROT_EXEC != 0
    }

    pub fn is_writable(&self) -> bool {
        self.protection & libc::PROT_WRITE != 0
    }

    pub fn is_anonymous(&self) -> bool {
        matches!(self.backing, Backing::Anonymous)
    }

    /// Whether the process has changed any of its pages.
    pub fn is_loaded(&self) -> bool {
        self.loaded
    }

    pub fn file(&self) -> Option<&Path> {
        let Backing::Kept { path, .. } = &self.backing else { return None };
        Some(path)
    }

    pub fn open_file(&self, files: &mut MappedFiles) -> Result<()> {
        match &self.backing {
            Backing::Kept { path, writable } => files.open(path, *writable),
            _ => Ok(()),
        }
    }

    pub fn create(&self, process: &Remote, files: &MappedFiles) -> Result<()> {
        let map = |flags: i32, descriptor: u64, offset| {
            let flags = (flags | libc::MAP_FIXED_NOREPLACE) as u64;
            let protection = self.first_protection() as u64;
            process.call(libc::SYS_mmap, &[self.start.0, self.length, protection, flags, descriptor, offset])
        };
        match &self.backing {
            // Linux before 6.11 has no droppable memory. The advice still has a `fork` wipe it.
            Backing::Anonymous if self.flags & MAP_DROPPABLE != 0 => {
                map(self.flags | libc::MAP_ANONYMOUS, u64::MAX, 0)
                    .or_else(|_| map(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, u64::MAX, 0))
            }
            Backing::Anonymous => map(self.flags | libc::MAP_ANONYMOUS, u64::MAX, 0),
            Backing::Kept { path, writable } => map(self.flags, files.number(path, *writable)?, self.offset),
            Backing::Stored(id) => map(self.flags, files.number_of_stored(*id)?, self.offset),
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

    /// Gives the mapping its own protection and its guards, once its pages are loaded.
    pub fn protect(&self, process: &Remote) -> Result<()> {
        for guard in &self.guards {
            let arguments = [guard.start, guard.end - guard.start, MADV_GUARD_INSTALL];
            process
                .call(libc::SYS_madvise, &arguments)
                .during(format_args!("guard {}", Address(guard.start)))?;
        }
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
    process: &StoppedProcess,
    map: &Map,
    leader: &Remote,
    files: &mut FileCollector,
    segments: &mut SegmentCollector,
) -> Result<(Backing, Saved)> {
    let refuse = |name: &str| Error::refused(process, format_args!("it has mapped {name}"), help_for(name));
    let has_any = |flags: &[&str]| flags.iter().any(|flag| map.has_flag(flag));
    let anonymous = Ok((Backing::Anonymous, Saved::TouchedPages));
    let path = match map.name() {
        _ if has_any(&["um", "uw", "ui"]) => return Err(refuse("memory served by userfaultfd")),
        // It would come back as plain memory, and the threads without their shadow stack pointers.
        _ if map.has_flag("ss") => {
            let help = "export GLIBC_TUNABLES=glibc.cpu.hwcaps=-SHSTK, and start the job again";
            return Err(Error::refused(process, "it has a shadow stack", help));
        }
        _ if map.is_segment() => {
            return Ok((Backing::Segment(segments.note(process, map, leader)?), Saved::Nothing));
        }
        b"" | b"[heap]" | b"[stack]" => return anonymous,
        b"/dev/zero" if !map.is_shared => return anonymous,
        name if name.starts_with(b"[anon:") => return anonymous,
        name if name.starts_with(b"[anon_shmem:") => Path::new("/dev/zero (deleted)"),
        [b'/', ..] => &map.source.name,
        name => return Err(refuse(&String::from_utf8_lossy(name))),
    };
    let name = path.to_string_lossy();
    let writable = map.is_shared && map.has_flag("mw");
    let (named, is_closed) = files.look_up(path, writable);
    let is_special = named.as_ref().map_or(!name.ends_with(" (deleted)"), |named| !named.is_file());
    if is_special || has_any(&["io", "pf"]) || name.starts_with("/[aio]") {
        return Err(refuse(&name));
    }
    // Stacked file systems show another device in the list of mappings than `stat` does.
    let listed = Identity { device: map.source.device, inode: map.source.inode };
    let identity = named.as_ref().map_or(listed, Identity::from);

    // It may have come from a daemon, as the databases of nscd do.
    if is_closed {
        return match map.is_shared && map.protection & libc::PROT_WRITE != 0 {
            true => Err(refuse(&format!("{name} for writing, and this user may not open it"))),
            false => Ok((Backing::Anonymous, Saved::Everything)),
        };
    } else if !map.is_shared {
        if named.is_none() || files.stored().is_transient(identity, path) {
            return Ok((Backing::Anonymous, Saved::Everything));
        }
        files.keep(process.pid(), path, Use::Mapped)?;
        return Ok((Backing::Kept { path: path.to_owned(), writable: false }, Saved::ModifiedPages));
    }
    let range = map.offset..map.offset + map.length();
    if let Some(id) = files
        .stored()
        .offer_mapped(identity, path, named.is_none(), writable, range, || pages::window(map, leader))?
    {
        return Ok((Backing::Stored(id), Saved::Nothing));
    }
    files.keep(process.pid(), path, if writable { Use::Written } else { Use::Read })?;
    Ok((Backing::Kept { path: path.to_owned(), writable }, Saved::Nothing))
}
