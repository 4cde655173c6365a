//! Places where the ranks of a job meet: small key-value stores in which a reader can wait for a key.
//!
//! ```
//! # use rankrun_store as store;
//! use std::time::Duration;
//! use store::{Prefixed, Store};
//!
//! let store = Prefixed::new(store::open("memory:")?, "run-17");
//! store.set("address/0", b"10.0.0.1:4000")?;
//! assert_eq!(store.wait("address/0", Duration::from_secs(30))?, b"10.0.0.1:4000");
//! assert_eq!(store.get("address/1")?, None);
//! # Ok::<(), store::Error>(())
//! ```

mod error;
mod memory;
mod prefixed;

use std::sync::Arc;
use std::time::Duration;

pub use error::Error;
pub use memory::Memory;
pub use prefixed::Prefixed;

/// A place where processes leave small values for each other.
pub trait Store: Send + Sync {
    /// Gives `key` this value, in place of any that it had. No reader sees a part of a value.
    fn set(&self, key: &str, value: &[u8]) -> Result<(), Error>;

    /// The value of `key`, if it has one now.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error>;

    /// The value of `key`, as soon as it has one; [`Error::Timeout`] if it has none after `timeout`.
    ///
    /// The store stays usable after a timeout, so a caller that wants to be interruptible waits in slices.
    fn wait(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, Error>;
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        (**self).set(key, value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        (**self).get(key)
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, Error> {
        (**self).wait(key, timeout)
    }
}

impl<S: Store + ?Sized> Store for &S {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        (**self).set(key, value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        (**self).get(key)
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, Error> {
        (**self).wait(key, timeout)
    }
}

/// Opens the store that `url` names.
pub fn open(url: &str) -> Result<Arc<dyn Store>, Error> {
    match url {
        "memory:" => Ok(Arc::new(Memory::new())),
        _ => Err(Error::Invalid("this is not the URL of a store\n  help: use memory:".to_owned())),
    }
}
