//! Finds out whether a part can be restored here, before anything runs or is changed.

use snapshot::PartReader;

use crate::error::Result;
use crate::files::stored;
use crate::findings::Findings;
use crate::host::require_memory;
use crate::image::{Image, Living};
use crate::memory::vdso;

/// Compares the CPU, the kernel, the free memory and the job's files with what they were at the snapshot.
/// A host that cannot take the job is an [`Error::Unfit`](crate::Error::Unfit).
pub fn check(part: &PartReader) -> Result<Findings> {
    let image = Image::read(part)?;
    image.check_host(part)?;
    let in_image = stored::replaced_names(&image.stored).filter(|name| !image.private.contains(name));
    let mut findings = Findings { in_image: in_image.cloned().collect(), ..image.kept.check() };
    findings.remade.extend(image.made.missing()?);
    findings.superseded = image.made.superseded();
    Ok(findings)
}

impl Image {
    pub fn check_host(&self, part: &PartReader) -> Result<()> {
        let features = self.living().fold(0, |all, living| all | living.execution.settings.cpu_features());
        self.host.check_cpu(features)?;
        let can_finish_vdso_calls = self.host.saved_vdso.is_some() || self.host.has_this_vdso()?;
        for Living { execution, memory, .. } in self.living() {
            execution.settings.check()?;
            for thread in &execution.threads {
                thread.check()?;
                thread.signal_stack_size().map_or(Ok(()), |size| self.host.check_signal_stack(size))?;
                if !can_finish_vdso_calls && memory.is_in_vdso(thread.registers().instruction()) {
                    return Err(vdso::not_stored("a thread was running it"));
                }
            }
        }
        require_memory(part.blob_bytes(|name| !stored::goes_to_disk(&self.stored, name)))
    }
}
