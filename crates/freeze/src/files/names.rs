//! Frees the names under which a restore makes the job's files again.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use crate::error::{Error, Result};

/// Removes what the job left under this name when it was killed, or else makes the directories above it.
pub fn free_name(path: &Path) -> Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if is_ours(&found) && !found.is_dir() => Ok(fs::remove_file(path)?),
        Ok(_) => Err(taken(path)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(path
            .parent()
            .map_or(Ok(()), |parent| DirBuilder::new().recursive(true).mode(0o700).create(parent))?),
        Err(error) => Err(error.into()),
    }
}

/// Whether this user owns a file.
pub fn is_ours(metadata: &fs::Metadata) -> bool {
    metadata.uid() == rustix::process::geteuid().as_raw()
}

/// The error for a name under which somebody else has a file.
pub fn taken(path: &Path) -> Error {
    let why = format!("the job needs {}, but something that is not its own is there", path.display());
    Error::unfit(why, "have it removed, or restart on another host")
}
