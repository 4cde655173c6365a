//! Finds out whether a part can be restored here, before anything runs or is changed.

use snapshot::PartReader;

use crate::error::Result;
use crate::files::stored;
use crate::findings::Findings;
use crate::host::require_memory;
use crate::image::Image;
use crate::process::Thread;

/// Compares the CPU, the kernel, the free memory and the job's files with what they were at the snapshot.
/// A host that cannot take the job is an [`Error::Unfit`](crate::Error::Unfit).
pub fn check(part: &PartReader) -> Result<Findings> {
    let image = Image::read(part)?;
    image.check_host(part)?;
    let in_image = stored::replaced_names(&image.stored).filter(|name| !image.private.contains(name));
    let mut findings = Findings { in_image: in_image.cloned().collect(), ..image.kept.check() };
    findings.remade.extend(image.made.missing()?);
    Ok(findings)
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
