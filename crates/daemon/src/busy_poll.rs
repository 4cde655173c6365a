//! Keeps the event loop awake while another daemon's messages come in quick succession.
//!
//! A lone message does not start that, and a pause ends it, so a job that computes or idles loses no CPU time to this.

use std::time::{Duration, Instant};

use sys::yields::Yields;

/// The longest pause between such messages, and so the longest that the loop looks for the next.
const PAUSE: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(crate) struct BusyPoll {
    last_message: Option<Instant>,
    until: Option<Instant>,
    yields: Yields,
}

impl BusyPoll {
    pub fn note_message(&mut self, now: Instant) {
        let is_quick = self.last_message.replace(now).is_some_and(|last| now - last < PAUSE);
        self.until = is_quick.then(|| now + PAUSE);
    }

    /// Never ends, but has the event loop look for events without sleeping while messages keep coming.
    pub async fn run<T>(&mut self) -> T {
        while let Some(until) = self.until {
            tokio::task::yield_now().await;
            self.until = self.yields.once_before(until).then_some(until);
        }
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_messages_in_quick_succession_keep_the_loop_awake() {
        let (mut busy_poll, start) = (BusyPoll::default(), Instant::now());
        let awake_until = [start, start + PAUSE / 2, start + 2 * PAUSE].map(|now| {
            busy_poll.note_message(now);
            busy_poll.until
        });
        assert_eq!(awake_until, [None, Some(start + PAUSE / 2 + PAUSE), None]);
    }
}
