//! One host's part of a snapshot: chunks of bulk data, then an index that also holds the records.
//!
//! A *record* is a small named value. A *blob* is a large, named and sparse string of bytes, such as an
//! address space or a file, and is cut into chunks that can be written and verified independently.

mod reader;
mod workers;
mod writer;

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::Digest;
use crate::storage::BLOCK;

pub use reader::PartReader;
pub use writer::{PartWriter, Zeros};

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
    /// Tells it from every other part.
    pub digest: Digest,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Index {
    records: BTreeMap<String, ByteBuf>,
    blobs: BTreeMap<String, Vec<Chunk>>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Chunk {
    /// The ranges of the blob whose bytes it holds, back to back.
    extents: Vec<Range<u64>>,
    place: ChunkPlace,
    /// Its length on disk, without the padding to a whole block.
    stored: u32,
    compression: Compression,
    /// Of the stored bytes and their padding, so that no bit of the file goes unchecked.
    crc32: u32,
}

/// Where a chunk's bytes are. Chunks that live in an earlier snapshot would be another variant.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum ChunkPlace {
    Here(u64),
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
