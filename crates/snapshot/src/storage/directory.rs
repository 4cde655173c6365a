//! A directory as a [`Storage`]: each object is a file, and each prefix a subdirectory.

mod lease;

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{AtFlags, CWD, FallocateFlags, OFlags, StatxFlags};
use rustix::io::Errno;

use super::{BLOCK, Lease, LockState, Object, Renewal, Storage, Upload};
use crate::error::{At, Error};

/// A checkpoint directory. It opens only this user's files.
#[derive(Clone, Debug)]
pub struct Directory {
    path: PathBuf,
}

impl Directory {
    /// Opens a directory that exists, belongs to this user, and is not open to all others.
    pub fn open(path: &Path) -> Result<Self, Error> {
        // With `/.`, a plain file is an error too.
        let path = match path.join(".").canonicalize() {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Err(Error::NoDirectory { path: path.to_owned() });
            }
            resolved => resolved.at("open", path)?,
        };
        let metadata = fs::metadata(&path).at("open", &path)?;
        // Sticky and writable by all, as /tmp is.
        if metadata.mode() & 0o1002 == 0o1002 {
            return Err(Error::Public { path, user: rustix::process::geteuid().as_raw() });
        }
        require_ours(&path, &metadata)?;
        // Group write access is the default under many umasks, and every file's owner is checked anyway.
        if metadata.mode() & 0o002 != 0 {
            return Err(Error::Exposed { path });
        }
        Ok(Self { path })
    }

    /// Like [`open`](Self::open), but first creates the directory with mode 0700 if it is missing.
    pub fn create(path: &Path) -> Result<Self, Error> {
        if !path.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(path).at("create", path)?;
        }
        let directory = Self::open(path)?;
        // A parent that we may search but not read cannot be synced, and is no reason to refuse.
        let _ = sync_parent(&directory.path);
        Ok(directory)
    }

    /// The directory at `path`, which the launcher has checked. This host may not have it at all.
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned() }
    }

    /// The path of `key`, which another host may just have made or removed.
    fn fresh(&self, key: &str) -> PathBuf {
        refresh(&self.path);
        key.rsplit_once('/').inspect(|(prefix, _)| refresh(&self.name(prefix)));
        self.name(key)
    }
}

impl Storage for Directory {
    fn name(&self, key: &str) -> PathBuf {
        if key.is_empty() { self.path.clone() } else { self.path.join(key) }
    }

    fn create(&self, key: &str) -> Result<Box<dyn Upload>, Error> {
        let path = self.name(key);
        let file = for_writing().create_new(true).open(&path).at("create", &path)?;
        Ok(Box::new(DataFile::new(file, path, &mut for_writing(), 0)))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<(), Error> {
        let path = self.fresh(key);
        if let Some(prefix) = path.parent().filter(|prefix| key.contains('/') && !prefix.exists()) {
            match DirBuilder::new().mode(0o700).create(prefix) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                outcome => outcome.at("create", prefix).and_then(|()| sync_parent(prefix))?,
            }
        }
        if bytes.is_empty() {
            for_writing().create(true).truncate(true).open(&path).at("create", &path)?;
        } else {
            let draft = self.name(&format!("{key}.draft"));
            let mut file = for_writing().create(true).truncate(true).open(&draft).at("create", &draft)?;
            file.write_all(bytes).and_then(|()| file.sync_all()).at("write", &draft)?;
            fs::rename(&draft, &path).at("rename", &draft)?;
        }
        sync_parent(&path)
    }

    /// File systems refuse links with many different errors. A real fault shows when the part is written.
    fn link(&self, key: &str, new_key: &str) -> Result<bool, Error> {
        Ok(fs::hard_link(self.name(key), self.name(new_key)).is_ok())
    }

