//! What the layers say to each other, in the real provider's untagged messages.

use super::name::{self, Name};

/// The most bytes that follow a header in its own message. More follow as a *body*, in tagged messages that go
/// straight to their place. MPICH's active messages fit.
pub const INLINE: usize = 16 << 10;
pub const HEADER: usize = 64;
/// A body is sent in pieces of this many bytes, which is the longest message of soft-RoCE and the shortest limit known.
pub const PIECE: usize = 8 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    /// The payload is the sender's name. It comes before anything else from that sender, tagged messages too.
    #[default]
    Hello,
    /// One of MPI's untagged messages. `detail` is its remote CQ data, if `key` is 1.
    Message,
    Write,
    /// `detail` is the length.
    Read,
    /// `detail` describes the operation. The payload is the operands, and then the values to compare with.
    Atomic,
    /// Ends the `request`, with the error number `detail`. The payload is what was read.
    Answer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Header {
    pub kind: Kind,
    pub sender: u64,
    /// Of the payload.
    pub length: u64,
    /// The sender's number for the body, if the payload is one.
    pub body: u64,
    /// The origin's number for a one-sided operation.
    pub request: u64,
    pub key: u64,
    pub offset: u64,
    pub detail: u64,
}

impl Header {
    pub fn encode(&self, payload: &[u8]) -> Vec<u8> {
        let Self { kind, sender, length, body, request, key, offset, detail } = *self;
        let words = [kind as u64, sender, length, body, request, key, offset, detail].map(u64::to_le_bytes);
        [words.as_flattened(), payload].concat()
    }

    pub fn decode(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (header, payload) = packet.split_first_chunk::<HEADER>()?;
        let [kind, sender, length, body, request, key, offset, detail] =
            std::array::from_fn(|index| u64::from_le_bytes(header.as_chunks().0[index]));
        let kinds = [Kind::Hello, Kind::Message, Kind::Write, Kind::Read, Kind::Atomic, Kind::Answer];
        let kind = *kinds.get(kind as usize)?;
        Some((Self { kind, sender, length, body, request, key, offset, detail }, payload))
    }
}

/// Is matched in place of a tagged message that is too long for the real provider. The message follows as a body.
pub struct Stub {
    pub sender: Name,
    pub length: u64,
    pub body: u64,
}

impl Stub {
    pub fn encode(&self) -> Vec<u8> {
        [&self.sender.0[..], &self.length.to_le_bytes(), &self.body.to_le_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (sender, rest) = bytes.split_first_chunk::<{ name::LENGTH }>()?;
        let &[length, body] = rest.as_chunks().0.first_chunk()?;
        Some(Self {
            sender: Name(*sender),
            length: u64::from_le_bytes(length),
            body: u64::from_le_bytes(body),
        })
    }
}
