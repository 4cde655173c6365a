//! A [`Storage`] in this process's memory, for the simulator and for tests.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Lease, LockState, Object, Renewal, Storage, Upload};
use crate::error::{At, Error};

type Objects = Arc<Mutex<BTreeMap<String, Arc<[u8]>>>>;

/// Clones share the same objects. An upload appears only when it is finished, as in an object store.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    objects: Objects,
    /// The number of the last lease, and that lease.
    lease: Arc<Mutex<(u64, Weak<u64>)>>,
}

#[derive(Debug)]
struct Unfinished {
    objects: Objects,
    key: String,
    bytes: Mutex<Vec<u8>>,
}

#[derive(Debug)]
struct Opened(PathBuf, Arc<[u8]>);

fn is_within(key: &str, prefix: &str) -> bool {
    Path::new(key).starts_with(prefix)
}

impl Storage for Memory {
    fn name(&self, key: &str) -> PathBuf {
        format!("memory:{key}").into()
    }

    fn create(&self, key: &str) -> Result<Box<dyn Upload>, Error> {
        if self.has(key) {
            return Err(io::ErrorKind::AlreadyExists).at("create", &self.name(key));
        }
        Ok(Box::new(Unfinished { objects: self.objects.clone(), key: key.into(), bytes: Mutex::default() }))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<(), Error> {
        self.objects.lock().insert(key.into(), bytes.into());
        Ok(())
    }

    fn open(&self, key: &str) -> Result<Option<Box<dyn Object>>, Error> {
        Ok(self.objects.lock().get(key).map(|bytes| Box::new(Opened(self.name(key), bytes.clone())) as _))
    }

    fn has(&self, key: &str) -> bool {
        self.objects.lock().keys().any(|stored| is_within(stored, key))
    }

    fn list(&self, prefix: &str) -> Result<Vec<String>, Error> {
        let next =
            |key: &String| Some(Path::new(key).strip_prefix(prefix).ok()?.iter().next()?.to_str()?.into());
        Ok(BTreeSet::<String>::from_iter(self.objects.lock().keys().filter_map(next)).into_iter().collect())
    }

    fn delete(&self, key: &str) -> Result<(), Error> {
        self.objects.lock().retain(|stored, _| !is_within(stored, key));
        Ok(())
    }

    fn lock(&self) -> Result<Box<dyn Lease>, Error> {
        let (number, holder) = &mut *self.lease.lock();
        if holder.strong_count() > 0 {
            return Err(Error::Busy { path: self.name("") });
        }
        *number += 1;
        let lease = Arc::new(*number);
        *holder = Arc::downgrade(&lease);
        Ok(Box::new(lease))
    }

    fn lock_state(&self) -> LockState {
        if self.lease.lock().1.strong_count() > 0 { LockState::Held } else { LockState::Free }
    }

    fn renew_lease(&self, number: u64) -> bool {
        self.lease.lock().1.upgrade().is_some_and(|held| *held == number)
    }

    /// No other host can have a lease here.
    fn expire_lease(&self, _: Renewal) -> Result<(), Error> {
        Ok(())
    }
}

impl Lease for Arc<u64> {
    fn number(&self) -> u64 {
        **self
    }
}

impl Upload for Unfinished {
    fn append(&self, chunk: &[u8]) -> Result<u64, Error> {
        let mut bytes = self.bytes.lock();
        bytes.extend_from_slice(chunk);
        Ok((bytes.len() - chunk.len()) as u64)
    }

    fn finish(self: Box<Self>) -> Result<u64, Error> {
        let bytes = self.bytes.into_inner();
        let length = bytes.len() as u64;
        self.objects.lock().insert(self.key, bytes.into());
        Ok(length)
    }
}

impl Object for Opened {
    fn length(&self) -> u64 {
        self.1.len() as u64
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<(), Error> {
        io::Read::read_exact(&mut self.1.get(offset as usize..).unwrap_or_default(), into).at("read", &self.0)
    }
}
