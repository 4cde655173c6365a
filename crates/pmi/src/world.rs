//! The worlds of a job: the one that was launched, and those that its ranks have spawned.
//!
//! Each has its own namespace and counts its ranks from 0. Everywhere else, ranks are numbered through all worlds,
//! so that a fence or a fetch between two worlds is like any other.

use std::ops::Range;

use plan::{Rank, RankSet};

use crate::job::Job;

#[derive(Clone, Debug)]
pub(crate) struct World {
    /// 0 for the one that was launched.
    pub index: usize,
    pub namespace: String,
    pub programs: Range<usize>,
    pub ranks: Range<u32>,
}

impl World {
    pub fn size(&self) -> u32 {
        self.ranks.end - self.ranks.start
    }

    /// The number that `rank` has in this world.
    pub fn own(&self, rank: Rank) -> u32 {
        rank.0 - self.ranks.start
    }

    /// The rank that has `number` in this world.
    pub fn rank(&self, number: u32) -> Option<Rank> {
        (number < self.size()).then(|| Rank(self.ranks.start + number))
    }

    pub fn all(&self) -> RankSet {
        vec![(self.ranks.start, self.ranks.end)].into()
    }
}

impl Job {
    pub(crate) fn world(&self, index: usize) -> World {
        let first_program = |index: usize| {
            index.checked_sub(1).map_or(Some(0), |at| Some(self.spawned.get(at)?.first_program))
        };
        let programs =
            first_program(index).unwrap_or(0)..first_program(index + 1).unwrap_or(self.programs.len());
        let ranks = self.placement.program_ranks(programs.start).start
            ..self.placement.program_ranks(programs.end - 1).end;
        // Open MPI takes the number after the `@` for that of the job within its family.
        let namespace =
            if index == 0 { self.namespace.clone() } else { format!("{}@{}", self.family(), index + 1) };
        World { index, namespace, programs, ranks }
    }

    pub(crate) fn world_of(&self, rank: Rank) -> World {
        let program = self.placement.program_of(rank);
        self.world(self.spawned.partition_point(|world| world.first_program <= program))
    }

    pub(crate) fn world_named(&self, namespace: &[u8]) -> Option<World> {
        if namespace == self.namespace.as_bytes() {
            return Some(self.world(0));
        }
        let number: usize =
            str::from_utf8(namespace).ok()?.strip_prefix(self.family())?.strip_prefix('@')?.parse().ok()?;
        (2..self.spawned.len() + 2).contains(&number).then(|| self.world(number - 1))
    }

    /// How many lower ranks of its own world share the host of `rank`.
    pub(crate) fn local_rank(&self, rank: Rank) -> u32 {
        let (placement, first) = (&self.placement, self.world_of(rank).ranks.start);
        let earlier = |host| {
            placement.ranks_on(host).runs().map(|run| run.end.min(first).saturating_sub(run.start)).sum()
        };
        placement.local_rank(rank) - if first == 0 { 0 } else { earlier(placement.host_of(rank)) }
    }

    fn family(&self) -> &str {
        self.namespace.split('@').next().unwrap_or_default()
    }
}
