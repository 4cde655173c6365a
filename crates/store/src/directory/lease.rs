//! A claim in a directory, as a file whose date its holder renews.
//!
//! `flock` would not do: Lustre and NFS may lack it, confine it to one host, or keep it for a host that has crashed.
//! Exclusive creation works on all of them. So each holder creates the next numbered file of the claim, and only the
//! highest number counts. That file always stays, so that no number is used twice.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{Timespec, Timestamps, UTIME_NOW};

use super::Directory;
use crate::claim::LEASE_SECONDS;

/// The file of a claim that this process holds.
pub(super) struct Lease {
    file: File,
    store: Directory,
    stem: PathBuf,
    number: u64,
}

impl Lease {
    /// `stem` starts the names of the claim's files. `probe` is a free path, for reading the file system's clock.
    pub fn take(store: &Directory, stem: &Path, probe: &Path) -> io::Result<Option<Self>> {
        let newest = numbers(store, stem)?.into_iter().max();
        if let Some(number) = newest
            && !has_expired(store, &file_of(stem, number), probe)?
        {
            return Ok(None);
        }
        let number = newest.unwrap_or(0).saturating_add(1);
        let file = match store.options().write(true).create_new(true).open(file_of(stem, number)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
            created => created?,
        };
        // While this process was held up, two others may have come and gone, and freed this number.
        let others = numbers(store, stem)?;
        if others.iter().any(|&other| other > number) {
            return Ok(None);
        }
        for earlier in others.into_iter().filter(|&other| other < number) {
            let _ = fs::remove_file(file_of(stem, earlier));
        }
        Ok(Some(Self { file, store: store.clone(), stem: stem.into(), number }))
    }

    /// An NFS server takes the date from its own clock.
    pub fn renew(&self) {
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let _ = rustix::fs::futimens(&self.file, &Timestamps { last_access: now, last_modification: now });
    }

    pub fn is_newest(&self) -> bool {
        numbers(&self.store, &self.stem).into_iter().flatten().all(|other| other <= self.number)
    }

    pub fn end(&self) {
        let _ = self.file.set_modified(SystemTime::UNIX_EPOCH);
    }
}

fn file_of(stem: &Path, number: u64) -> PathBuf {
    stem.with_extension(number.to_string())
}

/// Opening the directory makes NFS look at it afresh.
fn numbers(store: &Directory, stem: &Path) -> io::Result<Vec<u64>> {
    let number = |path: PathBuf| {
        (path.file_stem() == stem.file_name()).then(|| path.extension()?.to_str()?.parse().ok())?
    };
    fs::read_dir(&store.path)?.filter_map(|entry| entry.map(|it| number(it.path())).transpose()).collect()
}

/// Compares two dates that the file system gave, since this host's clock may differ from an NFS server's.
fn has_expired(store: &Directory, lease: &Path, probe: &Path) -> io::Result<bool> {
    let now = store.options().write(true).create_new(true).open(probe)?.metadata();
    fs::remove_file(probe)?;
    match store.options().read(true).open(lease).and_then(|file| file.metadata()?.modified()) {
        Ok(renewed) => {
            let age = now?.modified()?.duration_since(renewed);
            Ok(age.is_ok_and(|age| age > Duration::from_secs(LEASE_SECONDS)))
        }
        // A newer holder has removed it.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle) => {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}
