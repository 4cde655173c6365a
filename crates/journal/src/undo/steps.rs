//! The single steps of a rollback. Each can be taken back, and either way it can be repeated.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, FallocateFlags, FileType, Mode, Timespec, Timestamps, UTIME_OMIT, XattrFlags,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use snapshot::path::{As, Raw};
use sys::stat::{Stat, Time};

use super::content::{Source, Store, clip};
use crate::entry::{Attributes, Removed, Stamp};

type Xattrs = Vec<(ByteBuf, Option<ByteBuf>)>;

/// Frees a name.
#[derive(Debug, Serialize, Deserialize)]
pub enum Clear {
    File {
        #[serde(with = "As::<Raw>")]
        path: PathBuf,
        stamp: Stamp,
        has_data: bool,
    },
    Directory {
        #[serde(with = "As::<Raw>")]
        path: PathBuf,
        mode: u32,
    },
    /// It waits under another name, since the one that it is to get may not be free yet.
    Park {
        #[serde(with = "As::<Raw>")]
        path: PathBuf,
        #[serde(with = "As::<Raw>")]
        at: PathBuf,
    },
}

/// Fills a free name.
#[derive(Debug, Serialize, Deserialize)]
pub enum Place {
    Unpark {
        #[serde(with = "As::<Raw>")]
        at: PathBuf,
        #[serde(with = "As::<Raw>")]
        path: PathBuf,
    },
    Link {
        store: usize,
        #[serde(with = "As::<Raw>")]
        path: PathBuf,
    },
    Make {
        removed: Removed,
        #[serde(with = "As::<Raw>")]
        path: PathBuf,
    },
}

/// Gives a file that is in its place its old contents and attributes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Repair {
    #[serde(with = "As::<Raw>")]
    pub path: PathBuf,
    pub writes: Vec<(Range<u64>, Source)>,
    pub length: u64,
    pub modified: Option<Time>,
    pub attributes: Attributes,
    pub xattrs: Xattrs,
    /// `None` for a file that is made again.
    pub was: Option<Was>,
}

/// A file before the rollback.
#[derive(Debug, Serialize, Deserialize)]
pub struct Was {
    #[serde(with = "As::<Raw>")]
    path: PathBuf,
    stamp: Stamp,
    attributes: Attributes,
    xattrs: Xattrs,
}

/// Where the steps find old data, and keep what they displace.
pub struct Stores<'a> {
    pub journal: Vec<PathBuf>,
    pub cut_off: &'a Path,
}

impl Stores<'_> {
    /// Where the file at `path` is kept whole, or else from some offset on.
    fn keeping(&self, path: &Path, offset: Option<u64>) -> PathBuf {
        const MAX_NAME: usize = 255;
        let kept = self.cut_off.join(path.strip_prefix("/").unwrap_or(path));
        let Some(offset) = offset else { return kept };
        let (name, suffix) = (kept.file_name().unwrap_or_default().as_bytes(), format!(".from-{offset}"));
        let name = match name.len() + suffix.len() {
            ..=MAX_NAME => [name, suffix.as_bytes()].concat(),
            _ => [&name[..200], format!("-{:08x}{suffix}", crc32fast::hash(name)).as_bytes()].concat(),
        };
        kept.with_file_name(std::ffi::OsString::from_vec(name))
    }
}

impl Clear {
    pub fn path(&self) -> &Path {
        let (Self::File { path, .. } | Self::Directory { path, .. } | Self::Park { path, .. }) = self;
        path
    }

    pub fn keep(&self, stores: &Stores) -> io::Result<()> {
        let Self::File { path, has_data: true, .. } = self else { return Ok(()) };
        let kept = stores.keeping(path, None);
        make_parent(&kept)?;
        unless(ErrorKind::NotFound, fs::remove_file(&kept))?;
        unless(ErrorKind::NotFound, duplicate(path, &kept))
    }

    /// Makes what was kept a file of its own, if the job still has the inode under another name.
    pub fn detach(&self, stores: &Stores) -> io::Result<()> {
        let kept = stores.keeping(self.path(), None);
        match (self, Stat::of_name(&kept)?) {
            (Self::File { .. }, Some(stat)) if stat.kind == FileType::RegularFile && stat.links > 1 => {
                copy_whole(&kept, &kept, &stat)
            }
            _ => Ok(()),
        }
    }

    pub fn take(&self) -> io::Result<()> {
        let clear = || match self {
            Self::File { path, stamp, .. } => match Stat::of_name(path)? {
                Some(now) if now.kind == FileType::RegularFile && Stamp::from(&now) != *stamp => {
                    Err(io::Error::other("it has changed since the rollback began"))
                }
                _ => fs::remove_file(path),
            },
            Self::Directory { path, .. } => fs::remove_dir(path),
            Self::Park { at, .. } if at.symlink_metadata().is_ok() => Ok(()),
            Self::Park { path, at } => with_access(path, || fs::rename(path, at)),
        };
        unless(ErrorKind::NotFound, within_parent(self.path(), clear))
    }

