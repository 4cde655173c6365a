//! Copies of windows, which are written after their source has moved on.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, MutexGuard};
use sys::arena::Arena;

use super::window::{Blob, Window};
use super::workers::in_parallel;
use crate::error::Error;

/// More threads than this gain nothing from a host's memory bus.
const MAX_COPIERS: usize = 32;

/// The copies of a part's first windows. Clones are the same copies.
#[derive(Clone, Debug, Default)]
pub struct Staged(Arc<(Vec<Mutex<Arena>>, AtomicU64)>);

impl Staged {
    /// Copies as many of the first `windows` as `arena` has room for, with all CPUs.
    pub(super) fn copy(blobs: &[Blob], windows: &[Window], mut arena: Arena) -> Result<Self, Error> {
        let copies = Vec::from_iter(windows.iter().map_while(|window| arena.take(window.length())));
        drop(arena);
        let bytes = copies.iter().map(|copy| copy.len() as u64).sum();
        let copies = Vec::from_iter(copies.into_iter().map(Mutex::new));
        let copiers = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_COPIERS);
        let tasks = Vec::from_iter(windows.iter().zip(&copies));
        let fill = |(window, copy): &(&Window, &Mutex<Arena>), _: &mut _| {
            blobs[window.blob].read(&window.extents, &mut copy.lock())
        };
        in_parallel(&tasks, copiers, fill, |_, ()| {})?;
        Ok(Self(Arc::new((copies, AtomicU64::new(bytes)))))
    }

    /// How much memory they still hold.
    pub fn bytes(&self) -> u64 {
        self.0.1.load(Ordering::Relaxed)
    }

    /// Frees that memory at once. If it held anything, the part then fails with [`Error::Discarded`].
    pub fn discard(&self) {
        (0..self.count()).for_each(|window| drop(self.take(window)));
    }

    pub(super) fn count(&self) -> usize {
        self.0.0.len()
    }

    /// Empty once it has been taken or discarded.
    pub(super) fn get(&self, window: usize) -> Option<MutexGuard<'_, Arena>> {
        self.0.0.get(window).map(Mutex::lock)
    }

    pub(super) fn take(&self, window: usize) -> Result<Arena, Error> {
        let copy = self.get(window).map(|mut copy| std::mem::take(&mut *copy)).unwrap_or_default();
        self.0.1.fetch_sub(copy.len() as u64, Ordering::Relaxed);
        if copy.is_empty() { Err(Error::Discarded) } else { Ok(copy) }
    }
}
