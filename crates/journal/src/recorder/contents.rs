//! Records changes to what a file holds, and to its attributes.
//!
//! Plain writes are seen only on *watched* descriptors. For any other, all that it could overwrite is kept as soon as
//! it could: when it is opened, when it seeks, and when the interval begins.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD, FileType, OFlags};
use rustix::io::Errno;
use sys::descriptor::{Description, Descriptor};
use sys::stat::Stat;

use super::authorship::CHECKED_BYTES;
use super::changes::{Changes, Key, Target};
use super::places::SHARED_MEMORY;
use crate::entry::{Change, Data, FileId};
use crate::error::{At, Result};

/// The most old bytes in one entry of the log.
const INLINE_BYTES: u64 = 256 << 10;
/// From this many on, they go into a file of their own, which the file system may clone or copy by itself.
const SEPARATE_BYTES: u64 = 16 << 20;
/// From this many on, holes are looked for.
const SPARSE_BYTES: u64 = 64 << 10;
/// The longest value of an extended attribute; the kernel's limit.
const MAX_XATTR: usize = 64 << 10;

/// What becomes of a descriptor that is being opened for writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Open {
    /// It can only add to the end until it seeks, or is not recorded at all.
    Unwatched,
    /// Its writes are to be shown to [`Changes::write`], or else the descriptor to [`Changes::hold`].
    Watched,
}

/// A write through a descriptor.
pub struct Write<'a> {
    /// Which.
    pub descriptor: Descriptor,
    /// Where to, if not at its own offset.
    pub offset: Option<u64>,
    /// Whether the call asks for the end of the file.
    pub appends: bool,
    /// At most how many bytes.
    pub length: u64,
    /// Gives at most so many of the last of them, if they are known.
    pub tail: &'a dyn Fn(u64) -> Option<Vec<u8>>,
}

impl Changes {
    /// `path` is opened for writing, with `flags`. It is what `found` says, if anything.
    pub fn open(
        &mut self,
        path: &Path,
        mut found: Option<Stat>,
        flags: OFlags,
        can_watch: impl FnOnce() -> bool,
    ) -> Result<Open> {
        if self.places.is_exempt(path) {
            return Ok(Open::Unwatched);
        } else if found.is_none() && path.parent().is_some_and(|parent| self.places.refresh(parent)) {
            found = Stat::of_name(path).ok().flatten();
        }
        let found = found.as_ref();
        // A file that is read as well tends to be written all over. New shared memory is only ever mapped.
        let is_random = flags.contains(OFlags::RDWR) && (found.is_some() || !path.starts_with(SHARED_MEMORY));
        let mut is_watched = is_random || flags.contains(OFlags::APPEND);
        let key = match found {
            None if flags.contains(OFlags::CREATE) => self.create_file(path)?,
            Some(found)
                if is_file(found) && !flags.contains(OFlags::CREATE | OFlags::EXCL) && may_write(path) =>
            {
                is_watched |= !flags.contains(OFlags::TRUNC);
                self.catch_up();
                self.find_as(Target::Name(path), found)
            }
            _ => None,
        };
        let Some(key) = key else { return Ok(Open::Unwatched) };
        self.file(key).authorship.opened();
        let (is_watched, appends) = (is_watched && can_watch(), flags.contains(OFlags::APPEND));
        let is_emptied = flags.contains(OFlags::TRUNC) && found.is_some_and(|found| found.size > 0);
        if is_emptied || !is_watched || found.is_none() && !appends {
            let start = if appends && !is_emptied { u64::MAX } else { 0 };
            self.give_up(key, Target::Name(path), start..u64::MAX)?;
        } else if flags.contains(OFlags::TRUNC) {
            // Its date changes even so.
            self.declare(key, Target::Name(path))?;
        }
        Ok(if is_watched { Open::Watched } else { Open::Unwatched })
    }