    pub fn take_back(&self, stores: &Stores) -> io::Result<()> {
        within_parent(self.path(), || match self {
            _ if self.path().symlink_metadata().is_ok() => Ok(()),
            Self::File { path, .. } => {
                unless(ErrorKind::NotFound, duplicate(&stores.keeping(path, None), path))
            }
            Self::Directory { path, mode } => {
                fs::create_dir(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(*mode)))
            }
            Self::Park { path, at } => unless(ErrorKind::NotFound, with_access(at, || fs::rename(at, path))),
        })
    }
}

impl Place {
    pub fn path(&self) -> &Path {
        let (Self::Unpark { path, .. } | Self::Link { path, .. } | Self::Make { path, .. }) = self;
        path
    }

    pub fn take(&self, stores: &Stores) -> io::Result<()> {
        within_parent(self.path(), || match self {
            _ if self.path().symlink_metadata().is_ok() => Ok(()),
            Self::Unpark { at, path } => with_access(at, || fs::rename(at, path)),
            Self::Link { store, path } => duplicate(&stores.journal[*store], path),
            Self::Make { removed: Removed::Directory(_), path } => DirBuilder::new().mode(0o700).create(path),
            Self::Make { removed: Removed::Symlink(target), path } => symlink(target, path),
            Self::Make { removed: Removed::Fifo(_), path } => make_fifo(path, 0o600),
            Self::Make { path, .. } => {
                File::options().write(true).create_new(true).mode(0o600).open(path).map(drop)
            }
        })
    }

    pub fn take_back(&self) -> io::Result<()> {
        let clear = || match self {
            Self::Unpark { at, .. } if at.symlink_metadata().is_ok() => Ok(()),
            Self::Unpark { at, path } => with_access(path, || fs::rename(path, at)),
            Self::Make { removed: Removed::Directory(_), path } => fs::remove_dir(path),
            Self::Link { path, .. } | Self::Make { path, .. } => fs::remove_file(path),
        };
        unless(ErrorKind::NotFound, within_parent(self.path(), clear))
    }
}

impl Was {
    pub fn of(path: &Path, stat: &Stat, xattrs: &BTreeMap<ByteBuf, Option<ByteBuf>>) -> Self {
        let read = |name: &ByteBuf| {
            let mut value = vec![0; 64 << 10];
            let length = rustix::fs::lgetxattr(path, &name[..], &mut value).ok();
            (name.clone(), length.map(|length| value[..length].to_vec().into()))
        };
        let xattrs = xattrs.keys().map(read).collect();
        Self { path: path.to_owned(), stamp: stat.into(), attributes: stat.into(), xattrs }
    }
}

impl Repair {
    pub fn is_needed(&self) -> bool {
        self.was.as_ref().is_none_or(|was| {
            let has_other_date = self.modified.is_some_and(|modified| modified != was.stamp.modified);
            self.changes_bytes()
                || has_other_date
                || self.attributes != was.attributes
                || self.xattrs != was.xattrs
        })
    }

    fn old_size(&self) -> u64 {
        self.was.as_ref().map_or(0, |was| was.stamp.size)
    }

    fn changes_bytes(&self) -> bool {
        !self.writes.is_empty() || self.length != self.old_size()
    }

    /// The present bytes that it overwrites or cuts off, in order.
    fn displaced(&self) -> Vec<Range<u64>> {
        let written = self.writes.iter().map(|(range, _)| range.clone());
        let all = written.chain(Some(self.length..u64::MAX)).map(|range| clip(&range, &(0..self.old_size())));
        all.filter(|range| !range.is_empty()).collect()
    }

    /// Where those are kept, and the offset at which that file begins.
    fn kept(&self, stores: &Stores) -> Option<(PathBuf, u64)> {
        let start = self.displaced().first()?.start;
        // By its present name, like all else there: another file may now be where one of its directories will be.
        Some((stores.keeping(&self.was.as_ref()?.path, Some(start)), start))
    }

    pub fn keep(&self, stores: &Stores) -> io::Result<()> {
        let Some((was, (kept, start))) = self.was.as_ref().zip(self.kept(stores)) else { return Ok(()) };
        make_parent(&kept)?;
        let kept = File::options().write(true).create(true).truncate(true).mode(0o600).open(kept)?;
        let file = with_access(&was.path, || File::open(&was.path))?;
        self.displaced()
            .into_iter()
            .try_for_each(|range| copy(&file, range.start, &kept, range.start - start..range.end - start))
    }

    pub fn take(&self, stores: &Stores) -> io::Result<()> {
        if self.changes_bytes() {
            let file = with_access(&self.path, || File::options().write(true).open(&self.path))?;
            let (kept, mut open) = (self.kept(stores).unwrap_or_default(), None::<(Store, File)>);
            for (range, source) in &self.writes {
                let (path, start) = match source.store {
                    Store::Zeros => {
                        zero(&file, range)?;
                        continue;
                    }
                    Store::Present => (&kept.0, kept.1),
                    Store::Journal(index) => (&stores.journal[index], 0),
                };
                let from = match open.take().filter(|(store, _)| *store == source.store) {
                    Some((_, from)) => from,
                    None => File::open(path)?,
                };
                copy(&from, source.offset_of(range.start) - start, &file, range.clone())?;
                open = Some((source.store, from));
            }
            file.set_len(self.length)?;
        }
        describe(&self.path, self.modified, self.attributes, &self.xattrs)
    }

