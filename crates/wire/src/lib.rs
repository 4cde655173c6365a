//! Frames, the handshake and contact URIs: how bytes travel between rankrun's processes.
//!
//! Nothing here does I/O or reads a clock. `docs/protocol.md` describes the bytes.

mod cipher;
mod contact;
mod frame;
mod handshake;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use cipher::{Cipher, MAX_RECORD, Opened, SEAL_BYTES};
pub use contact::Contact;
pub use frame::{
    Audience, DaemonId, DaemonSet, Decoder, Epoch, Frame, Kind, Lane, MAX_PAYLOAD, Message, Tag,
};
pub use handshake::{ANSWER_BYTES, Caller, GREETING_BYTES, Identity, JobKey};

/// Why bytes from a peer were refused. The connection that they came on is of no further use.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// They do not follow the protocol.
    #[error("malformed {0}")]
    Malformed(&'static str),
    /// They follow another version of it.
    #[error("the peer speaks version {0} of rankrun's protocol, not {version}", version = frame::VERSION)]
    Version(u16),
    /// They announce more than a frame may hold.
    #[error("a frame of {0} bytes is over the limit")]
    Oversized(u64),
    /// They were not made with this job's key, or were meant for another daemon.
    #[error("the peer is not the expected daemon of this job")]
    Stranger,
    /// A body does not hold what its tag promises.
    #[error("malformed message: {0}")]
    Body(#[from] rmp_serde::decode::Error),
}

/// Encodes a body as MessagePack, with its fields named so that they can grow.
pub fn encode(value: &impl Serialize) -> Bytes {
    rmp_serde::to_vec_named(value).expect("our own types encode into memory").into()
}

/// Reads what [`encode`] wrote.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(body);
    reader.set_max_depth(32);
    Ok(T::deserialize(&mut reader)?)
}
