//! Making a context from what a launcher provides.

use crate::context::Context;
use crate::error::Result;
use crate::options::{Interrupt, Options};

impl Context {
    /// A context of all the job's ranks, under rankrun or any launcher that sets `RANK`, `WORLD_SIZE`,
    /// `MASTER_ADDR` and `MASTER_PORT`.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(Options::default())
    }

    /// The same, with options.
    pub fn from_env_with(options: Options) -> Result<Self> {
        let is_interrupted = || options.interrupt.as_ref().is_some_and(Interrupt::is_wanted);
        let patience = store::Patience { timeout: options.timeout, is_interrupted: &is_interrupted };
        let store::Meeting { rank, size, store } =
            store::from_env_with(patience, |name| std::env::var(name).ok())?;
        Self::new(rank as usize, size as usize, &*store, options)
    }
}
