//! Counts the heap, so that what a simulated daemon allocates can be put down to it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// The bytes in use, and the most that have been since a measurement began.
    static USE: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

/// The system's allocator, with that count.
pub struct Counting;

fn count(change: isize) {
    let (now, peak) = USE.get();
    USE.set((now + change, peak.max(now + change)));
}

// SAFETY: every call goes to `System` unchanged, and the count needs no allocation and has no destructor.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: likewise, and `pointer` came from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// What `work` gives, by how much it grew the heap, and by how much at most on the way.
pub(super) fn measure<T>(work: impl FnOnce() -> T) -> (T, isize, isize) {
    let (before, _) = USE.get();
    USE.set((before, before));
    let outcome = work();
    let (now, peak) = USE.get();
    (outcome, now - before, peak - before)
}
