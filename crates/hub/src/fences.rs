//! Fences: what a hub contributes to each, what it keeps of the result, and which fences can never end.

use std::collections::BTreeSet;

use bytes::Bytes;
use plan::{Rank, RankSet};
use rounds::{Round, Rounds, Series};

use crate::endpoints::Endpoints;
use crate::limits::{MAX_FENCE_SETS, MAX_OPEN_FENCES};
use crate::mail::Caller;
use crate::output::Output;
use crate::protocol::{Ending, Refusal};
use crate::saved;
use crate::values::{Changes, Values};

#[derive(Debug, Default)]
pub(crate) struct Fences(Rounds<Caller, SetState, RoundState>);

#[derive(Clone, Debug, Default)]
struct SetState {
    /// The set's other hosts have been told of the members' puts up to this tick.
    sent_until: u64,
    /// The first round that can never end, and why.
    broken: Option<(u64, Refusal)>,
    /// A rank on each host that wants to be told when the set breaks.
    watchers: BTreeSet<Rank>,
    /// Whether this host has asked the others for that.
    is_watching: bool,
}

#[derive(Clone, Debug, Default)]
struct RoundState {
    /// Whether another fence, which dropped stale copies, has ended while this round was open. What this round collects
    /// may then be stale too.
    is_overtaken: bool,
    /// This host's contribution, once all its members have joined.
    data: Option<Bytes>,
}

impl Fences {
    /// Checks that `rank` may join the next fence over `ranks`, and makes room for the set.
    pub fn admit(
        &mut self,
        rank: Rank,
        ranks: &RankSet,
        endpoints: &Endpoints,
        losses: &[Ending],
    ) -> Result<(), Refusal> {
        let host = endpoints.host();
        if self.0.open_rounds() >= MAX_OPEN_FENCES {
            return Err(Refusal::Invalid(format!("{MAX_OPEN_FENCES} fences are open on {host} already")));
        }
        self.add_set(ranks, endpoints, losses);
        let series = self.0.get(ranks).ok_or_else(|| {
            Refusal::Invalid(format!("the ranks on {host} have fenced over {MAX_FENCE_SETS} sets already"))
        })?;
        match &series.state.broken {
            Some((first, refusal)) if series.next_round(rank) >= *first => Err(refusal.clone()),
            _ => Ok(()),
        }
    }

    /// Adds a set that is new, if there is room. It is broken from the start if one of its ranks has ended.
    fn add_set(&mut self, ranks: &RankSet, endpoints: &Endpoints, losses: &[Ending]) {
        if self.0.get(ranks).is_none() && self.0.sets().len() < MAX_FENCE_SETS {
            let members = Vec::from_iter(endpoints.ranks_and_tools().filter(|&rank| ranks.contains(rank)));
            let lost = losses.iter().find_map(|loss| refusal_for(loss, ranks));
            let refusal = lost.or_else(|| members.iter().find_map(|&rank| endpoints.refusal_if_ended(rank)));
            let state = SetState { broken: refusal.map(|refusal| (0, refusal)), ..SetState::default() };
            self.0.add_set(ranks.clone(), members, state);
        }
    }

    /// Adds a caller that was [admitted](Self::admit). If that fills the round, returns the host's contribution.
    pub fn join(&mut self, caller: Caller, ranks: RankSet, collect: bool, values: &Values) -> Option<Output> {
        let full = self.0.join(&ranks, caller.rank, caller, collect)?;
        let has_other_hosts = full.members.len() < ranks.len() as usize;
        let since = std::mem::replace(&mut full.set_state.sent_until, values.clock());
        let changes =
            values.changes(full.members.iter().copied().filter(|_| has_other_hosts), since, full.collect);
        let data = changes.and_then(|changes| rmp_serde::to_vec_named(&changes).ok()).unwrap_or_default();
        Some(Output::Fence(ranks, full.number, full.round_state.data.insert(data.into()).clone()))
    }

    /// The contribution to each round that is full and not done.
    pub fn contributions(&self) -> impl Iterator<Item = Output> {
        self.0.sets().flat_map(|(ranks, series)| {
            series.numbered().map_while(|(number, round)| {
                Some(Output::Fence(ranks.clone(), number, round.state.data.clone()?))
            })
        })
    }

