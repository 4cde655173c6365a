//! One host's recorder: lets one change at a time be noted, and gets the notes into the log before it goes ahead.

mod authorship;
mod changes;
mod contents;
mod local_names;
mod names;
mod places;

use std::collections::BTreeMap;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::fs::inotify;

use crate::error::{At, Error, Result};
use crate::{Batch, Journal};

pub use self::changes::{Changes, Target};
pub use self::contents::{Open, Write};
pub use self::local_names::LocalNames;
pub use self::names::Rename;
pub(crate) use self::places::{SHARED_MEMORY, take_within};

/// The way to the log, which may be on another host.
pub trait Sink: Send + Sync {
    /// Returns once the changes that `batch` covers may go ahead, and with false if the interval has been abandoned.
    fn append(&self, batch: &Batch) -> bool;
    /// Returns once this host's losing power would lose no entry.
    fn sync(&self);
    /// Gives an interval up, since a change in it goes unrecorded.
    fn abandon(&self, interval: u64, why: String);
}

/// What a recorder needs to know of an interval.
#[derive(Clone, Debug)]
pub struct Interval {
    /// Its number.
    pub number: u64,
    /// The journal, if this host sees it. Files are then kept there without passing through the log.
    pub journal: Option<Journal>,
    /// This host.
    pub host: u32,
    /// Whether the job has no other.
    pub is_alone: bool,
    /// Files and directories whose changes are not recorded, by their real paths.
    pub exempt: Vec<PathBuf>,
}

/// Records nothing outside an interval.
pub struct Recorder {
    sink: Arc<dyn Sink>,
    changes: Mutex<Option<Changes>>,
    /// Tells when files that were open for writing are closed. Without it, fewer changes are known to be others'.
    closings: Option<Arc<OwnedFd>>,
    /// Why no interval can be recorded, if that is so.
    blindness: OnceLock<String>,
    /// A directory on each file system that was changed in an interval which has ended.
    unsynced: Mutex<BTreeMap<PathBuf, File>>,
    /// The names that the job has made in shared memory, and among temporary files, in any interval.
    local_names: Mutex<[LocalNames; 2]>,
}

impl Recorder {
    /// Its entries go to `sink`. It also remembers the `temporary` names.
    pub fn new(sink: Arc<dyn Sink>, temporary: LocalNames) -> Self {
        let closings = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK);
        let (changes, blindness, unsynced) = Default::default();
        let local_names =
            Mutex::new([LocalNames::new(vec![places::SHARED_MEMORY.into()], Vec::new()), temporary]);
        Self { sink, changes, closings: closings.ok().map(Arc::new), blindness, unsynced, local_names }
    }

    /// Ends the present interval, and begins `next`. The job must be stopped, or gone.
    pub fn turn(&self, next: Option<Interval>) {
        let mut current = self.changes.lock();
        current.iter_mut().for_each(Changes::finish);
        self.retire(current.take());
        *current = next.map(|next| Changes::new(next, self.sink.clone(), self.closings.clone()));
        drop(current);
        self.blindness.get().into_iter().for_each(|why| self.abandon(why.clone()));
    }

    /// Has `note` describe a change, which may go ahead once this returns. Gives `None` if nothing is recorded.
    pub fn record<T>(&self, note: impl FnOnce(&mut Changes) -> Result<T>) -> Option<T> {
        let mut current = self.changes.lock();
        let changes = current.as_mut()?;
        changes.limit();
        let noted = note(changes).and_then(|value| changes.flush().map(|()| value));
        for name in changes.new_names.drain(..) {
            self.local_names.lock().iter_mut().for_each(|names| names.offer(&name));
        }
        match noted {
            Ok(value) => return Some(value),
            Err(Error::Incomplete { .. }) => {}
            Err(error) => self.sink.abandon(changes.interval.number, error.to_string()),
        }
        self.retire(current.take());
        None
    }

    /// Gives the interval up, since the job does something that cannot be recorded.
    pub fn abandon(&self, why: String) {
        let mut current = self.changes.lock();
        current.iter().for_each(|changes| self.sink.abandon(changes.interval.number, why.clone()));
        self.retire(current.take());
    }

    /// Gives this interval up, and all later ones.
    pub fn abandon_for_good(&self, why: String) {
        self.abandon(self.blindness.get_or_init(|| why).clone());
    }

    fn retire(&self, ended: Option<Changes>) {
        let roots = ended.into_iter().flat_map(|ended| ended.places.into_roots());
        self.unsynced.lock().extend(roots);
    }

    /// What the job has made in `/dev/shm` and among temporary files. The job must be stopped.
    pub fn local_names(&self) -> Vec<PathBuf> {
        self.local_names.lock().iter().flat_map(LocalNames::list).collect()
    }

    /// Call this before the job makes its own changes durable.
    pub fn sync_entries(&self) {
        self.sink.sync();
    }

    /// Makes what the job did in the intervals that have ended durable.
    pub fn sync_files(&self) -> Result<()> {
        let mut unsynced = self.unsynced.lock();
        while let Some((root, directory)) = unsynced.last_key_value() {
            rustix::fs::syncfs(directory).at("sync the file system at", root)?;
            unsynced.pop_last();
        }
        Ok(())
    }

    /// Is readable when [`Self::note_closings`] has work.
    pub fn closings(&self) -> Option<BorrowedFd<'_>> {
        self.closings.as_deref().map(AsFd::as_fd)
    }

    /// Notes how the files look that have been closed. The sooner, the more changes are known to be others'.
    pub fn note_closings(&self) {
        let Some(closings) = &self.closings else { return };
        // The lock is given up between reads, since the job's next call waits for it.
        while match self.changes.lock().as_mut() {
            Some(changes) => changes.note_some_closings(),
            None => inotify::Reader::new(closings, &mut [MaybeUninit::uninit(); 4096]).next().is_ok(),
        } {}
    }
}
