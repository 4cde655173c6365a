//! Files whose contents go into the image, because they will not outlive the job: deleted files, memfds,
//! anonymous shared memory, and whatever is in `/dev/shm` or the job's private directories.
//!
//! Each is stored once, however many processes hold or map it, so that they share it again afterwards.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags, SeekFrom};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use snapshot::Zeros;
use snapshot::path::{As, Raw};

use super::names::free_name;
use super::{Identity, reopen_to_read};
use crate::blobs::{BlobQueue, Loader, Source, Window, push_extent};
use crate::error::{During, Error, Result};

pub const SHARED_MEMORY: &str = "/dev/shm";
const SSSD_CACHE: &str = "sss/mc";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StoredId(usize);

#[derive(Debug, Serialize, Deserialize)]
pub struct StoredFile {
    /// Its hard links, if it has any left.
    #[serde(with = "As::<Vec<Raw>>")]
    names: Vec<PathBuf>,
    /// What the kernel showed as its path, from which an unnamed file's kind and place are told.
    #[serde(with = "As::<Raw>")]
    shown_as: PathBuf,
    /// Whether it is shared memory.
    mapped: bool,
    /// Whether the job can only read it. It is then someone else's, and made again only if it is gone.
    borrowed: bool,
    size: u64,
    mode: u32,
    seals: u32,
}

/// Collects the files to store during a capture.
#[derive(Default)]
pub struct StoredFiles {
    files: Vec<(StoredFile, Source)>,
    ids: HashMap<Identity, StoredId>,
    /// `sem_open` maps a file under one name and keeps it under another, so only a listing finds it.
    in_shared_memory: HashMap<Identity, PathBuf>,
}

impl StoredFiles {
    pub fn new() -> Self {
        let entries = fs::read_dir(SHARED_MEMORY).into_iter().flatten().flatten();
        let named = entries.filter_map(|entry| Some((Identity::from(&entry.metadata().ok()?), entry.path())));
        Self { in_shared_memory: named.collect(), ..Self::default() }
    }

    pub fn contains(&self, file: &Metadata) -> bool {
        self.ids.contains_key(&Identity::from(file))
    }

    pub fn add_named(&mut self, path: &Path) -> Result<StoredId> {
        let file = File::open(path).during(format_args!("read {}", path.display()))?;
        let id = self.add(file, path)?;
        self.files[id.0].0.names.push(path.to_owned());
        self.files[id.0].0.borrowed = false;
        Ok(id)
    }

    /// Stores a file that stays where it is, to be made again only where it is gone. Returns whether it can be read.
    pub fn add_copy(&mut self, path: &Path) -> bool {
        let Ok((metadata, open)) = File::open(path).and_then(|open| Ok((open.metadata()?, open))) else {
            return false;
        };
        let (names, size, mode) = (vec![path.to_owned()], metadata.len(), metadata.mode() & 0o777);
        self.files.push((
            StoredFile { names, borrowed: true, size, mode, ..StoredFile::new(path) },
            Source::File(open),
        ));
        true
    }

    /// Stores a file that the job has made in shared memory, to be made again only where it is gone.
    pub fn add_shared(&mut self, path: &Path) -> Result<()> {
        match fs::symlink_metadata(path) {
            Ok(found) if found.is_file() => self.by_name(Identity::from(&found), path, false).map(drop),
            _ => Ok(()),
        }
    }

    /// Stores the regular file behind a descriptor, unless it can be kept where it is.
    pub fn offer_open(
        &mut self,
        file: BorrowedFd,
        metadata: &Metadata,
        shown_as: &Path,
        writable: bool,
    ) -> Result<Option<StoredId>> {
        let identity = Identity::from(metadata);
        if let Some(id) = self.by_name(identity, shown_as, writable)? {
            return Ok(Some(id));
        }
        let reachable = fs::metadata(shown_as).is_ok_and(|named| Identity::from(&named) == identity);
        if reachable && !counts_as_deleted(shown_as) {
            Ok(None)
        } else {
            self.add(reopen_to_read(file)?, shown_as).map(Some)
        }
    }

    /// Stores the file behind a shared mapping, unless it can be kept where it is. Descriptors must have
    /// been offered first, since they show the true size and the holes.
    pub fn offer_mapped(
        &mut self,
        identity: Identity,
        shown_as: &Path,
        deleted: bool,
        writable: bool,
        range: Range<u64>,
        window: impl FnOnce() -> io::Result<Window>,
    ) -> Result<Option<StoredId>> {
        let id = match self.by_name(identity, shown_as, writable)? {
            Some(id) => id,
            None if deleted || counts_as_deleted(shown_as) => {
                self.push(identity, StoredFile::new(shown_as), Source::Windows(Vec::new()))
            }
            None => return Ok(None),
        };
        let (file, source) = &mut self.files[id.0];
        file.mapped = true;
        let covers = |seen: &Window| seen.range.start <= range.start && range.end <= seen.range.end;
        if let Source::Windows(windows) = source
            && !windows.iter().any(covers)
        {
            file.size = file.size.max(range.end);
            windows.push(window()?);
        }
        Ok(Some(id))
    }

