//! Which slots are taken. Each is a byte of one empty file, locked by the step that has it.
//!
//! So no process keeps the books, a step that is killed frees its slots, and a snapshot saves them as it does any lock.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use plan::Placement;
use proto::Share;
use rustix::fs::OFlags;
use sys::range_lock;

use crate::fit::{Fit, Wanted};

/// Is locked by whoever reads and takes slots.
const GUARD: Range<u64> = 0..1;
/// Steps that wait for the same have a byte between the guard and the slots, and only its holder looks for room.
const QUEUES: Range<u64> = 1..1 << 32;
/// Steps that never wait fill all hosts once, then again, and so on. Each *round* has its own bytes.
const MAX_ROUNDS: u64 = 256;
/// The shortest and the longest time between two looks. Within those it is an eighth of the time waited.
const POLL_INTERVAL: (Duration, Duration) = (Duration::from_micros(500), Duration::from_millis(50));

/// A step's slots on the hosts where another step has some too, by the hosts' places in the pool.
pub type Shares = Vec<(usize, Share)>;

/// Dropping it frees the slots that it has taken.
#[derive(Debug)]
pub struct Ledger {
    path: PathBuf,
    file: File,
}

fn offset(round: u64, host: usize, slot: u32) -> u64 {
    (round + 1) << 54 | (host as u64) << 32 | u64::from(slot)
}

