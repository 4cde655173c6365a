//! The framing of a log, which tells an end that a crash has torn off from damage.
//!
//! A frame is four little-endian words, a MessagePack body, and raw data. The words are the two lengths, the CRC-32 of
//! body and data, and the CRC-32 of the first three words.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{At, Error, Result};

const HEAD: usize = 16;

pub fn encode(body: &impl Serialize, data: &[u8], into: &mut Vec<u8>) {
    let start = into.len();
    into.extend([0; HEAD]);
    rmp_serde::encode::write(into, body).expect("the journal's types encode, and memory takes any write");
    let length = into.len() - start - HEAD;
    into.extend(data);
    let (head, rest) = into[start..].split_at_mut(HEAD);
    let words = [length as u32, data.len() as u32, crc32fast::hash(rest)].map(u32::to_le_bytes);
    head[..12].copy_from_slice(words.as_flattened());
    head[12..].copy_from_slice(&crc32fast::hash(words.as_flattened()).to_le_bytes());
}

pub struct Reader {
    file: BufReader<File>,
    path: PathBuf,
    position: u64,
    buffer: Vec<u8>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(Error::Incomplete { path: path.to_owned(), why: "missing" });
            }
            file => file.at("open", path)?,
        };
        Ok(Self { file: BufReader::new(file), path: path.to_owned(), position: 0, buffer: Vec::new() })
    }

    /// The next body, and the offset of its data.
    pub fn next<T: DeserializeOwned>(&mut self) -> Result<Option<(T, u64)>> {
        if !self.fill(HEAD as u64)? {
            return Ok(None);
        }
        let [length, data, sum, own_sum] =
            std::array::from_fn(|word| u32::from_le_bytes(self.buffer.as_chunks().0[word]));
        if crc32fast::hash(&self.buffer[..12]) != own_sum {
            return self.end_or_damage();
        }
        let data_offset = self.position + u64::from(length);
        if !self.fill(u64::from(length) + u64::from(data))? {
            return Ok(None);
        } else if crc32fast::hash(&self.buffer) != sum {
            return self.end_or_damage();
        }
        let body = rmp_serde::from_slice(&self.buffer[..length as usize]);
        Ok(Some((body.map_err(|_| Error::damaged(&self.path))?, data_offset)))
    }

    /// Returns whether there were so many bytes left.
    fn fill(&mut self, length: u64) -> Result<bool> {
        self.buffer.clear();
        let read = (&mut self.file).take(length).read_to_end(&mut self.buffer).at("read", &self.path)?;
        self.position += read as u64;
        Ok(read as u64 == length)
    }

    /// After a power loss a file may have its new length, and zeros where its last data should be.
    fn end_or_damage<T>(&mut self) -> Result<Option<T>> {
        let mut is_blank = self.buffer.last() == Some(&0);
        while is_blank && let rest @ [_, ..] = self.file.fill_buf().at("read", &self.path)? {
            let length = rest.len();
            is_blank = rest.iter().all(|&byte| byte == 0);
            self.file.consume(length);
        }
        if is_blank { Ok(None) } else { Err(Error::damaged(&self.path)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<String>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), bytes).unwrap();
        let mut reader = Reader::open(file.path())?;
        std::iter::from_fn(|| reader.next().transpose()).map(|frame| frame.map(|(body, _)| body)).collect()
    }

    fn two_frames() -> (Vec<u8>, usize) {
        let mut bytes = Vec::new();
        encode(&"one", b"data", &mut bytes);
        let first = bytes.len();
        encode(&"two", b"more", &mut bytes);
        (bytes, first)
    }

    #[test]
    fn a_last_frame_that_is_cut_short_or_blank_is_left_out() {
        let (bytes, first) = two_frames();
        assert_eq!(read(&bytes).unwrap(), ["one", "two"]);
        for end in first..bytes.len() {
            assert_eq!(read(&bytes[..end]).unwrap(), ["one"]);
            assert_eq!(read(&[&bytes[..end], &[0; 64]].concat()).unwrap(), ["one"]);
        }
    }

    #[test]
    fn any_flipped_bit_is_damage() {
        let (bytes, _) = two_frames();
        for bit in 0..bytes.len() * 8 {
            let mut bytes = bytes.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(matches!(read(&bytes), Err(Error::Incomplete { .. })), "bit {bit}");
        }
    }
}
