//! Memory that is faulted in ahead of time, and given back to the system piece by piece.

use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU8, Ordering};
use std::thread;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::memory::page_size;

/// How much each thread faults in between two questions whether to go on.
const STEP: usize = 32 << 20;
/// What the first byte of each page of a [`Loan`] is, unless the kernel has taken the page.
const MARK: u8 = 1;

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
    /// Takes up to `length` bytes, in huge pages where there are any, with so many `threads`. Before each step,
    /// `may_grow` is given the length that the arena would then have, and that of the step.
    pub fn new(length: usize, threads: usize, may_grow: impl Fn(usize, usize) -> bool) -> io::Result<Self> {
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
        for step in arena.chunks_mut(STEP * threads) {
            if !may_grow(taken + step.len(), step.len()) {
                break;
            }
            taken += step.len();
            // What no thread can be started for is faulted in when it is used.
            thread::scope(|scope| {
                let mut shares = step.chunks_mut(STEP);
                let own = shares.next();
                shares.for_each(|share| drop(thread::Builder::new().spawn_scoped(scope, || touch(share))));
                own.map(touch);
            });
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

    /// Lets the kernel take the pages whenever memory runs short, as it does before it kills anyone.
    pub fn lend(mut self) -> io::Result<Loan> {
        let first_bytes = self.iter_mut().step_by(page_size() as usize);
        let displaced = first_bytes.map(|byte| std::mem::replace(byte, MARK)).collect();
        // SAFETY: the pages may now turn to zeros at any time, so a loan hands out no reference to them.
        unsafe { mm::madvise(self.start.as_ptr().cast(), self.length, Advice::LinuxFree) }?;
        Ok(Loan { arena: self, displaced })
    }
}

fn touch(pages: &mut [u8]) {
    pages.iter_mut().step_by(page_size() as usize).for_each(|byte| *std::hint::black_box(byte) = 0);
}

/// An arena whose pages the kernel may take.
#[derive(Debug)]
pub struct Loan {
    arena: Arena,
    /// The true first byte of each page.
    displaced: Vec<u8>,
}

impl Loan {
    /// Copies the bytes at `offset`, or zeros where the kernel has taken them. Returns whether the arena has that range.
    pub fn peek(&self, offset: usize, into: &mut [u8]) -> bool {
        let page = page_size() as usize;
        if offset.saturating_add(into.len()) > self.arena.length {
            return false;
        }
        for (at, byte) in (offset..).zip(into) {
            // SAFETY: that is within the mapping.
            let found = unsafe { self.arena.start.add(at).read_volatile() };
            *byte = if at.is_multiple_of(page) { self.displaced[at / page] } else { found };
        }
        true
    }

    /// Ends the loan. Returns the arena as it was, unless the kernel has taken any of it.
    pub fn recall(self) -> Option<Arena> {
        let is_whole = (0..).step_by(page_size() as usize).zip(&self.displaced).all(|(at, &byte)| {
            // SAFETY: that is within the mapping, to which there is no reference.
            let first = unsafe { AtomicU8::from_ptr(self.arena.start.add(at).as_ptr()) };
            // A write takes a page back. It must be one with the read, or the page could go between the two.
            first.swap(byte, Ordering::Relaxed) == MARK
        });
        is_whole.then_some(self.arena)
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
        let mut arena = Arena::new(5 * STEP, 2, |length, _| length <= 3 * STEP).unwrap();
        assert_eq!(arena.len(), 2 * STEP);
        let mut piece = arena.take(1).unwrap();
        assert!(arena.take(2 * STEP).is_none());
        drop(arena);
        piece.fill(7);
        assert_eq!(piece.iter().map(|&byte| u64::from(byte)).sum::<u64>(), 7 * page_size());
    }

    #[test]
    fn a_loan_comes_back_whole_or_not_at_all() {
        let (page, mut seen) = (page_size() as usize, [9; 3]);
        let mut arena = Arena::new(3 * page, 1, |_, _| true).unwrap();
        arena.fill(7);
        let loan = arena.lend().unwrap();
        assert!(loan.peek(page - 1, &mut seen) && seen == [7; 3] && !loan.peek(3 * page - 2, &mut seen));
        let arena = loan.recall().unwrap();
        assert!(arena.iter().all(|&byte| byte == 7));

        let loan = arena.lend().unwrap();
        // SAFETY: this is what the kernel may do to any page of a loan.
        unsafe { mm::madvise(loan.arena.start.add(page).as_ptr().cast(), page, Advice::LinuxDontNeed) }
            .unwrap();
        assert!(loan.recall().is_none());
    }
}