    /// A descriptor is written through.
    pub fn write(&mut self, write: &Write) -> Result<()> {
        let target = Target::Descriptor(write.descriptor);
        let Some(stat) = Stat::cached(&write.descriptor.link()).ok().filter(is_file) else { return Ok(()) };
        let Some(key) = self.find_as(target, &stat) else { return Ok(()) };
        // Most writes are to such a file, of which there is nothing to keep or to learn.
        if self.file(key).is_new && self.file(key).authorship.is_opaque() {
            self.file(key).authorship.touched();
            return Ok(());
        }
        let Some(description) = write.descriptor.describe().ok().filter(Description::is_writable) else {
            return Ok(());
        };
        if write.length == 0 || self.declare(key, target)?.is_none() {
            return Ok(());
        }
        let appends = write.appends || description.appends();
        let start = if appends { stat.size } else { write.offset.unwrap_or(description.offset) };
        let range = start..start.saturating_add(write.length);
        let mut at_risk = if appends { 0..0 } else { range.clone() };
        if write.offset.is_none() && !appends {
            // Another thread's write may have been let through, and have yet to move the offset that they share.
            let (thread, last) = (write.descriptor.thread, &mut self.file(key).last_write);
            if let Some((_, theirs)) =
                last.as_ref().filter(|last| last.0 != thread && last.1.contains(&start))
            {
                at_risk.end = theirs.end.saturating_add(write.length);
            }
            *last = Some((thread, at_risk.clone()));
        }
        self.save(key, target, at_risk.clone())?;
        if range.end.max(at_risk.end) > stat.size.min(self.file(key).old_length) {
            self.note_resize(key)?;
        }
        let authorship = &mut self.file(key).authorship;
        authorship.wrote(range.clone(), stat.size, || (write.tail)(CHECKED_BYTES));
        authorship.await_write(write.descriptor.thread, range, (&stat).into());
        self.batch.is_urgent |= description.flags.intersects(OFlags::DSYNC | OFlags::DIRECT);
        Ok(())
    }

    /// The job has had `descriptor` open since before the interval.
    pub fn inherit(&mut self, descriptor: Descriptor, is_watched: bool) -> Result<()> {
        let Some((key, ..)) = self.find_writable(descriptor) else { return Ok(()) };
        self.file(key).authorship.opened();
        if is_watched { Ok(()) } else { self.hold(descriptor, Some(descriptor), |offset, _| offset) }
    }

    /// A descriptor that is not watched is, or is about to be, the same as `descriptor`: `holder`, if its number is
    /// known. Its offset is about to be what `seek` makes of the present one and the file's length.
    pub fn hold(
        &mut self,
        descriptor: Descriptor,
        holder: Option<Descriptor>,
        seek: impl FnOnce(u64, u64) -> u64,
    ) -> Result<()> {
        let Some((key, stat, description)) = self.find_writable(descriptor) else { return Ok(()) };
        let target = Target::Descriptor(descriptor);
        if self.declare(key, target)?.is_none() {
            return Ok(());
        }
        let offset = if description.appends() { stat.size } else { seek(description.offset, stat.size) };
        self.file(key).authorship.held(holder, stat.size);
        match description.appends() || offset == stat.size && offset >= self.file(key).old_length {
            true => self.note_resize(key),
            false => self.give_up(key, target, offset..u64::MAX),
        }
    }

    /// A file's length is set.
    pub fn truncate(&mut self, target: Target, length: u64) -> Result<()> {
        let Some((key, stat)) = self.find_to_change(target) else { return Ok(()) };
        if self.declare(key, target)?.is_none() {
            return Ok(());
        } else if length < stat.size {
            return self.give_up(key, target, length..u64::MAX);
        }
        // This host's idea of the length may be old.
        self.save(key, target, length..u64::MAX)?;
        self.file(key).authorship.lengthened(stat.size..length);
        self.note_resize(key)
    }

    /// Anything may happen to `range` of a file, and its length may change.
    pub fn replace(&mut self, target: Target, range: Range<u64>) -> Result<()> {
        self.find_to_change(target).map_or(Ok(()), |(key, _)| self.give_up(key, target, range))
    }