    /// Whether a file that still has a name will be gone by the time of a restart.
    pub fn is_transient(&self, identity: Identity, path: &Path) -> bool {
        self.ids.contains_key(&identity) || path.starts_with(SHARED_MEMORY) || counts_as_deleted(path)
    }

    pub fn finish(self, blobs: &mut BlobQueue) -> Result<Vec<StoredFile>> {
        let mut files = Vec::new();
        for (index, (file, source)) in self.files.into_iter().enumerate() {
            let extents = match &source {
                Source::File(open) => data_in(open, file.size)?,
                Source::Windows(windows) => visible_through(windows),
                Source::Memory(_) | Source::Forked(_) => Vec::new(),
            };
            blobs.add(blob_name(index), source, extents, Zeros::Omit);
            files.push(file);
        }
        Ok(files)
    }

    fn by_name(&mut self, identity: Identity, shown_as: &Path, writable: bool) -> Result<Option<StoredId>> {
        if let Some(&id) = self.ids.get(&identity) {
            self.files[id.0].0.borrowed &= !writable;
            return Ok(Some(id));
        }
        let nested = (shown_as.starts_with(SHARED_MEMORY) && shown_as.exists()).then(|| shown_as.to_owned());
        let Some(path) = self.in_shared_memory.remove(&identity).or(nested) else { return Ok(None) };
        let id = self.add_named(&path)?;
        self.files[id.0].0.borrowed = !writable;
        Ok(Some(id))
    }

    fn add(&mut self, open: File, shown_as: &Path) -> Result<StoredId> {
        let metadata = open.metadata()?;
        if let Some(&id) = self.ids.get(&Identity::from(&metadata)) {
            return Ok(id);
        }
        let seals = rustix::fs::fcntl_get_seals(&open).map_or(0, |seals| seals.bits());
        let file = StoredFile {
            size: metadata.len(),
            mode: metadata.mode() & 0o777,
            seals,
            ..StoredFile::new(shown_as)
        };
        Ok(self.push(Identity::from(&metadata), file, Source::File(open)))
    }

    fn push(&mut self, identity: Identity, file: StoredFile, source: Source) -> StoredId {
        let id = StoredId(self.files.len());
        self.files.push((file, source));
        self.ids.insert(identity, id);
        id
    }
}

impl StoredFile {
    fn new(shown_as: &Path) -> Self {
        Self {
            names: Vec::new(),
            shown_as: shown_as.to_owned(),
            mapped: false,
            borrowed: false,
            size: 0,
            mode: 0o600,
            seals: 0,
        }
    }

    fn memfd_name(&self) -> Option<&str> {
        self.shown_as.to_str()?.strip_prefix("/memfd:")?.strip_suffix(" (deleted)")
    }

    fn create(&self, created: &mut Vec<PathBuf>) -> Result<File> {
        let Some((first, links)) = self.names.split_first() else { return Ok(self.create_unnamed()?) };
        for name in &self.names {
            free_name(name)?;
        }
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(first)?;
        created.extend(self.names.iter().cloned());
        links.iter().try_for_each(|link| fs::hard_link(first, link))?;
        Ok(file)
    }

    /// The one that it was in, or else the nearest above that, if this user may make a file there.
    fn nearest_directory(&self) -> Option<&Path> {
        let nearest = self.shown_as.ancestors().skip(1).find(|directory| directory.is_dir());
        nearest.filter(|directory| rustix::fs::access(*directory, rustix::fs::Access::WRITE_OK).is_ok())
    }

    /// A deleted file goes back to its file system if it can, since it may be too large for memory.
    fn create_unnamed(&self) -> io::Result<File> {
        let in_memory = self.memfd_name().is_some() || self.shown_as == Path::new("/dev/zero (deleted)");
        if let Some(Ok(file)) = self.nearest_directory().filter(|_| !in_memory).map(create_deleted) {
            return Ok(file);
        }
        let name = self.memfd_name().unwrap_or("rankrun");
        Ok(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
    }
}

/// The stored files of an image, back in existence and open for reading and writing.
/// A borrowed file that is still there has no record here, and is open only for reading.
pub struct Recreated<'a> {
    files: Vec<(Option<&'a StoredFile>, File)>,
    /// The borrowed files whose names cannot be had here, as in another allocation's directory, with their indices.
    nameless: HashMap<&'a Path, usize>,
}

impl<'a> Recreated<'a> {
    /// Adds to `created` the names that it makes.
    pub fn new(files: &'a [StoredFile], loader: &mut Loader, created: &mut Vec<PathBuf>) -> Result<Self> {
        let mut nameless = HashMap::new();
        let recreate = |(index, stored): (usize, &'a StoredFile)| {
            if let Some(Ok(file)) = stored.names.first().filter(|_| stored.borrowed).map(File::open) {
                return Ok((None, file));
            }
            let action = format!("recreate {}", stored.shown_as.display());
            let file = match (stored.create(created), stored.names.first()) {
                (Err(_), Some(name)) if stored.borrowed => {
                    nameless.insert(name.as_path(), index);
                    stored.create_unnamed().during(&action)?
                }
                (file, _) => file.during(&action)?,
            };
            file.set_len(stored.size).during(&action)?;
            loader.fill_file(&blob_name(index), &file).during(&action)?;
            Ok((Some(stored), file))
        };
        Ok(Self { files: files.iter().enumerate().map(recreate).collect::<Result<_>>()?, nameless })
    }

