//! The description of a collective call. Every message carries its sender's, so any difference is noticed.

use std::fmt;

use crate::{Algorithm, DataType, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A rank that refuses its own arguments still takes part, so that no other is left waiting.
    Refused,
    Connect,
    Duplicate,
    Split,
    Barrier,
    Allreduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    Allgather,
    Gather,
    Scatter,
    Alltoall,
    Alltoallv,
}

/// By [`Kind`].
const NAMES: [&str; 14] = [
    "a collective with invalid arguments",
    "Context::new",
    "duplicate",
    "split",
    "barrier",
    "allreduce",
    "reduce",
    "reduce_scatter",
    "broadcast",
    "allgather",
    "gather",
    "scatter",
    "alltoall",
    "alltoallv",
];

/// Stands for a field that the call does not have.
const NONE: u8 = u8::MAX;

/// Plain numbers, as on the wire: a peer's may be anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Call {
    kind: u8,
    data_type: u8,
    op: u8,
    algorithm: u8,
    /// One more than the root, or 0. With [`Self::UNEVEN`], `count` is a hash of the ranks' counts.
    root: u32,
    count: u64,
}

impl Call {
    const UNEVEN: u32 = 1 << 31;

    pub fn new(kind: Kind) -> Self {
        Self { kind: kind as u8, data_type: NONE, op: NONE, algorithm: NONE, root: 0, count: 0 }
    }

    pub fn of(self, count: usize, data_type: DataType) -> Self {
        Self { count: count as u64, data_type: data_type as u8, ..self }
    }

    /// With a count for each rank.
    pub fn of_each(self, counts: &[usize], data_type: DataType) -> Self {
        if counts.iter().all(|count| *count == counts[0]) {
            return self.of(counts.first().copied().unwrap_or(0), data_type);
        }
        let count = digest(counts.iter().map(|&count| count as u64));
        Self { count, data_type: data_type as u8, root: self.root | Self::UNEVEN, ..self }
    }

    pub fn op(self, op: &Op) -> Self {
        Self { op: op.code(), ..self }
    }

    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm: if algorithm == Algorithm::Auto { NONE } else { algorithm as u8 }, ..self }
    }

    pub fn root(self, root: usize) -> Self {
        Self { root: root as u32 + 1, ..self }
    }
}

/// A hash that is the same on every rank.
pub fn digest(numbers: impl IntoIterator<Item = u64>) -> u64 {
    let mut hasher = blake3::Hasher::new();
    for number in numbers {
        hasher.update(&number.to_le_bytes());
    }
    let mut first = [0; 8];
    hasher.finalize_xof().fill(&mut first);
    u64::from_le_bytes(first)
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut details = Vec::new();
        details.extend(Op::NAMES.get(usize::from(self.op)).map(ToString::to_string));
        details.extend(DataType::ALL.get(usize::from(self.data_type)).map(|data_type| match self.count {
            _ if self.kind == Kind::Alltoallv as u8 => data_type.to_string(),
            hash if self.root & Self::UNEVEN != 0 => {
                format!("{data_type}, counts with hash {:08x}", hash as u32)
            }
            count => format!("{count} x {data_type}"),
        }));
        details.extend((self.root & !Self::UNEVEN).checked_sub(1).map(|root| format!("root {root}")));
        details.extend(Algorithm::ALL.get(usize::from(self.algorithm)).map(ToString::to_string));
        write!(formatter, "called {}", NAMES.get(usize::from(self.kind)).unwrap_or(&"something unknown"))?;
        if details.is_empty() { Ok(()) } else { write!(formatter, "({})", details.join(", ")) }
    }
}