    /// `range` of a file is mapped, shared and writable. If it `was_mapped`, that is so since before the interval.
    pub fn map(&mut self, target: Target, range: Range<u64>, was_mapped: bool) -> Result<()> {
        let found = match target {
            // Its mode may have changed since it was opened.
            Target::Name(_) => self.find(target).filter(|(_, stat)| is_file(stat)),
            Target::Descriptor(_) => self.find_to_change(target),
        };
        let Some((key, _)) = found else { return Ok(()) };
        let file = self.file(key);
        file.is_in_image |= was_mapped && file.path.starts_with(SHARED_MEMORY);
        file.authorship.mapped();
        let range = if file.is_in_image { 0..0 } else { range };
        self.declare(key, target)?;
        self.save(key, target, range)?;
        // `msync` is not seen.
        self.batch.is_urgent |= !was_mapped && !self.file(key).is_new;
        Ok(())
    }

    /// A file's mode, owner or times are set.
    pub fn set_attributes(&mut self, target: Target) -> Result<()> {
        let Some((key, stat, id)) = self.find_old(target)? else { return Ok(()) };
        let file = self.file(key);
        match (std::mem::replace(&mut file.has_attributes, true), file.volume) {
            (true, _) => Ok(()),
            (false, volume) => self.push(volume, Change::Attributes(id, (&stat).into()), &[]),
        }
    }

    /// One of a file's extended attributes is set or removed.
    pub fn set_xattr(&mut self, target: Target, name: &[u8]) -> Result<()> {
        // An access control list sets the mode too.
        self.set_attributes(target)?;
        let Some((key, _, id)) = self.find_old(target)? else { return Ok(()) };
        if self.file(key).xattrs.iter().any(|saved| saved == name) {
            return Ok(());
        }
        let mut value = vec![0; MAX_XATTR];
        let length = match target {
            Target::Name(path) => rustix::fs::lgetxattr(path, name, &mut value),
            Target::Descriptor(descriptor) => rustix::fs::getxattr(descriptor.link(), name, &mut value),
        };
        let value = match length {
            Ok(length) => Some(value[..length].to_vec().into()),
            Err(Errno::NODATA) => None,
            Err(_) => return Ok(()),
        };
        self.file(key).xattrs.push(name.to_vec());
        let volume = self.file(key).volume;
        self.push(volume, Change::Xattr(id, name.to_vec().into(), value), &[])
    }

    /// A file that is older than the interval, and about to be touched.
    fn find_old(&mut self, target: Target) -> Result<Option<(Key, Stat, FileId)>> {
        let Some((key, stat)) = self.find(target) else { return Ok(None) };
        self.catch_up();
        self.file(key).authorship.touched();
        if self.file(key).is_new {
            return Ok(None);
        }
        Ok(self.declare(key, target)?.map(|id| (key, stat, id)))
    }

    fn find_writable(&mut self, descriptor: Descriptor) -> Option<(Key, Stat, Description)> {
        let description = descriptor.describe().ok().filter(Description::is_writable)?;
        let stat = Stat::cached(&descriptor.link()).ok().filter(is_file)?;
        Some((self.find_as(Target::Descriptor(descriptor), &stat)?, stat, description))
    }

    fn find_to_change(&mut self, target: Target) -> Option<(Key, Stat)> {
        match target {
            Target::Descriptor(descriptor) => {
                self.find_writable(descriptor).map(|(key, stat, _)| (key, stat))
            }
            Target::Name(path) => {
                self.catch_up();
                self.find(target).filter(|(_, stat)| is_file(stat) && may_write(path))
            }
        }
    }

    /// Keeps `range`, and no longer tells which bytes the job writes.
    pub(super) fn give_up(&mut self, key: Key, target: Target, range: Range<u64>) -> Result<()> {
        self.file(key).authorship.obscure();
        self.declare(key, target)?;
        self.save(key, target, range)?;
        self.note_resize(key)
    }

