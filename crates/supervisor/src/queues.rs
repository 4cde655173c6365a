//! Notes which POSIX message queues the job makes, so that a snapshot can save those that it has closed.
//!
//! The kernel does not tell who made a queue, and saving one disturbs it for a moment.

use std::collections::BTreeSet;
use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use sys::ipc::{PosixQueue, QUEUE_DIRECTORY};

use crate::caller::Caller;

/// The most names that are noted. The kernel's default limit is 256 queues.
const MAX_NAMES: usize = 1 << 16;

static CREATED: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());

/// The POSIX queues that the job has made on this host and not unlinked, as paths in `/dev/mqueue`.
pub fn created_queues() -> Vec<PathBuf> {
    let path = |name: &CString| Path::new(QUEUE_DIRECTORY).join(OsStr::from_bytes(name.as_bytes()));
    CREATED.lock().iter().map(path).collect()
}

/// The caller opens a queue with `O_CREAT`. `name` is a pointer.
pub fn create(caller: &Caller, name: u64) -> Option<()> {
    let name = read_name(caller, name)?;
    // A restarted job has an IPC namespace to itself, which this process is not in.
    let is_the_jobs = caller.relay().is_some() || !PosixQueue::exists(&name);
    let mut created = CREATED.lock();
    (is_the_jobs && created.len() < MAX_NAMES).then(|| _ = created.insert(name))
}

pub fn unlink(caller: &Caller, name: u64) -> Option<()> {
    CREATED.lock().take(&read_name(caller, name)?).map(drop)
}

/// `None` for a name that the kernel is bound to refuse.
fn read_name(caller: &Caller, address: u64) -> Option<CString> {
    let is_valid = |name: &Vec<u8>| {
        !matches!(&name[..], b"" | b"." | b"..") && name.len() <= 255 && !name.contains(&b'/')
    };
    CString::new(caller.text(address).filter(is_valid)?).ok()
}
