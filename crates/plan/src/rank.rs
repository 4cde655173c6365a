//! The names of ranks and hosts, and sets of ranks.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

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

/// A set of ranks, kept as sorted runs, so that equal sets compare equal however they were built.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<(u32, u32)>")]
pub struct RankSet(Vec<(u32, u32)>);

impl RankSet {
    /// Every rank of a job of `size` ranks.
    pub fn all(size: u32) -> Self {
        Self::from(vec![(0, size)])
    }

    /// How many ranks the set has.
    pub fn len(&self) -> u32 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }

    /// Whether the set has no rank.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the set has `rank`.
    pub fn contains(&self, rank: Rank) -> bool {
        let run = self.0.partition_point(|&(_, end)| end <= rank.0);
        self.0.get(run).is_some_and(|&(start, _)| start <= rank.0)
    }

    /// The runs of consecutive ranks, in order.
    pub fn runs(&self) -> impl Iterator<Item = Range<u32>> + '_ {
        self.0.iter().map(|&(start, end)| start..end)
    }

    /// The ranks, in order.
    pub fn iter(&self) -> impl Iterator<Item = Rank> + '_ {
        self.runs().flatten().map(Rank)
    }
}

/// From half-open runs, in any order, which may overlap.
impl From<Vec<(u32, u32)>> for RankSet {
    fn from(mut runs: Vec<(u32, u32)>) -> Self {
        runs.retain(|(start, end)| start < end);
        runs.sort_unstable();
        runs.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1;
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        runs.shrink_to_fit();
        Self(runs)
    }
}

impl FromIterator<Rank> for RankSet {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        Self::from(ranks.into_iter().map(|Rank(rank)| (rank, rank.saturating_add(1))).collect::<Vec<_>>())
    }
}

/// As people write it: `0-3,7`.
impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, run) in self.runs().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "," }, run.start)?;
            if run.len() > 1 {
                write!(f, "-{}", run.end - 1)?;
            }
        }
        Ok(())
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
}
