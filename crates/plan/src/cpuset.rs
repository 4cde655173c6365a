//! Sets of CPUs, numbered and written as the kernel does.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, quoted};
use crate::rank::{Rank, RankSet};

/// CPU numbers in a list are below this, which is well above what Linux can be built for.
const MAX_CPUS: u32 = 1 << 16;

/// A set of hardware threads. It reads and displays as `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CpuSet(RankSet);

impl CpuSet {
    /// The CPUs, in order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.0.runs().flatten()
    }

    /// How many CPUs the set has.
    pub fn len(&self) -> usize {
        self.0.len() as usize
    }

    /// Whether the set has no CPU.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the set has `cpu`.
    pub fn contains(&self, cpu: u32) -> bool {
        self.0.contains(Rank(cpu))
    }

    /// The numbers of a list such as `3,0-1`, in the order that they are written.
    pub fn in_order(list: &str) -> Result<Vec<u32>, Error> {
        let runs: Vec<Self> = list.split(',').map(str::parse).collect::<Result<_, _>>()?;
        let cpus = Vec::from_iter(runs.iter().flat_map(Self::iter).take(MAX_CPUS as usize + 1));
        if cpus.is_empty() || cpus.len() > MAX_CPUS as usize {
            let problem = format!("{} does not list from 1 to {MAX_CPUS} CPUs", quoted(list));
            return Err(Error::new(problem, "write numbers and ranges of them, as in 0-3,8"));
        }
        Ok(cpus)
    }

    /// Reads a hexadecimal mask, whose last bit is CPU 0.
    pub(crate) fn from_mask(mask: &str) -> Result<Self, Error> {
        let digits = mask.trim().trim_start_matches("0x").chars().rev().map(|digit| digit.to_digit(16));
        let digits = digits.collect::<Option<Vec<_>>>().unwrap_or_default();
        let bits = digits.into_iter().flat_map(|digit| (0..4).map(move |bit| digit >> bit & 1 == 1));
        let cpus: Self = (0..MAX_CPUS).zip(bits).filter_map(|(cpu, is_set)| is_set.then_some(cpu)).collect();
        if cpus.is_empty() {
            return Err(Error::new(
                format!("{} is not a mask of CPUs", quoted(mask)),
                "write one such as 0xf0",
            ));
        }
        Ok(cpus)
    }

    pub(crate) fn union<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self {
        Self(RankSet::of_runs(sets.into_iter().flat_map(|set| set.0.runs())))
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        self.iter().filter(|&cpu| other.contains(cpu)).collect()
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.iter().any(|cpu| other.contains(cpu))
    }

    pub(crate) fn is_subset(&self, other: &Self) -> bool {
        self.iter().all(|cpu| other.contains(cpu))
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        Self(cpus.into_iter().map(Rank).collect())
    }
}

impl FromStr for CpuSet {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self, Error> {
        let run = |run: &str| {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last && last < MAX_CPUS).then(|| (first, last + 1))
        };
        let runs: Option<Vec<_>> = list.trim().split_terminator(',').map(run).collect();
        runs.map(|runs| Self(runs.into())).ok_or_else(|| {
            let help = format!("write numbers below {MAX_CPUS} and ranges of them, as in 0-3,8");
            Error::new(format!("{} is not a list of CPUs", quoted(list)), help)
        })
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
