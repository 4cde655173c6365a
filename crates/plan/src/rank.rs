//! The names of ranks and hosts, and sets of ranks.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::set::{Numbered, Set};

/// The most hosts that a job may have.
pub const MAX_HOSTS: u32 = 1 << 20;
/// The most ranks that a job may have.
pub const MAX_RANKS: u32 = 1 << 24;

/// One process of a job, numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rank(pub u32);

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A host that has ranks, numbered from 0 in the order of the placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HostId(pub u32);

/// A set of ranks.
pub type RankSet = Set<Rank>;
/// A set of hosts.
pub type HostSet = Set<HostId>;

impl Numbered for Rank {
    fn numbered(number: u32) -> Self {
        Self(number)
    }

    fn number(self) -> u32 {
        self.0
    }
}

impl Numbered for HostId {
    fn numbered(number: u32) -> Self {
        Self(number)
    }

    fn number(self) -> u32 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_touching_and_empty_runs_are_merged() {
        let set = RankSet::from(vec![(7, 8), (2, 4), (5, 5), (0, 3), (8, 9), (11, 12)]);
        assert_eq!(set.to_string(), "0-3,7-8,11");
        assert_eq!(set.len(), 7);
    }

    #[test]
    fn equal_sets_compare_equal_however_they_were_built() {
        assert_eq!([2, 0, 1, 1].into_iter().map(Rank).collect::<RankSet>(), RankSet::all(3));
        assert_eq!(RankSet::all(0), RankSet::default());
    }

    #[test]
    fn a_set_contains_just_the_ranks_that_it_lists() {
        let set = RankSet::from(vec![(1, 3), (5, 6)]);
        let contained: Vec<_> = (0..8).map(Rank).filter(|&rank| set.contains(rank)).collect();
        assert_eq!(contained, [1, 2, 5].map(Rank));
        assert_eq!(set.iter().collect::<Vec<_>>(), contained);
    }

    #[test]
    fn positions_count_members_and_not_numbers() {
        let set = RankSet::from(vec![(1, 3), (5, 8), (9, 10)]);
        assert_eq!([0, 2, 6, 9].map(|rank| set.position(Rank(rank))), [None, Some(1), Some(3), Some(5)]);
        assert_eq!([1..4, 3..3, 5..9].map(|positions| set.slice(positions).to_string()), ["2,5-6", "", "9"]);
    }
}
