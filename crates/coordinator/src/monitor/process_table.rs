//! What is known of each daemon and each rank of an attempt.

use std::collections::BTreeSet;

use overlay::Tree;
use plan::{Rank, RankSet};
use proto::control::{RankState, RankStatus};
use proto::{Ending, Spec};
use wire::DaemonId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Expected,
    Ready,
    /// It has removed all of the job, and sent its last output.
    Drained,
    /// It, or a daemon above it in the tree, is lost or was never reached.
    Gone,
}

pub(crate) struct ProcessTable {
    tree: Tree,
    daemons: Vec<Presence>,
    /// How many of them are expected or ready.
    working: u32,
    /// Grows whenever a daemon goes.
    losses: u32,
    ranks: Vec<(u32, RankState)>,
    unfinished: u32,
}

impl ProcessTable {
    pub fn new(spec: &Spec) -> Self {
        let size = spec.job.placement.size();
        Self {
            tree: spec.tree(),
            daemons: vec![Presence::Expected; spec.daemons() as usize],
            working: spec.daemons(),
            losses: 0,
            ranks: vec![(0, RankState::Starting); size as usize],
            unfinished: size,
        }
    }

    pub fn presence(&self, daemon: DaemonId) -> Presence {
        self.daemons.get(daemon.0 as usize).copied().unwrap_or(Presence::Gone)
    }

    pub fn set(&mut self, daemon: DaemonId, presence: Presence) {
        if self.presence(daemon) != Presence::Gone {
            self.working -= u32::from(self.is_at_work(daemon));
            self.daemons[daemon.0 as usize] = presence;
            self.working += u32::from(self.is_at_work(daemon));
        }
    }

    /// Gives up `daemon` and all below it.
    pub fn lose(&mut self, daemon: DaemonId) {
        self.losses += 1;
        self.tree.subtree(daemon.0).for_each(|below| self.set(DaemonId(below), Presence::Gone));
    }

    /// Whether losing `daemon` loses anything.
    pub fn is_needed(&self, daemon: DaemonId) -> bool {
        self.tree.subtree(daemon.0).any(|below| self.is_at_work(DaemonId(below)))
    }

    pub fn is_at_work(&self, daemon: DaemonId) -> bool {
        matches!(self.presence(daemon), Presence::Expected | Presence::Ready)
    }

    pub fn is_any_at_work(&self) -> bool {
        self.working > 0
    }

    pub fn at_work(&self) -> BTreeSet<DaemonId> {
        (0..self.tree.size()).map(DaemonId).filter(|&daemon| self.is_at_work(daemon)).collect()
    }

    /// The daemons that would be lost with `daemon`, itself among them.
    pub fn at_work_below(&self, daemon: DaemonId) -> Vec<DaemonId> {
        self.tree.subtree(daemon.0).map(DaemonId).filter(|&below| self.is_at_work(below)).collect()
    }

    pub fn losses(&self) -> u32 {
        self.losses
    }

    /// Those of `daemons` that do not merely wait for another of them, higher in the tree.
    pub fn topmost(&self, daemons: &BTreeSet<DaemonId>) -> Vec<DaemonId> {
        let waits = |daemon: &DaemonId| {
            self.tree.parent(daemon.0).is_some_and(|parent| daemons.contains(&DaemonId(parent)))
        };
        daemons.iter().copied().filter(|daemon| !waits(daemon)).collect()
    }

    /// The daemons that have yet to say whether they are ready.
    pub fn expected(&self) -> BTreeSet<DaemonId> {
        (0..self.tree.size())
            .map(DaemonId)
            .filter(|&daemon| self.presence(daemon) == Presence::Expected)
            .collect()
    }

    /// Expects the daemons that `spec` has gained.
    pub fn add_daemons(&mut self, spec: &Spec) {
        self.working += spec.daemons() - self.tree.size();
        self.daemons.resize(spec.daemons() as usize, Presence::Expected);
        self.tree = spec.tree();
    }

    /// Adds ranks that are being spawned, up to `size` in all.
    pub fn grow(&mut self, size: u32) {
        self.unfinished += size - self.ranks.len() as u32;
        self.ranks.resize(size as usize, (0, RankState::Starting));
    }

    pub fn started(&mut self, rank: Rank, pid: u32) {
        if let Some((its_pid, state)) = self.ranks.get_mut(rank.0 as usize) {
            *its_pid = pid;
            if *state == RankState::Starting {
                *state = RankState::Running;
            }
        }
    }

    pub fn ended(&mut self, rank: Rank, ending: &Ending) {
        let state = match ending {
            Ending::Abort(..) => return,
            Ending::Status(0) => RankState::Exited,
            _ => RankState::Failed,
        };
        if !self.has_ended(rank)
            && let Some((_, its_state)) = self.ranks.get_mut(rank.0 as usize)
        {
            *its_state = state;
            self.unfinished -= 1;
        }
    }

    pub fn has_ended(&self, rank: Rank) -> bool {
        matches!(self.ranks.get(rank.0 as usize), Some((_, RankState::Exited | RankState::Failed)))
    }

    pub fn have_all_ended(&self) -> bool {
        self.unfinished == 0
    }

    pub fn running(&self) -> RankSet {
        self.those(RankState::Running)
    }

    pub fn has_failures(&self) -> bool {
        self.ranks.iter().any(|(_, state)| *state == RankState::Failed)
    }

    pub fn exited(&self) -> RankSet {
        self.those(RankState::Exited)
    }

    fn those(&self, wanted: RankState) -> RankSet {
        (0..)
            .map(Rank)
            .zip(&self.ranks)
            .filter(|(_, (_, state))| *state == wanted)
            .map(|(rank, _)| rank)
            .collect()
    }

    pub fn statuses(&self, spec: &Spec) -> Vec<RankStatus> {
        let status = |(rank, &(pid, state)): (u32, &(u32, RankState))| RankStatus {
            rank,
            host: spec.host_name(spec.daemon_of(Rank(rank))),
            pid: Some(pid).filter(|&pid| pid != 0),
            state,
            usage: None,
        };
        (0..).zip(&self.ranks).map(status).collect()
    }
}
