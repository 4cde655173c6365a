//! Fences: gathering a set's members on this host round by round, and failing those that can never end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_FENCE_SETS, MAX_OPEN_FENCES};
use crate::mail::{Addressees, Caller, Letter};
use crate::protocol::{Ending, Refusal};
use crate::values::News;
use crate::{Hub, Output};

/// A set is kept for good once used, since its round numbers must go on from where they were.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Fences {
    series: BTreeMap<RankSet, Series>,
    open: usize,
}

/// The fences over one set of ranks.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Series {
    /// Those on this host.
    members: Vec<Rank>,
    /// How many rounds are done, which is the number of the first open one.
    done: u64,
    open: VecDeque<Round>,
    /// The set's other hosts have heard of the members' values up to this tick.
    told: u64,
    /// The first round that can never end, and why.
    broken: Option<(u64, Refusal)>,
    /// A rank on each host that wants to hear of a member's end.
    inquirers: BTreeSet<Rank>,
    has_inquired: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Round {
    joined: BTreeMap<Rank, Caller>,
    collect: bool,
    /// Whether what it collects may be older than a fence that has overtaken it.
    is_overtaken: bool,
    /// This host's contribution, once all its members have joined.
    data: Option<Bytes>,
}

impl Series {
    /// The number of the first round that `rank` has not joined.
    fn next_round(&self, rank: Rank) -> u64 {
        self.done + self.open.partition_point(|round| round.joined.contains_key(&rank)) as u64
    }
}

impl Hub {
    /// Ends a round that [`Output::Fence`] began, with the hosts' contributions. A set's rounds end in order.
    pub fn fence_done(&mut self, ranks: &RankSet, round: u64, data: &[Bytes]) {
        let Some(series) = self.fences.series.get_mut(ranks).filter(|series| series.done == round) else {
            return;
        };
        let Some(Round { joined, is_overtaken, .. }) = series.open.pop_front() else { return };
        (series.done, self.fences.open) = (round + 1, self.fences.open - 1);
        let news: Vec<News> = data.iter().filter_map(|data| rmp_serde::from_slice(data).ok()).collect();
        if news.iter().any(|news| matches!(news, News::Withheld)) {
            self.values.drop_copies(ranks);
            if self.fences.open > 0 {
                self.fences
                    .series
                    .values_mut()
                    .flat_map(|series| &mut series.open)
                    .for_each(|round| round.is_overtaken = true);
            }
        }
        for news in news {
            let News::Collected(until, values) = news else { continue };
            if is_overtaken {
                self.values.drop_copies(&values.into_keys().collect());
                continue;
            }
            let foreign = values.into_iter().filter(|(rank, _)| !self.residents.contains_key(rank));
            foreign.for_each(|(rank, values)| self.values.copy(rank, until, values));
        }
        joined.into_values().for_each(|caller| self.reply(caller, Ok(Bytes::new())));
    }

    /// Gives an [`Output::Fence`] again for each round that is not done, as is needed after a restart.
    pub fn repeat_fences(&mut self) {
        for (ranks, series) in &self.fences.series {
            let begun = (series.done..)
                .zip(&series.open)
                .map_while(|(number, round)| Some((number, round.data.clone()?)));
            self.outputs.extend(begun.map(|(number, data)| Output::Fence(ranks.clone(), number, data)));
        }
    }

    pub(crate) fn fence(&mut self, caller: Caller, ranks: RankSet, collect: bool) {
        if let Err(refusal) = self.admit_to_fence(caller.rank, &ranks) {
            return self.reply(caller, Err(refusal));
        }
        let Some(series) = self.fences.series.get_mut(&ranks) else { return };
        let number = series.next_round(caller.rank);
        let index = (number - series.done) as usize;
        if index == series.open.len() {
            series.open.push_back(Round::default());
            self.fences.open += 1;
        }
        let round = &mut series.open[index];
        round.joined.insert(caller.rank, caller);
        round.collect |= collect;
        if round.joined.len() == series.members.len() {
            let is_shared = series.members.len() < ranks.len() as usize;
            let since = std::mem::replace(&mut series.told, self.values.clock);
            let news =
                self.values.news(series.members.iter().copied().filter(|_| is_shared), since, round.collect);
            let data = round
                .data
                .insert(news.and_then(|news| rmp_serde::to_vec_named(&news).ok()).unwrap_or_default().into());
            self.outputs.push_back(Output::Fence(ranks, number, data.clone()));
        }
    }

