//! Writes one host's part.

use std::io;
use std::ops::Range;
use std::path::PathBuf;

use serde::Serialize;

use super::workers::{Buffer, in_parallel};
use super::{BLOCK, Chunk, ChunkPlace, Compression, Index, MAX_CHUNK, PartSummary, length_of};
use crate::error::Error;
use crate::seal;
use crate::storage::{Storage, Upload};

/// What to do with a blob's blocks of zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zeros {
    /// Leave them out: the blob will be loaded over zeros.
    Omit,
    /// Store them: the blob will be loaded over other data.
    Keep,
}

/// A part that is being written. It is worth nothing until [`finish`](Self::finish) returns.
#[derive(Debug)]
pub struct PartWriter {
    path: PathBuf,
    host: u32,
    upload: Box<dyn Upload>,
    compression: Compression,
    index: Index,
}

impl PartWriter {
    /// Begins the part of `host` as `key`, which in a snapshot is [`key::part`](crate::key::part).
    pub fn create(
        storage: &dyn Storage,
        key: &str,
        host: u32,
        compression: Compression,
    ) -> Result<Self, Error> {
        Ok(Self {
            path: storage.name(key),
            host,
            upload: storage.create(key)?,
            compression,
            index: Index::default(),
        })
    }

    /// Stores a record as it is. A part's records may total 1 GiB.
    pub fn put_bytes(&mut self, name: &str, bytes: Vec<u8>) {
        self.index.records.insert(name.to_owned(), bytes.into());
    }

    /// Stores a value as a record, with its fields' names so that later releases can add more.
    pub fn put(&mut self, name: &str, value: &impl Serialize) -> Result<(), Error> {
        self.put_bytes(name, seal::encode(&self.path, value)?);
        Ok(())
    }

    /// Stores the given extents of a blob. Several threads call `source` to fill a buffer with the bytes
    /// at an offset; `progress` is told of each further batch of bytes that is done.
    pub fn put_blob(
        &mut self,
        name: &str,
        extents: &[Range<u64>],
        zeros: Zeros,
        source: impl Fn(u64, &mut [u8]) -> io::Result<()> + Sync,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(), Error> {
        let fill = |extents: &Vec<Range<u64>>, buffers: &mut [Buffer; 2]| {
            let extents = gather(extents, zeros, &source, buffers[0].aligned())
                .map_err(|source| Error::Copy { blob: name.to_owned(), source })?;
            if extents.is_empty() { Ok(None) } else { self.store(extents, buffers).map(Some) }
        };
        if length_of(extents) > MAX_CHUNK as u64 {
            self.upload.reserve(length_of(extents));
        }
        let mut chunks = Vec::new();
        in_parallel(&batches(extents), fill, |batch, chunk| {
            chunks.extend(chunk);
            progress(length_of(batch));
        })?;
        self.index.blobs.insert(name.to_owned(), chunks);
        Ok(())
    }

    /// Writes the index and makes the part durable.
    pub fn finish(self) -> Result<PartSummary, Error> {
        let (index, digest) = seal::seal(&self.path, &self.index)?;
        self.upload.append(&index)?;
        Ok(PartSummary { host: self.host, bytes: self.upload.finish()?, digest })
    }

    fn store(&self, extents: Vec<Range<u64>>, [plain, packed]: &mut [Buffer; 2]) -> Result<Chunk, Error> {
        let (plain, packed) = (plain.aligned(), packed.aligned());
        let length = length_of(&extents) as usize;
        let shrunk = match self.compression {
            Compression::None => None,
            Compression::Lz4 => {
                lz4_flex::compress_into(&plain[..length], packed).ok().filter(|&n| n < length)
            }
        };
        let (buffer, stored, compression) = match shrunk {
            Some(stored) => (packed, stored, self.compression),
            None => (plain, length, Compression::None),
        };
        let padded = &mut buffer[..stored.next_multiple_of(BLOCK)];
        padded[stored..].fill(0);
        let crc32 = crc32fast::hash(padded);
        let place = ChunkPlace::Here(self.upload.append(padded)?);
        Ok(Chunk { extents, place, stored: stored as u32, compression, crc32 })
    }
}

/// Cuts and groups extents so that each group fills a chunk.
fn batches(extents: &[Range<u64>]) -> Vec<Vec<Range<u64>>> {
    let (mut batches, mut batch, mut room) = (Vec::new(), Vec::new(), MAX_CHUNK as u64);
    for mut extent in extents.iter().cloned() {
        while !extent.is_empty() {
            let length = room.min(extent.end - extent.start);
            batch.push(extent.start..extent.start + length);
            extent.start += length;
            room -= length;
            if room == 0 {
                batches.push(std::mem::take(&mut batch));
                room = MAX_CHUNK as u64;
            }
        }
    }
    batches.extend((!batch.is_empty()).then_some(batch));
    batches
}

/// Reads extents back to back into `buffer`, and returns those parts of them that it kept.
fn gather(
    extents: &[Range<u64>],
    zeros: Zeros,
    source: impl Fn(u64, &mut [u8]) -> io::Result<()>,
    buffer: &mut [u8],
) -> io::Result<Vec<Range<u64>>> {
    static ZERO: [u8; BLOCK] = [0; BLOCK];
    let (mut kept, mut filled) = (Vec::<Range<u64>>::new(), 0);
    for extent in extents {
        let (base, end) = (filled, filled + (extent.end - extent.start) as usize);
        source(extent.start, &mut buffer[base..end])?;
        for start in (base..end).step_by(BLOCK) {
            let length = BLOCK.min(end - start);
            if zeros == Zeros::Omit && buffer[start..start + length] == ZERO[..length] {
                continue;
            }
            if start != filled {
                buffer.copy_within(start..start + length, filled);
            }
            filled += length;
            let offset = extent.start + (start - base) as u64;
            match kept.last_mut() {
                Some(last) if last.end == offset => last.end += length as u64,
                _ => kept.push(offset..offset + length as u64),
            }
        }
    }
    Ok(kept)
}
