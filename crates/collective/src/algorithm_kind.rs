//! The algorithms that a caller can choose from.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// A way to do an allreduce. It prints and parses as `auto`, `recursive-doubling`, `ring`, `halving-doubling`,
/// `bcube` and `two-level`.
///
/// Costs are for P ranks and S bytes. Floating-point results may differ in rounding between algorithms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// Chosen by the size, the number of ranks and their hosts.
    #[default]
    Auto,
    /// log₂ P steps, each of which sends S.
    RecursiveDoubling,
    /// 2 (P − 1) steps that send less than 2 S in all, in pipelined pieces. A custom operation, whose operands
    /// the ring would rotate, uses halving and doubling instead.
    Ring,
    /// 2 log₂ P steps that send less than 2 S in all.
    HalvingDoubling,
    /// The same within groups of [`Options::base`](crate::Options::base) rather than pairs.
    Bcube,
    /// Within each host, then between hosts, then within each host again.
    TwoLevel,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Self] = &[
        Self::Auto,
        Self::RecursiveDoubling,
        Self::Ring,
        Self::HalvingDoubling,
        Self::Bcube,
        Self::TwoLevel,
    ];
    const NAMES: [&str; 6] = ["auto", "recursive-doubling", "ring", "halving-doubling", "bcube", "two-level"];
}

impl fmt::Display for Algorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(Self::NAMES[*self as usize])
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|&algorithm| Self::NAMES[algorithm as usize] == name).ok_or_else(
            || {
                Error::Invalid(format!(
                    "no algorithm is called {name:.40}; there are {}",
                    Self::NAMES.join(", ")
                ))
            },
        )
    }
}
