//! The sealed record that ends every file: a MessagePack body, then a trailer that vouches for it.
//!
//! The trailer comes last so that a file which was cut short has none.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{At, Error};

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

/// Writes `value` at `offset` as the end of `file`, and makes the whole file durable.
pub(crate) fn write(file: &File, path: &Path, offset: u64, value: &impl Serialize) -> Result<Digest, Error> {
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
    file.write_all_at(&bytes, offset).at("write", path)?;
    file.set_len(offset + bytes.len() as u64).at("write", path)?;
    file.sync_all().at("write", path)?;
    Ok(digest)
}

pub(crate) fn encode(path: &Path, value: &impl Serialize) -> Result<Vec<u8>, Error> {
    rmp_serde::to_vec_named(value)
        .map_err(|why| Error::Encode { path: path.to_owned(), why: why.to_string() })
}

/// Reads and verifies the record at the end of `file`.
pub(crate) fn read<T: DeserializeOwned>(file: &File, path: &Path) -> Result<(T, Digest), Error> {
    let metadata = file.metadata().at("read", path)?;
    require_ours(path, &metadata)?;
    let cut_short = || Error::damaged(path, "it is cut short, or its end is overwritten");

    let body_end = metadata.len().checked_sub(TRAILER as u64).ok_or_else(cut_short)?;
    let (mut length, mut version, mut magic, mut digest) = ([0; 8], [0; 4], [0; 8], [0; blake3::OUT_LEN]);
    let mut offset = body_end;
    for field in [&mut length[..], &mut version, &mut magic, &mut digest] {
        file.read_exact_at(field, offset).at("read", path)?;
        offset += field.len() as u64;
    }
    let (length, version) = (u64::from_le_bytes(length), u32::from_le_bytes(version));
    if magic != MAGIC || length > body_end.min(MAX_BODY) {
        return Err(cut_short());
    }

    let mut bytes = vec![0; length as usize + FRAMING];
    file.read_exact_at(&mut bytes, body_end - length).at("read", path)?;
    if blake3::hash(&bytes) != digest {
        return Err(Error::damaged(path, "its metadata does not match its checksum"));
    }
    if version > FORMAT_VERSION {
        return Err(Error::TooNew { path: path.to_owned(), version });
    }
    let value = rmp_serde::from_slice(&bytes[..length as usize]).map_err(|why| Error::damaged(path, why))?;
    Ok((value, Digest(digest)))
}

/// Checksums stop accidents only. What stops another user from planting code is ownership.
pub(crate) fn require_ours(path: &Path, metadata: &Metadata) -> Result<(), Error> {
    if metadata.uid() == rustix::process::geteuid().as_raw() {
        Ok(())
    } else {
        Err(Error::Foreign { path: path.to_owned(), owner: metadata.uid() })
    }
}

/// Makes the names in a directory durable.
pub(crate) fn sync_directory(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|directory| directory.sync_all()).at("write", path)
}
