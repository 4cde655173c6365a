//! Waiting without sleeping: a thread that expects an answer at once yields its core between looks.
//!
//! To wake a core that has gone idle takes longer than a small message's whole way.

use std::time::{Duration, Instant};

/// A yield that lasts this long gave the core to something that keeps it. A sleeper would have got it back.
const SLOW: Duration = Duration::from_millis(1);
/// How long waits go straight to sleep after two of those, at most as far apart.
const SHUNNED_FOR: Duration = Duration::from_millis(20);

/// Whether yielding pays. It does not beside a program that keeps the core for its whole time slice.
#[derive(Clone, Copy, Debug, Default)]
pub struct Yields {
    /// When they were last slow, or when they may be tried again.
    doubtful_at: Option<Instant>,
}

impl Yields {
    /// Whether a wait should yield rather than sleep.
    pub fn pay_at(&self, now: Instant) -> bool {
        self.doubtful_at.is_none_or(|then| then <= now)
    }

    /// Notes how long a yield took. One slow yield may be due to a passing daemon, so only a second stops yielding.
    pub fn note(&mut self, began: Instant, ended: Instant) {
        if ended - began > SLOW {
            let is_again = self.doubtful_at.is_some_and(|then| ended < then + SHUNNED_FOR);
            self.doubtful_at = Some(if is_again { ended + SHUNNED_FOR } else { ended });
        }
    }

    /// Yields once, if that pays and `deadline` is yet to come. Otherwise it returns false, and the caller sleeps.
    pub fn once_before(&mut self, deadline: Instant) -> bool {
        let now = Instant::now();
        let pays = now < deadline && self.pay_at(now);
        if pays {
            std::thread::yield_now();
            self.note(now, Instant::now());
        }
        pays
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_slow_yields_in_a_row_stop_yielding_for_a_while() {
        let (mut yields, start) = (Yields::default(), Instant::now());
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        yields.note(at(0), at(3));
        yields.note(at(3), at(3));
        assert!(yields.pay_at(at(3)));
        yields.note(at(3), at(6));
        assert!(!yields.pay_at(at(25)) && yields.pay_at(at(26)));
    }

    #[test]
    fn nothing_yields_past_its_deadline() {
        assert!(!Yields::default().once_before(Instant::now()));
    }
}
