//! What a check before a restore has found out about the job's files.

use std::path::PathBuf;

use crate::error::Error;

/// How the job's files differ from what they were at the snapshot.
#[derive(Debug, Default)]
pub struct Findings {
    /// Files with which the job cannot go on, each with an [`Error::Unfit`] or an [`Error::Outdated`].
    pub unusable: Vec<(PathBuf, Error)>,
    /// Open files whose old contents have been, or may have been, overwritten. With whether the job only reads them.
    pub changed_in_place: Vec<(PathBuf, bool)>,
    /// The files that the job had open for writing, each with the length that this host saw then.
    pub outputs: Vec<(PathBuf, u64)>,
    /// Names outside the job's private directories under which a restore puts a file from the image.
    pub in_image: Vec<PathBuf>,
    /// Files that are gone, and that a restore makes again from its copies.
    pub remade: Vec<PathBuf>,
    /// Temporary files that the job left here before it moved. If the caller removes them, a restore makes them anew.
    pub superseded: Vec<PathBuf>,
}