impl Ledger {
    /// Opens the file, and makes it if it is missing. It may be in a directory that all users share.
    pub fn open(path: &Path) -> io::Result<Self> {
        // Another user may have put a link or a FIFO there.
        let no_links = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32;
        loop {
            let file =
                File::options().write(true).create(true).mode(0o600).custom_flags(no_links).open(path)?;
            if file.metadata()?.uid() != rustix::process::geteuid().as_raw() {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            // It may be removed until the guard is ours, and is kept from then on by our locks.
            range_lock::lock(&file, GUARD)?;
            if file.metadata()?.nlink() > 0 {
                return Ok(Self { path: path.to_owned(), file });
            }
        }
    }

    /// Takes slots for a step, as soon as there are any. Tells `on_wait` now and then how long it has waited.
    pub fn take(
        &self,
        wanted: &Wanted,
        mut on_wait: impl FnMut(Duration),
    ) -> io::Result<(Placement, Shares)> {
        let mut shape = DefaultHasher::new();
        (wire::encode(wanted.request), wanted.width).hash(&mut shape);
        let queue = QUEUES.start + shape.finish() % (QUEUES.end - QUEUES.start);
        let (queue, began) = (queue..queue + 1, Instant::now());

        let is_first = range_lock::find(&self.file, queue.clone())?.is_none();
        let mut taken = if is_first { self.try_take(wanted, 0)? } else { None };
        range_lock::unlock(&self.file, GUARD)?;
        if taken.is_none() {
            on_wait(Duration::ZERO);
            range_lock::lock(&self.file, queue.clone())?;
        }
        loop {
            if let Some(taken) = taken {
                return range_lock::unlock(&self.file, queue).map(|()| taken);
            }
            range_lock::lock(&self.file, GUARD)?;
            taken = self.try_take(wanted, 0)?;
            range_lock::unlock(&self.file, GUARD)?;
            if taken.is_none() {
                on_wait(began.elapsed());
                std::thread::sleep((began.elapsed() / 8).clamp(POLL_INTERVAL.0, POLL_INTERVAL.1));
            }
        }
    }

    /// Takes slots at once, in the first round that has room.
    pub fn take_now(&self, wanted: &Wanted) -> io::Result<Option<(Placement, Shares)>> {
        let taken = (0..MAX_ROUNDS).find_map(|round| self.try_take(wanted, round).transpose()).transpose();
        range_lock::unlock(&self.file, GUARD).and(taken)
    }

    fn try_take(&self, wanted: &Wanted, round: u64) -> io::Result<Option<(Placement, Shares)>> {
        let mut held = vec![Vec::new(); wanted.pool.len()];
        for lock in range_lock::list(&self.file, offset(round, 0, 0)..offset(round, held.len(), 0))? {
            let host = ((lock.start - offset(round, 0, 0)) >> 32) as usize;
            held[host].push(lock.start as u32..lock.end as u32);
        }
        let count = |held: &[Range<u32>]| held.iter().map(ExactSizeIterator::len).sum::<usize>() as u32;
        let free = wanted.pool.iter().zip(&held).map(|(host, held)| host.slots.saturating_sub(count(held)));
        let Some(Fit { placement, needs }) = wanted.fit(&Vec::from_iter(free)) else { return Ok(None) };

        let mut shares = Shares::new();
        for (host, need) in needs {
            let is_free = |slot: &u32| !held[host].iter().any(|range| range.contains(slot));
            let slots = Vec::from_iter((0..).filter(is_free).take(need as usize));
            for run in slots.chunk_by(|one, next| one + 1 == *next) {
                let start = offset(round, host, run[0]);
                range_lock::lock(&self.file, start..start + run.len() as u64)?;
            }
            shares.extend(
                (!held[host].is_empty())
                    .then(|| (host, Share { slots, width: wanted.width, of: wanted.pool[host].slots })),
            );
        }
        Ok(Some((placement, shares)))
    }

    /// Removes the file, unless another step has slots in it.
    pub fn remove(self) {
        let is_unused = || {
            range_lock::lock(&self.file, GUARD)?;
            let others = range_lock::find(&self.file, QUEUES.start..offset(MAX_ROUNDS, 0, 0))?;
            // Of two that leave together, the second must not see the first.
            range_lock::unlock(&self.file, QUEUES.start..offset(MAX_ROUNDS, 0, 0))?;
            io::Result::Ok(others.is_none() && self.file.metadata()?.nlink() > 0)
        };
        if is_unused().unwrap_or(false) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use plan::{Host, HostList, ProgramRequest, Request};

    use super::*;

    fn with_step<T>(ranks: u32, take: impl FnOnce(&Wanted) -> T) -> T {
        let hosts = HostList::parse("a:3,b:3").unwrap();
        let programs = vec![ProgramRequest { ranks: Some(ranks), ..Default::default() }];
        let request = &Request { hosts: hosts.clone(), programs, ppn: None, map_by: Default::default() };
        let (alone, pool) = (&Placement::new(request).unwrap(), hosts.hosts());
        take(&Wanted {
            request,
            alone,
            width: 1,
            pool,
            position: &|it: &Host| Some(usize::from(it.name == "b")),
        })
    }

    fn describe((placement, shares): (Placement, Shares)) -> String {
        let slots = Vec::from_iter(shares.into_iter().map(|(_, share)| share.slots));
        format!("{} {slots:?}", placement.hosts().iter().map(|host| host.name).collect::<String>())
    }

    #[test]
    fn steps_that_do_not_wait_fill_the_hosts_in_rounds_and_the_last_removes_the_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("slots");
        let take = |ranks| {
            let ledger = Ledger::open(&path).unwrap();
            (describe(with_step(ranks, |it| ledger.take_now(it)).unwrap().unwrap()), ledger)
        };
        let steps = [2, 2, 2, 3, 3].map(take);
        assert_eq!(steps.each_ref().map(|it| &*it.0), ["a []", "b []", "ab [[2], [2]]", "a []", "b []"]);
        for (_, ledger) in steps {
            assert!(path.exists());
            ledger.remove();
        }
        assert!(!path.exists());
    }

    #[test]
    fn a_step_waits_for_slots_while_a_smaller_one_passes_it() {
        let directory = tempfile::tempdir().unwrap();
        let take = |ranks, on_wait: &dyn Fn()| {
            let ledger = Ledger::open(&directory.path().join("slots")).unwrap();
            (describe(with_step(ranks, |it| ledger.take(it, |_| on_wait())).unwrap()), ledger)
        };
        let (first, (waits, is_waiting)) = (take(4, &|| panic!("it waits")), std::sync::mpsc::channel());
        std::thread::scope(|scope| {
            let large = scope.spawn(move || take(6, &|| waits.send(()).unwrap()).0);
            is_waiting.recv().unwrap();
            assert_eq!(take(2, &|| panic!("it waits")).0, "b [[1, 2]]");
            drop(first);
            assert_eq!(large.join().unwrap(), "ab []");
        });
    }
}
