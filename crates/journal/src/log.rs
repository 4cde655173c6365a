//! Appends to an interval's log, and decides when that is made durable.
//!
//! An entry should be on disk before its change is. A sync for each would slow a burst of changes a hundredfold, so one
//! is waited for only while syncs take a small share of the time, or if the change leaves this host's memory at once.
//! The others follow within [`SYNC_DELAY`], long before the kernel writes the changes out.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::directory::LOG;
use crate::error::{At, Error, Result};
use crate::{Batch, Journal};

const SYNC_DELAY: Duration = Duration::from_millis(50);
/// Syncs that could be put off may take one part in so many of the time.
const SYNC_SHARE: u32 = 200;
/// How much of that share can be saved up.
const MAX_CREDIT: Duration = Duration::from_millis(10);

/// The writing end of one interval's log. One process has it.
pub struct Log {
    journal: Journal,
    path: PathBuf,
    file: File,
    appending: Mutex<()>,
    /// How many batches have been appended.
    appended: AtomicU64,
    /// How many of them are durable.
    synced: Mutex<u64>,
    /// When the syncs that were waited for will have been paid off.
    repaid: Mutex<Instant>,
    is_sync_due: AtomicBool,
    is_abandoned: AtomicBool,
}

impl Log {
    /// Opens a log that [`Journal::begin`] has made.
    pub fn open(journal: &Journal, interval: u64) -> Result<Arc<Self>> {
        let path = journal.path_of(interval).join(LOG);
        let file = File::options().append(true).open(&path).at("open", &path)?;
        // For `Journal::await_writer`, which does without where there are no locks.
        let _ = file.try_lock();
        Ok(Arc::new(Self {
            journal: journal.clone(),
            path,
            file,
            appending: Mutex::new(()),
            appended: AtomicU64::new(0),
            synced: Mutex::new(0),
            repaid: Mutex::new(Instant::now()),
            is_sync_due: AtomicBool::new(false),
            is_abandoned: AtomicBool::new(false),
        }))
    }

    /// Returns once the changes that `batches` cover may go ahead.
    pub fn append(self: &Arc<Self>, batches: &[&Batch]) -> Result<()> {
        let turn = self.appending.lock();
        if self.is_abandoned.load(Ordering::Relaxed) {
            return Err(Error::Incomplete { path: self.path.clone(), why: "incomplete" });
        }
        batches.iter().try_for_each(|batch| (&self.file).write_all(&batch.frames)).at("write", &self.path)?;
        if self.appended.fetch_add(1, Ordering::SeqCst) == 0 {
            self.journal.note_changes()?;
        }
        drop(turn);

        let now = Instant::now();
        if batches.iter().any(|batch| batch.is_urgent) {
            self.sync()
        } else if *self.repaid.lock() <= now + MAX_CREDIT * SYNC_SHARE {
            self.sync()?;
            let mut repaid = self.repaid.lock();
            *repaid = now.max(*repaid) + now.elapsed() * SYNC_SHARE;
            Ok(())
        } else {
            self.sync_soon()
        }
    }

    /// Makes all that has been appended durable. Callers that wait at the same time share one sync.
    pub fn sync(&self) -> Result<()> {
        let wanted = self.appended.load(Ordering::SeqCst);
        let mut synced = self.synced.lock();
        if *synced < wanted {
            let appended = self.appended.load(Ordering::SeqCst);
            self.file.sync_data().at("write", &self.path)?;
            *synced = appended;
        }
        Ok(())
    }

    fn sync_soon(self: &Arc<Self>) -> Result<()> {
        if self.is_sync_due.swap(true, Ordering::SeqCst) {
            return Ok(());
        }
        let log = self.clone();
        let sync = move || {
            std::thread::sleep(SYNC_DELAY);
            log.is_sync_due.store(false, Ordering::SeqCst);
            // The kernel reports a failed write only once.
            if log.sync().is_err() {
                log.abandon();
            }
        };
        sys::signal::spawn_with_signals_blocked("journal-sync", sync)
            .map(drop)
            .at("start a thread for", &self.path)
    }

    /// Marks the interval as one that cannot be undone, by emptying its log: that works on a full disk too.
    pub fn abandon(&self) {
        let _turn = self.appending.lock();
        self.is_abandoned.store(true, Ordering::Relaxed);
        let _ = self.journal.note_changes();
        if self.file.set_len(0).and_then(|()| self.file.sync_all()).is_err() {
            let _ = std::fs::remove_file(&self.path);
        }
        // Nothing up to here is of use any more, and the next snapshot may need the room.
        let kept = std::fs::read_dir(self.path.with_file_name("")).into_iter().flatten().flatten();
        kept.filter(|file| file.file_name() != LOG).for_each(|file| drop(std::fs::remove_file(file.path())));
        let _ = self.journal.prune(0);
    }
}
