//! Renews the launcher's lease on the checkpoint directory. The root daemon does so, since it runs on while its launcher
//! is stopped.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use proto::{Bootstrap, Error};
use snapshot::{LEASE_TIME, RENEWAL_INTERVAL};
use wire::DaemonId;

/// For how long a renewal is trusted, from its start. Storage that takes longer for one would hold all changes up.
const TRUSTED_FOR: Duration = Duration::from_secs(LEASE_TIME.as_secs() / 3);

/// What is known of the lease.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    Held,
    /// Its renewal is overdue, as when the job has been suspended. Another job may have taken over.
    InDoubt,
    Lost,
}

/// Has the time at which the last renewal began, or `None` once the lease is lost. A job may have no lease.
pub(super) struct Lease(Option<Arc<Mutex<Option<Instant>>>>);

impl Lease {
    /// Renews it from a thread, until it is lost.
    pub fn keep(
        Bootstrap { spec, identity, .. }: &Bootstrap,
        on_loss: impl FnOnce(Error) + Send + 'static,
    ) -> io::Result<Self> {
        let number = spec.attempt.lease.filter(|_| identity.daemon == DaemonId::ROOT);
        let Some((storage, number)) =
            number.and_then(|it| Some((crate::checkpoints::storage(spec).ok()?, it)))
        else {
            return Ok(Self(None));
        };
        let renewed = Arc::new(Mutex::new(Some(Instant::now())));
        let lease = Self(Some(renewed.clone()));
        let keep = move || {
            while let began = Instant::now()
                && storage.renew_lease(number)
            {
                *renewed.lock() = Some(began);
                std::thread::sleep(RENEWAL_INTERVAL);
            }
            *renewed.lock() = None;
            on_loss(snapshot::Error::LockLost { path: storage.name("") }.into());
        };
        sys::signal::spawn_with_signals_blocked("lease", keep).map(|_| lease)
    }

    pub fn standing(&self) -> Standing {
        match self.0.as_ref().map(|renewed| *renewed.lock()) {
            Some(None) => Standing::Lost,
            Some(Some(renewed)) if renewed.elapsed() > TRUSTED_FOR => Standing::InDoubt,
            _ => Standing::Held,
        }
    }
}
