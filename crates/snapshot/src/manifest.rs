//! The manifest: the one file whose presence makes a snapshot complete.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::{PartSummary, Storage, key, seal};

/// What a snapshot consists of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The format version it was written in.
    pub version: u32,
    /// When it was committed.
    pub created: SystemTime,
    /// How many ranks the job has.
    pub ranks: u32,
    /// The size of all parts, with the chunks that they share with earlier snapshots.
    pub bytes: u64,
    /// One part for each host.
    pub parts: Vec<PartSummary>,
    /// The launcher's own record, which this crate does not look into.
    #[serde(with = "serde_bytes")]
    pub launcher: Vec<u8>,
}

impl Manifest {
    /// How much was written for it.
    pub fn new_bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.bytes).sum()
    }

    pub(crate) fn read(storage: &dyn Storage, seq: u64) -> Result<Self, Error> {
        let (prefix, key) = (key::snapshot(seq), key::manifest(seq));
        match storage.open(&key)? {
            Some(object) => Ok(seal::read(&*object, &storage.name(&key))?.0),
            None if storage.has(&prefix) && !storage.has(&key::pruned_mark(seq)) => {
                Err(Error::Incomplete { path: storage.name(&prefix) })
            }
            None => Err(Error::Missing { path: storage.name(&prefix) }),
        }
    }

    pub(crate) fn write(&self, storage: &dyn Storage, seq: u64) -> Result<(), Error> {
        let key = key::manifest(seq);
        storage.put(&key, &seal::seal(&storage.name(&key), self)?.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stored_manifest_is_read_whole() {
        samples::assert_compatible::<Manifest>("manifest");
    }
}
