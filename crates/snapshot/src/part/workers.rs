//! Moves chunks at the disk's speed, several at a time.
//!
//! Each worker takes a chunk through all its stages. While one waits for the disk the others copy and
//! checksum, which overlaps the stages without any queue between them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, mpsc};
use std::thread;

use sys::headroom::Headroom;

use super::{BLOCK, MAX_CHUNK};
use crate::error::Error;

/// What each worker has.
#[derive(Default)]
pub(crate) struct Buffers {
    pub window: Buffer,
    /// For a chunk as it is stored, and as it is unpacked.
    pub chunk: [Buffer; 2],
}

/// Room for one chunk, aligned for direct I/O. Pages that are never touched cost nothing.
#[derive(Default)]
pub(crate) struct Buffer(Vec<u8>);

impl Buffer {
    pub fn aligned(&mut self) -> &mut [u8] {
        if self.0.is_empty() {
            self.0 = vec![0; lz4_flex::block::get_maximum_output_size(MAX_CHUNK) + 2 * BLOCK];
        }
        let skip = self.0.as_ptr().addr().wrapping_neg() % BLOCK;
        &mut self.0[skip..]
    }
}

/// The most that a worker holds: its buffers, and a piece of an upload.
const WORKER_BYTES: u64 = 32 << 20;

/// As many of the `wanted` workers as fit in half of the memory that is free once `coming` more bytes are taken.
pub(crate) fn affordable(wanted: usize, coming: u64) -> usize {
    static LIMITS: LazyLock<Headroom> = LazyLock::new(Headroom::find);
    let room = LIMITS.bytes().saturating_sub(coming) / 2;
    wanted.min((room / WORKER_BYTES) as usize).max(1)
}

/// Runs `work` on every task, and `done` on this thread as each finishes. The first error stops the rest.
/// No thread outlives the call.
pub(crate) fn in_parallel<T: Sync, R: Send>(
    tasks: &[T],
    workers: usize,
    work: impl Fn(&T, &mut Buffers) -> Result<R, Error> + Sync,
    mut done: impl FnMut(&T, R),
) -> Result<(), Error> {
    let (next, workers) = (AtomicUsize::new(0), if tasks.len() > 1 { workers } else { 0 });
    let (sender, results) = mpsc::sync_channel(workers);
    thread::scope(|scope| {
        for _ in 0..workers.min(tasks.len()) {
            let (sender, next, work) = (sender.clone(), &next, &work);
            let worker = move || {
                let mut buffers = Buffers::default();
                while let Some(task) = tasks.get(next.fetch_add(1, Ordering::Relaxed)) {
                    if sender.send((task, work(task, &mut buffers))).is_err() {
                        break;
                    }
                }
            };
            if thread::Builder::new().spawn_scoped(scope, worker).is_err() {
                break;
            }
        }
        drop(sender);
        results.into_iter().try_for_each(|(task, result)| result.map(|result| done(task, result)))?;

        // One task is not worth a thread, and a limit on processes may have let none start.
        let left = tasks.get(next.load(Ordering::Relaxed)..).unwrap_or_default();
        left.iter().try_for_each(|task| work(task, &mut Buffers::default()).map(|result| done(task, result)))
    })
}