    /// Ends a round, and brings the copies in `values` up to date with the hosts' `data`. Returns the round's callers.
    pub fn finish(
        &mut self,
        ranks: &RankSet,
        round: u64,
        data: &[Bytes],
        endpoints: &Endpoints,
        values: &mut Values,
    ) -> Vec<Caller> {
        let Some(Round { joined, state, .. }) = self.0.finish(ranks, round) else { return Vec::new() };
        let all: Vec<Changes> = data.iter().filter_map(|data| rmp_serde::from_slice(data).ok()).collect();
        if all.iter().any(|changes| matches!(changes, Changes::Withheld)) {
            values.drop_copies(ranks);
            self.0.round_states_mut().for_each(|round| round.is_overtaken = true);
        }
        for changes in all {
            let Changes::Collected(until, by_rank) = changes else { continue };
            if state.is_overtaken {
                values.drop_copies(&by_rank.into_keys().collect());
                continue;
            }
            let remote = by_rank.into_iter().filter(|&(rank, _)| !endpoints.is_local(rank));
            remote.for_each(|(rank, changed)| values.add_copies(rank, until, changed));
        }
        joined.into_values().collect()
    }

    /// Returns whether the hosts of `ranks` are yet to be asked to report a break. Asking once is enough for good.
    pub fn begin_watching(&mut self, ranks: &RankSet) -> bool {
        self.0.set_state_mut(ranks).is_some_and(|state| !std::mem::replace(&mut state.is_watching, true))
    }

    /// Returns the first broken round over `ranks`, and why. If there is none, notes that `by` wants to be told.
    pub fn watch(
        &mut self,
        ranks: &RankSet,
        by: Rank,
        endpoints: &Endpoints,
        losses: &[Ending],
    ) -> Option<(u64, Refusal)> {
        self.add_set(ranks, endpoints, losses);
        let state = self.0.set_state_mut(ranks)?;
        if state.broken.is_none() {
            state.watchers.insert(by);
        }
        state.broken.clone()
    }

    /// Each set with the local `rank`, and the first round over it that `rank` has not joined.
    pub fn next_rounds(&self, rank: Rank) -> Vec<(RankSet, u64)> {
        let sets = self.0.sets().filter(|(ranks, _)| ranks.contains(rank));
        sets.map(|(ranks, series)| (ranks.clone(), series.next_round(rank))).collect()
    }

    /// Each set with a rank of `loss`, and the refusal for its fences.
    pub fn hit_by(&self, loss: &Ending) -> Vec<(RankSet, Refusal)> {
        self.0
            .sets()
            .filter_map(|(ranks, _)| refusal_for(loss, ranks).map(|refusal| (ranks.clone(), refusal)))
            .collect()
    }

    /// Fails the rounds over `ranks` from `round` on. Returns the set's watchers and the callers in those rounds, or
    /// `None` if they had failed before.
    pub fn break_from(
        &mut self,
        ranks: &RankSet,
        round: u64,
        refusal: &Refusal,
    ) -> Option<(BTreeSet<Rank>, Vec<Caller>)> {
        let state = self.0.set_state_mut(ranks)?;
        if state.broken.as_ref().is_some_and(|(first, _)| *first <= round) {
            return None;
        }
        state.broken = Some((round, refusal.clone()));
        Some((state.watchers.clone(), self.0.fail_from(ranks, round)))
    }

    pub fn save(&self) -> saved::Fences {
        let round = |Round { joined, collect, state }: &Round<Caller, RoundState>| {
            let RoundState { is_overtaken, data } = state.clone();
            saved::Round { joined: joined.clone(), collect: *collect, is_overtaken, data }
        };
        let series = self.0.sets().map(|(ranks, Series { members, done, open, state })| {
            let SetState { sent_until, broken, watchers, is_watching } = state.clone();
            let (members, done, open) = (members.clone(), *done, open.iter().map(round).collect());
            (ranks.clone(), saved::Series { members, done, open, sent_until, broken, watchers, is_watching })
        });
        saved::Fences { series: series.collect(), open: self.0.open_rounds() }
    }

    pub fn restore(saved::Fences { series, open: _ }: saved::Fences) -> Self {
        let round = |saved::Round { joined, collect, is_overtaken, data }| Round {
            joined,
            collect,
            state: RoundState { is_overtaken, data },
        };
        let series = series.into_iter().map(|(ranks, series)| {
            let saved::Series { members, done, open, sent_until, broken, watchers, is_watching } = series;
            let state = SetState { sent_until, broken, watchers, is_watching };
            (ranks, Series { members, done, open: open.into_iter().map(round).collect(), state })
        });
        Self(series.collect())
    }
}

/// The refusal for fences over `ranks`, if `loss` has one of them.
fn refusal_for(loss: &Ending, ranks: &RankSet) -> Option<Refusal> {
    loss.ranks.iter().find(|&rank| ranks.contains(rank)).map(|rank| Refusal::Ended(rank, loss.clone()))
}
