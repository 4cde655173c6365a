//! Watches ranks for progress, on a thread that the caller can give up on: a library's file server may be what hangs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::process::Pid;

use crate::limits::{DIAGNOSIS_TIMEOUT, LOOK_TIMEOUT};
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use crate::sampler::{Observer, any_reaches};
use crate::standstill::Standstill;

/// Remembers what each rank was like at the last look.
#[derive(Default)]
pub struct Watch {
    observer: Option<Observer>,
    /// A look that has taken too long, and has the observer.
    overdue: Option<JoinHandle<Observer>>,
}

impl Watch {
    /// The first of the `ranks` that has made progress since the round before, or may have.
    pub fn find_progress(&mut self, round: u64, ranks: Vec<Pid>) -> Option<Pid> {
        let first = ranks.first().copied();
        let look = move |observer: &mut Observer, is_cancelled: &AtomicBool| {
            ranks.into_iter().find(|&rank| observer.has_progressed(round, rank, is_cancelled))
        };
        self.run(LOOK_TIMEOUT, look).unwrap_or(first)
    }

    /// Says where each of the `ranks` stands, unless one turns out to make progress within `time`. The outer `None`
    /// is for ranks that cannot be looked at.
    pub fn diagnose(&mut self, ranks: Vec<Pid>, time: Duration) -> Option<Option<Vec<Standstill>>> {
        let diagnose =
            move |observer: &mut Observer, is_cancelled: &AtomicBool| observer.diagnose(&ranks, is_cancelled);
        let (standstills, returns) = self.run(DIAGNOSIS_TIMEOUT, diagnose)??;
        // On the caller's own thread, which cannot take the tracees' stops for a child's meanwhile.
        Some((!any_reaches(&returns, time)).then_some(standstills))
    }

    /// The ranks have been stopped and let go, which is no sign of life of theirs.
    pub fn note_snapshot(&mut self) {
        self.observer.iter_mut().for_each(Observer::note_snapshot);
    }

    fn run<T: Send + 'static>(
        &mut self,
        timeout: Duration,
        work: impl FnOnce(&mut Observer, &AtomicBool) -> T + Send + 'static,
    ) -> Option<T> {
        if let Some(overdue) = self.overdue.take_if(|overdue| overdue.is_finished()) {
            self.observer = overdue.join().ok();
        } else if self.overdue.is_some() {
            return None;
        }
        let (mut observer, is_cancelled) =
            (self.observer.take().unwrap_or_default(), Arc::new(AtomicBool::new(false)));
        let ((sender, outcome), seen) = (mpsc::channel(), is_cancelled.clone());
        let worker = thread::Builder::new()
            .spawn(move || (sender.send(work(&mut observer, &seen)), observer).1)
            .ok()?;
        let outcome = outcome.recv_timeout(timeout).ok();
        // From now on the caller may trace the ranks itself.
        is_cancelled.store(true, Ordering::SeqCst);
        match outcome {
            Some(_) => self.observer = worker.join().ok(),
            None => self.overdue = Some(worker),
        }
        outcome
    }
}

/// Where stacks cannot be read, every rank makes progress.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
#[derive(Default)]
struct Observer;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
impl Observer {
    fn has_progressed(&mut self, _: u64, _: Pid, _: &AtomicBool) -> bool {
        true
    }

    fn note_snapshot(&mut self) {}

    fn diagnose(&mut self, _: &[Pid], _: &AtomicBool) -> Option<crate::standstill::Diagnosis> {
        None
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn any_reaches(_: &[(Pid, u64)], _: Duration) -> bool {
    true
}
