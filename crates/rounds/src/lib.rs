//! One host's side of fences: gathering the local members of each set of ranks, round by round.
//!
//! A fence is named by its set of ranks and its round. The *n*th call of a rank over a set joins round *n*, so hosts
//! agree on the numbers without talking. A rank may join later rounds while earlier ones are open.
//!
//! When the last local member joins a round, [`Rounds::join`] says so. The owner then exchanges data with the set's
//! other hosts, and calls [`Rounds::finish`]. What is exchanged, and what makes a round fail, is up to the owner.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};

use plan::{Rank, RankSet};

/// The fences of one host.
///
/// `W` is what the owner needs to answer a rank that waits. `S` is the owner's state for each set, and `R` for each
/// round. A set is never removed, since its round numbers must go on from where they were.
#[derive(Debug)]
pub struct Rounds<W, S, R = ()> {
    sets: BTreeMap<RankSet, Series<W, S, R>>,
    open: usize,
}

/// The rounds over one set of ranks.
#[derive(Debug, PartialEq, Eq)]
pub struct Series<W, S, R = ()> {
    /// The set's ranks on this host.
    pub members: Vec<Rank>,
    /// How many rounds have finished, which is the number of the first open round.
    pub done: u64,
    /// The unfinished rounds that a member has joined, oldest first.
    pub open: VecDeque<Round<W, R>>,
    /// The owner's state.
    pub state: S,
}

/// One fence that has not finished.
#[derive(Debug, PartialEq, Eq)]
pub struct Round<W, R = ()> {
    /// The members that wait in it.
    pub joined: BTreeMap<Rank, W>,
    /// Whether any of them has asked for the members' data to be collected.
    pub collect: bool,
    /// The owner's state.
    pub state: R,
}

/// A round that every local member has now joined.
#[derive(Debug)]
pub struct Full<'a, S, R = ()> {
    /// The round's number.
    pub number: u64,
    /// The set's ranks on this host.
    pub members: &'a [Rank],
    /// Whether any of them has asked for the members' data to be collected.
    pub collect: bool,
    /// The owner's state for the set.
    pub set_state: &'a mut S,
    /// The owner's state for the round.
    pub round_state: &'a mut R,
}

impl<W, S, R> Series<W, S, R> {
    /// The number of the first round that `rank` has not joined.
    pub fn next_round(&self, rank: Rank) -> u64 {
        self.done + self.open.partition_point(|round| round.joined.contains_key(&rank)) as u64
    }

    /// The open rounds, each with its number.
    pub fn numbered(&self) -> impl Iterator<Item = (u64, &Round<W, R>)> {
        (self.done..).zip(&self.open)
    }

    /// The local members that have not joined round `number`.
    pub fn missing(&self, number: u64) -> RankSet {
        self.members.iter().copied().filter(|&rank| self.next_round(rank) <= number).collect()
    }
}

impl<W, S, R: Default> Rounds<W, S, R> {
    /// Begins to count the rounds over `ranks`, of which `members` are on this host. A known set stays as it is.
    pub fn add_set(&mut self, ranks: RankSet, members: Vec<Rank>, state: S) {
        self.sets.entry(ranks).or_insert(Series { members, done: 0, open: VecDeque::new(), state });
    }

    /// Adds `rank` to the first round over `ranks` that it has not joined. Returns that round if it is now full.
    ///
    /// The set must have been [added](Self::add_set), with `rank` among its members.
    pub fn join(&mut self, ranks: &RankSet, rank: Rank, waiter: W, collect: bool) -> Option<Full<'_, S, R>> {
        let series = self.sets.get_mut(ranks)?;
        let number = series.next_round(rank);
        let index = (number - series.done) as usize;
        if index == series.open.len() {
            series.open.push_back(Round { joined: BTreeMap::new(), collect: false, state: R::default() });
            self.open += 1;
        }
        let round = &mut series.open[index];
        round.joined.insert(rank, waiter);
        round.collect |= collect;
        (round.joined.len() == series.members.len()).then_some(Full {
            number,
            members: &series.members,
            collect: round.collect,
            set_state: &mut series.state,
            round_state: &mut round.state,
        })
    }

    /// Ends round `number` over `ranks`, and returns it. Does nothing unless it is the oldest open round, and is full.
    pub fn finish(&mut self, ranks: &RankSet, number: u64) -> Option<Round<W, R>> {
        let series = self.sets.get_mut(ranks).filter(|series| series.done == number)?;
        if series.open.front()?.joined.len() < series.members.len() {
            return None;
        }
        series.done += 1;
        self.open -= 1;
        series.open.pop_front()
    }

    /// Drops the open rounds over `ranks` from `number` on, and returns their waiters, oldest round first.
    ///
    /// The owner must keep ranks from joining those rounds again.
    pub fn fail_from(&mut self, ranks: &RankSet, number: u64) -> Vec<W> {
        let Some(series) = self.sets.get_mut(ranks) else { return Vec::new() };
        let kept = number.saturating_sub(series.done).min(series.open.len() as u64);
        let failed = series.open.split_off(kept as usize);
        self.open -= failed.len();
        failed.into_iter().flat_map(|round| round.joined.into_values()).collect()
    }

    /// The rounds over `ranks`, if that set has been added.
    pub fn get(&self, ranks: &RankSet) -> Option<&Series<W, S, R>> {
        self.sets.get(ranks)
    }

    /// Every set, with its rounds.
    pub fn sets(&self) -> impl ExactSizeIterator<Item = (&RankSet, &Series<W, S, R>)> {
        self.sets.iter()
    }

    /// How many rounds are open, over all sets.
    pub fn open_rounds(&self) -> usize {
        self.open
    }

    /// The owner's state for `ranks`, if that set has been added.
    pub fn set_state_mut(&mut self, ranks: &RankSet) -> Option<&mut S> {
        self.sets.get_mut(ranks).map(|series| &mut series.state)
    }

    /// The owner's state for each open round, over all sets.
    pub fn round_states_mut(&mut self) -> impl Iterator<Item = &mut R> {
        // Sets pile up over a job's life, and most of the time no round is open.
        let sets = (self.open > 0).then(|| self.sets.values_mut());
        sets.into_iter().flatten().flat_map(|series| &mut series.open).map(|round| &mut round.state)
    }
}

impl<W, S, R> Default for Rounds<W, S, R> {
    fn default() -> Self {
        Self { sets: BTreeMap::new(), open: 0 }
    }
}

/// Rebuilds what [`Rounds::sets`] listed.
impl<W, S, R> FromIterator<(RankSet, Series<W, S, R>)> for Rounds<W, S, R> {
    fn from_iter<I: IntoIterator<Item = (RankSet, Series<W, S, R>)>>(sets: I) -> Self {
        let sets = BTreeMap::from_iter(sets);
        Self { open: sets.values().map(|series| series.open.len()).sum(), sets }
    }
}
