//! Measures what one snapshot costs the job, over all the tries at it.

use std::time::{Duration, Instant};

use proto::Cost;

pub(super) struct Meter {
    /// When the present try began.
    began: Instant,
    /// Since when the ranks stand still, if they do.
    paused: Option<Instant>,
    cost: Cost,
}

impl Meter {
    pub fn new(now: Instant) -> Self {
        Self { began: now, paused: None, cost: Cost::default() }
    }

    pub fn begin_try(&mut self, now: Instant) {
        self.began = now;
    }

    /// The ranks stand still from now on, if they have not before.
    pub fn pause(&mut self, now: Instant) {
        self.paused.get_or_insert(now);
    }

    pub fn resume(&mut self, now: Instant) {
        self.cost.pause += self.paused.take().map_or(Duration::ZERO, |paused| now - paused);
    }

    /// One host has worked for so long beside its ranks. The others wait for the slowest.
    pub fn note_interference(&mut self, interference: Duration) {
        self.cost.interference = self.cost.interference.max(interference);
    }

    pub fn cost(&self, now: Instant) -> Cost {
        let pause = self.cost.pause + self.paused.map_or(Duration::ZERO, |paused| now - paused);
        Cost { pause, duration: now - self.began, ..self.cost }
    }
}
