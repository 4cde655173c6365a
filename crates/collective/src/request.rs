//! Collectives that run in the background, on a thread that a context starts when it first needs it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::context::Context;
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
    fn push(&self, job: Job) -> Result<()> {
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
        let worker = sys::signal::spawn_deaf_thread("rankrun-request", || {
            Interrupt::spare_this_thread();
            jobs.into_iter().for_each(|job| job());
        })?;
        Ok((worker.thread().id(), sender))
    }

    fn is_this_thread(&self) -> bool {
        self.worker.lock().as_ref().is_some_and(|(id, _)| *id == std::thread::current().id())
    }

    /// Waits for all that has been started. An interrupt breaks the context, as it would inside the collective.
    #[inline]
    pub fn drain(&self, context: &Context) -> Result<()> {
        if self.unfinished.load(Ordering::Acquire) == 0 || self.is_this_thread() {
            return Ok(());
        }
        context.start(|_| Ok(()))?.wait().inspect_err(|_| context.abort())
    }
}

impl Context {
    /// Runs collectives in the background, where they advance without the caller.
    ///
    /// They take their place in the context's order now: after all that was started earlier, and before any
    /// later collective, blocking or not. `work` owns its buffers.
    ///
    /// ```
    /// # use rankrun_collective::{Context, Op};
    /// # let context = Context::alone()?;
    /// let mut gradients = vec![0.5f32; 1000];
    /// let request = context.start(move |context| {
    ///     context.allreduce(&mut gradients, Op::Average)?;
    ///     Ok(gradients)
    /// })?;
    /// // Compute meanwhile.
    /// assert_eq!(request.wait()?[0], 0.5);
    /// # Ok::<(), rankrun_collective::Error>(())
    /// ```
    pub fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Context) -> Result<T> + Send + 'static,
    ) -> Result<Request<T>> {
        self.process().check()?;
        require!(!self.queue().is_this_thread(), "a request cannot start another on its own context");
        let slot = Arc::new(Slot { outcome: Mutex::new(None), filled: Condvar::new() });
        let request = Request {
            slot: slot.clone(),
            interrupt: self.patience().interrupt.cloned(),
            process: self.process(),
        };
        let context = self.clone();
        self.queue().push(Box::new(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(&context))).inspect_err(|_| context.abort());
            context.queue().unfinished.fetch_sub(1, Ordering::Release);
            // First, so that the caller's handle is the last, and dropping that closes the links.
            drop(context);
            *slot.outcome.lock() = Some(outcome);
            slot.filled.notify_all();
        }))?;
        Ok(request)
    }
}

struct Slot<T> {
    outcome: Mutex<Option<std::thread::Result<Result<T>>>>,
    filled: Condvar,
}

/// Work that was [started](Context::start) in the background. It goes on if this is dropped.
#[must_use = "its errors show only when it is waited for"]
pub struct Request<T> {
    slot: Arc<Slot<T>>,
    interrupt: Option<Interrupt>,
    process: Process,
}

impl<T> Request<T> {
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
