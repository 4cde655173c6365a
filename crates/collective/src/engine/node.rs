//! The engine behind its lock, and how threads sleep on it.
//!
//! One sleeper polls the links for all. The others wait on a condition variable, and one of them takes over
//! when it leaves. A thread that changes anything calls [`Node::wake_others`] before it lets go of the lock.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use sys::yields::Yields;

use super::{Engine, Peer};
use crate::stopwatch::Stopwatch;
use crate::transport::{Interest, Link};
use crate::tuning::SLICE;

/// How long a rank that is leaving tries to send what it has queued.
const LINGER: Duration = Duration::from_secs(5);

pub type Guard<'a> = MutexGuard<'a, Engine>;

/// Wakes a thread from `poll`.
pub struct Bell(OwnedFd);

impl Bell {
    fn new() -> io::Result<Self> {
        Ok(Self(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// Waits for the bell, which it adds to `watched`, or for one of those. A signal ends the wait early.
    pub fn poll<'a>(&'a self, watched: &mut Vec<PollFd<'a>>, limit: Option<Duration>) {
        watched.push(PollFd::new(&self.0, PollFlags::IN));
        let _ = rustix::event::poll(watched, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref());
        if watched.pop().is_some_and(|bell| !bell.revents().is_empty()) {
            self.silence();
        }
    }
}

#[derive(Default)]
pub(super) struct Threads {
    is_polling: bool,
    /// Whether the poller has been woken already.
    has_rung: bool,
    progress_thread: Option<JoinHandle<()>>,
    is_closing: bool,
    pub yields: Yields,
}

pub struct Node {
    engine: Mutex<Engine>,
    bell: Bell,
    sleepers: Condvar,
    /// Where the progress thread waits while it has no operation to advance.
    progress_wanted: Condvar,
    /// Tells the connector to look at [`Engine::to_dial`].
    pub dial_bell: Bell,
}

impl Node {
    pub fn new(size: usize, backlog: usize) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            engine: Mutex::new(Engine::new(size, backlog)),
            bell: Bell::new()?,
            sleepers: Condvar::new(),
            progress_wanted: Condvar::new(),
            dial_bell: Bell::new()?,
        }))
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_> {
        self.engine.lock()
    }

    /// Tells the other threads what has changed. With none asleep, this makes no system call.
    #[inline]
    pub fn wake_others(self: &Arc<Self>, engine: &mut Engine) {
        if !std::mem::take(&mut engine.has_changed) {
            return;
        }
        if engine.threads.is_polling && !std::mem::replace(&mut engine.threads.has_rung, true) {
            self.bell.ring();
        }
        self.sleepers.notify_all();
        if !engine.to_dial.is_empty() {
            self.dial_bell.ring();
        }
        if engine.operations.unattended > 0 {
            self.wake_progress_thread(engine);
        }
    }

    #[cold]
    fn wake_progress_thread(self: &Arc<Self>, engine: &mut Engine) {
        if engine.threads.progress_thread.is_none() && !engine.threads.is_closing {
            let node = self.clone();
            // Without the thread, operations still advance whenever one is tested or waited for.
            engine.threads.progress_thread =
                sys::signal::spawn_with_signals_blocked("rankrun-transfer", move || node.make_progress())
                    .ok();
        }
        self.progress_wanted.notify_one();
    }

    /// The progress thread: advances the operations that no other thread waits for.
    fn make_progress(self: Arc<Self>) {
        let mut engine = self.lock();
        while !engine.threads.is_closing {
            if engine.operations.unattended == 0 {
                self.progress_wanted.wait(&mut engine);
            } else if engine.advance() {
                self.wake_others(&mut engine);
                Guard::bump(&mut engine);
            } else {
                self.sleep(&mut engine, SLICE);
            }
        }
    }

    /// Sleeps, without the lock, until something may have changed or `limit` has passed.
    pub(super) fn sleep(self: &Arc<Self>, engine: &mut Guard<'_>, limit: Duration) {
        self.wake_others(engine);
        if engine.threads.is_polling {
            self.sleepers.wait_for(engine, limit);
            return;
        }
        let (mut armed, mut watched) = (Vec::new(), Vec::new());
        for (id, interest) in engine.interests() {
            let Some(link) = &engine.peers[id as usize].link else { continue };
            // SAFETY: a link is never replaced, and is closed only when the node is dropped.
            let descriptor = unsafe { BorrowedFd::borrow_raw(link.as_fd().as_raw_fd()) };
            watched.push(PollFd::from_borrowed_fd(descriptor, link.arm(interest)));
            armed.push(id);
        }
        if !engine.advance() {
            (engine.threads.is_polling, engine.threads.has_rung) = (true, false);
            Guard::unlocked(engine, || self.bell.poll(&mut watched, Some(limit)));
            engine.threads.is_polling = false;
            self.sleepers.notify_all();
        }
        for (id, polled) in armed.into_iter().zip(watched) {
            let Some(link) = &mut engine.peers[id as usize].link else { continue };
            link.arm(Interest::default());
            if !polled.revents().is_empty() {
                link.listen();
            }
        }
        self.wake_others(engine);
    }

    /// Waits, for up to `limit`, until all that has been queued has left this host.
    ///
    /// What a closed socket still holds is lost as soon as the peer sends it anything.
    pub fn flush(self: &Arc<Self>, engine: &mut Guard<'_>, limit: Duration) {
        /// No event says that a socket has emptied.
        const PAUSE: Duration = Duration::from_millis(1);
        let has_unsent = |peer: &Peer| {
            !peer.sends.is_empty() || peer.loss.is_none() && peer.link.as_ref().is_some_and(Link::has_unsent)
        };
        let mut watch = Stopwatch::start();
        // The peers may be doing the same.
        engine.sweepers += 1;
        while engine.peers.iter().any(has_unsent) && watch.read() < limit {
            if !engine.advance() {
                self.sleep(engine, PAUSE);
            }
        }
        engine.sweepers -= 1;
    }

    /// Ends the progress thread, and flushes.
    pub fn close(self: &Arc<Self>) {
        let mut engine = self.lock();
        (engine.threads.is_closing, engine.has_changed) = (true, true);
        self.wake_others(&mut engine);
        self.progress_wanted.notify_one();
        if let Some(progress_thread) = engine.threads.progress_thread.take() {
            let _ = Guard::unlocked(&mut engine, || progress_thread.join());
        }
        self.flush(&mut engine, LINGER);
    }
}
