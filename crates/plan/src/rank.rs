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
