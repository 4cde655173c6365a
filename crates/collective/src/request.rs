//! Collectives that run in the background, on a thread that a context starts when it first needs it.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, Result, require};
use crate::limits::MAX_REQUESTS;
use crate::options::Interrupt;
use crate::process::Process;
use crate::tuning::SLICE;

type Job = Box<dyn FnOnce() + Send>;

/// A context's background work. The thread ends when this is dropped.
#[derive(Default)]
pub struct Queue {
    worker: Mutex<Option<(ThreadId, mpsc::Sender<Job>)>>,
    unfinished: AtomicUsize,
}

impl Queue {
    /// The job must call [`Self::finish_one`].
    pub fn push(&self, job: Job) -> Result<()> {
        let mut worker = self.worker.lock();
        require!(
            self.unfinished.load(Ordering::Relaxed) < MAX_REQUESTS,
            "{MAX_REQUESTS} requests are unfinished\n  help: wait for some before starting more"
        );
        let (_, jobs) = match &mut *worker {
            Some(running) => running,
            vacant => vacant.insert(Self::start_worker().map_err(Error::cannot("start a thread"))?),
        };
        self.unfinished.fetch_add(1, Ordering::Relaxed);
        // The thread outlives the sender, since jobs catch their panics.
        let _ = jobs.send(job);
        Ok(())
    }

    fn start_worker() -> std::io::Result<(ThreadId, mpsc::Sender<Job>)> {
        let (sender, jobs) = mpsc::channel::<Job>();
        let worker = sys::signal::spawn_with_signals_blocked("rankrun-request", || {
            Interrupt::exempt_this_thread();
            jobs.into_iter().for_each(|job| job());
        })?;
        Ok((worker.thread().id(), sender))
    }

    pub fn is_this_thread(&self) -> bool {
        self.worker.lock().as_ref().is_some_and(|(id, _)| *id == std::thread::current().id())
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unfinished.load(Ordering::Acquire) == 0
    }

    pub fn finish_one(&self) {
        self.unfinished.fetch_sub(1, Ordering::Release);
    }
}

struct Slot<T> {
    outcome: Mutex<Option<std::thread::Result<Result<T>>>>,
    filled: Condvar,
}

/// The worker's end of a [`Request`].
pub(crate) struct Promise<T>(Arc<Slot<T>>);

impl<T> Promise<T> {
    pub fn fulfil(self, outcome: std::thread::Result<Result<T>>) {
        *self.0.outcome.lock() = Some(outcome);
        self.0.filled.notify_all();
    }
}

/// Work that was [started](crate::Context::start) in the background. It goes on if this is dropped.
#[must_use = "its errors show only when it is waited for"]
pub struct Request<T> {
    slot: Arc<Slot<T>>,
    interrupt: Option<Interrupt>,
    process: Process,
}

impl<T> Request<T> {
    pub(crate) fn new(interrupt: Option<Interrupt>, process: Process) -> (Self, Promise<T>) {
        let slot = Arc::new(Slot { outcome: Mutex::new(None), filled: Condvar::new() });
        (Self { slot: slot.clone(), interrupt, process }, Promise(slot))
    }

    /// Whether it has ended, well or not.
    pub fn test(&self) -> bool {
        self.slot.outcome.lock().is_some()
    }

    /// The same, after waiting for up to `limit`. After [`Error::Interrupted`], the work goes on.
    pub fn wait_for(&self, limit: Duration) -> Result<bool> {
        self.process.check()?;
        let (began, mut outcome) = (Instant::now(), self.slot.outcome.lock());
        while outcome.is_none() && began.elapsed() < limit {
            let has_timed_out = self
                .slot
                .filled
                .wait_for(&mut outcome, limit.saturating_sub(began.elapsed()).min(SLICE))
                .timed_out();
            let interrupt = self.interrupt.as_ref().filter(|_| has_timed_out);
            if interrupt.is_some_and(|interrupt| MutexGuard::unlocked(&mut outcome, || interrupt.is_wanted()))
            {
                return Err(Error::Interrupted);
            }
        }
        Ok(outcome.is_some())
    }

    /// Waits for its result. The context's timeout bounds each wait within the work, and so this one.
    pub fn wait(self) -> Result<T> {
        loop {
            if let Some(outcome) = self.slot.outcome.lock().take() {
                return outcome.unwrap_or_else(|panic| resume_unwind(panic));
            }
            self.wait_for(Duration::MAX)?;
        }
    }
}
