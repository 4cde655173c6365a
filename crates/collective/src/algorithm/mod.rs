//! Who sends what to whom.
//!
//! Two rules hold throughout. No rank finishes without having heard, at least indirectly, from every other, so
//! empty messages are sent too. And unless an operation commutes, its operands stay in the order of ranks.

mod allreduce;
mod bcube;
mod doubling;
pub mod exchange;
mod ring;
pub mod tree;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

pub use allreduce::allreduce;

use crate::engine::PeerId;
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

/// The ranks that run an algorithm: a context, or a part of one.
#[derive(Clone, Copy)]
pub struct Team<'t> {
    pub peers: &'t [PeerId],
    /// This rank's index in `peers`.
    pub me: usize,
    /// The unit of pipelining, in bytes.
    pub piece: usize,
}

impl Team<'_> {
    #[inline]
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// The index so many places on, round the circle. `distance` is at most the size.
    #[inline]
    fn ahead(&self, distance: usize) -> usize {
        (self.me + distance) % self.size()
    }

    #[inline]
    fn behind(&self, distance: usize) -> usize {
        self.ahead(self.size() - distance)
    }

    /// Cuts `length` bytes into pieces, of which there is always at least one.
    #[inline]
    fn pieces(&self, length: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        pieces(length, self.piece)
    }
}

#[inline]
fn pieces(length: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::successors(Some(0..piece.min(length)), move |last| {
        (last.end < length).then(|| last.end..(last.end + piece).min(length))
    })
}

/// How a buffer is divided among a team, in order.
pub enum Shares {
    /// As evenly as whole elements allow.
    Even { count: usize, width: usize, parts: usize },
    /// The byte at which each share starts, and the end of the last.
    Bounds(Vec<usize>),
}

impl Shares {
    pub fn even(bytes: usize, width: usize, parts: usize) -> Self {
        Self::Even { count: bytes / width, width, parts }
    }

    fn start(&self, index: usize) -> usize {
        match *self {
            Self::Even { count, width, parts } => (count / parts * index + index.min(count % parts)) * width,
            Self::Bounds(ref bounds) => bounds[index],
        }
    }

    pub fn of(&self, index: usize) -> Range<usize> {
        self.span(index..index + 1)
    }

    fn span(&self, indices: Range<usize>) -> Range<usize> {
        self.start(indices.start)..self.start(indices.end)
    }
}
