//! Cuts blobs into *windows*, the units of writing, and windows into *blocks*, the units of sharing.
//!
//! Both lie on a fixed grid of offsets, so they are the same in the next snapshot, whatever else has changed.

use std::io;
use std::ops::Range;

use super::{BLOCK, MAX_CHUNK, length_of};
use crate::error::Error;

/// Fills a buffer with a blob's bytes at an offset. Several threads call it at once.
pub type BlobSource<'a> = Box<dyn Fn(u64, &mut [u8]) -> io::Result<()> + Sync + 'a>;

/// A blob that is to be stored.
pub struct Blob<'a> {
    /// What the part calls it.
    pub name: String,
    /// The ranges to store, which do not overlap.
    pub extents: Vec<Range<u64>>,
    /// What to do with blocks of zeros.
    pub zeros: Zeros,
    /// Where its bytes are now.
    pub source: BlobSource<'a>,
}

/// What to do with a blob's blocks of zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zeros {
    /// Leave them out: the blob will be loaded over zeros.
    Omit,
    /// Store them: the blob will be loaded over other data.
    Keep,
}

/// What a blob has within one stretch of [`MAX_CHUNK`] offsets. A buffer holds its extents back to back.
#[derive(Debug)]
pub(super) struct Window {
    /// The blob's index among those of the part.
    pub blob: usize,
    /// In order, and never none.
    pub extents: Vec<Range<u64>>,
}

/// What a window or a chunk has within one stretch of [`BLOCK`] offsets.
#[derive(Clone, Debug)]
pub(super) struct Block {
    pub range: Range<u64>,
    /// Where its bytes are in the buffer.
    pub bytes: Range<usize>,
}

impl Blob<'_> {
    pub(super) fn read(&self, extents: &[Range<u64>], mut into: &mut [u8]) -> Result<(), Error> {
        extents.iter().try_for_each(|extent| {
            let bytes;
            (bytes, into) = std::mem::take(&mut into).split_at_mut((extent.end - extent.start) as usize);
            (self.source)(extent.start, bytes)
                .map_err(|source| Error::Copy { blob: self.name.clone(), source })
        })
    }
}

impl Window {
    /// The windows of all blobs, ordered by [`Self::key`].
    pub fn cut(blobs: &[Blob]) -> Vec<Self> {
        let mut windows = Vec::<Self>::new();
        for (blob, Blob { extents, .. }) in blobs.iter().enumerate() {
            let mut extents = extents.clone();
            extents.sort_by_key(|extent| extent.start);
            for extent in on_grid(&extents, MAX_CHUNK) {
                match windows.last_mut().filter(|last| last.key() == Self::key_of(blob, extent.start)) {
                    Some(last) => push_extent(&mut last.extents, extent),
                    None => windows.push(Self { blob, extents: vec![extent] }),
                }
            }
        }
        windows
    }

    pub fn key(&self) -> (usize, u64) {
        Self::key_of(self.blob, self.extents[0].start)
    }

    /// The key of the window that would hold this offset.
    pub fn key_of(blob: usize, offset: u64) -> (usize, u64) {
        (blob, offset / MAX_CHUNK as u64)
    }

    pub fn length(&self) -> usize {
        length_of(&self.extents) as usize
    }

    /// Where `range` is in the buffer, if the window has all of it.
    pub fn locate(&self, range: &Range<u64>) -> Option<Range<usize>> {
        let at = self.extents.iter().position(|it| it.start <= range.start && range.end <= it.end)?;
        let start = (length_of(&self.extents[..at]) + range.start - self.extents[at].start) as usize;
        Some(start..start + (range.end - range.start) as usize)
    }
}

pub(super) fn blocks(extents: &[Range<u64>]) -> impl Iterator<Item = Block> {
    on_grid(extents, BLOCK).scan(0, |end, range| {
        let start = std::mem::replace(end, *end + (range.end - range.start) as usize);
        Some(Block { range, bytes: start..*end })
    })
}

/// Moves the bytes of `blocks` to the front of `buffer`, and returns their extents.
pub(super) fn compact(blocks: &[Block], buffer: &mut [u8]) -> Vec<Range<u64>> {
    let (mut extents, mut filled) = (Vec::new(), 0);
    for Block { range, bytes } in blocks {
        if bytes.start != filled {
            buffer.copy_within(bytes.clone(), filled);
        }
        filled += bytes.len();
        push_extent(&mut extents, range.clone());
    }
    extents
}

/// Adds a range that follows all before it, and merges it with the last if they touch.
pub(super) fn push_extent(extents: &mut Vec<Range<u64>>, next: Range<u64>) {
    match extents.last_mut() {
        Some(last) if last.end == next.start => last.end = next.end,
        _ => extents.push(next),
    }
}

/// Cuts `extents` at each multiple of `step`.
fn on_grid(extents: &[Range<u64>], step: usize) -> impl Iterator<Item = Range<u64>> {
    extents.iter().cloned().flat_map(move |mut rest| {
        std::iter::from_fn(move || {
            let end = (rest.start | (step as u64 - 1)).saturating_add(1).min(rest.end);
            (!rest.is_empty()).then(|| std::mem::replace(&mut rest.start, end)..end)
        })
    })
}
