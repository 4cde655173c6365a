//! A process's address space: its mappings, and the pages that only it has.

mod inheritance;
mod mapped_files;
mod mapping;
mod mm_layout;
mod pages;
pub mod sysv;
pub mod vdso;

use std::ops::Range;

use serde::{Deserialize, Serialize};
use snapshot::Zeros;
use sys::maps::Map;
use sys::memory::{Address, Memory};

pub use self::mapped_files::MappedFiles;
use self::mapping::{Mapping, Saved};
use self::mm_layout::MmLayout;
use self::sysv::SegmentCollector;
use self::vdso::{Callers, Detour, SavedVdso, StandIn, Vdso};
use crate::arch::{self, Registers};
use crate::blobs::{BlobQueue, Loader, Source};
use crate::error::{During, Result};
use crate::files::collector::FileCollector;
use crate::remote::Remote;
use crate::stopped::StoppedProcess;

/// The most pages that a snapshot may make a process copy for the sake of speed, in bytes.
const MAX_UNSHARED: u64 = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct AddressSpace {
    mappings: Vec<Mapping>,
    vdso: Vdso,
    #[serde(rename = "landmarks")]
    layout: MmLayout,
}

impl AddressSpace {
    /// `maps` must be from before `leader` got its scratch area. `known_as` names the blobs, which hold the pages.
    pub fn capture(
        process: &StoppedProcess,
        known_as: i32,
        maps: &[Map],
        leader: &Remote,
        parent: Option<(&Self, Memory)>,
        files: &mut FileCollector,
        segments: &mut SegmentCollector,
    ) -> Result<(Self, BlobQueue)> {
        let page_map = pages::PageMap::open(process.pid())?;
        let (mut mappings, mut over_zeros, mut over_files) = (Vec::new(), Vec::new(), Vec::new());
        let mut forked_bytes = 0;
        for map in maps.iter().filter(|map| !vdso::is_kernels(map)) {
            let (mut mapping, saved) = Mapping::capture(process, map, leader, files, segments)?;
            match saved {
                Saved::Nothing => {}
                Saved::Everything => over_zeros.push(map.range.clone()),
                Saved::TouchedPages | Saved::ModifiedPages => {
                    let pages = page_map.sort(&map.range)?;
                    mapping.guards = pages.guards;
                    forked_bytes += pages.forked.iter().map(|extent| extent.end - extent.start).sum::<u64>();
                    if let Some((parent, theirs)) = parent
                        && let Some(part) = parent.part_for(&mapping)
                    {
                        let candidates =
                            inheritance::without(&pages.forked, std::slice::from_ref(&(part.end..u64::MAX)));
                        mapping.inherited = inheritance::alike(&candidates, leader.memory(), theirs)?;
                    }
                    let own = if saved == Saved::TouchedPages { &mut over_zeros } else { &mut over_files };
                    own.extend(inheritance::without(&pages.private, &mapping.inherited));
                }
            }
            mappings.push(mapping);
        }
        let [anonymous, modified] = blob_names(known_as);
        let source = match forked_bytes > MAX_UNSHARED {
            true => Source::Forked(leader.memory()),
            false => Source::Memory(leader.memory()),
        };
        let mut blobs = BlobQueue::default();
        blobs.add(anonymous, source, over_zeros, Zeros::Omit);
        blobs.add(modified, Source::Memory(leader.memory()), over_files, Zeros::Keep);
        Ok((Self { mappings, vdso: Vdso::find(maps)?, layout: MmLayout::capture(leader, files)? }, blobs))
    }

    /// How much of a child's mapping could come from this one's, by a `fork`.
    fn part_for(&self, childs: &Mapping) -> Option<Range<u64>> {
        let index = self.mappings.partition_point(|own| own.range().end <= childs.range().start);
        childs.part_from(self.mappings.get(index)?)
    }

    /// Whether its process must be forked from a parent that has its memory.
    pub fn inherits(&self) -> bool {
        self.mappings.iter().any(|mapping| !mapping.inherited.is_empty())
    }

