//! Watches how long this host's ranks wait in fences, in case a rank has left one or is stuck before it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use plan::RankSet;
use proto::Report;
use wire::DaemonId;

/// How often open fences are looked at. One that is seen twice is reported.
const INTERVAL: Duration = Duration::from_millis(250);

/// A set of ranks, and a round.
type Fence = (RankSet, u64);

/// The wait that the user is warned of. A later round is often the one in `MPI_Finalize`, where ranks wait
/// for another that is writing the results.
fn long_wait(round: u64) -> Duration {
    Duration::from_secs(if round == 0 { 10 } else { 60 })
}

pub(crate) struct Stalls {
    /// How many checks each open fence has lasted.
    checks: BTreeMap<Fence, u32>,
    pub next_check: Option<Instant>,
    /// The last round of each set that the launcher has asked about, and whether that was a roll call.
    pub inquiries: BTreeMap<RankSet, (u64, bool)>,
    /// How many checks this host lets pass before it reports a fence, so that not all of a large job's do.
    reticence: u32,
}

impl Stalls {
    pub fn new(me: DaemonId, daemons: u32) -> Self {
        let reticence = if daemons > 64 { 2u32.saturating_sub(me.0.trailing_zeros() / 6) } else { 0 };
        Self { checks: BTreeMap::new(), next_check: None, inquiries: BTreeMap::new(), reticence }
    }

    /// What the launcher is to hear of the fences that are `open`.
    pub fn check(&mut self, now: Instant, open: impl FnOnce() -> Vec<Fence>) -> Vec<Report> {
        if self.next_check.is_some_and(|due| now < due) {
            return Vec::new();
        }
        let (open, mut reports) = (open(), Vec::new());
        let was_due = std::mem::replace(&mut self.next_check, (!open.is_empty()).then_some(now + INTERVAL));
        let earlier = std::mem::take(&mut self.checks);
        for fence in open.into_iter().filter(|_| was_due.is_some()) {
            let checks = earlier.get(&fence).map_or(0, |checks| checks + 1);
            let waited = INTERVAL * u32::saturating_sub(checks, self.reticence);
            let is_long = waited == long_wait(fence.1);
            if (waited == INTERVAL || is_long) && self.inquiries.get(&fence.0) < Some(&(fence.1, is_long)) {
                reports.push(Report::Stalled(fence.0.clone(), fence.1, waited));
            }
            self.checks.insert(fence, checks);
        }
        reports
    }
}
