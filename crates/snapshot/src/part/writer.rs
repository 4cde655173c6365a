//! Writes one host's part.

use std::ops::Range;
use std::path::PathBuf;

use serde::Serialize;
use sys::arena::Arena;

use super::reader::PartReader;
use super::sharing::{self, Candidates};
use super::staging::Staged;
use super::window::{self, Blob, Window, Zeros};
use super::workers::{Buffer, Buffers, affordable, in_parallel};
use super::{BLOCK, Chunk, ChunkPlace, Compression, Index, PartSummary, length_of};
use crate::error::Error;
use crate::storage::Upload;
use crate::{SharedStorage, key, seal};

/// Is told how many bytes are done, and of how many.
type Progress<'a> = &'a mut dyn FnMut(u64, u64);

/// A part that is being written. It is worth nothing until [`finish`](Self::finish) returns.
#[derive(Debug)]
pub struct PartWriter {
    storage: SharedStorage,
    seq: u64,
    host: u32,
    path: PathBuf,
    upload: Box<dyn Upload>,
    compression: Compression,
    index: Index,
    /// The name of each blob, and what to do with its zeros.
    blobs: Vec<(String, Zeros)>,
    windows: Vec<Window>,
    arena: Arena,
    staged: Staged,
    /// Until the candidates have been found in it.
    earlier: Option<PartReader>,
    candidates: Option<Candidates>,
}

impl PartWriter {
    /// Begins the part of `host` in snapshot `seq`.
    pub fn create(
        storage: SharedStorage,
        seq: u64,
        host: u32,
        compression: Compression,
    ) -> Result<Self, Error> {
        let key = key::part(seq, host);
        let (path, upload) = (storage.name(&key), storage.create(&key)?);
        let (index, blobs, windows, arena, staged, earlier, candidates) = Default::default();
        Ok(Self {
            storage,
            seq,
            host,
            path,
            upload,
            compression,
            index,
            blobs,
            windows,
            arena,
            staged,
            earlier,
            candidates,
        })
    }

    /// Stores only what differs from this host's part of an earlier snapshot in the same storage.
    pub fn share_with(&mut self, earlier: PartReader) {
        self.earlier = Some(earlier);
    }

    /// The memory that [`put_blobs`](Self::put_blobs) may copy to. There is none at first.
    pub fn arena(&mut self) -> &mut Arena {
        &mut self.arena
    }