    /// What stands in for the file at `path`, if that could not be made.
    pub fn instead_of(&self, path: &Path) -> Option<&File> {
        self.nameless.get(path).map(|&index| &self.files[index].1)
    }

    pub fn get(&self, id: StoredId) -> Result<&File> {
        self.files
            .get(id.0)
            .map(|(_, file)| file)
            .ok_or_else(|| Error::failed("the image lacks a stored file"))
    }

    /// Restores permissions and seals, which until now might have stood in the way of opening and mapping.
    pub fn protect(self) -> Result<()> {
        for (stored, file) in self.files {
            let Some(stored) = stored else { continue };
            file.set_permissions(Permissions::from_mode(stored.mode))?;
            if stored.memfd_name().is_some() {
                rustix::fs::fcntl_add_seals(&file, SealFlags::from_bits_retain(stored.seals))
                    .during("seal a memfd")?;
            }
        }
        Ok(())
    }
}

/// Whether a file that has a name must come back without one.
fn counts_as_deleted(path: &Path) -> bool {
    // NFS gives a deleted file a hidden name for as long as it is open or mapped.
    let digits = path.file_name().and_then(|name| name.as_encoded_bytes().strip_prefix(b".nfs"));
    let is_hidden = digits.is_some_and(|it| it.len() >= 8 && it.iter().all(u8::is_ascii_hexdigit));
    // Each host has its own cache. SSSD's clients drop one that has no name, and open the host's.
    is_hidden || path.parent().is_some_and(|directory| directory.ends_with(SSSD_CACHE))
}

fn create_deleted(directory: &Path) -> io::Result<File> {
    let open = |path: &Path, flags| {
        rustix::fs::open(path, flags | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)
            .map(File::from)
    };
    match open(directory, OFlags::TMPFILE) {
        // As on NFS and Lustre.
        Err(Errno::OPNOTSUPP) => {
            let mut random = [0; 8];
            rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
            let path = directory.join(format!(".rankrun-{:016x}", u64::from_ne_bytes(random)));
            let file = open(&path, OFlags::CREATE | OFlags::EXCL)?;
            fs::remove_file(path).map(|()| file)
        }
        file => Ok(file?),
    }
}

/// The names in shared memory.
pub fn shared_names(files: &[StoredFile]) -> impl Iterator<Item = &PathBuf> {
    files.iter().flat_map(|file| &file.names).filter(|name| name.starts_with(SHARED_MEMORY))
}

/// The names under which a restore puts files, in the place of any that are there.
pub fn replaced_names(files: &[StoredFile]) -> impl Iterator<Item = &PathBuf> {
    files.iter().filter(|file| !file.borrowed).flat_map(|file| &file.names)
}

/// Whether a blob is the contents of a plain file, which need not fit in memory.
pub fn goes_to_disk(files: &[StoredFile], blob: &str) -> bool {
    let file = blob.strip_prefix("file/").and_then(|index| files.get(index.parse::<usize>().ok()?));
    file.is_some_and(|file| {
        let has_place = !file.names.is_empty() || file.nearest_directory().is_some();
        has_place && !file.mapped && file.memfd_name().is_none() && !file.shown_as.starts_with(SHARED_MEMORY)
    })
}

fn blob_name(index: usize) -> String {
    format!("file/{index}")
}

fn data_in(file: &File, size: u64) -> Result<Vec<Range<u64>>> {
    let (mut extents, mut offset) = (Vec::new(), 0);
    while offset < size {
        let start = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            start => start?.min(size),
        };
        offset = rustix::fs::seek(file, SeekFrom::Hole(start)).map_or(size, |hole| hole.min(size));
        extents.push(start..offset);
    }
    Ok(extents)
}

fn visible_through(windows: &[Window]) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = windows.iter().flat_map(|window| window.data.clone()).collect();
    ranges.sort_by_key(|range| range.start);
    let mut extents = Vec::new();
    ranges.into_iter().for_each(|range| push_extent(&mut extents, range));
    extents
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_names_that_nfs_gives_count_as_deleted() {
        let names = [".nfs000000000a1b2c3d00000001", ".nfs_status", ".nfs1", ".nfs00000001.log"];
        assert_eq!(names.map(|name| counts_as_deleted(name.as_ref())), [true, false, false, false]);
    }

    #[test]
    fn a_deleted_file_needs_memory_if_no_directory_takes_it() {
        let goes = |path: &str| goes_to_disk(&[StoredFile::new(path.as_ref())], "file/0");
        assert!(goes("/tmp/gone with its job/scratch (deleted)"));
        assert!(!goes("/proc/sys/gone/scratch (deleted)"));
    }
}
