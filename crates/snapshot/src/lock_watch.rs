//! Tells a holder of the lock that is alive on another host from one that has died with its host.

use std::time::{Duration, Instant};

use crate::error::Error;
use crate::storage::{LockState, Renewal, Storage};

/// How often a holder renews its lease.
pub const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
/// A lease that is not renewed for so long has expired.
pub const LEASE_TIME: Duration = Duration::from_secs(30);
/// No more of the time between two looks counts. While the storage hangs, the holder cannot renew either.
const MAX_STEP: Duration = Duration::from_secs(1);

/// Looks at a storage's lock again and again.
#[derive(Debug)]
pub struct LockWatch<'a> {
    storage: &'a dyn Storage,
    last_look: Option<(Renewal, Instant)>,
    /// For how long the lease has been seen not to change.
    silence: Duration,
    has_changed: bool,
}

impl<'a> LockWatch<'a> {
    /// Has not looked yet.
    pub fn new(storage: &'a dyn Storage) -> Self {
        Self { storage, last_look: None, silence: Duration::ZERO, has_changed: false }
    }

    /// Whether a job that is alive has the lock, or `None` if it takes more looks to tell. Look at least once a second.
    pub fn is_held(&mut self, now: Instant) -> Option<bool> {
        let renewal = match self.storage.lock_state() {
            LockState::HeldElsewhere(renewal) => renewal,
            state => {
                *self = Self::new(self.storage);
                return Some(state == LockState::Held);
            }
        };
        match self.last_look.replace((renewal, now)) {
            Some((last, then)) if last == renewal => self.silence += (now - then).min(MAX_STEP),
            last => (self.silence, self.has_changed) = (Duration::ZERO, last.is_some()),
        }
        if self.silence >= LEASE_TIME { Some(false) } else { self.has_changed.then_some(true) }
    }

    /// For how long the lease has been seen not to be renewed.
    pub fn silence(&self) -> Duration {
        self.silence
    }

    /// Frees the lock, if its lease has been seen to expire.
    pub fn end_expired_lease(&self) -> Result<(), Error> {
        let expired = self.last_look.filter(|_| self.silence >= LEASE_TIME);
        expired.map_or(Ok(()), |(renewal, _)| self.storage.expire_lease(renewal))
    }
}
