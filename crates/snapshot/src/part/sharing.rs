//! Finds what a part can share with its host's part of an earlier snapshot.
//!
//! A chunk is shared only after it has been read back, has passed its checksum, and has been compared with the present
//! bytes. So no hash has to be trusted, and damage is never inherited. A few *samples* of each chunk tell beforehand
//! whether reading it is worth while.
//!
//! The limits below bound what a restore reads and what a snapshot keeps from being pruned, however many came before it.

use std::collections::BTreeMap;
use std::ops::Range;

use super::reader::PartReader;
use super::window::{Block, Window, blocks, push_extent};
use super::workers::Buffer;
use super::{BLOCK, Chunk, ChunkPlace};
use crate::storage::Storage;
use crate::{Error, key};

/// How many blocks of a chunk are sampled.
const SAMPLES: usize = 8;
/// The most earlier snapshots that one part has chunks in.
const MAX_ORIGINS: usize = 16;
/// An earlier snapshot that gives fewer bytes is not worth depending on.
const MIN_SHARED: u64 = 1 << 20;

/// A chunk is shared if at least this much of it is unchanged. The unused bytes of all origins together are at most this
/// much of the part's size.
fn three_quarters(bytes: u64) -> u64 {
    bytes - bytes / 4
}

/// The checksums of a few of a chunk's blocks. `bytes` are its contents.
pub(super) fn sample(extents: &[Range<u64>], bytes: &[u8]) -> Vec<u32> {
    sampled_blocks(extents).into_iter().map(|block| crc32fast::hash(&bytes[block.bytes])).collect()
}

/// Evenly spread but for an odd step, so that they do not all fall on the rows of a matrix.
fn sampled_blocks(extents: &[Range<u64>]) -> Vec<Block> {
    let all = Vec::from_iter(blocks(extents));
    let step = all.len().div_ceil(SAMPLES) | 1;
    all.into_iter().skip(step / 2).step_by(step).collect()
}

/// The chunks of an earlier part that are likely to be unchanged.
#[derive(Debug)]
pub(super) struct Candidates {
    earlier: PartReader,
    /// By the index of their window.
    chunks: BTreeMap<usize, Vec<Chunk>>,
    /// The length of each part that holds any of them, by its snapshot.
    origins: BTreeMap<u64, u64>,
}

impl Candidates {
    /// Makes them reachable from snapshot `seq`. `names` are those of the blobs. `read` gives the present bytes of a range
    /// of a window, by its index, and returns whether it could.
    pub fn find(
        earlier: PartReader,
        (storage, seq): (&dyn Storage, u64),
        (names, windows): (&[&str], &[Window]),
        read: impl Fn(usize, &Range<u64>, &mut [u8]) -> bool,
    ) -> Self {
        let (mut chunks, mut likely_bytes) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, u64>::new());
        for (blob, name) in names.iter().enumerate() {
            for chunk in earlier.chunks(name).unwrap_or_default() {
                let key = chunk.extents.first().map(|first| Window::key_of(blob, first.start));
                let Ok(window) = windows.binary_search_by_key(&key, |it| Some(it.key())) else { continue };
                if is_likely_unchanged(chunk, |range, into| read(window, range, into)) {
                    let (snapshot, offset) = earlier.place_of(chunk);
                    *likely_bytes.entry(snapshot).or_default() += u64::from(chunk.stored);
                    let place = ChunkPlace::Earlier { snapshot, offset };
                    chunks.entry(window).or_default().push(Chunk { place, ..chunk.clone() });
                }
            }
        }
        let mut origins = choose_origins(&earlier, likely_bytes, windows);
        origins.retain(|&origin, _| reach(&earlier, origin, storage, seq).unwrap_or(false));
        chunks
            .values_mut()
            .for_each(|it| it.retain(|chunk| origins.contains_key(&earlier.place_of(chunk).0)));
        Self { earlier, chunks, origins }
    }

    pub fn origins(&self) -> &BTreeMap<u64, u64> {
        &self.origins
    }

    /// Returns the chunks that a window shares, and takes their blocks out of `unsaved`. `bytes` are the window's.
    pub fn claim(
        &self,
        window: usize,
        bytes: &[u8],
        unsaved: &mut Vec<Block>,
        buffers: &mut [Buffer; 2],
    ) -> Vec<Chunk> {
        let mut shared = Vec::new();
        for chunk in self.chunks.get(&window).into_iter().flatten() {
            // What is damaged, or cannot be read now, is written anew.
            let Ok(stored) = self.earlier.load("a blob", chunk, buffers) else { continue };
            let (mut is_saved, mut stale, mut unchanged) = (vec![false; unsaved.len()], Vec::new(), 0);
            for old in blocks(&chunk.extents) {
                let is_same = |new: &Block| {
                    new.range == old.range && bytes[new.bytes.clone()] == stored[old.bytes.clone()]
                };
                match unsaved.binary_search_by_key(&old.range.start, |new| new.range.start) {
                    Ok(at) if is_same(&unsaved[at]) => {
                        (is_saved[at], unchanged) = (true, unchanged + old.bytes.len())
                    }
                    _ => push_extent(&mut stale, old.range),
                }
            }
            if unchanged as u64 >= three_quarters(stored.len() as u64) {
                let mut is_saved = is_saved.into_iter();
                unsaved.retain(|_| is_saved.next() == Some(false));
                shared.push(Chunk { stale, ..chunk.clone() });
            }
        }
        shared
    }
}

fn is_likely_unchanged(chunk: &Chunk, read: impl Fn(&Range<u64>, &mut [u8]) -> bool) -> bool {
    let mut buffer = [0; BLOCK];
    let same = sampled_blocks(&chunk.extents).into_iter().zip(&chunk.samples).filter(|(block, crc32)| {
        let bytes = &mut buffer[..block.bytes.len()];
        read(&block.range, bytes) && crc32fast::hash(bytes) == **crc32
    });
    same.count() * 2 > chunk.samples.len()
}

/// Prefers those that give the most. Returns their lengths.
fn choose_origins(
    earlier: &PartReader,
    likely_bytes: BTreeMap<u64, u64>,
    windows: &[Window],
) -> BTreeMap<u64, u64> {
    let size = windows.iter().map(|window| window.length() as u64).sum();
    // Zeros and compression make a part smaller than its blobs.
    let mut may_waste = three_quarters(earlier.stored_bytes().min(size));
    let mut origins = Vec::from_iter(likely_bytes.into_iter().filter(|&(_, bytes)| bytes >= MIN_SHARED));
    origins.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
    let affordable = origins.into_iter().filter_map(|(origin, bytes)| {
        let length = earlier.holder(origin)?.length;
        may_waste = may_waste.checked_sub(length.saturating_sub(bytes))?;
        Some((origin, length))
    });
    affordable.take(MAX_ORIGINS).collect()
}

/// Makes sure that a reader of snapshot `seq` finds the part of `origin`: by a link, or else under its first name.
fn reach(earlier: &PartReader, origin: u64, storage: &dyn Storage, seq: u64) -> Result<bool, Error> {
    let Some(holder) = earlier.holder(origin) else { return Ok(false) };
    let is_linked = storage.link(&holder.key, &key::linked_part(seq, earlier.host(), origin))?;
    Ok(is_linked || holder.key == key::part(origin, earlier.host()))
}
