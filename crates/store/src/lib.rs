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
//!
//! [`Url`] lists the kinds of store. [`from_env`] finds one that the ranks of this job share.

mod claim;
mod deadline;
mod directory;
mod error;
mod limits;
mod meeting;
mod memory;
mod nonce;
mod prefixed;
mod process_local;
mod redis;
mod secret;
mod tcp;
mod url;

use std::sync::Arc;
use std::time::Duration;

pub use self::claim::{Claim, PersistentStore};
pub use self::deadline::WaitLimit;
pub use self::directory::Directory;
pub use self::error::Error;
pub use self::limits::{MAX_KEY, MAX_VALUE};
pub use self::meeting::{Meeting, from_env, from_env_with};
pub use self::memory::Memory;
pub use self::prefixed::Prefixed;
pub use self::redis::{Redis, RedisUrl};
pub use self::secret::Secret;
pub use self::tcp::{AgentStore, Serve, Tcp};
pub use self::url::Url;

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

/// Opens the store that `url` names; see [`Url`]. A server that is late gets [five minutes](WaitLimit).
pub fn open(url: &str) -> Result<Arc<dyn Store>, Error> {
    url.parse::<Url>()?.open(WaitLimit::default())
}
