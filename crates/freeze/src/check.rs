//! Finds out whether a part can be restored here, before anything runs or is changed.

use std::path::PathBuf;

use snapshot::PartReader;

use crate::error::{Error, Result};
use crate::files::stored;
use crate::host::require_memory;
use crate::image::Image;
use crate::process::Thread;

/// How the job's files differ from what they were at the snapshot.
#[derive(Debug, Default)]
pub struct Findings {
    /// Files with which the job cannot go on, each with an [`Error::Unfit`] or an [`Error::Outdated`].
    pub unusable: Vec<(PathBuf, Error)>,
    /// Open files whose old contents have been, or may have been, overwritten. With whether the job only reads them.
    pub changed_in_place: Vec<(PathBuf, bool)>,
    /// Outputs that have grown, each by so many bytes.
    pub grown: Vec<(PathBuf, u64)>,
    /// Names outside the job's private directories under which a restore puts a file from the image.
    pub in_image: Vec<PathBuf>,
    /// Files that are gone, and that a restore makes again from its copies.
    pub remade: Vec<PathBuf>,
}

/// Compares the CPU, the kernel, the free memory and the job's files with what they were at the snapshot.
/// A host that cannot take the job is an [`Error::Unfit`].
pub fn check(part: &PartReader) -> Result<Findings> {
    let image = Image::read(part)?;
    image.check_host(part)?;
    let in_image = stored::replaced_names(&image.stored).filter(|name| !image.private.contains(name));
    Ok(Findings { in_image: in_image.cloned().collect(), ..image.kept.check() })
}

impl Image {
    pub fn check_host(&self, part: &PartReader) -> Result<()> {
        self.host.check()?;
        for execution in self.living().map(|living| &living.execution) {
            execution.settings.check()?;
            let mut stacks = execution.threads.iter().filter_map(Thread::signal_stack_size);
            stacks.try_for_each(|size| self.host.check_signal_stack(size))?;
        }
        require_memory(part.blob_bytes(|name| !stored::goes_to_disk(&self.stored, name)))
    }
}
