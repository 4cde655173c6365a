//! A process's address space: its mappings, and the pages that only it has.

mod landmarks;
mod mapping;
mod pages;
pub mod sysv;
pub mod vdso;

use std::ops::Range;

use serde::{Deserialize, Serialize};
use snapshot::Zeros;
use sys::maps::Map;

use self::landmarks::Landmarks;
pub use self::mapping::MappedFiles;
use self::mapping::{Mapping, Saved};
use self::vdso::Vdso;
use crate::address::Address;
use crate::bulk::{Loader, Source};
use crate::capture::Shared;
use crate::error::{During, Result};
use crate::remote::Remote;
use crate::stop::Stopped;

#[derive(Debug, Serialize, Deserialize)]
pub struct AddressSpace {
    mappings: Vec<Mapping>,
    vdso: Vdso,
    landmarks: Landmarks,
}

impl AddressSpace {
    /// `maps` must be from before `leader` got its scratch area. `known_as` names the blobs.
    pub fn capture(
        process: &Stopped,
        known_as: i32,
        maps: &[Map],
        leader: &Remote,
        shared: &mut Shared,
    ) -> Result<Self> {
        let page_map = pages::PageMap::open(process.pid)?;
        let (mut mappings, mut over_zeros, mut over_files) = (Vec::new(), Vec::new(), Vec::new());
        for map in maps.iter().filter(|map| !vdso::is_kernels(map)) {
            let (mut mapping, saved) = Mapping::capture(process, map, leader, shared)?;
            match saved {
                Saved::Nothing => {}
                Saved::Everything => over_zeros.push(map.range.clone()),
                Saved::TouchedPages => page_map.sort(&map.range, &mut over_zeros, &mut mapping.guards)?,
                Saved::ModifiedPages => page_map.sort(&map.range, &mut over_files, &mut mapping.guards)?,
            }
            mappings.push(mapping);
        }
        let [anonymous, modified] = blob_names(known_as);
        shared.bulk.add(anonymous, Source::Memory(leader.memory()), over_zeros, Zeros::Omit);
        shared.bulk.add(modified, Source::Memory(leader.memory()), over_files, Zeros::Keep);
        Ok(Self { mappings, vdso: Vdso::find(maps)?, landmarks: Landmarks::capture(leader, shared)? })
    }

    pub fn occupied(&self) -> impl Iterator<Item = Range<Address>> {
        self.mappings.iter().map(Mapping::range).chain([self.vdso.range()])
    }

    /// Opens what [`restore`](Self::restore) will map, for the process to inherit.
    pub fn open_files(&self, files: &mut MappedFiles) -> Result<()> {
        self.landmarks.open_program(files)?;
        self.mappings.iter().try_for_each(|mapping| mapping.open_file(files))
    }

    /// Fills a process that has nothing but its scratch area, and a vDSO at `parked`.
    pub fn restore(
        &self,
        known_as: i32,
        process: &mut Remote,
        parked: &Vdso,
        files: &MappedFiles,
        loader: &mut Loader,
    ) -> Result<()> {
        parked.move_to(self.vdso.range().start, process).during("move the vDSO")?;
        self.landmarks.restore(process, files).during("set its program, heap and arguments")?;
        for mapping in &self.mappings {
            mapping.create(process, files).during(format_args!("map {}", mapping.range().start))?;
        }
        for name in blob_names(known_as) {
            loader.fill_memory(&name, process.memory(), Address(0))?;
        }
        self.mappings.iter().try_for_each(|mapping| mapping.protect(process))?;

        // MPI libraries let their peers read their memory despite Yama, and that cannot be asked for. On a
        // kernel without Yama the call fails, and is not needed.
        if self.mappings.iter().any(Mapping::is_shared_memory) {
            let _ = process.call(libc::SYS_prctl, &[libc::PR_SET_PTRACER as u64, u64::MAX]);
        }
        Ok(())
    }
}

fn blob_names(pid: i32) -> [String; 2] {
    ["anonymous", "modified"].map(|kind| format!("process/{pid}/{kind}"))
}
