//! Memory that is faulted in ahead of time, and given back to the system piece by piece.

use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::memory::page_size;

/// How much is faulted in between two questions whether to go on.
const STEP: usize = 32 << 20;

/// Whole pages of anonymous memory. Dropping it unmaps them.
#[derive(Debug)]
pub struct Arena {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: an arena is the only way to its pages, as a `Box<[u8]>` is.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Default for Arena {
    fn default() -> Self {
        Self { start: NonNull::dangling(), length: 0 }
    }
}

impl Arena {
    /// Takes up to `length` bytes, in huge pages where there are any. Before each step, `may_grow` is given the
    /// length that the arena would then have, and that of the step.
    pub fn new(length: usize, mut may_grow: impl FnMut(usize, usize) -> bool) -> io::Result<Self> {
        let length = length.next_multiple_of(page_size() as usize);
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses an address that nothing uses.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), length, access, flags) }?;
        let mut arena = Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::Other)?, length };
        for advice in [Advice::LinuxHugepage, Advice::LinuxDontDump, Advice::LinuxDontFork] {
            // SAFETY: none of these changes the contents. Each is only a hint.
            let _ = unsafe { mm::madvise(start, length, advice) };
        }
        let mut taken = 0;
        while taken < length && may_grow(length.min(taken + STEP), STEP.min(length - taken)) {
            let step = &mut arena[taken..length.min(taken + STEP)];
            step.iter_mut().step_by(page_size() as usize).for_each(|byte| *std::hint::black_box(byte) = 0);
            taken += step.len();
        }
        Ok(arena.take(taken).unwrap_or_default())
    }

    /// Splits off the first pages, enough for `length` bytes, if there are so many.
    pub fn take(&mut self, length: usize) -> Option<Self> {
        let length = length.next_multiple_of(page_size() as usize);
        self.length = self.length.checked_sub(length)?;
        let first = Self { start: self.start, length };
        // SAFETY: that is within the mapping, or at its end.
        self.start = unsafe { self.start.add(length) };
        Some(first)
    }
}

impl Deref for Arena {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: these pages are mapped, start as zeros, and belong to no other arena.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }
}

impl DerefMut for Arena {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.length > 0 {
            // SAFETY: no reference into these pages outlives the arena.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.length) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arena_stops_growing_when_told_and_its_pieces_outlive_it() {
        let mut arena = Arena::new(3 * STEP, |length, _| length <= STEP).unwrap();
        assert_eq!(arena.len(), STEP);
        let mut piece = arena.take(1).unwrap();
        assert!(arena.take(STEP).is_none());
        drop(arena);
        piece.fill(7);
        assert_eq!(piece.iter().map(|&byte| u64::from(byte)).sum::<u64>(), 7 * page_size());
    }
}
