//! This host's part of one snapshot, from before the ranks are frozen until it is durable.
//!
//! The ranks' memory is copied while they are frozen, and a thread writes the copy while they run on. The copy takes at
//! most half of the memory that is free, and is given up if the ranks come to need that.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use proto::request::{BeginPart, Part};
use rustix::time::{ClockId, clock_gettime};
use snapshot::storage::{Directory, Object};
use snapshot::{PartReader, PartSummary, PartWriter, SharedStorage, Staged, key};
use sys::arena::Arena;
use sys::headroom::Headroom;
use sys::status::Status;
use tracing::{debug, info};

use super::session::{Session, out_of_turn};
use crate::reply::ReplyTo;

/// How often the free memory is looked at while a copy holds some.
pub(super) const WATCH_INTERVAL: Duration = Duration::from_millis(20);
/// A copy leaves at least this much free, and as much as it takes. It is given up when half of that is gone.
const MIN_HEADROOM: u64 = 128 << 20;

type Result<T> = std::result::Result<T, freeze::Error>;

pub(super) type WriterThread = JoinHandle<std::result::Result<PartSummary, snapshot::Error>>;

pub(super) struct PendingPart {
    stage: Stage,
    staged: Staged,
    headroom: Headroom,
    storage: SharedStorage,
    /// Its key, if the storage is this host's scratch directory, and the launcher has to fetch it.
    kept_as: Option<String>,
    /// The CPU time that the keeper has spent on it while the ranks ran.
    interference: Duration,
}

enum Stage {
    Filling(Box<PartWriter>),
    Writing(Writing),
    Done,
}

struct Writing {
    thread: WriterThread,
    /// Comes to its end with the thread.
    alive: PipeReader,
    progress: Arc<Mutex<(u64, u64)>>,
    reply_to: ReplyTo,
    cpu_before: Duration,
}

/// A part that is durable, and what to read it from if the launcher has to fetch it.
pub(super) type Finished = (Part, Option<Box<dyn Object>>);

impl PendingPart {
    pub fn begin(session: &mut Session, BeginPart { to, earlier, in_background }: BeginPart) -> Result<Self> {
        let (host, token) = (session.host()?.0, key::token(to.seq, to.token));
        let shared = match session.storage() {
            // An outage is no reason to send the part through the launcher.
            Ok(storage) if session.spec().attempt.object_store.is_some() => {
                storage.open(&token)?.map(|_| storage)
            }
            storage => storage.ok().filter(|storage| storage.has(&token)),
        };
        let (storage, kept_as) = match shared {
            Some(storage) => (storage, None),
            None => {
                let scratch: SharedStorage = Arc::new(Directory::at(&session.scratch()?));
                scratch.put(&key::token(to.seq, 0), &[])?;
                (scratch, Some(key::part(to.seq, host)))
            }
        };
        let mut writer = PartWriter::create(storage.clone(), to.seq, host, to.compression)?;
        // What cannot be opened is written anew.
        let earlier = earlier.and_then(|(seq, summary)| PartReader::open(&*storage, seq, &summary).ok());
        earlier.into_iter().for_each(|earlier| writer.share_with(earlier));

        let (headroom, cpu_before) = (Headroom::find(), cpu_time());
        if in_background {
            *writer.arena() = prefault(&headroom);
        }
        let (stage, interference) = (Stage::Filling(writer.into()), cpu_time() - cpu_before);
        Ok(Self { stage, staged: Staged::default(), headroom, storage, kept_as, interference })
    }

    pub fn writer(&mut self) -> io::Result<&mut PartWriter> {
        if let Stage::Filling(writer) = &mut self.stage { Ok(writer) } else { Err(out_of_turn()) }
    }

