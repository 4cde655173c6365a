//! The copy of a vDSO that an image holds.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sys::memory::page_size;

use super::{Fingerprint, Vdso};
use crate::error::Result;
use crate::remote::Remote;

/// A host's processes share a kernel and a time namespace, so one copy serves them all.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedVdso {
    /// The clock data, which lies right below the code. Pages that the kernel does not provide are zeros.
    pub(super) data: ByteBuf,
    /// An ELF file.
    pub(super) code: ByteBuf,
}

impl SavedVdso {
    pub fn capture(vdso: &Vdso, process: &Remote) -> Result<Self> {
        let (size, own_pid, mut data) = (page_size(), process.call(libc::SYS_getpid, &[])?, Vec::new());
        // No other process can read these pages, so the process copies them to its own scratch area.
        for page in (vdso.range().start.0..vdso.code.start.0).step_by(size as usize) {
            let copy = process.scratch() + size;
            let vectors = process.stage(&[page, size, copy, size])?;
            match process.call(libc::SYS_process_vm_writev, &[own_pid, vectors, 1, vectors + 16, 1, 0]) {
                Ok(_) => data.extend(&process.fetch(2 * size as usize)?[size as usize..]),
                Err(error) if error.raw_os_error() == Some(libc::EFAULT) => {
                    data.resize(data.len() + size as usize, 0)
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Self { data: data.into(), code: vdso.read_code(process.memory())?.into() })
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.code)
    }
}