    pub fn is_in_vdso(&self, instruction: Address) -> bool {
        self.vdso.is_in_code(instruction)
    }

    /// Makes the process fit for this host's CPU. Its `threads` will go on with these registers.
    pub fn adapt_to_cpu(&self, memory: Memory, threads: &[Registers]) -> Result<()> {
        let instructions = Vec::from_iter(threads.iter().map(Registers::instruction));
        let mut code = self.linker().filter(|mapping| mapping.is_code());
        code.try_for_each(|code| arch::widen_trampolines(memory, code.range(), &instructions))
    }

    /// Gives a filled process working clocks. Its vDSO is still `parked`, and `is_same` tells whether that has the code
    /// which the process knows.
    pub fn restore_vdso(
        &self,
        process: &mut Remote,
        threads: &[Registers],
        (parked, is_same): (&Vdso, bool),
        saved: Option<&SavedVdso>,
    ) -> Result<Detour> {
        let writable = Vec::from_iter(self.mappings.iter().filter(|it| it.is_writable()).map(Mapping::range));
        let callers = Callers::find(&self.vdso, process.memory(), threads, &writable)?;
        // A call that is under way would mix what it has read from the old clock data with the new.
        if is_same && parked.has_shape_of(&self.vdso) && (callers.is_empty() || saved.is_none()) {
            parked.move_to(self.vdso.range().start, process).during("move the vDSO")?;
            return Ok(Detour::default());
        }
        let stand_in = match saved {
            Some(saved) => StandIn::from_saved(&self.vdso, saved)?,
            None => {
                let variables = self.linker().filter(|mapping| mapping.is_loaded()).map(Mapping::range);
                StandIn::from_glibc(&self.vdso, process.memory(), variables, &callers)?
            }
        };
        let earlier = self.mappings.iter().filter(|it| it.is_code() && it.is_anonymous()).map(Mapping::range);
        stand_in.install(process, parked, &callers, earlier).during("replace the vDSO")
    }

    /// The mappings of its dynamic linker's file.
    fn linker(&self) -> impl Iterator<Item = &Mapping> {
        let linker = self.mappings.iter().find(|mapping| mapping.range().contains(&self.layout.linker()));
        let file = linker.and_then(Mapping::file);
        self.mappings.iter().filter(move |mapping| file.is_some() && mapping.file() == file)
    }

    pub fn occupied(&self) -> impl Iterator<Item = Range<Address>> {
        self.mappings.iter().map(Mapping::range).chain([self.vdso.range()])
    }

    /// Opens what [`restore`](Self::restore) will map, for the process to inherit.
    pub fn open_files(&self, files: &mut MappedFiles) -> Result<()> {
        self.layout.open_program(files)?;
        self.mappings.iter().try_for_each(|mapping| mapping.open_file(files))
    }

    /// Fills a process that has nothing but its scratch area and a parked vDSO, or else is a copy of `parent`.
    pub fn restore(
        &self,
        known_as: i32,
        process: &Remote,
        parent: Option<&Self>,
        files: &MappedFiles,
        loader: &mut Loader,
    ) -> Result<()> {
        let part_of = |mapping: &Mapping| parent?.part_for(mapping).filter(|_| !mapping.inherited.is_empty());
        if let Some(parent) = parent {
            let all =
                Vec::from_iter(parent.mappings.iter().map(Mapping::range).map(|it| it.start.0..it.end.0));
            for unwanted in
                inheritance::without(&all, &Vec::from_iter(self.mappings.iter().filter_map(part_of)))
            {
                process.call(libc::SYS_munmap, &[unwanted.start, unwanted.end - unwanted.start])?;
            }
        }
        self.layout.restore(process, files).during("set its program, heap and arguments")?;
        for mapping in &self.mappings {
            let part = part_of(mapping);
            part.map_or_else(|| mapping.create(process, files), |part| mapping.create_from(part, process))
                .during(format_args!("map {}", mapping.range().start))?;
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
