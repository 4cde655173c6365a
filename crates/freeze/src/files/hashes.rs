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
/// A file that has changed more recently than this could change again and keep its dates.
const COARSEST_DATE: Duration = Duration::from_secs(2);

/// Device, inode, size and time of the last change.
type Key = (u64, u64, u64, i64, i64);

static KNOWN: Mutex<BTreeMap<Key, ByteArray<32>>> = Mutex::new(BTreeMap::new());

/// That of a file's first `length` bytes.
pub fn hash_of(path: &Path, length: u64) -> io::Result<ByteArray<32>> {
    let hash = blake3::Hasher::new().update_reader(File::open(path)?.take(length))?.finalize();
    Ok(ByteArray::new(hash.into()))
}

fn key(found: &Metadata) -> Key {
    (found.dev(), found.ino(), found.len(), found.ctime(), found.ctime_nsec())
}

/// That of a whole file which was `found` so, if it has been [read ahead](hash_ahead) and has not changed since.
pub fn known_hash(found: &Metadata) -> Option<ByteArray<32>> {
    KNOWN.lock().ok()?.get(&key(found)).copied()
}

/// Reads the code that `processes` have mapped, while they run, so that a capture of them need not.
pub fn hash_ahead(processes: &[Pid]) {
    let Ok(mut known) = KNOWN.lock() else { return };
    let maps = processes.iter().flat_map(|&pid| sys::maps::list(pid)).flatten();
    let code = maps.filter(|map| map.protection & libc::PROT_EXEC != 0 && !map.is_shared);
    let is_settled = |found: &Metadata| {
        let changed = SystemTime::UNIX_EPOCH + Duration::from_secs(found.ctime().max(0) as u64);
        found.is_file() && found.len() <= MAX_HASHED && changed.elapsed().is_ok_and(|age| age > COARSEST_DATE)
    };
    let mut before = std::mem::take(&mut *known);
    for path in BTreeSet::from_iter(code.map(|map| map.source.name).filter(|name| name.is_absolute())) {
        let Some(found) = fs::metadata(&path).ok().filter(is_settled) else { continue };
        let hash = before.remove(&key(&found)).or_else(|| hash_of(&path, found.len()).ok());
        known.extend(hash.map(|hash| (key(&found), hash)));
    }
}
