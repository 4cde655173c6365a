//! A place in a file that only grows.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

/// How many bytes a mark knows its file by.
pub(super) const LAST_BYTES: usize = 64;

/// Part of the snapshot format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Mark {
    pub length: u64,
    /// The last [`LAST_BYTES`] before `length`.
    #[serde(with = "serde_bytes")]
    last: Vec<u8>,
}

impl Mark {
    pub fn at_end(file: &File) -> io::Result<Self> {
        Self::at(file, file.metadata()?.len())
    }

    fn at(file: &File, length: u64) -> io::Result<Self> {
        Ok(Self { length, last: read(file, length.saturating_sub(LAST_BYTES as u64)..length)? })
    }

    /// Whether `file` still has the bytes that led up to this mark.
    pub fn fits(&self, file: &File) -> io::Result<bool> {
        Ok(self.length <= file.metadata()?.len() && Self::at(file, self.length)? == *self)
    }

    pub fn advance(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        self.last.extend_from_slice(&bytes[bytes.len().saturating_sub(LAST_BYTES)..]);
        self.last.drain(..self.last.len().saturating_sub(LAST_BYTES));
    }
}

/// Reads a range of a file, as far as the file has it, and leaves the descriptor's offset alone.
pub(super) struct Slice<'a>(pub &'a File, pub Range<u64>);

impl Read for Slice<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, range) = self;
        let most = range.end.saturating_sub(range.start).min(buffer.len() as u64) as usize;
        let length = if most == 0 { 0 } else { file.read_at(&mut buffer[..most], range.start)? };
        range.start += length as u64;
        Ok(length)
    }
}

/// The caller bounds `range`.
pub(super) fn read(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(range.end.saturating_sub(range.start) as usize);
    Slice(file, range).read_to_end(&mut bytes).map(|_| bytes)
}