    /// What has been copied there.
    pub fn staged(&self) -> &Staged {
        &self.staged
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

    /// Takes all of the part's blobs, once. What fits in the arena is copied, and the rest is written now.
    pub fn put_blobs(&mut self, blobs: &[Blob], progress: Progress) -> Result<(), Error> {
        self.blobs = blobs.iter().map(|blob| (blob.name.clone(), blob.zeros)).collect();
        self.index.blobs = blobs.iter().map(|blob| (blob.name.clone(), Vec::new())).collect();
        self.windows = Window::cut(blobs);
        self.staged = Staged::copy(blobs, &self.windows, std::mem::take(&mut self.arena))?;
        self.write(self.staged.count()..self.windows.len(), blobs, progress)
    }

    /// Writes what was copied, and then the index, and makes the part durable.
    pub fn finish(mut self, progress: Progress) -> Result<PartSummary, Error> {
        self.write(0..self.staged.count(), &[], progress)?;
        let mut shared = 0;
        for chunk in self.index.blobs.values().flatten() {
            if let (ChunkPlace::Earlier { snapshot, .. }, Some(candidates)) = (chunk.place, &self.candidates)
            {
                self.index.origins.extend(candidates.origins().get_key_value(&snapshot));
                shared += u64::from(chunk.stored);
            }
        }
        let linked = self.candidates.iter().flat_map(|candidates| candidates.origins().keys());
        for &unused in linked.filter(|origin| !self.index.origins.contains_key(origin)) {
            self.storage.delete(&key::linked_part(self.seq, self.host, unused))?;
        }
        let (index, digest) = seal::seal(&self.path, &self.index)?;
        self.upload.append(&index)?;
        Ok(PartSummary { host: self.host, bytes: self.upload.finish()?, shared, digest })
    }

    /// Writes `windows`, from their copies or else from the `blobs`. All later windows are written already.
    fn write(&mut self, windows: Range<usize>, blobs: &[Blob], progress: Progress) -> Result<(), Error> {
        let bytes_of = |windows: &[Window]| windows.iter().map(|it| it.length() as u64).sum::<u64>();
        let (mut done, total) = (bytes_of(&self.windows[windows.end..]), bytes_of(&self.windows));
        if windows.is_empty() {
            return Ok(());
        } else if done == 0 {
            self.candidates = self.earlier.take().map(|earlier| self.find_candidates(earlier, blobs));
            self.upload.reserve(total);
        }
        let write = |&index: &usize, Buffers { window: buffer, chunk }: &mut Buffers| {
            let window = &self.windows[index];
            if index < self.staged.count() {
                return self.store(index, &mut self.staged.take(index)?, chunk);
            }
            blobs[window.blob].read(&window.extents, buffer.aligned())?;
            self.store(index, buffer.aligned(), chunk)
        };
        // Beside ranks that run, since the kernel cannot take a worker's buffers back.
        let (mut written, reserve) = (Vec::new(), if blobs.is_empty() { sys::headroom::burst() } else { 0 });
        in_parallel(
            &Vec::from_iter(windows),
            affordable(self.storage.transfers(), reserve),
            write,
            |&index, chunks| {
                written.push((self.windows[index].blob, chunks));
                done += self.windows[index].length() as u64;
                progress(done, total);
            },
        )?;
        for (blob, chunks) in written {
            self.index.blobs.entry(self.blobs[blob].0.clone()).or_default().extend(chunks);
        }
        Ok(())
    }

    fn find_candidates(&self, earlier: PartReader, blobs: &[Blob]) -> Candidates {
        let read = |index: usize, range: &Range<u64>, into: &mut [u8]| {
            let window = &self.windows[index];
            window.locate(range).is_some_and(|bytes| match index < self.staged.count() {
                true => self.staged.peek(index, bytes, into),
                false => blobs[window.blob].read(std::slice::from_ref(range), into).is_ok(),
            })
        };
        let names = Vec::from_iter(self.blobs.iter().map(|(name, _)| &**name));
        Candidates::find(earlier, (&*self.storage, self.seq), (&names, &self.windows), read)
    }

    /// Stores the window with this `index`, whose `bytes` it overwrites. Those go on to the end of a block.
    fn store(&self, index: usize, bytes: &mut [u8], buffers: &mut [Buffer; 2]) -> Result<Vec<Chunk>, Error> {
        static ZERO: [u8; BLOCK] = [0; BLOCK];
        let window = &self.windows[index];
        let mut unsaved = Vec::from_iter(window::blocks(&window.extents));
        if self.blobs[window.blob].1 == Zeros::Omit {
            unsaved.retain(|block| bytes[block.bytes.clone()] != ZERO[..block.bytes.len()]);
        }
        let shared = self.candidates.as_ref().map(|it| it.claim(index, bytes, &mut unsaved, buffers));
        let (mut chunks, extents) = (shared.unwrap_or_default(), window::compact(&unsaved, bytes));
        if !extents.is_empty() {
            chunks.push(self.append(extents, bytes, buffers[0].aligned())?);
        }
        Ok(chunks)
    }

    fn append(&self, extents: Vec<Range<u64>>, plain: &mut [u8], packed: &mut [u8]) -> Result<Chunk, Error> {
        let (length, samples) = (length_of(&extents) as usize, sharing::sample(&extents, plain));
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
        Ok(Chunk { extents, stale: Vec::new(), place, stored: stored as u32, compression, crc32, samples })
    }
}
