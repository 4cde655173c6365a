//! Measures the time for which a waiting thread could run.

use std::time::{Duration, Instant};

use crate::tuning::SLICE;

/// Measures a wait that wakes at least once a [`SLICE`]. A much longer gap means that the process was stopped
/// or in a snapshot, as its peers may have been, and counts for little.
pub struct Stopwatch {
    last: Instant,
    total: Duration,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { last: Instant::now(), total: Duration::ZERO }
    }

    pub fn read(&mut self) -> Duration {
        let now = Instant::now();
        self.total += (now - std::mem::replace(&mut self.last, now)).min(2 * SLICE);
        self.total
    }

    /// When it was last read.
    pub fn last_read(&self) -> Instant {
        self.last
    }
}