    fn note_resize(&mut self, key: Key) -> Result<()> {
        let file = self.file(key);
        match (file.id, file.volume) {
            (Some(id), volume) if !file.is_new && !std::mem::replace(&mut file.is_resized, true) => {
                self.push(volume, Change::Resized(id), &[])
            }
            _ => Ok(()),
        }
    }

    /// Keeps the old bytes in `range` that have not been kept yet.
    fn save(&mut self, key: Key, target: Target, range: Range<u64>) -> Result<()> {
        let file = self.file(key);
        let range = range.start..range.end.min(file.old_length);
        let Some(id) = file.id.filter(|_| !range.is_empty()) else { return Ok(()) };
        let (gaps, volume) = (Vec::from_iter(file.saved.gaps(&range)), file.volume);
        if gaps.is_empty() {
            return Ok(());
        }
        let (source, path) = (open_uncached(&target.reach()), file.path.clone());
        let source = match source {
            // The caller has been killed, or another host has removed the file.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            source => source.at("read", &path)?,
        };
        // Whichever host has shortened it has kept the rest.
        let size = source.metadata().at("read", &path)?.len();
        for gap in gaps {
            let (mut start, end) = (gap.start, gap.end.min(size));
            while start < end {
                let (length, is_hole) = next_run(&source, start..end);
                let (length, data, bytes) = match is_hole {
                    true => (length, Data::Zeros, Vec::new()),
                    false => self.copy(&source, &path, start, length)?,
                };
                self.push(volume, Change::Bytes(id, start..start + length, data), &bytes)?;
                start = if length == 0 { end } else { start + length };
            }
        }
        self.file(key).saved.insert(range);
        Ok(())
    }

    /// Keeps at most `length` bytes from `start` on. Returns how many, where, and those that go into the log.
    fn copy(
        &mut self,
        mut source: &File,
        path: &Path,
        start: u64,
        length: u64,
    ) -> Result<(u64, Data, Vec<u8>)> {
        if let Some((name, kept)) = (length >= SEPARATE_BYTES).then(|| self.place_to_keep()).flatten() {
            let mut copy = || {
                let mut file = File::options().write(true).create_new(true).mode(0o600).open(&kept)?;
                source.seek(SeekFrom::Start(start))?;
                let length = io::copy(&mut source.take(length), &mut file)?;
                file.sync_all().map(|()| length)
            };
            self.batch.is_urgent = true;
            return Ok((copy().at("write", &kept)?, Data::Kept(name), Vec::new()));
        }
        let mut bytes = vec![0; length.min(INLINE_BYTES) as usize];
        let length = source.read_at(&mut bytes, start).at("read", path)?;
        bytes.truncate(length);
        Ok((length as u64, Data::Inline, bytes))
    }
}

/// While a file is open for writing on this host, NFS keeps its pages whatever other hosts have written. Direct reads
/// ask the server, and need no alignment there.
fn open_uncached(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    if rustix::fs::fstatfs(&file)?.f_type == rustix::fs::NFS_SUPER_MAGIC {
        rustix::fs::fcntl_setfl(&file, OFlags::DIRECT)?;
    }
    Ok(file)
}

/// The length of the data or the hole with which `range` begins, and whether it is a hole.
fn next_run(file: &File, range: Range<u64>) -> (u64, bool) {
    use rustix::fs::SeekFrom::{Data, Hole};
    let up_to = |end: u64| end.clamp(range.start + 1, range.end) - range.start;
    if range.end - range.start < SPARSE_BYTES {
        return (up_to(u64::MAX), false);
    }
    match rustix::fs::seek(file, Data(range.start)) {
        Err(Errno::NXIO) => (up_to(u64::MAX), true),
        Ok(data) if data > range.start => (up_to(data), true),
        _ => (up_to(rustix::fs::seek(file, Hole(range.start)).unwrap_or(u64::MAX)), false),
    }
}

fn is_file(stat: &Stat) -> bool {
    stat.kind == FileType::RegularFile
}

pub(super) fn may_write(path: &Path) -> bool {
    rustix::fs::accessat(CWD, path, Access::WRITE_OK, AtFlags::empty()).is_ok()
}
