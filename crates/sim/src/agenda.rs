//! The events that are still to come in virtual time.

use std::collections::BTreeMap;
use std::time::Duration;

/// Events in the order of their times, and of their scheduling where those are equal.
pub(crate) struct Agenda<E> {
    events: BTreeMap<(Duration, u64), E>,
    scheduled: u64,
}

impl<E> Agenda<E> {
    pub fn new() -> Self {
        Self { events: BTreeMap::new(), scheduled: 0 }
    }

    pub fn add(&mut self, time: Duration, event: E) {
        self.scheduled += 1;
        self.events.insert((time, self.scheduled), event);
    }

    pub fn next_time(&self) -> Option<Duration> {
        self.events.first_key_value().map(|(&(time, _), _)| time)
    }

    pub fn pop(&mut self) -> Option<(Duration, E)> {
        self.events.pop_first().map(|((time, _), event)| (time, event))
    }
}
