//! System V shared memory. Segments come back under their old ids, which UCX's peers attach by long after
//! the owner has marked them for removal.

use std::collections::btree_map::{BTreeMap, Entry};
use std::mem::offset_of;

use procfs::process::MemoryMap;
use serde::{Deserialize, Serialize};
use snapshot::Zeros;

use super::pages;
use crate::address::{Address, page_size};
use crate::bulk::{Bulk, Loader, Source, Window};
use crate::error::{During, Error, Result, SAVE_IT_YOURSELF};
use crate::remote::Remote;
use crate::stop::Stopped;

/// In a segment's mode: it goes when the last process detaches.
const REMOVED: u16 = 0o1000;

/// The segments that the job has attached, by id.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Segments(BTreeMap<i32, Segment>);

#[derive(Debug, Serialize, Deserialize)]
struct Segment {
    key: i32,
    size: u64,
    mode: u16,
    #[serde(skip)]
    seen_through: Option<Window>,
}

impl Segments {
    /// Notes the segment behind a mapping, and returns its id.
    pub fn note(&mut self, process: &Stopped, map: &MemoryMap, leader: &Remote) -> Result<i32> {
        let id = map.inode as i32;
        leader.call(libc::SYS_shmctl, &[id as u64, libc::IPC_STAT as u64, leader.scratch()])?;
        let status = leader.fetch(size_of::<libc::shmid_ds>())?;
        let key = i32::from_ne_bytes(field(&status, 0));
        let mode = u16::from_ne_bytes(field(&status, offset_of!(libc::ipc_perm, mode)));
        let size = u64::from_ne_bytes(field(&status, offset_of!(libc::shmid_ds, shm_segsz)));

        let length = map.address.1 - map.address.0;
        if map.offset != 0 || length < size {
            let what = format!("it has split its mapping of System V segment {id}");
            return Err(Error::refused(process, what, SAVE_IT_YOURSELF));
        }
        // A segment of huge pages is mapped to the end of its last one, and comes back as ordinary pages.
        let size = if length == size.next_multiple_of(page_size()) { size } else { length };
        if let Entry::Vacant(entry) = self.0.entry(id) {
            entry.insert(Segment { key, size, mode, seen_through: Some(pages::window(map, leader)?) });
        }
        Ok(id)
    }

    pub fn add_contents(&mut self, bulk: &mut Bulk) {
        for (&id, segment) in &mut self.0 {
            if let Some(window) = segment.seen_through.take() {
                let extents = window.data.clone();
                bulk.add(blob_name(id), Source::Windows(vec![window]), extents, Zeros::Omit);
            }
        }
    }

    /// Creates them, empty, in the calling process's new IPC namespace.
    pub fn create(&self) -> Result<()> {
        self.0.iter().try_for_each(|(&id, segment)| {
            sys::namespace::create_segment(
                id,
                segment.key,
                segment.size as usize,
                (segment.mode & 0o777).into(),
            )
            .during(format_args!("create System V segment {id}"))
        })
    }

    /// Loads their contents through any process of the namespace.
    pub fn fill(&self, process: &Remote, loader: &mut Loader) -> Result<()> {
        for &id in self.0.keys() {
            let start = Address(process.call(libc::SYS_shmat, &[id as u64, 0, 0])?);
            loader.fill_memory(&blob_name(id), process.memory(), start)?;
            process.call(libc::SYS_shmdt, &[start.0])?;
        }
        Ok(())
    }

    /// Marks for removal those that were. Before everyone has attached, that would destroy them.
    pub fn mark_removed(&self, process: &Remote) -> Result<()> {
        for (&id, _) in self.0.iter().filter(|(_, segment)| segment.mode & REMOVED != 0) {
            process.call(libc::SYS_shmctl, &[id as u64, libc::IPC_RMID as u64, 0])?;
        }
        Ok(())
    }
}

fn field<const N: usize>(structure: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| structure[offset + index])
}

fn blob_name(id: i32) -> String {
    format!("segment/{id}")
}
