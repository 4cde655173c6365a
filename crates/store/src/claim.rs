//! Choosing one process among many, through a store that none of them serves.

use crate::{Error, Store};

/// A store that outlives the processes that use it.
pub trait PersistentStore: Store {
    /// Takes `name`, unless another process holds it. Names and keys do not collide.
    fn claim(&self, name: &str) -> Result<Option<Claim>, Error>;

    /// Takes away the value of `key`, if it has one.
    fn remove(&self, key: &str) -> Result<(), Error>;
}

/// A name that this process alone holds, until this is dropped or the process dies.
pub struct Claim {
    _held: Box<dyn Send + Sync>,
}

impl Claim {
    /// A claim that ends when `held` is dropped.
    pub fn new(held: impl Send + Sync + 'static) -> Self {
        Self { _held: Box::new(held) }
    }
}
