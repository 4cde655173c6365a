//! Counts a rank's safe points without a lock.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

pub(crate) struct SafePoints {
    /// How many have been reached.
    reached: AtomicU64,
    /// The number of the first at which the program has to look at the hooks' state.
    stop_at: AtomicU64,
}

impl Default for SafePoints {
    fn default() -> Self {
        Self { reached: AtomicU64::new(0), stop_at: AtomicU64::new(u64::MAX) }
    }
}

impl SafePoints {
    /// Counts a safe point. Returns its number if the program may have to stop there.
    ///
    /// This writes `reached` and then reads `stop_at`, and [`Self::stop_and_count`] does the opposite. So either the
    /// program stops, or the count includes this safe point.
    #[inline]
    pub fn reach(&self) -> Option<u64> {
        let number = self.reached.fetch_add(1, SeqCst) + 1;
        (number >= self.stop_at.load(SeqCst)).then_some(number)
    }

    pub fn count(&self) -> u64 {
        self.reached.load(SeqCst)
    }

    /// Has the program stop at its next safe point, and returns how many it has reached.
    pub(super) fn stop_and_count(&self) -> u64 {
        self.stop_at(0);
        self.reached.load(SeqCst)
    }

    pub(super) fn stop_at(&self, number: u64) {
        self.stop_at.store(number, SeqCst);
    }
}
