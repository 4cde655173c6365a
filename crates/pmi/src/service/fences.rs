//! Which fences a host accepts, and what it contributes to each.

use bytes::Bytes;
use plan::{Rank, RankSet};
use rounds::{Full, Round, Rounds, Series};

use super::ranks::Ranks;
use crate::client::Caller;
use crate::error::Refusal;
use crate::exchange::Update;
use crate::limits::{MAX_CONTRIBUTION, MAX_FENCE_RUNS, MAX_FENCE_SETS};
use crate::output::Output;
use crate::saved;
use crate::store::Store;

#[derive(Debug, Default)]
pub(super) struct Fences {
    rounds: Rounds<Caller, Sent>,
    /// The runs of consecutive ranks in all sets together.
    runs: usize,
}

/// What a set's other hosts have been sent, in ticks of the store's clock.
#[derive(Debug, Default)]
struct Sent {
    /// They have the local members' values up to this tick.
    collected_at: u64,
    /// They know that the clock has come this far.
    announced_at: u64,
}

impl Fences {
    /// Checks that `rank` may join a fence over `set`, and makes room for the set.
    pub fn admit(&mut self, rank: Rank, set: &RankSet, ranks: &Ranks) -> Result<(), Refusal> {
        if !set.contains(rank) {
            return Err(Refusal::Invalid);
        } else if ranks.dead().any(|rank| set.contains(rank)) {
            return Err(Refusal::Dead);
        }
        if self.rounds.get(set).is_none() {
            let runs = self.runs + set.runs().count();
            if self.rounds.sets().len() == MAX_FENCE_SETS || runs > MAX_FENCE_RUNS {
                return Err(Refusal::Exhausted);
            }
            self.rounds.add_set(set.clone(), ranks.local_among(set).collect(), Sent::default());
            self.runs = runs;
        }
        Ok(())
    }

    /// Adds a caller that was [admitted](Self::admit). If that fills the round, returns the host's contribution:
    /// the changes in `store`, and the PMI keys that `pairs` gives.
    pub fn join(
        &mut self,
        caller: Caller,
        set: RankSet,
        collect: bool,
        store: &Store,
        pairs: impl FnOnce(&RankSet) -> Vec<(Bytes, Bytes)>,
    ) -> Option<Output> {
        let full = self.rounds.join(&set, caller.rank, caller, collect)?;
        let (round, pairs) = (full.number, pairs(&set));
        let has_other_hosts = full.members.len() < set.len() as usize;
        let update = if has_other_hosts { contribution(full, store, pairs) } else { None };
        Some(Output::Fence { ranks: set, round, data: update.map_or_else(Bytes::new, |it| it.encode()) })
    }

    /// Ends a round, and returns its callers.
    pub fn finish(&mut self, set: &RankSet, round: u64) -> Option<Vec<Caller>> {
        self.rounds.finish(set, round).map(|round| round.joined.into_values().collect())
    }

    /// Drops every round over a set that has the rank `dead`, and returns their callers.
    pub fn fail_with(&mut self, dead: Rank) -> Vec<Caller> {
        let sets =
            Vec::from_iter(self.rounds.sets().map(|(set, _)| set).filter(|set| set.contains(dead)).cloned());
        sets.iter().flat_map(|set| self.rounds.fail_from(set, 0)).collect()
    }

    pub fn is_any_open(&self) -> bool {
        self.rounds.open_rounds() > 0
    }

    /// The set and the number of each open round.
    pub fn open(&self) -> impl Iterator<Item = (RankSet, u64)> {
        self.rounds.sets().flat_map(|(set, series)| series.numbered().map(|(round, _)| (set.clone(), round)))
    }

    /// The local members of `set` that have not joined `round`.
    pub fn missing(&self, set: &RankSet, round: u64, ranks: &Ranks) -> RankSet {
        self.rounds.get(set).map_or_else(|| ranks.local_among(set).collect(), |series| series.missing(round))
    }

    pub fn save(&self) -> saved::Fences {
        let Self { rounds, runs } = self;
        let series = rounds.sets().map(|(set, series)| {
            let &Series { ref members, done, ref open, state: Sent { collected_at, announced_at } } = series;
            let open = open.iter().map(|Round { joined, collect, state: () }| saved::Round {
                joined: joined.clone(),
                collect: *collect,
            });
            let (local_members, open) = (members.len(), open.collect());
            (set.clone(), saved::Series { local_members, done, open, collected_at, announced_at })
        });
        saved::Fences { series: series.collect(), runs: *runs }
    }

    pub fn restore(saved::Fences { series, runs }: saved::Fences, ranks: &Ranks) -> Self {
        let series = series.into_iter().map(|(set, series)| {
            let saved::Series { local_members: _, done, open, collected_at, announced_at } = series;
            let open =
                open.into_iter().map(|saved::Round { joined, collect }| Round { joined, collect, state: () });
            let (members, open) = (ranks.local_among(&set).collect(), open.collect());
            (set, Series { members, done, open, state: Sent { collected_at, announced_at } })
        });
        Self { rounds: series.collect(), runs }
    }
}

/// What the set's other hosts have not been sent yet, if anything.
fn contribution(round: Full<'_, Sent>, store: &Store, pairs: Vec<(Bytes, Bytes)>) -> Option<Update> {
    let (clock, sent) = (store.clock(), round.set_state);
    let mut update = Update { clock, ranks: Vec::new(), pairs };
    if round.collect && sent.collected_at < clock {
        let changes = |&rank| Some((rank, store.export(rank, sent.collected_at)?));
        update.ranks = round.members.iter().filter_map(changes).collect();
        if update.weight() <= MAX_CONTRIBUTION {
            sent.collected_at = clock;
        } else {
            update.ranks.clear();
        }
    }
    let has_ticked = std::mem::replace(&mut sent.announced_at, clock) < clock;
    (has_ticked || !update.ranks.is_empty() || !update.pairs.is_empty()).then_some(update)
}
