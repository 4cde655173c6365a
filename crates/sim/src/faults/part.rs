//! A host's part of a snapshot, in the real format.

use std::time::Duration;

use plan::RankSet;
use serde::{Deserialize, Serialize};
use snapshot::{Error, PartReader, PartSummary, PartWriter, Storage, key};

/// All that a modelled host saves.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Contents {
    /// Tells this try at a snapshot from others with its number.
    pub token: u64,
    /// The ranks that had not ended.
    pub live: RankSet,
    /// How much longer they had to run.
    pub work: Duration,
}

impl Contents {
    pub fn write(&self, part: &mut PartWriter, padding: usize) -> Result<(), Error> {
        part.put_bytes("padding", vec![0; padding]);
        part.put("contents", self)
    }

    pub fn read(storage: &dyn Storage, seq: u64, summary: &PartSummary) -> Result<Self, Error> {
        PartReader::open(storage, seq, summary)?.get("contents")
    }
}

/// Up to `length` bytes at `offset` of a host's part.
pub(super) fn piece(
    storage: &dyn Storage,
    seq: u64,
    host: u32,
    offset: u64,
    length: u64,
) -> Result<Vec<u8>, Error> {
    let key = key::part(seq, host);
    let object = storage.open(&key)?.ok_or_else(|| Error::Missing { path: storage.name(&key) })?;
    let mut bytes = vec![0; object.length().saturating_sub(offset).min(length) as usize];
    object.read_at(offset, &mut bytes).map(|()| bytes)
}
