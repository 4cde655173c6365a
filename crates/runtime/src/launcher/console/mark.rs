//! A place in a file that only grows, and the keeping of what lies beyond it.

use std::fs::{DirBuilder, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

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

/// Copies what `file` has from offset `from` on to a new, durable file in `cut_off`, which is named after `path`.
pub(super) fn keep_tail(file: &File, from: u64, path: &Path, cut_off: &Path) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(cut_off)?;
    let name: String = path.file_name().unwrap_or_default().to_string_lossy().chars().take(50).collect();
    let mut number = 1u64;
    let (mut tail, kept_as) = loop {
        let candidate = cut_off.join(format!("{name}.from-{from}.{number}"));
        match File::options().write(true).create_new(true).mode(0o600).open(&candidate) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
            created => break (created?, candidate),
        }
    };
    io::copy(&mut Slice(file, from..file.metadata()?.len()), &mut tail)?;
    tail.sync_data()?;
    File::open(cut_off)?.sync_all().map(|()| kept_as)
}
