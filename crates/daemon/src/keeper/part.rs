//! This host's part of one snapshot, from before the ranks are frozen until it is durable.
//!
//! The ranks' memory is copied while they are frozen, and a thread writes the copy while they run on. The copy takes at
//! most half of the memory that is free. Where the ranks could take the rest faster than the keeper can see, the copy is
//! only lent to the keeper: the kernel takes it back before it kills anyone.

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
use sys::headroom::{Headroom, burst};
use sys::status::Status;
use tracing::debug;

use super::session::{Session, out_of_turn};
use crate::reply::ReplyTo;

/// How often the free memory is looked at while a copy holds some.
pub(super) const WATCH_INTERVAL: Duration = Duration::from_millis(20);
/// A copy leaves at least this much free, and as much as it takes.
const MIN_HEADROOM: u64 = 128 << 20;
/// Of the threads that write, so that they leave the ranks' CPUs for idle ones, and take a tenth where there are none.
const WRITERS_NICENESS: i32 = 10;

type Result<T> = std::result::Result<T, freeze::Error>;

pub(super) type WriterThread = JoinHandle<std::result::Result<PartSummary, snapshot::Error>>;

pub(super) struct PendingPart {
    stage: Stage,
    staged: Staged,
    headroom: Headroom,
    /// Whether the memory for the copy is to be taken once the ranks are frozen.
    lacks_arena: bool,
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
        if session.spec().takes_images() {
            freeze::hash_ahead(&sys::family::descendants(rustix::process::getpid()));
        }
        let wanted = if in_background { copy_size(&headroom) } else { 0 };
        let (is_roomy, threads) = (headroom.bytes() >= wanted + burst(), sys::cpus::for_short_work());
        if is_roomy {
            *writer.arena() = prefault(wanted, threads, &headroom, burst());
        }
        let lacks_arena = (writer.arena().len() as u64) < wanted;
        let (stage, interference) =
            (Stage::Filling(writer.into()), (cpu_time() - cpu_before) / threads as u32);
        Ok(Self { stage, staged: Staged::default(), headroom, lacks_arena, storage, kept_as, interference })
    }

    /// Lets `put` add to the part, while the ranks stand still.
    pub fn fill<T>(&mut self, put: impl FnOnce(&mut PartWriter) -> Result<T>) -> Result<T> {
        let Stage::Filling(writer) = &mut self.stage else { return Err(out_of_turn().into()) };
        if std::mem::take(&mut self.lacks_arena) {
            *writer.arena() = Arena::default();
            *writer.arena() =
                prefault(copy_size(&self.headroom), sys::cpus::all(), &self.headroom, MIN_HEADROOM);
        }
        let outcome = put(writer);
        self.staged = writer.staged().clone();
        self.watch_memory();
        outcome
    }

    /// Returns the part, unless a thread now writes the rest, and [`Self::poll`] will return it.
    pub fn finish(&mut self, reply_to: ReplyTo) -> Result<Option<Finished>> {
        let Stage::Filling(writer) = std::mem::replace(&mut self.stage, Stage::Done) else {
            return Err(out_of_turn().into());
        };
        debug!("{} windows are left to write in the background", self.staged.count());
        if self.staged.count() == 0 {
            return self.conclude(writer.finish(&mut |_, _| {})?).map(Some);
        }
        let ((alive, held), progress, cpu_before) = (io::pipe()?, Arc::<Mutex<_>>::default(), cpu_time());
        let shown = progress.clone();
        let thread = sys::signal::spawn_with_signals_blocked("rank-writer", move || {
            let _held = held;
            let _ = rustix::process::nice(WRITERS_NICENESS);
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
                let threads = sys::cpus::all().min(self.storage.transfers());
                self.interference += (cpu_time() - cpu_before) / threads as u32;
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
        if self.headroom.bytes() >= burst() {
            return;
        }
        self.staged.lend();
        if let Stage::Filling(writer) = &mut self.stage {
            self.lacks_arena |= !std::mem::take(writer.arena()).is_empty();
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

/// Room for all that the keeper's descendants have, or as much as can be spared.
fn copy_size(headroom: &Headroom) -> u64 {
    let descendants = sys::family::descendants(rustix::process::getpid());
    let statuses = Vec::from_iter(descendants.into_iter().flat_map(Status::of));
    let used: u64 = statuses.iter().map(Status::unfiled_bytes).sum();
    // What they have had once they are likely to take again, and the snapshot would have to be repeated.
    let claimed: u64 = statuses.iter().map(|it| it.bytes("VmHWM").saturating_sub(it.bytes("VmRSS"))).sum();
    // They may grow until they are frozen.
    (used + used / 32 + (1 << 20)).min(headroom.bytes().saturating_sub(claimed) / 2)
}

/// Takes `wanted` bytes, but leaves as many free, and the `reserve`. Other jobs may be doing the same on this machine.
fn prefault(wanted: u64, threads: usize, headroom: &Headroom, reserve: u64) -> Arena {
    let may_grow =
        |length: usize, step: usize| headroom.bytes() >= (length as u64).max(reserve) + step as u64;
    Arena::new(wanted as usize, threads, may_grow).unwrap_or_default()
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