    /// Returns the part, unless a thread now writes the rest, and [`Self::poll`] will return it.
    pub fn finish(&mut self, reply_to: ReplyTo) -> Result<Option<Finished>> {
        let Stage::Filling(writer) = std::mem::replace(&mut self.stage, Stage::Done) else {
            return Err(out_of_turn().into());
        };
        self.staged = writer.staged().clone();
        debug!("{} bytes are left to write in the background", self.staged.bytes());
        if self.staged.bytes() == 0 {
            return self.conclude(writer.finish(&mut |_, _| {})?).map(Some);
        }
        let ((alive, held), progress, cpu_before) = (io::pipe()?, Arc::<Mutex<_>>::default(), cpu_time());
        let shown = progress.clone();
        let thread = sys::signal::spawn_with_signals_blocked("rank-writer", move || {
            let _held = held;
            writer.finish(&mut |done, total| *shown.lock() = (done, total))
        })?;
        self.stage = Stage::Writing(Writing { thread, alive, progress, reply_to, cpu_before });
        Ok(None)
    }

    /// Is readable when the thread has ended.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        if let Stage::Writing(writing) = &self.stage { Some(writing.alive.as_fd()) } else { None }
    }

    /// Call this every [`WATCH_INTERVAL`]. Returns what the thread has come to, once, and who waits for that.
    pub fn poll(&mut self, session: &mut Session) -> Option<(ReplyTo, Result<Finished>)> {
        self.watch_memory();
        match std::mem::replace(&mut self.stage, Stage::Done) {
            Stage::Writing(Writing { thread, reply_to, cpu_before, .. }) if thread.is_finished() => {
                let threads = std::thread::available_parallelism().map_or(1, usize::from);
                self.interference += (cpu_time() - cpu_before) / threads.min(self.storage.transfers()) as u32;
                let summary = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                return Some((reply_to, summary.map_err(Into::into).and_then(|it| self.conclude(it))));
            }
            stage => self.stage = stage,
        }
        if let Stage::Writing(Writing { progress, reply_to, .. }) = &self.stage {
            let (done, total) = *progress.lock();
            session.progress(*reply_to)(done, total);
        }
        None
    }

    /// Frees its memory. Returns the thread, if one is at work.
    pub fn abandon(mut self) -> Option<WriterThread> {
        let stage = std::mem::replace(&mut self.stage, Stage::Done);
        if let Stage::Writing(writing) = stage { Some(writing.thread) } else { None }
    }

    fn watch_memory(&mut self) {
        let is_short = |held: u64| held > 0 && self.headroom.bytes() < held.max(MIN_HEADROOM) / 2;
        if let Stage::Filling(writer) = &mut self.stage
            && is_short(writer.arena().len() as u64)
        {
            *writer.arena() = Arena::default();
        } else if is_short(self.staged.bytes()) {
            self.staged.discard();
            info!("memory runs short, so the copy is given up");
        }
    }

    fn conclude(&self, summary: PartSummary) -> Result<Finished> {
        let kept = self.kept_as.as_ref().map(|key| self.storage.open(key)).transpose()?.flatten();
        Ok((Part { summary, is_kept: self.kept_as.is_some(), interference: self.interference }, kept))
    }
}

impl Drop for PendingPart {
    /// A thread that is still writing fails at its next window. A part that is kept lasts as long as it is open.
    fn drop(&mut self) {
        self.staged.discard();
        if let Some((prefix, _)) = self.kept_as.as_ref().and_then(|key| key.split_once('/')) {
            let _ = self.storage.delete(prefix);
        }
    }
}

/// Takes memory for a copy of all that the keeper's descendants have, or as much as can be spared. Other hosts of the
/// job may be doing the same on this machine.
fn prefault(headroom: &Headroom) -> Arena {
    let descendants = sys::family::descendants(rustix::process::getpid());
    let statuses = Vec::from_iter(descendants.into_iter().flat_map(Status::of));
    let used: u64 = statuses.iter().map(Status::unfiled_bytes).sum();
    // What they have had once they may take again, faster than a copy can be given up.
    let claimed: u64 = statuses.iter().map(|it| it.bytes("VmHWM").saturating_sub(it.bytes("VmRSS"))).sum();
    let free = || headroom.bytes().saturating_sub(claimed);
    // They may grow until they are frozen.
    let wanted = (used + used / 32 + (1 << 20)).min(free() / 2);
    let may_grow = |length: usize, step: usize| free() >= (length as u64).max(MIN_HEADROOM) + step as u64;
    Arena::new(wanted as usize, may_grow).unwrap_or_default()
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
