//! The hashes of programs and libraries, kept from one snapshot to the next so that reading them is no part of the pause.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use rustix::process::Pid;
use serde_bytes::ByteArray;

/// Files up to this size are hashed, so that a copy with another date passes. Larger files go by their date.
pub const MAX_HASHED: u64 = 32 << 20;
/// When so many are known, all are forgotten.
const MAX_KNOWN: usize = 1 << 14;
/// A file that has changed more recently than this could change again and keep its dates.
const COARSEST_DATE: Duration = Duration::from_secs(2);

/// By device, inode, size and time of the last change.
type Known = BTreeMap<(u64, u64, u64, i64, i64), ByteArray<32>>;

static KNOWN: Mutex<Known> = Mutex::new(BTreeMap::new());

/// That of a file's first `length` bytes.
pub fn hash_of(path: &Path, length: u64) -> io::Result<ByteArray<32>> {
    let hash = blake3::Hasher::new().update_reader(File::open(path)?.take(length))?.finalize();
    Ok(ByteArray::new(hash.into()))
}

/// That of a whole file which the job maps and does not write, and which was `found` so.
pub fn hash_of_mapped(path: &Path, found: &Metadata) -> io::Result<ByteArray<32>> {
    let key = (found.dev(), found.ino(), found.len(), found.ctime(), found.ctime_nsec());
    let mut known = KNOWN.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    if let Some(&hash) = known.get(&key) {
        return Ok(hash);
    } else if known.len() == MAX_KNOWN {
        known.clear();
    }
    let changed = SystemTime::UNIX_EPOCH + Duration::from_secs(found.ctime().max(0) as u64);
    let (is_settled, hash) =
        (changed.elapsed().is_ok_and(|age| age > COARSEST_DATE), hash_of(path, found.len())?);
    known.extend(is_settled.then_some((key, hash)));
    Ok(hash)
}

/// Reads the code that `processes` have mapped, while they run, so that a capture of them need not.
pub fn hash_ahead(processes: &[Pid]) {
    let maps = processes.iter().flat_map(|&pid| sys::maps::list(pid)).flatten();
    let code = maps.filter(|map| map.protection & libc::PROT_EXEC != 0 && !map.is_shared);
    for path in BTreeSet::from_iter(code.map(|map| map.source.name).filter(|name| name.is_absolute())) {
        let found = fs::metadata(&path).ok().filter(|found| found.is_file() && found.len() <= MAX_HASHED);
        found.into_iter().for_each(|found| drop(hash_of_mapped(&path, &found)));
    }
}
