//! Reads one host's part, handing out no byte that has not passed its checksum.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::workers::{Buffer, Buffers, in_parallel};
use super::{BLOCK, Chunk, ChunkPlace, Compression, Index, MAX_CHUNK, PartSummary, length_of};
use crate::error::Error;
use crate::storage::{Object, Storage};
use crate::{key, seal};

/// A part whose index and records have been verified. Blobs are verified as they are read.
#[derive(Debug)]
pub struct PartReader {
    seq: u64,
    summary: PartSummary,
    path: PathBuf,
    index: Index,
    /// The part itself and the earlier ones that it has chunks in, by their snapshots.
    holders: BTreeMap<u64, Holder>,
    transfers: usize,
}

/// Where a part's bytes are stored.
#[derive(Clone, Debug)]
pub(super) struct Holder {
    pub key: String,
    pub length: u64,
    path: PathBuf,
    object: Arc<dyn Object>,
    /// Where in the object they start.
    start: u64,
}

impl Holder {
    /// The first of `keys` that exists.
    fn open(storage: &dyn Storage, keys: &[String]) -> Result<Self, Error> {
        for key in keys {
            if let Some(object) = storage.open(key)? {
                let (path, length) = (storage.name(key), object.length());
                return Ok(Self { key: key.clone(), length, path, object: object.into(), start: 0 });
            }
        }
        Err(Error::damaged(&storage.name(&keys[0]), "it is missing"))
    }

    fn require_length(self, length: u64) -> Result<Self, Error> {
        if self.length == length {
            return Ok(self);
        }
        Err(Error::damaged(&self.path, format!("it has {} bytes instead of {length}", self.length)))
    }
}

impl Object for Holder {
    fn length(&self) -> u64 {
        self.length
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<(), Error> {
        self.object.read_at(self.start.saturating_add(offset), into)
    }
}

impl PartReader {
    /// Opens the part of snapshot `seq` that its manifest describes as `summary`.
    pub fn open(storage: &dyn Storage, seq: u64, summary: &PartSummary) -> Result<Self, Error> {
        let own = Holder::open(storage, &[key::part(seq, summary.host)])?.require_length(summary.bytes)?;
        Self::new(storage, seq, summary, own, |origin, length| {
            let keys = [key::linked_part(seq, summary.host, origin), key::part(origin, summary.host)];
            Holder::open(storage, &keys)?.require_length(length)
        })
    }

    /// Likewise, from the object `key`, which has all that [`read_bundle`](Self::read_bundle) gave.
    pub fn open_bundle(
        storage: &dyn Storage,
        key: &str,
        seq: u64,
        summary: &PartSummary,
    ) -> Result<Self, Error> {
        let (bundle, mut end) = (Holder::open(storage, &[key.into()])?, 0);
        let mut next = |length: u64| {
            end = length.saturating_add(end);
            Holder { start: end - length, length, ..bundle.clone() }
        };
        Self::new(storage, seq, summary, next(summary.bytes), |_, length| Ok(next(length)))
    }

    /// `open` is given each origin and its length, newest first.
    fn new(
        storage: &dyn Storage,
        seq: u64,
        summary: &PartSummary,
        own: Holder,
        mut open: impl FnMut(u64, u64) -> Result<Holder, Error>,
    ) -> Result<Self, Error> {
        let path = own.path.clone();
        let (index, digest) = seal::read::<Index>(&own, &path)?;
        if digest != summary.digest {
            return Err(Error::damaged(&path, "it belongs to another snapshot"));
        }
        let origins =
            index.origins.iter().rev().map(|(&origin, &length)| Ok((origin, open(origin, length)?)));
        let holders = origins.chain([Ok((seq, own))]).collect::<Result<_, Error>>()?;
        Ok(Self { seq, summary: *summary, path, index, holders, transfers: storage.transfers() })
    }

    /// Gives `length` bytes at `offset` of the part and all that it needs, back to back, or fewer at their end.
    pub fn read_bundle(&self, mut offset: u64, length: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        for holder in self.holders.values().rev() {
            let filled = bytes.len();
            let more = holder.length.saturating_sub(offset).min(length - filled as u64);
            if more > 0 {
                bytes.resize(filled + more as usize, 0);
                holder.read_at(offset, &mut bytes[filled..])?;
            }
            offset = offset.saturating_sub(holder.length);
        }
        Ok(bytes)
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
        chunks.map(Chunk::live_bytes).sum()
    }

