//! When messages arrive. Each lane keeps its order, and control may overtake bulk.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wire::Lane;

/// One direction between the launcher and a daemon.
#[derive(Clone, Copy, Default)]
pub(super) struct Lanes {
    last_control: Duration,
    last_bulk: Duration,
}

impl Lanes {
    /// When a message arrives that would do so at `time` if it were alone.
    pub fn arrival(&mut self, lane: Lane, time: Duration) -> Duration {
        let time = time.max(self.last_control);
        let last = if lane == Lane::Control { &mut self.last_control } else { &mut self.last_bulk };
        *last = time.max(*last);
        *last
    }
}

/// How long messages and tasks take.
pub(super) struct Delays(Option<SmallRng>);

impl Delays {
    pub fn new(seed: Option<u64>) -> Self {
        Self(seed.map(SmallRng::seed_from_u64))
    }

    /// Fixed delays grow with the `distance`, so that one host replies before another has its request.
    pub fn next(&mut self, distance: u32) -> Duration {
        let Some(random) = &mut self.0 else { return Duration::from_millis(1) * 3u32.pow(distance) };
        let most = if random.random_ratio(1, 20) { 500_000 } else { 5_000 };
        Duration::from_micros(random.random_range(1..most))
    }
}
