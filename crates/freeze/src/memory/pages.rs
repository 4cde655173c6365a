//! Finds the pages of a mapping that need saving.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use procfs::Current;
use rustix::process::Pid;
use sys::maps::Map;
use sys::memory::{Address, page_size};

use crate::blobs::{Window, push_extent};
use crate::remote::{Remote, SCRATCH_LENGTH};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FROM_FILE: u64 = 1 << 61;
/// No other process maps it.
const EXCLUSIVE: u64 = 1 << 56;
/// Shown since Linux 6.15, together with `SWAPPED`.
const GUARD: u64 = 1 << 58;

/// How many pages are looked up at once.
const BATCH: u64 = 1 << 14;

/// A process's `/proc/PID/pagemap`, which has a word for every page.
pub struct PageMap(File);

/// The pages of a mapping that are neither untouched nor a plain view of a file.
#[derive(Default)]
pub struct Pages {
    pub private: Vec<Range<u64>>,
    /// The private pages that another process may have too, since a `fork`.
    pub forked: Vec<Range<u64>>,
    /// The pages that fault on any access.
    pub guards: Vec<Range<u64>>,
}

impl PageMap {
    pub fn open(pid: Pid) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/pagemap")).map(Self)
    }

    pub fn sort(&self, range: &Range<u64>) -> io::Result<Pages> {
        let (size, mut pages, mut batches) = (page_size(), Pages::default(), Vec::<Range<u64>>::new());
        // A reservation may span terabytes. Older kernels give no way to pass over its holes.
        for populated in sys::memory::populated(self.0.as_fd(), range).unwrap_or_else(|_| vec![range.clone()])
        {
            match batches.last_mut().filter(|last| populated.end - last.start <= BATCH * size) {
                Some(last) => last.end = populated.end,
                None => batches.push(populated),
            }
        }
        for batch in batches {
            for start in batch.clone().step_by((BATCH * size) as usize) {
                let mut words = vec![[0; 8]; BATCH.min((batch.end - start) / size) as usize];
                self.0.read_exact_at(words.as_flattened_mut(), start / size * 8)?;
                for (page, word) in (start..).step_by(size as usize).zip(words) {
                    pages.add(page..page + size, u64::from_ne_bytes(word));
                }
            }
        }
        Ok(pages)
    }
}

impl Pages {
    fn add(&mut self, page: Range<u64>, word: u64) {
        if word & GUARD != 0 {
            push_extent(&mut self.guards, page);
        } else if word & (PRESENT | SWAPPED) != 0 && word & FROM_FILE == 0 {
            if word & EXCLUSIVE == 0 {
                push_extent(&mut self.forked, page.clone());
            }
            push_extent(&mut self.private, page);
        }
    }
}

/// Looks through a shared mapping at the object behind it. Reading a page of shared memory allocates it, so
/// those that nobody has touched are left out, where they can be told.
pub fn window(map: &Map, process: &Remote) -> io::Result<Window> {
    let (start, length, size) = (Address(map.range.start), map.length(), page_size());
    let range = map.offset..map.offset + length;
    let mut data = Vec::new();
    if has_only_resident_pages(map) {
        // One byte of the scratch area for each page.
        for first in (0..length).step_by((SCRATCH_LENGTH * size) as usize) {
            let pages = SCRATCH_LENGTH.min((length - first) / size);
            process.call(libc::SYS_mincore, &[start.0 + first, pages * size, process.scratch()])?;
            for (offset, state) in
                (range.start + first..).step_by(size as usize).zip(process.fetch(pages as usize)?)
            {
                if state & 1 != 0 {
                    push_extent(&mut data, offset..offset + size);
                }
            }
        }
    } else {
        data.push(range.clone());
    }
    Ok(Window { range, data, memory: process.memory(), start })
}

/// Whether a page that is not in memory is a hole, rather than on a disk, in swap, or a huge page that only
/// other processes have touched.
fn has_only_resident_pages(map: &Map) -> bool {
    let is_in_memory = if map.source.name.starts_with("/dev/shm") {
        rustix::fs::statfs("/dev/shm").is_ok_and(|mount| mount.f_type as u64 == libc::TMPFS_MAGIC as u64)
    } else {
        map.is_segment() || map.name() == b"/dev/zero (deleted)" || map.name().starts_with(b"/memfd:")
    };
    let has_no_swap = || procfs::Meminfo::current().is_ok_and(|memory| memory.swap_total == 0);
    is_in_memory && !map.has_flag("ht") && has_no_swap()
}