    fn admit_to_fence(&mut self, rank: Rank, ranks: &RankSet) -> Result<(), Refusal> {
        let invalid = |why: String| Err(Refusal::Invalid(why));
        if !ranks.contains(rank) || ranks.runs().any(|run| run.end > self.facts.size) {
            return invalid(format!(
                "a fence must have this rank among its ranks, and only those of the job, not {ranks}"
            ));
        } else if self.fences.open >= MAX_OPEN_FENCES {
            return invalid(format!("{MAX_OPEN_FENCES} fences are open on {} already", self.host));
        }
        let Some(series) = self.series(ranks) else {
            return invalid(format!(
                "the ranks on {} have fenced over {MAX_FENCE_SETS} sets already",
                self.host
            ));
        };
        match &series.broken {
            Some((first, refusal)) if series.next_round(rank) >= *first => Err(refusal.clone()),
            _ => Ok(()),
        }
    }

    fn series(&mut self, ranks: &RankSet) -> Option<&mut Series> {
        if !self.fences.series.contains_key(ranks) && self.fences.series.len() < MAX_FENCE_SETS {
            let members: Vec<_> =
                self.residents.keys().copied().filter(|&rank| ranks.contains(rank)).collect();
            let lost = self.losses.iter().find_map(|loss| victim(loss, ranks));
            let ended = || members.iter().find_map(|&rank| Some(Refusal::Ended(rank, self.ending_of(rank)?)));
            let broken = lost.or_else(ended).map(|refusal| (0, refusal));
            self.fences.series.insert(ranks.clone(), Series { members, broken, ..Series::default() });
        }
        self.fences.series.get_mut(ranks)
    }

    /// Asks the set's hosts, once for good, to say when a member ends. Quick fences are spared that.
    pub(crate) fn inquire(&mut self, by: Rank, ranks: RankSet) {
        if self.fences.series.get_mut(&ranks).is_some_and(|it| !std::mem::replace(&mut it.has_inquired, true))
        {
            self.mail(Addressees::HubsOf(ranks.clone()), Letter::Inquire { ranks, by }, Bytes::new());
        }
    }

    pub(crate) fn inquiry(&mut self, ranks: RankSet, by: Rank) {
        let Some(series) = self.series(&ranks) else { return };
        match series.broken.clone() {
            Some((round, refusal)) => self.write_to(by, Letter::Broken { ranks, round, refusal }),
            None => _ = series.inquirers.insert(by),
        }
    }

    /// Fails the rounds that `rank`, of this host, has ended without joining. Those that it has joined still end.
    pub(crate) fn desert_fences(&mut self, rank: Rank, ending: &Ending) {
        let its = self.fences.series.iter().filter(|(ranks, _)| ranks.contains(rank));
        for (ranks, round) in its.map(|(ranks, it)| (ranks.clone(), it.next_round(rank))).collect::<Vec<_>>()
        {
            self.break_fences(&ranks, round, Refusal::Ended(rank, ending.clone()));
        }
    }

    /// Fails every round with a rank that is lost.
    pub(crate) fn lose_fences(&mut self, loss: &Ending) {
        let hit = self.fences.series.keys().filter_map(|ranks| Some((ranks.clone(), victim(loss, ranks)?)));
        hit.collect::<Vec<_>>()
            .into_iter()
            .for_each(|(ranks, refusal)| self.break_fences(&ranks, 0, refusal));
    }

    pub(crate) fn break_fences(&mut self, ranks: &RankSet, round: u64, refusal: Refusal) {
        let is_news = |series: &&mut Series| series.broken.as_ref().is_none_or(|(first, _)| round < *first);
        let Some(series) = self.fences.series.get_mut(ranks).filter(is_news) else { return };
        series.broken = Some((round, refusal.clone()));
        let failed =
            series.open.split_off((round.saturating_sub(series.done) as usize).min(series.open.len()));
        self.fences.open -= failed.len();
        for by in series.inquirers.clone() {
            self.write_to(by, Letter::Broken { ranks: ranks.clone(), round, refusal: refusal.clone() });
        }
        for caller in failed.into_iter().flat_map(|round| round.joined.into_values()) {
            self.reply(caller, Err(refusal.clone()));
        }
    }
}

fn victim(loss: &Ending, ranks: &RankSet) -> Option<Refusal> {
    loss.ranks.iter().find(|&rank| ranks.contains(rank)).map(|rank| Refusal::Ended(rank, loss.clone()))
}
