//! System V shared memory. Segments come back under their old ids, which UCX's peers attach by long after
//! the owner has marked them for removal.

use std::collections::btree_map::{BTreeMap, Entry};
use std::mem::offset_of;

use serde::{Deserialize, Serialize};
use snapshot::Zeros;
use sys::ipc::SegmentMaker;
use sys::maps::Map;
use sys::memory::{Address, page_size};

use super::pages;
use crate::blobs::{BlobQueue, Loader, Source, Window};
use crate::error::{During, Error, Result, SAVE_IT_YOURSELF};
use crate::ipc::objects::{Ownership, field};
use crate::remote::Remote;
use crate::stopped::StoppedProcess;

/// In a segment's mode: it goes when the last process detaches.
const REMOVED: u16 = 0o1000;

/// The job's segments, by id.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Segments(BTreeMap<i32, Segment>);

#[derive(Debug, Serialize, Deserialize)]
struct Segment {
    key: i32,
    size: u64,
    mode: u16,
    /// Whether it has been created but never attached, and so is empty.
    unused: bool,
}

/// Gathers the job's segments during a capture. Each that is attached comes with a mapping to read it through.
#[derive(Default)]
pub struct SegmentCollector(BTreeMap<i32, (Segment, Option<Window>)>);

impl SegmentCollector {
    /// Notes the segment behind a mapping, and returns its id.
    pub fn note(&mut self, process: &StoppedProcess, map: &Map, leader: &Remote) -> Result<i32> {
        let id = map.source.inode as i32;
        leader.call(libc::SYS_shmctl, &[id as u64, libc::IPC_STAT as u64, leader.scratch()])?;
        let Status { key, mode, size, .. } = Status::fetch(leader)?;

        let length = map.length();
        if map.offset != 0 || length < size {
            let what = format!("it has split its mapping of System V segment {id}");
            return Err(Error::refused(process, what, SAVE_IT_YOURSELF));
        }
        // A segment of huge pages is mapped to the end of its last one, and comes back as ordinary pages.
        let size = if length == size.next_multiple_of(page_size()) { size } else { length };
        if let Entry::Vacant(entry) = self.0.entry(id) {
            entry.insert((Segment { key, size, mode, unused: false }, Some(pages::window(map, leader)?)));
        }
        Ok(id)
    }

    /// Notes the segments that the job has made but does not have attached. Call it after [`note`](Self::note) has
    /// seen every mapping.
    pub fn note_detached(
        &mut self,
        process: &StoppedProcess,
        leader: &Remote,
        ownership: &Ownership,
    ) -> Result<()> {
        const SHM_STAT: u64 = 13;
        const SHM_INFO: u64 = 14;
        for index in 0..=leader.call(libc::SYS_shmctl, &[0, SHM_INFO, leader.scratch()])? {
            // The slot may be empty, or another user's.
            let Ok(id) = leader.call(libc::SYS_shmctl, &[index, SHM_STAT, leader.scratch()]) else {
                continue;
            };
            let Status { key, mode, size, creator, last_user } = Status::fetch(leader)?;
            match self.0.entry(id as i32) {
                Entry::Vacant(entry) if ownership.includes(creator) => match last_user {
                    None => _ = entry.insert((Segment { key, size, mode, unused: true }, None)),
                    // Otherwise it is likelier to be left over from an earlier process with the same pid.
                    Some(user) if ownership.includes(user) => {
                        let what = format!("the job has detached System V segment {id} without removing it");
                        return Err(Error::refused(process, what, SAVE_IT_YOURSELF));
                    }
                    Some(_) => {}
                },
                _ => {}
            }
        }
        Ok(())
    }

    pub fn finish(self, blobs: &mut BlobQueue) -> Segments {
        let mut segments = Segments::default();
        for (id, (segment, window)) in self.0 {
            if let Some(window) = window {
                let extents = window.data.clone();
                blobs.add(blob_name(id), Source::Windows(vec![window]), extents, Zeros::Omit);
            }
            segments.0.insert(id, segment);
        }
        segments
    }
}

impl Segments {
    /// Creates them, empty, in the calling process's new IPC namespace.
    pub fn create(&self) -> Result<()> {
        let mut maker = SegmentMaker::default();
        self.0.iter().try_for_each(|(&id, segment)| {
            maker
                .create(id, segment.key, segment.size as usize, (segment.mode & 0o777).into())
                .during(format_args!("create System V segment {id}"))
        })
    }

    /// Loads their contents through any process of the namespace.
    pub fn fill(&self, process: &Remote, loader: &mut Loader) -> Result<()> {
        for (&id, _) in self.0.iter().filter(|(_, segment)| !segment.unused) {
            let start = Address(process.call(libc::SYS_shmat, &[id as u64, 0, 0])?);
            loader.fill_memory(&blob_name(id), process.memory(), start)?;
            process.call(libc::SYS_shmdt, &[start.0])?;
        }
        Ok(())
    }

    /// Marks the segments for removal that had been marked. Before everyone has attached, that would destroy them.
    pub fn mark_removed(&self, process: &Remote) -> Result<()> {
        for (&id, _) in self.0.iter().filter(|(_, segment)| segment.mode & REMOVED != 0) {
            process.call(libc::SYS_shmctl, &[id as u64, libc::IPC_RMID as u64, 0])?;
        }
        Ok(())
    }
}

/// Some fields of a `shmid_ds`.
struct Status {
    key: i32,
    mode: u16,
    size: u64,
    creator: i32,
    /// Who last attached or detached it.
    last_user: Option<i32>,
}

impl Status {
    /// Reads the `shmid_ds` that a call has left in the scratch area.
    fn fetch(process: &Remote) -> Result<Self> {
        let status = process.fetch(size_of::<libc::shmid_ds>())?;
        let was_attached = field::<8>(&status, offset_of!(libc::shmid_ds, shm_atime)) != [0; 8];
        Ok(Self {
            key: i32::from_ne_bytes(field(&status, 0)),
            mode: u16::from_ne_bytes(field(&status, offset_of!(libc::ipc_perm, mode))),
            size: u64::from_ne_bytes(field(&status, offset_of!(libc::shmid_ds, shm_segsz))),
            creator: i32::from_ne_bytes(field(&status, offset_of!(libc::shmid_ds, shm_cpid))),
            last_user: was_attached
                .then(|| i32::from_ne_bytes(field(&status, offset_of!(libc::shmid_ds, shm_lpid)))),
        })
    }
}

fn blob_name(id: i32) -> String {
    format!("segment/{id}")
}
