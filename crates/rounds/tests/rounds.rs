//! Seeded sequences of joins, held against a model that only counts each rank's calls.

use std::collections::BTreeMap;

use plan::{Rank, RankSet};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankrun_rounds::{Round, Rounds, Series};

/// Ranks 0 to 2 are local. Set `n` has the first `n + 1` of them, and a rank elsewhere.
const SETS: usize = 3;

/// A waiter is the rank that called, and how many calls over that set it had made before.
type Waiter = (Rank, u64);

fn members(set: usize) -> Vec<Rank> {
    (0..=set as u32).map(Rank).collect()
}

fn ranks(set: usize) -> RankSet {
    members(set).into_iter().chain([Rank(9)]).collect()
}

struct Host {
    rounds: Rounds<Waiter, ()>,
    /// For each set and member, whether each of its calls asked to collect.
    calls: BTreeMap<(usize, Rank), Vec<bool>>,
}

impl Host {
    fn new() -> Self {
        let mut rounds = Rounds::default();
        (0..SETS).for_each(|set| rounds.add_set(ranks(set), members(set), ()));
        Self { rounds, calls: BTreeMap::new() }
    }

    /// The number and the `collect` of the round that this call has filled.
    fn join(&mut self, (set, pick, collect): (usize, usize, bool)) -> Option<(u64, bool)> {
        let rank = members(set)[pick % (set + 1)];
        let waiter = (rank, self.count(set, rank));
        self.calls.entry((set, rank)).or_default().push(collect);
        self.rounds.join(&ranks(set), rank, waiter, collect).map(|full| (full.number, full.collect))
    }

    fn count(&self, set: usize, rank: Rank) -> u64 {
        self.calls.get(&(set, rank)).map_or(0, Vec::len) as u64
    }

    fn full(&self, set: usize) -> u64 {
        members(set).into_iter().map(|rank| self.count(set, rank)).min().unwrap()
    }

    fn begun(&self, set: usize) -> u64 {
        members(set).into_iter().map(|rank| self.count(set, rank)).max().unwrap()
    }
}

fn joins() -> impl Strategy<Value = Vec<(usize, usize, bool)>> {
    prop::collection::vec((0..SETS, 0..6usize, any::<bool>()), 0..40)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(16), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_round_is_full_at_the_nth_call_of_its_last_member_and_collects_if_any_asked(joins in joins()) {
        let mut host = Host::new();
        for call @ (set, ..) in joins {
            let (number, filled) = (host.full(set), host.join(call));
            let collects = || members(set).into_iter().any(|rank| host.calls[&(set, rank)][number as usize]);
            prop_assert_eq!(filled, (host.full(set) > number).then(|| (number, collects())));
        }
    }

    #[test]
    fn only_full_rounds_finish_in_order_and_once_each_with_every_members_nth_call(
        steps in prop::collection::vec((joins(), 0..SETS, prop::collection::vec(0..8u64, 0..12)), 0..4),
    ) {
        let (mut host, mut done) = (Host::new(), [0; SETS]);
        for (joins, set, numbers) in steps {
            joins.into_iter().for_each(|call| _ = host.join(call));
            for number in numbers {
                let is_due = number == done[set] && number < host.full(set);
                let waiters = members(set).into_iter().map(|rank| (rank, (rank, number))).collect();
                let finished = host.rounds.finish(&ranks(set), number);
                prop_assert_eq!(finished.map(|round| round.joined), is_due.then_some(waiters));
                done[set] += u64::from(is_due);
            }
            let open: u64 = (0..SETS).map(|set| host.begun(set) - done[set]).sum();
            prop_assert_eq!(host.rounds.open_rounds() as u64, open);
            prop_assert_eq!(host.rounds.round_states_mut().count() as u64, open);
            for number in 0..8 {
                let late = members(set).into_iter().filter(|&rank| host.count(set, rank) <= number).collect();
                prop_assert_eq!(host.rounds.get(&ranks(set)).unwrap().missing(number), late);
            }
        }
    }

    #[test]
    fn failing_returns_the_later_waiters_and_spares_earlier_rounds_and_other_sets(
        joins in joins(), set in 0..SETS, done in 0..3u64, first in 0..8u64,
    ) {
        let mut host = Host::new();
        joins.into_iter().for_each(|call| _ = host.join(call));
        let done = done.min(host.full(set));
        (0..done).for_each(|number| assert!(host.rounds.finish(&ranks(set), number).is_some()));

        let (open, failed) = (host.rounds.open_rounds(), first.max(done)..host.begun(set));
        let waiters = failed.clone().flat_map(|number| members(set).into_iter().map(move |rank| (rank, number)));
        let waiters = Vec::from_iter(waiters.filter(|&(rank, number)| number < host.count(set, rank)));
        prop_assert_eq!(host.rounds.fail_from(&ranks(set), first), waiters);
        prop_assert_eq!(host.rounds.open_rounds(), open - failed.count());
        for number in done..host.full(set) {
            prop_assert_eq!(host.rounds.finish(&ranks(set), number).is_some(), number < first);
        }
    }

    #[test]
    fn rebuilt_rounds_go_on_as_the_originals_do(before in joins(), after in joins()) {
        let (mut original, mut rebuilt) = (Host::new(), Host::new());
        before.into_iter().for_each(|call| assert_eq!(original.join(call), rebuilt.join(call)));
        let copy = |Series { members, done, open, state: () }: &Series<Waiter, ()>| {
            let open = open.iter().map(|round| Round { joined: round.joined.clone(), ..*round }).collect();
            Series { members: members.clone(), done: *done, open, state: () }
        };
        rebuilt.rounds = original.rounds.sets().map(|(ranks, series)| (ranks.clone(), copy(series))).collect();
        after.into_iter().for_each(|call| assert_eq!(original.join(call), rebuilt.join(call)));
        prop_assert_eq!(original.rounds.open_rounds(), rebuilt.rounds.open_rounds());
    }
}

#[test]
fn adding_a_known_set_again_keeps_its_round_numbers() {
    let mut host = Host::new();
    assert_eq!(host.join((0, 0, false)), Some((0, false)));
    host.rounds.add_set(ranks(0), members(0), ());
    assert_eq!(host.join((0, 0, false)), Some((1, false)));
}
