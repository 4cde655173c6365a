//! A store for the threads of one process.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::{Error, Store, limits};

/// A store for the threads of one process.
#[derive(Debug, Default)]
pub struct Memory {
    values: Mutex<HashMap<String, Vec<u8>>>,
    changed: Condvar,
}

impl Memory {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    fn values(&self) -> MutexGuard<'_, HashMap<String, Vec<u8>>> {
        self.values.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Store for Memory {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        limits::check(key, value)?;
        self.values().insert(key.to_owned(), value.to_vec());
        self.changed.notify_all();
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        limits::check(key, &[])?;
        Ok(self.values().get(key).cloned())
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, Error> {
        limits::check(key, &[])?;
        let waited = self.changed.wait_timeout_while(self.values(), timeout, |all| !all.contains_key(key));
        let (values, _) = waited.unwrap_or_else(PoisonError::into_inner);
        values.get(key).cloned().ok_or_else(|| Error::timeout(key, timeout))
    }
}
