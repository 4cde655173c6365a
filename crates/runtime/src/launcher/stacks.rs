//! Gathers the ranks' call stacks from their hosts, for `rankrun stacks`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use plan::{Rank, RankSet};
use wire::{DaemonId, Spec, Thread};

use super::desk::Call;
use crate::control::Reply;

/// How long hosts get to read their ranks' stacks.
const STACKS_LIMIT: Duration = Duration::from_secs(20);

/// The ranks' stacks, as they come in for those who have asked.
pub(super) struct Stacks {
    pub callers: Vec<Call>,
    pub deadline: Instant,
    due: BTreeSet<DaemonId>,
    groups: BTreeMap<Result<Vec<Thread>, String>, Vec<Rank>>,
}

impl Stacks {
    pub fn new(due: BTreeSet<DaemonId>) -> Self {
        Self { callers: Vec::new(), deadline: Instant::now() + STACKS_LIMIT, due, groups: BTreeMap::new() }
    }

    /// Returns whether that was the last host.
    pub fn add(&mut self, daemon: DaemonId, stacks: Vec<(Rank, Result<Vec<Thread>, String>)>) -> bool {
        if self.due.remove(&daemon) {
            stacks.into_iter().for_each(|(rank, threads)| self.groups.entry(threads).or_default().push(rank));
        }
        self.due.is_empty()
    }

    pub fn hand_over(mut self, spec: &Spec, running: &RankSet) {
        let unheard: Vec<_> =
            running.iter().filter(|&rank| self.due.contains(&spec.daemon_of(rank))).collect();
        if !unheard.is_empty() {
            self.groups.insert(Err("the host did not answer".into()), unheard);
        }
        let groups: Vec<_> =
            self.groups.into_iter().map(|(threads, ranks)| (RankSet::from_iter(ranks), threads)).collect();
        self.callers.into_iter().for_each(|call| call.tell(Reply::Stacks(groups.clone())));
    }
}
