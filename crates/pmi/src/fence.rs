//! Fences: gathering a set's local members round by round, and choosing what the host contributes.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use plan::{HostSet, Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::exchange::Update;
use crate::limits::{MAX_CONTRIBUTION, MAX_FENCE_RUNS, MAX_FENCE_SETS};
use crate::output::Output;
use crate::server::{Caller, Refusal, ReplyTo, Server};

/// A set is kept for good once used, since its round numbers must go on from where they were.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Fences {
    series: BTreeMap<RankSet, Series>,
    runs: usize,
}

/// The fences over one set of ranks.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Series {
    local_members: usize,
    /// How many rounds are done, which is the number of the first open one.
    done: u64,
    open: VecDeque<Round>,
    /// The set's other hosts have the local members' values up to this tick of the store's clock.
    collected_at: u64,
    /// They know that the clock has come this far.
    announced_at: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Round {
    joined: BTreeMap<Rank, Caller>,
    collect: bool,
}

impl Server {
    /// Adds the caller to the first round over `ranks` that it is not in. It is answered in any case.
    pub(crate) fn fence(&mut self, caller: Caller, ranks: RankSet, collect: bool) {
        if let Err(refusal) = self.admit(&caller, &ranks) {
            return self.leave_fence(&caller, Err(refusal));
        }
        let Some(series) = self.fences.series.get_mut(&ranks) else { return };
        let index = series.open.partition_point(|round| round.joined.contains_key(&caller.rank));
        if index == series.open.len() {
            series.open.push_back(Round::default());
        }
        let round = &mut series.open[index];
        round.joined.insert(caller.rank, caller);
        round.collect |= collect;
        if round.joined.len() == series.local_members {
            let (collect, round) = (round.collect, series.done + index as u64);
            let data =
                self.contribution(&ranks, index, collect).map_or_else(Bytes::new, |news| news.encode());
            self.outbox.push(Output::Fence { ranks, round, data });
        }
    }

    fn admit(&mut self, caller: &Caller, ranks: &RankSet) -> Result<(), Refusal> {
        if !ranks.contains(caller.rank) {
            return Err(Refusal::Invalid);
        } else if self.dead.iter().any(|&rank| ranks.contains(rank)) {
            return Err(Refusal::Dead);
        }
        if !self.fences.series.contains_key(ranks) {
            let runs = self.fences.runs + ranks.runs().count();
            if self.fences.series.len() == MAX_FENCE_SETS || runs > MAX_FENCE_RUNS {
                return Err(Refusal::Exhausted);
            }
            let local_members = self.local_among(ranks).len() as usize;
            self.fences.series.insert(ranks.clone(), Series { local_members, ..Series::default() });
            self.fences.runs = runs;
        }
        self.hold(caller)
    }

    /// What the set's other hosts have not heard yet, if anything, as open round `index` fills.
    fn contribution(&mut self, ranks: &RankSet, index: usize, collect: bool) -> Option<Update> {
        let world = self.job.world_of(ranks.iter().next()?);
        let pairs = if *ranks == world.all() { self.keyspace.take_unsent(world.index) } else { Vec::new() };
        let series = self.fences.series.get_mut(ranks)?;
        if series.local_members == ranks.len() as usize {
            return None;
        }
        let clock = self.store.clock();
        let mut update = Update { clock, ranks: Vec::new(), pairs };
        if collect && series.collected_at < clock {
            let news = |&rank| Some((rank, self.store.export(rank, series.collected_at)?));
            update.ranks = series.open[index].joined.keys().filter_map(news).collect();
            if update.weight() <= MAX_CONTRIBUTION {
                series.collected_at = clock;
            } else {
                update.ranks.clear();
            }
        }
        let moved = std::mem::replace(&mut series.announced_at, clock) < clock;
        (moved || !update.ranks.is_empty() || !update.pairs.is_empty()).then_some(update)
    }

    /// Ends a round that [`Output::Fence`] began. `data` has the contributions, each with the hosts that
    /// made it, in the same order everywhere. The rounds of one set must end in order.
    pub fn fence_done(&mut self, ranks: &RankSet, round: u64, data: Vec<(HostSet, Bytes)>) {
        let Some(series) = self.fences.series.get_mut(ranks).filter(|series| series.done == round) else {
            return;
        };
        if series.open.front().is_none_or(|round| round.joined.len() < series.local_members) {
            return;
        }
        let callers = series.open.pop_front().unwrap_or_default().joined;
        series.done += 1;
        for (hosts, contribution) in data.iter().filter(|(_, data)| !data.is_empty()) {
            let Some(clock) = self.absorb(contribution) else { return };
            if hosts.len() as usize <= self.store.copied().len() + self.wanted.len()
                || !self.waiting().is_empty()
            {
                hosts.iter().for_each(|host| self.store.fenced(host, clock));
            } else {
                // With no other fence open, whatever is first copied after this is fresh anyway.
                let known = self
                    .store
                    .copied()
                    .chain(self.wanted.keys().copied())
                    .map(|rank| self.job.placement.host_of(rank));
                Vec::from_iter(known.filter(|&host| hosts.contains(host)))
                    .into_iter()
                    .for_each(|host| self.store.fenced(host, clock));
            }
        }
        for caller in callers.values() {
            self.release(caller);
            match &caller.reply_to {
                ReplyTo::Meeting { meeting, .. } => self.conclude(caller, meeting, ranks, round),
                _ => self.leave_fence(caller, Ok(())),
            }
        }
        for rank in self.wanted.keys().copied().collect::<Vec<_>>() {
            self.retry_gets(rank);
        }
    }

    pub(crate) fn fail_fences_with(&mut self, dead: Rank) {
        let series = self.fences.series.iter_mut().filter(|(ranks, _)| ranks.contains(dead));
        let rounds: Vec<_> = series.flat_map(|(_, series)| std::mem::take(&mut series.open)).collect();
        for caller in rounds.iter().flat_map(|round| round.joined.values()) {
            self.release(caller);
            self.leave_fence(caller, Err(Refusal::Dead));
        }
    }

    fn leave_fence(&mut self, caller: &Caller, outcome: Result<(), Refusal>) {
        match caller.reply_to {
            ReplyTo::Pmix { .. } | ReplyTo::Meeting { .. } => self.answer_pmix(caller, outcome),
            ReplyTo::Pmi1 => self.answer_pmi1(caller.client, "barrier_out", outcome.map(|()| Vec::new())),
            ReplyTo::Pmi2 { .. } => self.answer_pmi2(caller, b"kvs-fence", outcome.map(|()| Vec::new())),
        }
    }

    /// The fences that some local rank has joined and that are not done, each as its set and round.
    pub fn waiting(&self) -> Vec<(RankSet, u64)> {
        let mut waiting = Vec::new();
        for (ranks, series) in &self.fences.series {
            waiting.extend((series.done..).take(series.open.len()).map(|round| (ranks.clone(), round)));
        }
        waiting
    }

    /// The local members of `ranks` that have not joined `round`.
    pub fn missing(&self, ranks: &RankSet, round: u64) -> RankSet {
        let members = self.local_among(ranks);
        let Some(series) = self.fences.series.get(ranks) else { return members };
        let Some(index) = round.checked_sub(series.done) else { return RankSet::default() };
        match usize::try_from(index).ok().and_then(|index| series.open.get(index)) {
            Some(round) => members.iter().filter(|rank| !round.joined.contains_key(rank)).collect(),
            None => members,
        }
    }
}
