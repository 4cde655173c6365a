//! The event loop, and the things besides sockets that are waited for in it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, PidfdFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::AbortHandle;

/// Runs `future` on this thread. One thread for each process leaves the cores to the ranks.
pub fn block_on<T>(future: impl Future<Output = T>) -> io::Result<T> {
    sys::process::recycle_buffers();
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default())?;
    let outcome = runtime.block_on(future);
    // A thread may be waiting for stdin.
    runtime.shutdown_background();
    Ok(outcome)
}

/// The same, with `future` as a task like the links'. They then wake it, and it them, without a system call.
pub fn block_on_task<T: 'static>(future: impl Future<Output = T> + 'static) -> io::Result<T> {
    Ok(block_on(async { tokio::task::spawn_local(future).await })??)
}

/// Waits for `deadline`, or for ever if there is none.
pub async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

/// Has the event loop watch `fd`.
pub fn watch(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same until it is dropped, and no caller replaces it in place.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// Waits up to `limit` for a child to exit, and leaves it to be reaped.
pub async fn exit(child: Pid, limit: Duration) {
    let exit = rustix::process::pidfd_open(child, PidfdFlags::empty());
    if let Some(exit) = exit.ok().and_then(|exit| watch(exit, Interest::READABLE).ok()) {
        let _ = tokio::time::timeout(limit, exit.readable()).await;
    }
}

/// Whether Ctrl-C has been pressed.
static WAS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// After Ctrl-C in a script, dies of SIGINT. The shell would take a mere exit for a sign that it should go on.
pub fn pass_on_interruption() {
    let me = rustix::process::getpid();
    if WAS_INTERRUPTED.load(Ordering::Relaxed) && rustix::process::getpgrp() != me {
        sys::signal::reset_all();
        let _ = sys::signal::send(me, libc::SIGINT);
    }
}

/// Within this time, a wrapper's SIGINT is taken for a copy of the one before.
const WRAPPER_ECHO: Duration = Duration::from_millis(500);

/// Signals as events.
pub struct Signals {
    queue: AsyncFd<OwnedFd>,
    last_interruption: Option<Instant>,
}

impl Signals {
    /// Keeps `signals` from acting on this process. Call it before there is another thread.
    pub fn catch(signals: &[i32]) -> io::Result<Self> {
        Ok(Self {
            queue: watch(sys::signal::descriptor(signals)?, Interest::READABLE)?,
            last_interruption: None,
        })
    }

    /// The number of the next one that comes.
    pub async fn next(&mut self) -> i32 {
        loop {
            let Ok(signal) =
                self.queue.async_io(Interest::READABLE, |queue| sys::signal::receive(queue)).await
            else {
                return std::future::pending().await;
            };
            if signal.number != libc::SIGINT {
                return signal.number;
            }
            WAS_INTERRUPTED.fetch_or(signal.is_from_kernel, Ordering::Relaxed);
            // A second SIGINT means haste, but `timeout` and its like pass one on to their child and to their group.
            let is_echo = self.last_interruption.is_some_and(|last| last.elapsed() < WRAPPER_ECHO)
                && signal.sender == Some(rustix::process::getpgrp());
            if !is_echo {
                self.last_interruption = Some(Instant::now());
                return libc::SIGINT;
            }
        }
    }
}

/// A task that ends when this is dropped.
#[derive(Debug)]
pub struct Task(AbortHandle);

impl Task {
    /// Whether it has ended by itself.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    /// Runs `future` on this thread's event loop.
    pub fn spawn(future: impl Future<Output = ()> + 'static) -> Self {
        Self(tokio::task::spawn_local(future).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
