//! A store in a directory that the hosts share.
//!
//! A value is a file, named by the hash of its key so that no key is ever taken for a path. It is written under
//! another name and then renamed, which is atomic on NFS too, so values need no locks.

mod lease;

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::OFlags;

use self::lease::Lease;
use crate::claim::Renewal;
use crate::deadline::wait_by_polling;
use crate::nonce::nonce;
use crate::{Claim, Error, MAX_VALUE, PersistentStore, Store, limits};

/// How often a read starts over because another NFS client replaced the file under it.
const MAX_STALE_READS: usize = 8;

/// A store in a directory that the hosts share. Its files stay until somebody removes them.
#[derive(Clone, Debug)]
pub struct Directory {
    path: PathBuf,
    /// The permissions of what is created, before the umask.
    mode: u32,
}

impl Directory {
    /// Creates the directory if need be. Only this user can read the values, which may be secrets.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::create(path.as_ref(), 0o700)
    }

    /// The same, for values that others may read if the umask lets them.
    pub fn open_public(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::create(path.as_ref(), 0o777)
    }

    fn create(path: &Path, mode: u32) -> Result<Self, Error> {
        // The program may change its working directory later.
        let store = Self { path: std::path::absolute(path).unwrap_or_else(|_| path.into()), mode };
        let made = DirBuilder::new().recursive(true).mode(mode).create(&store.path);
        made.map_err(|error| store.cannot("create", error))?;
        Ok(store)
    }

    fn file_of(&self, key: &str) -> PathBuf {
        self.path.join(&blake3::hash(key.as_bytes()).to_hex()[..40])
    }

    /// A path that nobody else uses.
    fn draft(&self) -> Result<PathBuf, Error> {
        Ok(self.path.join(format!(".{}", nonce()?)))
    }

    /// Opens nothing that a link leads to, and does not wait for the other end of a FIFO.
    fn options(&self) -> fs::OpenOptions {
        let mut options = File::options();
        options.mode(self.mode & 0o666).custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32);
        options
    }

    fn write(&self, draft: &Path, value: &[u8]) -> io::Result<()> {
        // Closing is what sends the bytes to an NFS server, so it must come before the rename.
        sys::file::fill(self.options().write(true).create_new(true).open(draft)?, value)
    }

    fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        // Opening the directory makes an NFS client check it with the server, and forget the names that it
        // remembers as missing.
        File::open(&self.path)?;
        let file = match self.options().read(true).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let found = file.metadata()?;
        if !found.is_file() || found.len() > MAX_VALUE as u64 {
            return Err(io::Error::other(format!("{} is not a value", path.display())));
        }
        let mut value = Vec::with_capacity(found.len() as usize);
        file.take(MAX_VALUE as u64).read_to_end(&mut value)?;
        Ok(Some(value))
    }

    fn cannot(&self, verb: &str, error: io::Error) -> Error {
        Error::other(format!(
            "cannot {verb} the store in {}: {error}\n  help: name a directory that every host can write to",
            self.path.display()
        ))
    }
}

impl Store for Directory {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        limits::check(key, value)?;
        let draft = self.draft()?;
        self.write(&draft, value).and_then(|()| fs::rename(&draft, self.file_of(key))).map_err(|error| {
            let _ = fs::remove_file(&draft);
            self.cannot("write to", error)
        })
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        limits::check(key, &[])?;
        let (path, mut tries) = (self.file_of(key), 1..MAX_STALE_READS);
        loop {
            match self.read(&path) {
                Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle && tries.next().is_some() => {
                }
                outcome => return outcome.map_err(|error| self.cannot("read", error)),
            }
        }
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, Error> {
        wait_by_polling(self, key, timeout)
    }
}

impl PersistentStore for Directory {
    fn claim(&self, name: &str) -> Result<Option<Claim>, Error> {
        let lease = Lease::take(self, &self.file_of(name), &self.draft()?);
        let Some(lease) = lease.map_err(|error| self.cannot("write to", error))? else { return Ok(None) };
        let claim = Claim::renewed(move |renewal| {
            match renewal {
                Renewal::Extend => lease.renew(),
                Renewal::End => lease.end(),
            }
            lease.is_newest()
        });
        claim.map(Some)
    }

    fn remove(&self, key: &str) -> Result<(), Error> {
        match fs::remove_file(self.file_of(key)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(self.cannot("write to", error)),
            _ => Ok(()),
        }
    }
}
