//! Choosing one process among many, through a store that none of them serves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::process_local::ProcessLocal;
use crate::{Error, Store};

/// How long a dead process's claim stands.
pub(crate) const LEASE_SECONDS: u64 = 10;

/// A store that outlives the processes that use it.
pub trait PersistentStore: Store {
    /// Takes `name`, unless another process holds it. Names and keys do not collide.
    fn claim(&self, name: &str) -> Result<Option<Claim>, Error>;

    /// Takes away the value of `key`, if it has one.
    fn remove(&self, key: &str) -> Result<(), Error>;
}

/// A name that this process alone holds, until this is dropped or the process has been dead for ten seconds.
pub struct Claim {
    _held: Box<dyn Send + Sync>,
    is_lost: Arc<AtomicBool>,
}

impl Claim {
    /// A claim that ends when `held` is dropped.
    pub fn new(held: impl Send + Sync + 'static) -> Self {
        Self { _held: Box::new(held), is_lost: Arc::default() }
    }

    /// Whether the last renewal came too late, because this process had stalled. Another may hold the name now.
    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Ordering::Relaxed)
    }

    /// A claim that a thread keeps alive through `renew`, which says false if it is lost. The next call, or the expiry,
    /// makes up for one that fails.
    pub(crate) fn renewed(renew: impl Fn(Renewal) -> bool + Send + 'static) -> Result<Self, Error> {
        let (stop, stopped) = mpsc::channel();
        let is_lost = Arc::new(AtomicBool::new(false));
        let loss = is_lost.clone();
        let keep = move || {
            let period = Duration::from_secs(LEASE_SECONDS / 4);
            while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                loss.fetch_or(!renew(Renewal::Extend), Ordering::Relaxed);
            }
            renew(Renewal::End);
        };
        let thread = sys::signal::spawn_with_signals_blocked("rankrun-lease", keep);
        let thread = thread.map_err(|error| Error::other(format!("cannot start a thread: {error}")))?;
        Ok(Self { is_lost, ..Self::new(Renewer(Some(ProcessLocal::new((stop, thread))))) })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Renewal {
    Extend,
    End,
}

struct Renewer(Option<ProcessLocal<(mpsc::Sender<()>, JoinHandle<()>)>>);

impl Drop for Renewer {
    /// A forked child has no such thread to wait for, and must not end its parent's claim.
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take().and_then(ProcessLocal::take) {
            drop(stop);
            let _ = thread.join();
        }
    }
}