    /// Gives `sink` each stored extent of a blob with its offset, in any order and from several threads.
    /// `progress` is told of each further batch of bytes that is done.
    pub fn read_blob(
        &self,
        name: &str,
        sink: impl Fn(u64, &[u8]) -> io::Result<()> + Sync,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(), Error> {
        let deliver = |chunk: &Chunk, buffers: &mut Buffers| {
            let stored = self.load(name, chunk, &mut buffers.chunk)?;
            let delivered =
                chunk.live().into_iter().try_for_each(|(offset, bytes)| sink(offset, &stored[bytes]));
            delivered.map_err(|source| Error::Copy { blob: name.to_owned(), source })
        };
        let chunks = self.chunks(name)?;
        let workers = match chunks.len() {
            0 | 1 => 1,
            _ => super::workers::affordable(self.transfers, chunks.iter().map(Chunk::live_bytes).sum()),
        };
        in_parallel(chunks, workers, deliver, |chunk, ()| progress(chunk.live_bytes()))
    }

    /// Reads every blob, to find damage.
    pub fn verify(&self) -> Result<(), Error> {
        self.index.blobs.keys().try_for_each(|name| self.read_blob(name, |_, _| Ok(()), &mut |_| {}))
    }

    /// The objects that it needs.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.holders.values().map(|holder| &*holder.key)
    }

    pub(super) fn host(&self) -> u32 {
        self.summary.host
    }

    pub(super) fn stored_bytes(&self) -> u64 {
        self.summary.bytes + self.summary.shared
    }

    pub(super) fn holder(&self, snapshot: u64) -> Option<&Holder> {
        self.holders.get(&snapshot)
    }

    pub(super) fn chunks(&self, blob: &str) -> Result<&[Chunk], Error> {
        self.index.blobs.get(blob).map(Vec::as_slice).ok_or_else(|| self.lacks(blob))
    }

    /// The snapshot whose part holds `chunk`, and the offset there.
    pub(super) fn place_of(&self, chunk: &Chunk) -> (u64, u64) {
        match chunk.place {
            ChunkPlace::Here(offset) => (self.seq, offset),
            ChunkPlace::Earlier { snapshot, offset } => (snapshot, offset),
        }
    }

    /// Returns exactly as many bytes as the chunk's extents cover.
    pub(super) fn load<'b>(
        &self,
        blob: &str,
        chunk: &Chunk,
        buffers: &'b mut [Buffer; 2],
    ) -> Result<&'b [u8], Error> {
        let (snapshot, offset) = self.place_of(chunk);
        let holder = self.holder(snapshot).ok_or_else(|| self.lacks(&key::snapshot(snapshot)))?;
        let damaged =
            |why| Error::damaged(&holder.path, format!("the chunk of {blob} at byte {offset} {why}"));
        let (stored, length) = (chunk.stored as usize, length_of(&chunk.extents));
        if stored > MAX_CHUNK || length > MAX_CHUNK as u64 {
            return Err(damaged("is too large"));
        }

        let [padded, plain] = buffers;
        let padded = &mut padded.aligned()[..stored.next_multiple_of(BLOCK)];
        holder.read_at(offset, padded)?;
        if crc32fast::hash(padded) != chunk.crc32 {
            return Err(damaged("does not match its checksum"));
        }
        let bytes = match chunk.compression {
            Compression::None => &padded[..stored],
            Compression::Lz4 => {
                let unpacked = lz4_flex::decompress_into(&padded[..stored], plain.aligned());
                &plain.aligned()[..unpacked.map_err(|_| damaged("cannot be decompressed"))?]
            }
        };
        if bytes.len() as u64 == length { Ok(bytes) } else { Err(damaged("has the wrong length")) }
    }

    fn lacks(&self, name: &str) -> Error {
        Error::damaged(&self.path, format!("it has nothing named {name}"))
    }
}
