//! The manifest: the one file whose presence makes a snapshot complete.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::error::{At, Error};
use crate::{PartSummary, seal};

pub(crate) const NAME: &str = "manifest";

/// What a snapshot consists of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The format version it was written in.
    pub version: u32,
    /// When it was committed.
    pub created: SystemTime,
    /// How many ranks the job has.
    pub ranks: u32,
    /// The size of all parts on disk.
    pub bytes: u64,
    /// One part for each host.
    pub parts: Vec<PartSummary>,
    /// The launcher's own record, which this crate does not look into.
    #[serde(with = "serde_bytes")]
    pub launcher: Vec<u8>,
}

impl Manifest {
    pub(crate) fn read(snapshot: &Path) -> Result<Self, Error> {
        let path = snapshot.join(NAME);
        match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let path = snapshot.to_owned();
                Err(if snapshot.exists() { Error::Incomplete { path } } else { Error::Missing { path } })
            }
            file => Ok(seal::read(&file.at("open", &path)?, &path)?.0),
        }
    }

    pub(crate) fn write(&self, snapshot: &Path) -> Result<(), Error> {
        let draft = snapshot.join("manifest.draft");
        let file =
            File::options().write(true).create_new(true).mode(0o600).open(&draft).at("create", &draft)?;
        seal::write(&file, &draft, 0, self)?;
        fs::rename(&draft, snapshot.join(NAME)).at("rename", &draft)?;
        seal::sync_directory(snapshot)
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
