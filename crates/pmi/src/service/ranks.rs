//! What a server knows of each rank: the stage of those on its host, and which of the job's have died.

use std::collections::{BTreeMap, BTreeSet};

use plan::{Rank, RankSet};

use crate::client::Stage;
use crate::error::Refusal;
use crate::limits::MAX_PENDING;
use crate::saved;
use crate::world::World;

#[derive(Debug, Default)]
pub(crate) struct Ranks {
    local: BTreeMap<Rank, LocalRank>,
    /// The ranks, on any host, that have died in a job that goes on.
    dead: BTreeSet<Rank>,
}

#[derive(Debug, Default)]
struct LocalRank {
    stage: Stage,
    exited: bool,
    /// Requests that have no reply yet. They count against the rank, since they outlive a connection.
    pending: u32,
}

impl Ranks {
    /// Adds those of `ranks` that are new.
    pub fn add_local(&mut self, ranks: &RankSet) {
        ranks.iter().for_each(|rank| _ = self.local.entry(rank).or_default());
    }

    pub fn is_local(&self, rank: Rank) -> bool {
        self.local.contains_key(&rank)
    }

    pub fn local(&self) -> impl ExactSizeIterator<Item = Rank> {
        self.local.keys().copied()
    }

    pub fn local_among(&self, ranks: &RankSet) -> impl Iterator<Item = Rank> {
        self.local().filter(|&rank| ranks.contains(rank))
    }

    pub fn local_in(&self, world: &World) -> impl Iterator<Item = Rank> + use<'_> {
        self.local.range(Rank(world.ranks.start)..Rank(world.ranks.end)).map(|(&rank, _)| rank)
    }

    pub fn stage(&self, rank: Rank) -> Stage {
        self.local.get(&rank).map_or(Stage::Unconnected, |state| state.stage)
    }

    pub fn set_stage(&mut self, rank: Rank, stage: Stage) {
        self.local.entry(rank).and_modify(|state| state.stage = stage);
    }

    pub fn has_exited(&self, rank: Rank) -> bool {
        self.local.get(&rank).is_some_and(|state| state.exited)
    }

    pub fn set_exited(&mut self, rank: Rank) {
        self.local.entry(rank).and_modify(|state| state.exited = true);
    }

    pub fn dead(&self) -> impl Iterator<Item = Rank> {
        self.dead.iter().copied()
    }

    /// Returns whether the death is news.
    pub fn set_dead(&mut self, rank: Rank) -> bool {
        self.dead.insert(rank)
    }

    /// Counts a request of `rank` that must wait. Every success is matched by one [`Self::end_wait`].
    pub fn begin_wait(&mut self, rank: Rank) -> Result<(), Refusal> {
        let state = self.local.get_mut(&rank).filter(|state| state.pending < MAX_PENDING);
        state.map(|state| state.pending += 1).ok_or(Refusal::Exhausted)
    }

    pub fn end_wait(&mut self, rank: Rank) {
        self.local.entry(rank).and_modify(|state| state.pending -= 1);
    }

    pub fn save(&self) -> (BTreeMap<Rank, saved::LocalRank>, BTreeSet<Rank>) {
        let Self { local, dead } = self;
        let local = local.iter().map(|(&rank, &LocalRank { stage, exited, pending })| {
            (rank, saved::LocalRank { stage, exited, pending })
        });
        (local.collect(), dead.clone())
    }

    pub fn restore(local: BTreeMap<Rank, saved::LocalRank>, dead: BTreeSet<Rank>) -> Self {
        let local = local.into_iter().map(|(rank, saved::LocalRank { stage, exited, pending })| {
            (rank, LocalRank { stage, exited, pending })
        });
        Self { local: local.collect(), dead }
    }
}
