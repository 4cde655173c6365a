//! Finds the shared mappings through which a process can change files. Stores themselves cannot be seen.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use journal::{Changes, Target};
use rustix::process::Pid;
use sys::descriptor::Descriptor;
use sys::maps::{self, Map};

use crate::caller::Caller;

/// Whether the job has ever made a shared mapping that is not writable but could become so. Few do, and allocators
/// call `mprotect` too often for each call to read the list of mappings.
static MAY_BECOME_WRITABLE: AtomicBool = AtomicBool::new(false);

/// `length` bytes of a file are mapped, shared, from `offset` on.
pub fn map(caller: &Caller, file: Descriptor, offset: u64, length: u64, protection: i32) -> Option<()> {
    if protection & libc::PROT_WRITE == 0 {
        file.describe().ok().filter(|description| description.is_writable())?;
        MAY_BECOME_WRITABLE.store(true, Ordering::Relaxed);
        return None;
    }
    caller.recorder().record(|changes| changes.map(Target::Descriptor(file), pages(offset, length), false))
}

/// The caller's memory from `start` on is made writable.
pub fn make_writable(caller: &Caller, start: u64, length: u64) -> Option<()> {
    if !MAY_BECOME_WRITABLE.load(Ordering::Relaxed) {
        return None;
    }
    let asked = pages(start, length);
    for map in of_files(caller.thread()).filter(|map| map.protection & libc::PROT_WRITE == 0) {
        let (start, end) = (asked.start.max(map.range.start), asked.end.min(map.range.end));
        if start < end {
            let range = pages(map.offset + (start - map.range.start), end - start);
            caller.recorder().record(|changes| changes.map(Target::Name(&map.source.name), range, false));
        }
    }
    None
}

/// Notes what a stopped process has had mapped since before the interval.
pub fn inherit(changes: &mut Changes, process: Pid) -> Result<(), journal::Error> {
    of_files(process).filter(|map| map.protection & libc::PROT_WRITE != 0).try_for_each(|map| {
        changes.map(Target::Name(&map.source.name), pages(map.offset, map.length()), true)
    })
}

/// A process that has died has none.
fn of_files(thread: Pid) -> impl Iterator<Item = Map> {
    maps::list(thread).into_iter().flatten().filter(|map| map.is_shared && map.source.name.is_absolute())
}

fn pages(start: u64, length: u64) -> Range<u64> {
    let length = length.checked_next_multiple_of(sys::memory::page_size()).unwrap_or(0);
    start..start.saturating_add(length)
}
