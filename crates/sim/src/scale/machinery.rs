//! What takes simulated time: CPUs and network cards.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use super::model::Model;

/// Each process does one thing at a time, in the order of asking, and each host sends one.
pub(super) struct Machinery {
    busy_until: Vec<Duration>,
    sending_until: Vec<Duration>,
    /// When each CPU is free, where the hosts share some.
    cores: Option<BinaryHeap<Reverse<Duration>>>,
    latency: Duration,
    gigabits: f64,
}

impl Machinery {
    pub fn new(model: &Model, processes: usize) -> Self {
        Self {
            busy_until: vec![Duration::ZERO; processes],
            sending_until: vec![Duration::ZERO; processes],
            cores: model.cores.map(|cores| vec![Reverse(Duration::ZERO); cores.get()].into()),
            latency: model.latency,
            gigabits: model.gigabits,
        }
    }

    /// Whether `process` has to be woken for what comes at `now`.
    pub fn is_idle(&self, process: usize, now: Duration) -> bool {
        self.busy_until[process] <= now
    }

    /// When `process` has done work that it is given at `now`.
    pub fn work(&mut self, process: usize, now: Duration, cost: Duration) -> Duration {
        self.busy_until[process] = self.work_aside(now.max(self.busy_until[process]), cost);
        self.busy_until[process]
    }

    /// The same for work that another process does, such as ssh or a keeper.
    pub fn work_aside(&mut self, now: Duration, cost: Duration) -> Duration {
        let end = now.max(self.cores.as_mut().and_then(BinaryHeap::pop).unwrap_or_default().0) + cost;
        self.cores.iter_mut().for_each(|cores| cores.push(Reverse(end)));
        end
    }

    /// When bytes arrive that are sent at `now`.
    pub fn send(&mut self, process: usize, now: Duration, bytes: usize) -> Duration {
        let until = &mut self.sending_until[process];
        *until = now.max(*until) + Duration::from_nanos((bytes as f64 * 8.0 / self.gigabits) as u64);
        *until + self.latency
    }
}
