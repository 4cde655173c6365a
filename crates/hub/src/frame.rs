//! How requests and notices lie in the stream between a client and its hub.
//!
//! A frame is two little-endian `u32` lengths, a head in MessagePack with its fields named, and a raw payload.

use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits::{MAX_HEAD, MAX_PAYLOAD};

const LENGTHS: usize = 8;
/// A payload up to this size is copied, so that keeping it does not keep a whole buffer.
const SMALL: usize = 16 << 10;

/// Why a stream is of no further use.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It announces more than a frame may hold.
    #[error("a frame is over the limit")]
    Oversized,
    /// A head cannot be read.
    #[error("malformed message: {0}")]
    Malformed(#[from] rmp_serde::decode::Error),
}

/// The start of a frame, which a payload of `length` bytes must follow.
pub fn start(head: &impl Serialize, length: usize) -> Vec<u8> {
    let mut frame = Vec::with_capacity(LENGTHS + 64 + length.min(SMALL));
    frame.resize(LENGTHS, 0);
    rmp_serde::encode::write_named(&mut frame, head).expect("our own types encode into memory");
    let head_length = (frame.len() - LENGTHS) as u32;
    frame[..4].copy_from_slice(&head_length.to_le_bytes());
    frame[4..LENGTHS].copy_from_slice(&(length as u32).to_le_bytes());
    frame
}

/// A whole frame, whose payload is `pieces` joined.
pub fn whole(head: &impl Serialize, pieces: &[&[u8]]) -> Vec<u8> {
    let length = pieces.iter().map(|piece| piece.len()).sum();
    let mut frame = start(head, length);
    frame.reserve(length);
    pieces.iter().for_each(|piece| frame.extend_from_slice(piece));
    frame
}

/// Cuts a stream into frames.
#[derive(Debug, Default)]
pub struct Reader(BytesMut);

impl Reader {
    /// Takes the next bytes of the stream, cut anywhere.
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// The bytes that no frame has taken yet.
    pub(crate) fn unread(&self) -> &[u8] {
        &self.0
    }

    /// The next frame's head and payload, if all of it has come.
    pub fn next_frame<T: DeserializeOwned>(&mut self) -> Result<Option<(T, Bytes)>, Error> {
        let Some(mut lengths) = self.0.get(..LENGTHS) else { return Ok(None) };
        let (head, payload) = (lengths.get_u32_le() as usize, lengths.get_u32_le() as usize);
        let (middle, end) = (LENGTHS + head, LENGTHS + head + payload);
        if head > MAX_HEAD || payload > MAX_PAYLOAD {
            return Err(Error::Oversized);
        } else if self.0.len() < end {
            self.0.reserve(end - self.0.len());
            return Ok(None);
        }
        let mut decoder = rmp_serde::Deserializer::from_read_ref(&self.0[LENGTHS..middle]);
        decoder.set_max_depth(16);
        let head = T::deserialize(&mut decoder)?;
        if end <= SMALL {
            let payload = Bytes::copy_from_slice(&self.0[middle..end]);
            self.0.advance(end);
            return Ok(Some((head, payload)));
        }
        let rest = BytesMut::from(&self.0[end..]);
        Ok(Some((head, std::mem::replace(&mut self.0, rest).freeze().slice(middle..end))))
    }
}
