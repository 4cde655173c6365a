//! How a thread waits: it spins, then yields, then sleeps, and counts only the time for which it could run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::node::{Guard, Node};
use crate::error::{Error, Result};
use crate::options::Interrupt;
use crate::stopwatch::Stopwatch;
use crate::tuning::{CROWDED_YIELD_FOR, SLICE, SPINS, YIELD_FOR};

/// What a wait does before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Peers are on this host, and each has a core.
    Spin,
    /// Each look at a link is a system call anyway.
    Yield,
    /// Ranks outnumber cores.
    Crowded,
}

#[derive(Clone, Copy)]
pub struct WaitPolicy<'a> {
    pub pace: Pace,
    pub timeout: Duration,
    pub interrupt: Option<&'a Interrupt>,
    /// Whether every link is read as soon as the wait sleeps, and not only after a slice. A user's sends may
    /// form a cycle that only the backlog can break; a collective's never do.
    pub is_greedy: bool,
}

/// The state of one wait. Its owner calls [`Self::step`] until it has what it wants, and then [`Self::end`].
pub struct Waiter<'a> {
    node: &'a Arc<Node>,
    wait_policy: WaitPolicy<'a>,
    spins: u32,
    /// Made once spinning has not been enough.
    clock: Option<Clock>,
    is_sweeping: bool,
}

/// Readings of `watch`.
struct Clock {
    watch: Stopwatch,
    anything_moved: Duration,
    /// When the owner's own operation last got further, and how far.
    progressed: (Duration, usize),
    next_slice: Duration,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn new(node: &'a Arc<Node>, wait_policy: WaitPolicy<'a>) -> Self {
        let spins = if wait_policy.pace == Pace::Spin { SPINS } else { 1 };
        Self { node, wait_policy, spins, clock: None, is_sweeping: false }
    }

    /// Advances the engine, or waits a little. The timeout runs while `progress` stays the same.
    #[inline]
    pub fn step(&mut self, engine: &mut Guard<'_>, progress: usize) -> Result<Step> {
        let moved = engine.advance();
        if self.spins == 0 {
            return self.step_slowly(engine, moved, progress);
        }
        self.spins -= 1;
        if !moved {
            std::hint::spin_loop();
        }
        Ok(Step::Busy)
    }

    fn step_slowly(&mut self, engine: &mut Guard<'_>, moved: bool, progress: usize) -> Result<Step> {
        let WaitPolicy { pace, timeout, interrupt, is_greedy } = self.wait_policy;
        let clock = self.clock.get_or_insert_with(|| Clock {
            watch: Stopwatch::start(),
            anything_moved: Duration::ZERO,
            progressed: (Duration::ZERO, progress),
            next_slice: SLICE.min(timeout),
        });
        let now = clock.watch.read();
        if progress != clock.progressed.1 {
            clock.progressed = (now, progress);
        }
        self.node.wake_others(engine);
        if now >= clock.next_slice {
            let left = timeout.saturating_sub(now - clock.progressed.0);
            clock.next_slice = now + SLICE.min(left);
            self.sweep_from_now_on(engine);
            engine.sweep();
            self.node.wake_others(engine);
            if interrupt.is_some_and(|interrupt| Guard::unlocked(engine, || interrupt.is_wanted())) {
                return Err(Error::Interrupted);
            }
            return Ok(if left.is_zero() { Step::Expired } else { Step::Slice });
        }
        let yield_for = if pace == Pace::Crowded { CROWDED_YIELD_FOR } else { YIELD_FOR };
        let instant = clock.watch.last_read();
        if moved {
            clock.anything_moved = now;
            Guard::bump(engine);
        } else if now - clock.anything_moved < yield_for && engine.threads.yields.pay_at(instant) {
            Guard::unlocked(engine, std::thread::yield_now);
            engine.threads.yields.note(instant, Instant::now());
        } else {
            let limit = clock.next_slice - now;
            if is_greedy {
                self.sweep_from_now_on(engine);
            }
            self.node.sleep(engine, limit);
        }
        Ok(Step::Busy)
    }

    fn sweep_from_now_on(&mut self, engine: &mut Guard<'_>) {
        if !std::mem::replace(&mut self.is_sweeping, true) {
            engine.sweepers += 1;
            engine.has_changed = true;
        }
    }

    #[inline]
    pub fn end(self, engine: &mut Guard<'_>) {
        engine.sweepers -= usize::from(self.is_sweeping);
    }
}

/// How far a wait has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Busy,
    /// Another slice has passed, and every link has just been read.
    Slice,
    /// The same, and the timeout is over.
    Expired,
}
