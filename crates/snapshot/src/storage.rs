//! Where snapshots are kept: named objects that are written once.
//!
//! A *key* is a relative name such as `snapshot-000003/part-0`. Every call blocks. To add a kind of store, implement
//! [`Storage`] as the crate `s3` does, and add it to the contract test in `tests/storage.rs`.

mod directory;
mod memory;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

pub use directory::Directory;
pub use memory::Memory;

use crate::error::Error;

/// Buffers, lengths and offsets that are multiples of this may bypass the page cache.
pub(crate) const BLOCK: usize = 4096;

/// A storage that several owners use.
pub type SharedStorage = std::sync::Arc<dyn Storage>;

/// Whether `location` names a prefix in an object store, and not a directory.
pub fn is_url(location: &Path) -> bool {
    location.as_os_str().as_encoded_bytes().starts_with(b"s3://")
}

/// A place that holds one job's snapshots.
pub trait Storage: Debug + Send + Sync {
    /// What messages call `key`. The empty key stands for the whole store.
    fn name(&self, key: &str) -> PathBuf;

    /// Begins a large object, which must be new by the time it is finished. [`put`](Self::put) must have stored another with the same prefix.
    fn create(&self, key: &str) -> Result<Box<dyn Upload>, Error>;

    /// Stores a small object, durably. After a crash it is either whole or absent.
    fn put(&self, key: &str, bytes: &[u8]) -> Result<(), Error>;

    /// Gives an object a second name, which is durable once an upload with its prefix is. Returns false if this
    /// store has no such thing.
    fn link(&self, _key: &str, _new_key: &str) -> Result<bool, Error> {
        Ok(false)
    }

    /// How many chunks one process should move at once.
    fn transfers(&self) -> usize {
        4
    }

    /// Opens an object, if it exists.
    fn open(&self, key: &str) -> Result<Option<Box<dyn Object>>, Error>;

    /// The first `limit` bytes of a small object, or all if it has no more. `None` if it does not exist.
    fn get(&self, key: &str, limit: u64) -> Result<Option<Vec<u8>>, Error> {
        let Some(object) = self.open(key)? else { return Ok(None) };
        let mut bytes = vec![0; object.length().min(limit) as usize];
        object.read_at(0, &mut bytes).map(|()| Some(bytes))
    }

    /// Whether `key` is known to name an object, or the prefix of one.
    fn has(&self, key: &str) -> bool;

    /// The distinct components that follow `prefix` in all keys, in any order. The prefix may be empty.
    fn list(&self, prefix: &str) -> Result<Vec<String>, Error>;

    /// Durably removes the object `key`, or all objects with that prefix. It is no error if there are none.
    fn delete(&self, key: &str) -> Result<(), Error>;

    /// Claims the store for one job, or fails with [`Error::Busy`].
    fn lock(&self) -> Result<Box<dyn Lease>, Error>;

    /// Whether the store is claimed. Changes nothing.
    fn lock_state(&self) -> LockState;

    /// Shows other hosts that the holder of the lease with this `number` is alive. Any process of its host may call
    /// this. Returns false if the lease has been ended.
    fn renew_lease(&self, number: u64) -> bool;

    /// Ends another host's lease, unless that has been renewed since `renewal`.
    fn expire_lease(&self, renewal: Renewal) -> Result<(), Error>;
}

/// The claim on a store. It ends when this is dropped, or its process dies.
pub trait Lease: Debug + Send + Sync {
    /// No other lease of this store has had it.
    fn number(&self) -> u64;
}

/// What one look shows of a store's lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockState {
    /// Nobody has it.
    Free,
    /// A process that is alive has it.
    Held,
    /// A process of another host took it. A [`LockWatch`](crate::LockWatch) tells whether that is alive.
    HeldElsewhere(Renewal),
}

/// The last sign of life of a lease's holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Renewal {
    /// The lease's number.
    pub lease: u64,
    /// Changes with each renewal.
    pub mark: i128,
}

/// An object that is being written. Until it is finished, a crash may lose any of it.
pub trait Upload: Debug + Send + Sync {
    /// Hints that about so many more bytes will follow.
    fn reserve(&self, _bytes: u64) {}

    /// Adds a chunk, and returns its offset. Several threads may call this at once.
    fn append(&self, chunk: &[u8]) -> Result<u64, Error>;

    /// Makes the object durable, and returns its length.
    fn finish(self: Box<Self>) -> Result<u64, Error>;
}

/// An object that is open for reading.
pub trait Object: Debug + Send + Sync {
    /// Its length in bytes.
    fn length(&self) -> u64;

    /// Fills `into` from `offset` on. Several threads may call this at once.
    fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<(), Error>;
}
