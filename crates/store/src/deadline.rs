//! Waiting by trying again: how long, how often, and who may stop it.

use std::time::{Duration, Instant};

use crate::Error;

const FIRST_PAUSE: Duration = Duration::from_micros(200);
/// Also the longest that an interruption goes unnoticed between two tries.
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// How long to wait for a server, or for the other ranks. By default five minutes, without interruption.
#[derive(Clone, Copy)]
pub struct WaitLimit<'a> {
    /// When to give up. With zero, there is one try.
    pub timeout: Duration,
    /// Asked between tries, on the waiting thread. True ends the wait with [`Error::Interrupted`].
    pub is_interrupted: &'a dyn Fn() -> bool,
}

impl WaitLimit<'_> {
    /// So long, without interruption.
    pub fn of(timeout: Duration) -> Self {
        Self { timeout, is_interrupted: &|| false }
    }
}

impl Default for WaitLimit<'_> {
    fn default() -> Self {
        Self::of(Duration::from_secs(300))
    }
}

/// A [`WaitLimit`] whose time has begun to run.
pub(crate) struct Deadline<'a> {
    limit: WaitLimit<'a>,
    start: Instant,
}

impl<'a> Deadline<'a> {
    pub fn new(limit: WaitLimit<'a>) -> Self {
        Self { limit, start: Instant::now() }
    }

    pub fn timeout(&self) -> Duration {
        self.limit.timeout
    }

    /// Repeats `attempt` until it has an answer or an error. `None` when the time is up.
    pub fn poll<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>, Error>) -> Result<Option<T>, Error> {
        let mut pause = FIRST_PAUSE;
        loop {
            let answer = attempt()?;
            let left = self.limit.timeout.saturating_sub(self.start.elapsed());
            if answer.is_some() || left.is_zero() {
                return Ok(answer);
            }
            if (self.limit.is_interrupted)() {
                return Err(Error::Interrupted);
            }
            std::thread::sleep(pause.min(left));
            pause = (pause * 3 / 2).min(LONGEST_PAUSE);
        }
    }
}

/// [`Store::wait`](crate::Store::wait) for a store that cannot tell of changes.
pub(crate) fn wait_by_polling(
    store: &impl crate::Store,
    key: &str,
    timeout: Duration,
) -> Result<Vec<u8>, Error> {
    Deadline::new(WaitLimit::of(timeout)).poll(|| store.get(key))?.ok_or_else(|| Error::timeout(key, timeout))
}
