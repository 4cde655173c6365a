//! Finds out whether a part can be restored here, before anything runs or is changed.

use std::path::PathBuf;

use snapshot::PartReader;

use crate::error::Result;
use crate::files::stored;
use crate::host::require_memory;
use crate::image::Image;

/// What the user should hear before the job resumes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// Open files whose old contents have been, or may have been, overwritten since the snapshot. That
    /// cannot be undone.
    pub changed_in_place: Vec<PathBuf>,
    /// Outputs that will be cut back, each by so many bytes.
    pub grown: Vec<(PathBuf, u64)>,
}

/// Compares the CPU, the kernel, the free memory and the job's files with what they were at the snapshot.
/// Whatever would stop the job from going on is an [`Error::Unfit`](crate::Error::Unfit) or an
/// [`Error::Outdated`](crate::Error::Outdated).
pub fn check(part: &PartReader) -> Result<Findings> {
    Image::read(part)?.check(part)
}

impl Image {
    pub fn check(&self, part: &PartReader) -> Result<Findings> {
        self.host.check()?;
        require_memory(part.blob_bytes(|name| !stored::goes_to_disk(&self.stored, name)))?;
        self.kept.check()
    }
}
