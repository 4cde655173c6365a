//! The large contents of an image, listed first and copied last, so that a refusal comes before any writing
//! and the total is known for a progress bar.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use snapshot::{Blob, PartReader, PartWriter, Zeros};
use sys::memory::{Address, Memory};

use crate::error::Result;

/// Where a blob's bytes are now.
pub enum Source {
    /// In an address space: offsets are addresses.
    Memory(Memory),
    /// The same, but pages that it shares with its relatives must stay shared.
    Forked(Memory),
    File(File),
    /// In a shared object that can be reached only through mappings of it.
    Windows(Vec<Window>),
}

/// A mapping through which a range of a shared object can be read.
#[derive(Debug)]
pub struct Window {
    pub range: Range<u64>,
    /// The parts of that range which may hold anything but zeros.
    pub data: Vec<Range<u64>>,
    pub memory: Memory,
    pub start: Address,
}

/// The blobs that a capture has yet to write.
#[derive(Default)]
pub struct BlobQueue(Vec<(String, Source, Vec<Range<u64>>, Zeros)>);

impl BlobQueue {
    pub fn add(&mut self, name: String, source: Source, extents: Vec<Range<u64>>, zeros: Zeros) {
        self.0.push((name, source, extents, zeros));
    }

    pub fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn write(self, part: &mut PartWriter, progress: &mut dyn FnMut(u64, u64)) -> Result<()> {
        let blobs = self.0.into_iter().map(|(name, source, extents, zeros)| Blob {
            name,
            extents,
            zeros,
            source: Box::new(move |offset, buffer| source.read(offset, buffer)),
        });
        Ok(part.put_blobs(&Vec::from_iter(blobs), progress)?)
    }
}

impl Source {
    fn read(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        let windows = match self {
            Self::Memory(memory) => return memory.read_pages(Address(offset), buffer),
            Self::Forked(memory) => {
                let slowly = memory.as_file()?.read_exact_at(buffer, offset);
                return slowly.or_else(|_| memory.read_pages(Address(offset), buffer));
            }
            Self::File(file) => return file.read_exact_at(buffer, offset),
            Self::Windows(windows) => windows,
        };
        while !buffer.is_empty() {
            let window = windows.iter().find(|window| window.range.contains(&offset));
            let window = window.ok_or(io::ErrorKind::UnexpectedEof)?;
            let visible;
            (visible, buffer) = buffer.split_at_mut(buffer.len().min((window.range.end - offset) as usize));
            window.memory.read_pages(window.start + (offset - window.range.start), visible)?;
            offset += visible.len() as u64;
        }
        Ok(())
    }
}

/// Adds a range that starts no earlier than any before it, merging it with the last if they touch.
pub fn push_extent(extents: &mut Vec<Range<u64>>, next: Range<u64>) {
    match extents.last_mut() {
        Some(last) if last.end >= next.start => last.end = last.end.max(next.end),
        _ => extents.push(next),
    }
}

/// Reads blobs back, and counts them towards one total.
pub struct Loader<'a> {
    part: &'a PartReader,
    progress: &'a mut dyn FnMut(u64, u64),
    done: u64,
    total: u64,
}

impl<'a> Loader<'a> {
    pub fn new(part: &'a PartReader, progress: &'a mut dyn FnMut(u64, u64)) -> Self {
        Self { part, progress, done: 0, total: part.blob_bytes(|_| true) }
    }

    /// Shows the caller that the restore is alive, though nothing has been loaded.
    pub fn idle(&mut self) {
        (self.progress)(self.done, self.total);
    }

    pub fn fill_memory(&mut self, name: &str, memory: Memory, base: Address) -> Result<()> {
        self.load(name, |offset, bytes| memory.write(base + offset, bytes))
    }

    pub fn fill_file(&mut self, name: &str, file: &File) -> Result<()> {
        self.load(name, |offset, bytes| file.write_all_at(bytes, offset))
    }

    fn load(&mut self, name: &str, sink: impl Fn(u64, &[u8]) -> io::Result<()> + Sync) -> Result<()> {
        Ok(self.part.read_blob(name, sink, &mut |bytes| {
            self.done += bytes;
            (self.progress)(self.done, self.total);
        })?)
    }
}
