//! Finds the pages of a private mapping that exist nowhere else.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::process::Pid;

use crate::address::{Address, page_size};
use crate::bulk::push_extent;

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
