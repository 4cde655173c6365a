//! Reads one host's part, handing out no byte that has not passed its checksum.

use std::io;
use std::path::PathBuf;

use serde::de::DeserializeOwned;

use super::workers::{Buffer, in_parallel};
use super::{BLOCK, Chunk, ChunkPlace, Compression, Index, MAX_CHUNK, PartSummary, length_of};
use crate::error::Error;
use crate::seal;
use crate::storage::{Object, Storage};

/// A part whose index and records have been verified. Blobs are verified as they are read.
#[derive(Debug)]
pub struct PartReader {
    path: PathBuf,
    object: Box<dyn Object>,
    index: Index,
}

impl PartReader {
    /// Opens the part that is stored as `key`, and that its snapshot's manifest describes as `summary`.
    pub fn open(storage: &dyn Storage, key: &str, summary: &PartSummary) -> Result<Self, Error> {
        let path = storage.name(key);
        let object = storage.open(key)?.ok_or_else(|| Error::damaged(&path, "it is missing"))?;
        let bytes = object.length();
        if bytes != summary.bytes {
            return Err(Error::damaged(&path, format!("it has {bytes} bytes instead of {}", summary.bytes)));
        }
        let (index, digest) = seal::read(&*object, &path)?;
        if digest != summary.digest {
            return Err(Error::damaged(&path, "it belongs to another snapshot"));
        }
        Ok(Self { object, path, index })
    }

    /// A record stored by [`put_bytes`](crate::PartWriter::put_bytes).
    pub fn bytes(&self, name: &str) -> Result<&[u8], Error> {
        self.index.records.get(name).map(|bytes| bytes.as_slice()).ok_or_else(|| self.lacks(name))
    }

    /// A record stored by [`put`](crate::PartWriter::put).
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T, Error> {
        rmp_serde::from_slice(self.bytes(name)?)
            .map_err(|why| Error::damaged(&self.path, format!("its record {name} cannot be decoded: {why}")))
    }

    /// How many bytes reading the blobs with the chosen names delivers.
    pub fn blob_bytes(&self, chosen: impl Fn(&str) -> bool) -> u64 {
        let chunks = self.index.blobs.iter().filter(|(name, _)| chosen(name)).flat_map(|(_, chunks)| chunks);
        chunks.map(|chunk| length_of(&chunk.extents)).sum()
    }

    /// Gives `sink` each stored extent of a blob with its offset, in any order and from several threads.
    /// `progress` is told of each further batch of bytes that is done.
    pub fn read_blob(
        &self,
        name: &str,
        sink: impl Fn(u64, &[u8]) -> io::Result<()> + Sync,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(), Error> {
        let chunks = self.index.blobs.get(name).ok_or_else(|| self.lacks(name))?;
        let deliver = |chunk: &Chunk, buffers: &mut [Buffer; 2]| {
            let mut rest = self.load(name, chunk, buffers)?;
            for extent in &chunk.extents {
                let bytes;
                (bytes, rest) = rest.split_at(extent.end.saturating_sub(extent.start) as usize);
                sink(extent.start, bytes).map_err(|source| Error::Copy { blob: name.to_owned(), source })?;
            }
            Ok(())
        };
        in_parallel(chunks, deliver, |chunk, ()| progress(length_of(&chunk.extents)))
    }

    /// Reads every blob, to find damage.
    pub fn verify(&self) -> Result<(), Error> {
        self.index.blobs.keys().try_for_each(|name| self.read_blob(name, |_, _| Ok(()), &mut |_| {}))
    }

    /// Returns exactly as many bytes as the chunk's extents cover.
    fn load<'b>(&self, blob: &str, chunk: &Chunk, buffers: &'b mut [Buffer; 2]) -> Result<&'b [u8], Error> {
        let ChunkPlace::Here(offset) = chunk.place;
        let damaged = |why| Error::damaged(&self.path, format!("the chunk of {blob} at byte {offset} {why}"));
        let (stored, length) = (chunk.stored as usize, length_of(&chunk.extents));
        if stored > MAX_CHUNK || length > MAX_CHUNK as u64 {
            return Err(damaged("is too large"));
        }

        let [padded, plain] = buffers.each_mut().map(Buffer::aligned);
        let padded = &mut padded[..stored.next_multiple_of(BLOCK)];
        self.object.read_at(offset, padded)?;
        if crc32fast::hash(padded) != chunk.crc32 {
            return Err(damaged("does not match its checksum"));
        }
        let bytes = match chunk.compression {
            Compression::None => &padded[..stored],
            Compression::Lz4 => {
                let unpacked = lz4_flex::decompress_into(&padded[..stored], plain);
                &plain[..unpacked.map_err(|_| damaged("cannot be decompressed"))?]
            }
        };
        if bytes.len() as u64 == length { Ok(bytes) } else { Err(damaged("has the wrong length")) }
    }

    fn lacks(&self, name: &str) -> Error {
        Error::damaged(&self.path, format!("it has nothing named {name}"))
    }
}
