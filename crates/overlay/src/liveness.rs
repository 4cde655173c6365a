//! Tells a peer that is lost from one that is slow.
//!
//! Silence is counted in the watcher's own ticks, not by the clock. A watcher that was itself stopped or
//! starved missed its ticks too, and so does not hold that time against anyone.

use std::collections::BTreeMap;
use std::time::Duration;

/// The periods that follow from `--host-timeout`.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// Between heartbeats, and between ticks.
    pub interval: Duration,
    /// The silence that is worth a warning.
    pub warning: Duration,
    /// How long a host that hears nothing from above keeps its ranks. It ends before `silence_limit` does, so
    /// that a host has fenced itself by the time it counts as lost.
    pub lease: Duration,
    /// The silence after which a child is lost. It leaves time to end the job within the timeout.
    pub silence_limit: Duration,
}

impl Timing {
    /// For a job that is to end within `host_timeout` of losing a host.
    pub fn new(host_timeout: Duration) -> Self {
        let interval = (host_timeout / 20).clamp(Duration::from_millis(1), Duration::from_secs(1));
        let silence_limit = host_timeout.saturating_sub(interval * 2);
        Self {
            interval,
            warning: Duration::from_secs(10),
            lease: silence_limit.saturating_sub(interval * 3),
            silence_limit,
        }
    }
}

/// News of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// It has been silent for so long, and may yet come back.
    Silent(Duration),
    /// It came back.
    Heard,
    /// It has been silent for so long that it is no longer watched.
    Lost(Duration),
}

#[derive(Debug)]
struct Watch {
    limit: Duration,
    silence: Duration,
}

/// Watches peers, which `P` names.
#[derive(Debug)]
pub struct Liveness<P> {
    timing: Timing,
    watched: BTreeMap<P, Watch>,
}

impl<P: Copy + Ord> Liveness<P> {
    /// Watches nobody yet.
    pub fn new(timing: Timing) -> Self {
        Self { timing, watched: BTreeMap::new() }
    }

    /// Takes `peer` for lost after a silence of `limit`.
    pub fn watch(&mut self, peer: P, limit: Duration) {
        self.watched.insert(peer, Watch { limit, silence: Duration::ZERO });
    }

    /// Stops watching `peer`.
    pub fn forget(&mut self, peer: P) {
        self.watched.remove(&peer);
    }

    /// Counts one interval. `heard` says whether anything came from a peer since the last tick.
    pub fn tick(&mut self, mut heard: impl FnMut(P) -> bool) -> Vec<(P, Change)> {
        let Timing { interval, warning, .. } = self.timing;
        let mut changes = Vec::new();
        self.watched.retain(|&peer, watch| {
            let warned = watch.silence >= warning;
            watch.silence = if heard(peer) { Duration::ZERO } else { watch.silence + interval };
            let change = match (warned, watch.silence >= warning) {
                _ if watch.silence >= watch.limit => Change::Lost(watch.silence),
                (false, true) => Change::Silent(watch.silence),
                (true, false) => Change::Heard,
                _ => return true,
            };
            changes.push((peer, change));
            !matches!(change, Change::Lost(_))
        });
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_peer_is_warned_of_forgiven_and_at_last_lost() {
        let timing = Timing::new(Duration::from_secs(60));
        let mut liveness = Liveness::new(timing);
        liveness.watch('a', timing.silence_limit);
        liveness.watch('b', timing.silence_limit);
        let mut seen = Vec::new();
        for second in 1..200 {
            let changes = liveness.tick(|peer| peer == 'b' || second == 15);
            seen.extend(changes.into_iter().map(|(peer, change)| (second, peer, change)));
        }
        let (silent, lost) = (Change::Silent(timing.warning), Change::Lost(Duration::from_secs(58)));
        assert_eq!(seen, [(10, 'a', silent), (15, 'a', Change::Heard), (25, 'a', silent), (73, 'a', lost)]);
    }

    #[test]
    fn a_host_fences_itself_before_it_is_lost_and_is_lost_within_the_timeout() {
        for timeout in [1, 3, 20, 60, 3600].map(Duration::from_secs) {
            let Timing { interval, lease, silence_limit, .. } = Timing::new(timeout);
            // Each side may have heard the other up to an interval earlier, and notices a tick later.
            assert!(lease + interval * 2 < silence_limit && silence_limit + interval < timeout);
        }
    }
}
