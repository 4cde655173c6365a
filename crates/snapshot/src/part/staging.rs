//! Copies of windows, which are written after their source has moved on.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use sys::arena::{Arena, Loan};

use super::window::{Blob, Window};
use super::workers::in_parallel;
use crate::error::Error;

/// The copies of a part's first windows. Clones are the same copies.
#[derive(Clone, Debug, Default)]
pub struct Staged(Arc<[Mutex<Slot>]>);

#[derive(Debug, Default)]
enum Slot {
    Held(Arena),
    Lent(Loan),
    #[default]
    Gone,
}

impl Staged {
    /// Copies as many of the first `windows` as `arena` has room for, with all CPUs.
    pub(super) fn copy(blobs: &[Blob], windows: &[Window], mut arena: Arena) -> Result<Self, Error> {
        let tasks =
            windows.iter().map_while(|window| Some((window, Mutex::new(arena.take(window.length())?))));
        let tasks = Vec::from_iter(tasks);
        drop(arena);
        let fill = |(window, copy): &(&Window, Mutex<Arena>), _: &mut _| {
            blobs[window.blob].read(&window.extents, &mut copy.lock())
        };
        in_parallel(&tasks, sys::cpus::all(), fill, |_, ()| {})?;
        Ok(Self(tasks.into_iter().map(|(_, copy)| Mutex::new(Slot::Held(copy.into_inner()))).collect()))
    }

    /// Lets the kernel take their memory when it runs short. If it does, the part fails with [`Error::Discarded`].
    pub fn lend(&self) {
        for mut copy in self.0.iter().map(Mutex::lock) {
            *copy = match std::mem::take(&mut *copy) {
                Slot::Held(arena) => arena.lend().map_or(Slot::Gone, Slot::Lent),
                other => other,
            };
        }
    }

    /// Frees their memory at once, with the same effect.
    pub fn discard(&self) {
        self.0.iter().for_each(|copy| *copy.lock() = Slot::Gone);
    }

    /// How many windows were copied.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Gives some `bytes` of a window, which may be wrong if it is lent. Returns whether it could.
    pub(super) fn peek(&self, window: usize, bytes: Range<usize>, into: &mut [u8]) -> bool {
        match &*self.0[window].lock() {
            Slot::Held(arena) => arena.get(bytes).map(|bytes| into.copy_from_slice(bytes)).is_some(),
            Slot::Lent(loan) => loan.peek(bytes.start, into),
            Slot::Gone => false,
        }
    }

    pub(super) fn take(&self, window: usize) -> Result<Arena, Error> {
        let copy = std::mem::take(&mut *self.0[window].lock());
        match copy {
            Slot::Held(arena) => Ok(arena),
            Slot::Lent(loan) => loan.recall().ok_or(Error::Discarded),
            Slot::Gone => Err(Error::Discarded),
        }
    }
}
