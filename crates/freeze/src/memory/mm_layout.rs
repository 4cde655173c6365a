//! The bounds that the kernel's `mm_struct` keeps: of program, heap, stack, arguments and environment.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use snapshot::path::{As, Raw};
use sys::memory::Address;

use super::mapped_files::MappedFiles;
use crate::error::Result;
use crate::files::Identity;
use crate::files::collector::FileCollector;
use crate::files::kept::{Use, can_open};
use crate::remote::Remote;

#[derive(Debug, Serialize, Deserialize)]
pub struct MmLayout {
    /// In the order of the kernel's `prctl_mm_map`.
    addresses: [Address; 11],
    auxiliary_vector: ByteBuf,
    /// What `/proc/self/exe` points to, unless that file will be gone.
    #[serde(with = "As::<Option<Raw>>")]
    program: Option<PathBuf>,
}

impl MmLayout {
    pub fn capture(process: &Remote, files: &mut FileCollector) -> Result<Self> {
        let pid = process.pid();
        let stat = procfs::process::Process::new(pid.as_raw_pid())?.stat()?;
        let addresses = [
            Some(stat.startcode),
            Some(stat.endcode),
            stat.start_data,
            stat.end_data,
            stat.start_brk,
            Some(process.call(libc::SYS_brk, &[0])?),
            Some(stat.startstack),
            stat.arg_start,
            stat.arg_end,
            stat.env_start,
            stat.env_end,
        ];
        let lasts = |path: &PathBuf| {
            fs::metadata(path).is_ok_and(|found| {
                can_open(path, &found, false) && !files.stored().is_transient(Identity::from(&found), path)
            })
        };
        let program = Some(fs::read_link(format!("/proc/{pid}/exe"))?).filter(lasts);
        if let Some(program) = &program {
            files.keep(pid, program, Use::Mapped)?;
        }
        Ok(Self {
            addresses: addresses.map(|address| Address(address.unwrap_or(0))),
            auxiliary_vector: fs::read(format!("/proc/{pid}/auxv"))?.into(),
            program,
        })
    }

    /// An address in the file of its dynamic linker, which may be the program itself.
    pub fn linker(&self) -> Address {
        let words =
            Vec::from_iter(self.auxiliary_vector.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        let base = words.as_chunks().0.iter().find(|&&[key, value]| key == libc::AT_BASE && value != 0);
        base.map_or(self.addresses[0], |&[_, value]| Address(value))
    }

    pub fn open_program(&self, files: &mut MappedFiles) -> Result<()> {
        self.program.as_ref().map_or(Ok(()), |program| files.open(program, false))
    }

    /// Must come before any mapping: the kernel will not change the program while the old one is mapped, and
    /// the two may be the same file.
    pub fn restore(&self, process: &Remote, files: &MappedFiles) -> Result<()> {
        let program = self.program.as_ref().map_or(Ok(u64::MAX), |program| files.number(program, false))?;
        let mut map: Vec<u8> = self.addresses.iter().flat_map(|address| address.0.to_ne_bytes()).collect();
        map.extend(process.stage_at(128, &self.auxiliary_vector)?.to_ne_bytes());
        map.extend((self.auxiliary_vector.len() as u32).to_ne_bytes());
        map.extend((program as u32).to_ne_bytes());
        let (set, whole) = (libc::PR_SET_MM as u64, libc::PR_SET_MM_MAP as u64);
        process.call(libc::SYS_prctl, &[set, whole, process.stage_at(0, &map)?, map.len() as u64])?;
        Ok(())
    }
}
