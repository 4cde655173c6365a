//! Sets of ranks, hosts or daemons, in a form whose size follows their gaps.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Something that is known by a number.
pub trait Numbered: Copy {
    /// The one with this number.
    fn numbered(number: u32) -> Self;
    /// Its number.
    fn number(self) -> u32;
}

/// A set, kept as sorted runs that neither touch nor overlap.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<(u32, u32)>", into = "Vec<(u32, u32)>", bound = "T: Clone")]
pub struct Set<T>(Vec<(u32, u32)>, PhantomData<T>);

impl<T: Numbered> Set<T> {
    /// The first `size`.
    pub fn all(size: u32) -> Self {
        Self::from(vec![(0, size)])
    }

    /// The union of runs, which may come in any order.
    pub fn of_runs(runs: impl IntoIterator<Item = Range<u32>>) -> Self {
        Self::from(Vec::from_iter(runs.into_iter().map(|run| (run.start, run.end))))
    }

    /// How many members it has.
    pub fn len(&self) -> u32 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it has `member`.
    pub fn contains(&self, member: T) -> bool {
        let run = self.0.partition_point(|&(_, end)| end <= member.number());
        self.0.get(run).is_some_and(|&(start, _)| start <= member.number())
    }

    /// The runs of consecutive numbers, in order.
    pub fn runs(&self) -> impl Iterator<Item = Range<u32>> + '_ {
        self.0.iter().map(|&(start, end)| start..end)
    }

    /// The members, in order.
    pub fn iter(&self) -> impl Iterator<Item = T> + '_ {
        self.runs().flatten().map(T::numbered)
    }

    /// How many members come before `member`, if it is one.
    pub fn position(&self, member: T) -> Option<u32> {
        let before = self.0.iter().map(|&(start, end)| end.min(member.number()).saturating_sub(start));
        self.contains(member).then(|| before.sum())
    }

    /// The members at these positions.
    pub fn slice(&self, positions: Range<u32>) -> Self {
        Self::of_runs(self.runs().scan(0, |passed, run| {
            let before = std::mem::replace(passed, *passed + run.len() as u32);
            let at = |position: u32| run.start + position.saturating_sub(before).min(run.len() as u32);
            (before < positions.end).then(|| at(positions.start)..at(positions.end))
        }))
    }
}

impl<T> Default for Set<T> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

/// From half-open runs, in any order, which may overlap.
impl<T> From<Vec<(u32, u32)>> for Set<T> {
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
        Self(runs, PhantomData)
    }
}

impl<T> From<Set<T>> for Vec<(u32, u32)> {
    fn from(set: Set<T>) -> Self {
        set.0
    }
}

impl<T: Numbered> FromIterator<T> for Set<T> {
    fn from_iter<I: IntoIterator<Item = T>>(members: I) -> Self {
        Self::of_runs(members.into_iter().map(|member| member.number()..member.number().saturating_add(1)))
    }
}

/// As people write it: `0-3,7`.
impl<T: Numbered> fmt::Display for Set<T> {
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
