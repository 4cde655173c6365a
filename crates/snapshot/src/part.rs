//! One host's part of a snapshot: chunks of bulk data, then an index that also holds the records.
//!
//! A *record* is a small named value. A *blob* is a large, named and sparse string of bytes, such as an
//! address space or a file, and is cut into chunks that can be written and verified independently.
//! A chunk that has hardly changed stays in the part of the earlier snapshot that wrote it, its *origin*.

mod reader;
mod sharing;
mod staging;
mod window;
pub(crate) mod workers;
mod writer;

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::Digest;
use crate::storage::BLOCK;

pub use reader::PartReader;
pub use staging::Staged;
pub use window::{Blob, BlobSource, Zeros};
pub use writer::PartWriter;

/// The most bytes of a blob that one chunk holds.
const MAX_CHUNK: usize = 4 << 20;

/// How chunks are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compression {
    /// As they are.
    #[default]
    None,
    /// As LZ4 blocks, except those that would not shrink.
    Lz4,
}

/// What the manifest says about a finished part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartSummary {
    /// The host that wrote it.
    pub host: u32,
    /// The length of its file.
    pub bytes: u64,
    /// The size of the chunks that it shares with earlier snapshots.
    #[serde(default)]
    pub shared: u64,
    /// Tells it from every other part.
    pub digest: Digest,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Index {
    records: BTreeMap<String, ByteBuf>,
    blobs: BTreeMap<String, Vec<Chunk>>,
    /// The length of the host's part in each snapshot that a chunk names.
    #[serde(default)]
    origins: BTreeMap<u64, u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Chunk {
    /// The ranges of the blob whose bytes it holds, back to back.
    extents: Vec<Range<u64>>,
    /// The ranges within those that have changed since it was written, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stale: Vec<Range<u64>>,
    place: ChunkPlace,
    /// Its length on disk, without the padding to a whole block.
    stored: u32,
    compression: Compression,
    /// Of the stored bytes and their padding, so that no bit of the file goes unchecked.
    crc32: u32,
    /// See [`sharing::sample`].
    #[serde(default)]
    samples: Vec<u32>,
}

/// Where a chunk's bytes are.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum ChunkPlace {
    Here(u64),
    /// In the same host's part of another snapshot.
    Earlier {
        snapshot: u64,
        offset: u64,
    },
}

impl Chunk {
    /// Each stretch that is not stale: its offset in the blob, and its place among the chunk's bytes.
    fn live(&self) -> Vec<(u64, Range<usize>)> {
        let (mut live, mut stale, mut before) = (Vec::new(), self.stale.iter().peekable(), 0);
        for extent in self.extents.iter().filter(|extent| !extent.is_empty()) {
            let (place, mut start) = (|offset| (before + offset - extent.start) as usize, extent.start);
            while start < extent.end {
                while stale.next_if(|gap| gap.end <= start).is_some() {}
                let gap = stale.peek().map_or(extent.end..extent.end, |&gap| gap.clone());
                let end = gap.start.clamp(start, extent.end);
                live.extend((start < end).then(|| (start, place(start)..place(end))));
                start = gap.end;
            }
            before += extent.end - extent.start;
        }
        live
    }

    fn live_bytes(&self) -> u64 {
        length_of(&self.extents).saturating_sub(length_of(&self.stale))
    }
}

fn length_of(extents: &[Range<u64>]) -> u64 {
    extents.iter().fold(0, |sum, extent| sum.saturating_add(extent.end.saturating_sub(extent.start)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stored_index_is_read_whole() {
        samples::assert_compatible::<Index>("index");
    }
}
