//! Finds the pages of a mapping that need saving.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use procfs::Current;
use procfs::process::{MMapPath, MemoryMap, VmFlags};
use rustix::process::Pid;

use crate::address::{Address, page_size};
use crate::bulk::{Window, push_extent};
use crate::remote::{Remote, SCRATCH_LENGTH};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FROM_FILE: u64 = 1 << 61;

/// How many pages are looked up at once.
const BATCH: u64 = 1 << 14;

/// A process's `/proc/PID/pagemap`, which has a word for every page.
pub struct PageMap(File);

impl PageMap {
    pub fn open(pid: Pid) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/pagemap")).map(Self)
    }

    /// Appends the pages in `range` that are neither untouched nor a plain view of a file.
    pub fn add_private(&self, range: Range<Address>, extents: &mut Vec<Range<u64>>) -> io::Result<()> {
        let size = page_size();
        let pages = range.start.0 / size..range.end.0 / size;
        for first in pages.clone().step_by(BATCH as usize) {
            let mut words = vec![[0; 8]; BATCH.min(pages.end - first) as usize];
            self.0.read_exact_at(words.as_flattened_mut(), first * 8)?;
            for (page, word) in (first..).zip(words.into_iter().map(u64::from_ne_bytes)) {
                if word & (PRESENT | SWAPPED) != 0 && word & FROM_FILE == 0 {
                    push_extent(extents, page * size..(page + 1) * size);
                }
            }
        }
        Ok(())
    }
}

/// Looks through a shared mapping at the object behind it. Reading a page of shared memory allocates it, so
/// those that nobody has touched are left out, where they can be told.
pub fn window(map: &MemoryMap, process: &Remote) -> io::Result<Window> {
    let (start, length, size) = (Address(map.address.0), map.address.1 - map.address.0, page_size());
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
fn has_only_resident_pages(map: &MemoryMap) -> bool {
    let is_in_memory = match &map.pathname {
        MMapPath::Vsys(_) => true,
        MMapPath::Path(path) if path.starts_with("/dev/shm") => {
            rustix::fs::statfs("/dev/shm").is_ok_and(|mount| mount.f_type as u64 == libc::TMPFS_MAGIC as u64)
        }
        MMapPath::Path(path) => {
            path.as_os_str() == "/dev/zero (deleted)"
                || path.as_os_str().as_encoded_bytes().starts_with(b"/memfd:")
        }
        _ => false,
    };
    let has_no_swap = || procfs::Meminfo::current().is_ok_and(|memory| memory.swap_total == 0);
    is_in_memory && !map.extension.vm_flags.contains(VmFlags::HT) && has_no_swap()
}
