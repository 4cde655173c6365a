//! The sealed record that ends every file: a MessagePack body, then a trailer that vouches for it.
//!
//! The trailer comes last so that a file which was cut short has none.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::storage::Object;

/// The version that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 2;

/// The most metadata that one file may hold.
const MAX_BODY: u64 = 1 << 30;

const MAGIC: [u8; 8] = *b"rankrun\0";
/// Body length, version, magic: the part of the trailer that the digest covers along with the body.
const FRAMING: usize = 8 + 4 + MAGIC.len();
const TRAILER: usize = FRAMING + blake3::OUT_LEN;

/// The BLAKE3 hash of a sealed record. A part's digest also pins its data, through the chunks' checksums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "serde_bytes")] [u8; blake3::OUT_LEN]);

/// The bytes that end the object at `path` with `value`.
pub(crate) fn seal(path: &Path, value: &impl Serialize) -> Result<(Vec<u8>, Digest), Error> {
    let mut bytes = encode(path, value)?;
    let length = bytes.len() as u64;
    if length > MAX_BODY {
        let why = format!("{length} bytes of metadata exceed the limit of {MAX_BODY}");
        return Err(Error::Encode { path: path.to_owned(), why });
    }
    bytes.extend(length.to_le_bytes());
    bytes.extend(FORMAT_VERSION.to_le_bytes());
    bytes.extend(MAGIC);
    let digest = Digest(blake3::hash(&bytes).into());
    bytes.extend(digest.0);
    Ok((bytes, digest))
}

pub(crate) fn encode(path: &Path, value: &impl Serialize) -> Result<Vec<u8>, Error> {
    rmp_serde::to_vec_named(value)
        .map_err(|why| Error::Encode { path: path.to_owned(), why: why.to_string() })
}

/// Reads and verifies the record at the end of `object`.
pub(crate) fn read<T: DeserializeOwned>(object: &dyn Object, path: &Path) -> Result<(T, Digest), Error> {
    let cut_short = || Error::damaged(path, "it is cut short, or its end is overwritten");
    let body_end = object.length().checked_sub(TRAILER as u64).ok_or_else(cut_short)?;
    let mut trailer = [0; TRAILER];
    object.read_at(body_end, &mut trailer)?;
    let (mut length, mut version, mut magic, mut digest) = ([0; 8], [0; 4], [0; 8], [0; blake3::OUT_LEN]);
    let mut rest = &trailer[..];
    for field in [&mut length[..], &mut version, &mut magic, &mut digest] {
        field.copy_from_slice(&rest[..field.len()]);
        rest = &rest[field.len()..];
    }
    let (length, version) = (u64::from_le_bytes(length), u32::from_le_bytes(version));
    if magic != MAGIC || length > body_end.min(MAX_BODY) {
        return Err(cut_short());
    }

    let mut bytes = vec![0; length as usize + FRAMING];
    object.read_at(body_end - length, &mut bytes)?;
    if blake3::hash(&bytes) != digest {
        return Err(Error::damaged(path, "its metadata does not match its checksum"));
    }
    if version > FORMAT_VERSION {
        return Err(Error::TooNew { path: path.to_owned(), version });
    }
    let value = rmp_serde::from_slice(&bytes[..length as usize]).map_err(|why| Error::damaged(path, why))?;
    Ok((value, Digest(digest)))
}
