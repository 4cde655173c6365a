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

use std::ops::Range;

pub use allreduce::allreduce;

use crate::topology::Team;

impl Team<'_> {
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
