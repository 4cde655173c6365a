//! A part of a store, which keeps one user's keys from another's.

use std::sync::Arc;
use std::time::Duration;

use crate::{Error, Store};

/// The keys of another store that begin with a prefix and a slash.
#[derive(Clone, Debug)]
pub struct Prefixed<S = Arc<dyn Store>> {
    whole: S,
    prefix: String,
}

impl<S: Store> Prefixed<S> {
    /// The part of `whole` under `prefix`.
    pub fn new(whole: S, prefix: impl Into<String>) -> Self {
        Self { whole, prefix: prefix.into() }
    }

    fn full(&self, key: &str) -> String {
        format!("{}/{key}", self.prefix)
    }
}

impl<S: Store> Store for Prefixed<S> {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        self.whole.set(&self.full(key), value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        self.whole.get(&self.full(key))
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, Error> {
        self.whole.wait(&self.full(key), timeout)
    }
}