    fn open(&self, key: &str) -> Result<Option<Box<dyn Object>>, Error> {
        let path = self.fresh(key);
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file.at("open", &path)?,
        };
        let metadata = file.metadata().at("read", &path)?;
        require_ours(&path, &metadata)?;
        Ok(Some(Box::new(DataFile::new(file, path, File::options().read(true), metadata.len()))))
    }

    fn has(&self, key: &str) -> bool {
        self.fresh(key).exists()
    }

    fn list(&self, prefix: &str) -> Result<Vec<String>, Error> {
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        let path = self.fresh(prefix);
        refresh(&path);
        match fs::read_dir(&path).and_then(|entries| entries.map(name).collect()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !prefix.is_empty() => Ok(Vec::new()),
            names => names.at("list", &path),
        }
    }

    fn delete(&self, key: &str) -> Result<(), Error> {
        let path = self.fresh(key);
        match if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome.at("remove", &path).and_then(|()| sync_parent(&path)),
        }
    }

    fn lock(&self) -> Result<Box<dyn Lease>, Error> {
        lease::take(&self.path)
    }

    fn lock_state(&self) -> LockState {
        lease::state(&self.path)
    }

    fn renew_lease(&self, number: u64) -> bool {
        lease::renew(&self.path, number)
    }

    fn expire_lease(&self, renewal: Renewal) -> Result<(), Error> {
        lease::expire(&self.path, renewal)
    }
}

/// Makes NFS drop what it remembers of the names in `directory`, if another host has changed them.
fn refresh(directory: &Path) {
    let _ = rustix::fs::statx(CWD, directory, AtFlags::STATX_FORCE_SYNC, StatxFlags::MTIME);
}

/// A file with a second descriptor for direct I/O, where the file system has that.
#[derive(Debug)]
struct DataFile {
    path: PathBuf,
    buffered: File,
    direct: Option<File>,
    length: AtomicU64,
}

impl DataFile {
    fn new(buffered: File, path: PathBuf, access: &mut OpenOptions, length: u64) -> Self {
        let direct = access.custom_flags(OFlags::DIRECT.bits() as i32).open(&path).ok();
        Self { path, buffered, direct, length: length.into() }
    }

    /// The descriptor for direct I/O, if it can move `buffer` to or from `offset`.
    fn direct_for(&self, buffer: &[u8], offset: u64) -> Option<&File> {
        let is_aligned = (buffer.as_ptr().addr() | buffer.len() | offset as usize).is_multiple_of(BLOCK);
        self.direct.as_ref().filter(|_| is_aligned)
    }

    /// Some file systems accept `O_DIRECT` and then reject the transfer, or want a coarser alignment.
    fn transfer(
        &self,
        direct: Option<&File>,
        mut operation: impl FnMut(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        let is_rejected = |error: &io::Error| Errno::from_io_error(error) == Some(Errno::INVAL);
        let outcome = direct.map(&mut operation).filter(|outcome| !outcome.as_ref().is_err_and(is_rejected));
        outcome.unwrap_or_else(|| operation(&self.buffered))
    }
}

impl Upload for DataFile {
    /// Direct writes that extend a file take turns; into allocated space they run side by side. A failure means
    /// little, since the data may shrink to fit, and finishing gives back whatever was not used.
    fn reserve(&self, bytes: u64) {
        let _ = rustix::fs::fallocate(&self.buffered, FallocateFlags::empty(), self.length(), bytes);
    }

    fn append(&self, chunk: &[u8]) -> Result<u64, Error> {
        let offset = self.length.fetch_add(chunk.len() as u64, Ordering::Relaxed);
        let written = self.transfer(self.direct_for(chunk, offset), |file| file.write_all_at(chunk, offset));
        written.at("write", &self.path).map(|()| offset)
    }

    fn finish(self: Box<Self>) -> Result<u64, Error> {
        let file = &self.buffered;
        file.set_len(self.length()).and_then(|()| file.sync_all()).at("write", &self.path)?;
        sync_parent(&self.path).map(|()| self.length())
    }
}

impl Object for DataFile {
    fn length(&self) -> u64 {
        self.length.load(Ordering::Relaxed)
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<(), Error> {
        let direct = self.direct_for(into, offset);
        self.transfer(direct, |file| file.read_exact_at(into, offset)).at("read", &self.path)
    }
}

fn for_writing() -> OpenOptions {
    File::options().write(true).mode(0o600).clone()
}

/// Checksums stop accidents only. What stops another user from planting code is ownership.
fn require_ours(path: &Path, metadata: &Metadata) -> Result<(), Error> {
    if metadata.uid() == rustix::process::geteuid().as_raw() {
        Ok(())
    } else {
        Err(Error::Foreign { path: path.to_owned(), owner: metadata.uid() })
    }
}

/// Makes the name of `path` durable.
fn sync_parent(path: &Path) -> Result<(), Error> {
    let parent = path.parent().unwrap_or(path);
    File::open(parent).and_then(|directory| directory.sync_all()).at("write", parent)
}