    pub fn take_back(&self, stores: &Stores) -> io::Result<()> {
        let Some(was) = self.was.as_ref().filter(|_| self.path.symlink_metadata().is_ok()) else {
            return Ok(());
        };
        if self.changes_bytes() {
            let file = with_access(&self.path, || File::options().write(true).open(&self.path))?;
            if let Some((kept, start)) = self.kept(stores) {
                let kept = File::open(kept)?;
                self.displaced()
                    .into_iter()
                    .try_for_each(|range| copy(&kept, range.start - start, &file, range))?;
            }
            file.set_len(was.stamp.size)?;
        }
        describe(&self.path, Some(was.stamp.modified), was.attributes, &was.xattrs)
    }
}

/// Sets what differs.
fn describe(path: &Path, modified: Option<Time>, attributes: Attributes, xattrs: &Xattrs) -> io::Result<()> {
    for (name, value) in xattrs {
        with_access(path, || match value {
            Some(value) => Ok(rustix::fs::lsetxattr(path, &name[..], value, XattrFlags::empty())?),
            None => rustix::fs::lremovexattr(path, &name[..]).or_else(|error| match error {
                Errno::NODATA => Ok(()),
                error => Err(error.into()),
            }),
        })?;
    }
    let now = Stat::of_name(path)?.ok_or(ErrorKind::NotFound)?;
    // Of another user's file, the job could change the contents alone.
    if now.owner != attributes.owner {
        unless(
            ErrorKind::PermissionDenied,
            lchown(path, Some(attributes.owner.0), Some(attributes.owner.1)),
        )?;
    }
    if (now.mode != attributes.mode || now.owner != attributes.owner) && now.kind != FileType::Symlink {
        unless(
            ErrorKind::PermissionDenied,
            fs::set_permissions(path, Permissions::from_mode(attributes.mode)),
        )?;
    }
    modified.map_or(Ok(()), |modified| unless(ErrorKind::PermissionDenied, set_date(path, modified)))
}

fn set_date(path: &Path, (seconds, nanoseconds): Time) -> io::Result<()> {
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() },
    };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Makes `to` a link to `from`, or else a copy.
fn duplicate(from: &Path, to: &Path) -> io::Result<()> {
    if fs::hard_link(from, to).is_ok() {
        return Ok(());
    }
    let stat = Stat::of_name(from)?.ok_or(ErrorKind::NotFound)?;
    match stat.kind {
        FileType::Symlink => symlink(fs::read_link(from)?, to),
        FileType::RegularFile => copy_whole(from, to, &stat),
        _ => make_fifo(to, stat.mode),
    }
}

/// The copy appears whole.
fn copy_whole(from: &Path, to: &Path, stat: &Stat) -> io::Result<()> {
    let draft = to.with_file_name(format!(".rankrun-{:08x}", crc32fast::hash(to.as_os_str().as_bytes())));
    unless(ErrorKind::NotFound, fs::remove_file(&draft))?;
    with_access(from, || fs::copy(from, &draft))?;
    describe(&draft, Some(stat.modified), stat.into(), &Vec::new())?;
    fs::rename(draft, to)
}

fn make_fifo(path: &Path, mode: u32) -> io::Result<()> {
    Ok(rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::from_raw_mode(mode), 0)?)
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| DirBuilder::new().recursive(true).mode(0o700).create(parent))
}

fn copy(mut from: &File, offset: u64, mut to: &File, range: Range<u64>) -> io::Result<()> {
    from.seek(SeekFrom::Start(offset))?;
    to.seek(SeekFrom::Start(range.start))?;
    let length = range.end - range.start;
    if io::copy(&mut from.take(length), &mut to)? == length {
        Ok(())
    } else {
        Err(ErrorKind::UnexpectedEof.into())
    }
}

fn zero(mut file: &File, range: &Range<u64>) -> io::Result<()> {
    let (hole, length) = (FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range.end - range.start);
    rustix::fs::fallocate(file, hole, range.start, length).or_else(|_| {
        file.seek(SeekFrom::Start(range.start))?;
        io::copy(&mut io::repeat(0).take(length), &mut file).map(drop)
    })
}

/// Does `work` although the job has taken its own rights to `path` away.
fn with_access<T>(path: &Path, work: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let denial = match work() {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => error,
        outcome => return outcome,
    };
    // By a handle, since `work` may move it.
    let handle =
        rustix::fs::open(path, rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC, Mode::empty())?;
    let link = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
    let mode = Stat::of(link.as_ref())?.mode;
    fs::set_permissions(&link, Permissions::from_mode(mode | 0o700)).map_err(|_| denial)?;
    let outcome = work();
    fs::set_permissions(&link, Permissions::from_mode(mode)).and(outcome)
}

fn within_parent(path: &Path, work: impl Fn() -> io::Result<()>) -> io::Result<()> {
    with_access(path.parent().unwrap_or(path), work)
}

fn unless(harmless: ErrorKind, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}
