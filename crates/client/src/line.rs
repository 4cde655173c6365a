//! The connection to the hub, shared by all of a process's threads.
//!
//! A thread that waits for something reads the socket itself, which spares each message a hand-over between threads.
//! While none does, the library's own thread reads, so that pings and snapshots need nothing of the program.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hub::frame;
use hub::protocol::{Notice, Request, VERSION};
use plan::Rank;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::Pid;

use crate::state::State;
use crate::{Error, Result};

/// The longest that a wait sleeps at a time.
const SLICE: Duration = Duration::from_millis(50);

pub(crate) type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;
pub(crate) type Guard<'a> = MutexGuard<'a, State>;

pub(crate) struct Line {
    pub rank: Rank,
    pub size: u32,
    pub is_principal: bool,
    pub restored_from: Option<std::path::PathBuf>,
    /// How many safe points have been reached.
    pub safe_points: AtomicU64,
    /// The first at which there is something to do.
    pub halt: AtomicU64,
    socket: UnixStream,
    /// What the library's thread waits on, so that it can be kept from waking.
    epoll: OwnedFd,
    process: Pid,
    state: Mutex<State>,
    changed: Condvar,
    /// Held while frames are taken from the state and written, so that they keep their order.
    pen: Mutex<()>,
}

impl Line {
    /// Greets the hub at the other end of `socket`, as `rank` or else as a tool.
    pub fn open(mut socket: UnixStream, rank: Option<Rank>) -> Result<Arc<Self>> {
        let mut reader = frame::Reader::default();
        let mut greet = || {
            socket.write_all(&frame::start(&Request::Hello { version: VERSION, rank }, 0))?;
            loop {
                if let Some((Notice::Welcome(welcome), _)) = reader.next_frame().map_err(io::Error::other)? {
                    return Ok(welcome);
                }
                let mut piece = [0; 4096];
                match socket.read(&mut piece) {
                    Ok(0) => return Err(io::Error::other("its daemon hung up")),
                    Ok(length) => reader.push(&piece[..length]),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => return Err(error),
                }
            }
        };
        let welcome = greet().map_err(Error::detached("join the job"))?;
        let welcome = welcome.map_err(|why| Error::Detached(format!("cannot join the job: {why}")))?;
        let watch = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            epoll::add(&epoll, &socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            Ok(epoll)
        };
        let line = Arc::new(Self {
            rank: welcome.rank,
            size: welcome.facts.size,
            is_principal: welcome.is_principal,
            restored_from: welcome
                .restored_from
                .as_ref()
                .map(|saved| crate::stowage::files_in(saved.as_ref())),
            safe_points: AtomicU64::new(0),
            halt: AtomicU64::new(u64::MAX),
            epoll: watch().map_err(Error::detached("join the job"))?,
            process: rustix::process::getpid(),
            state: Mutex::new(State::new(&welcome, reader)?),
            changed: Condvar::new(),
            pen: Mutex::new(()),
            socket,
        });
        line.change(|state| {
            welcome.cue.into_iter().for_each(|(serial, cue)| line.take_cue(state, serial, cue));
            state.digest(&line);
        });
        let background = line.clone();
        spawn("rankrun", move || background.listen())?;
        Ok(line)
    }

    /// Ends the connection, and with it the library's threads.
    pub fn close(&self) {
        if self.check_process().is_ok() {
            let _ = self.socket.shutdown(std::net::Shutdown::Both);
        }
    }

    /// A forked child has the socket but not the threads, and would steal its parent's messages.
    pub fn check_process(&self) -> Result<()> {
        let why = "a forked process cannot use its parent's part in the job\n  help: start it with exec, or `spawn` in Python";
        if rustix::process::getpid() == self.process { Ok(()) } else { Err(Error::Detached(why.into())) }
    }

    pub fn check_principal(&self) -> Result<()> {
        let why =
            "another process of this rank has attached first, and has its messages and its say in snapshots";
        self.check_process().and(if self.is_principal { Ok(()) } else { Err(Error::Invalid(why.into())) })
    }

    pub fn lock(&self) -> Guard<'_> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and lets the hub and the waiting threads know.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let outcome = change(&mut state);
        self.wake(&state);
        self.release(state);
        outcome
    }

    /// Unlocks the state, and writes what it has for the hub.
    fn release(&self, state: Guard<'_>) {
        // What another thread has taken and not yet written must be on its way too, before a send counts as done.
        if state.unwritten.is_empty() && !state.is_writing {
            return;
        }
        drop(state);
        let _pen = self.pen.lock().unwrap_or_else(PoisonError::into_inner);
        let mut state = self.lock();
        while let Some(frame) = state.unwritten.pop_front() {
            state.is_writing = true;
            drop(state);
            let mut rest = &frame[..];
            // If this fails, the reader finds the end of the stream.
            while !rest.is_empty()
                && let Ok(length) =
                    rustix::io::retry_on_intr(|| rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL))
            {
                rest = &rest[length..];
            }
            state = self.lock();
        }
        state.is_writing = false;
    }

    fn wake(&self, state: &State) {
        if state.sleepers > 0 {
            self.changed.notify_all();
        }
    }

    /// Waits until `check` has an outcome, and can be interrupted. `what` is for the message after a timeout.
    pub fn wait<T>(
        self: &Arc<Self>,
        timeout: Option<Duration>,
        what: impl FnOnce() -> String,
        mut check: impl FnMut(&mut State) -> Option<Result<T>>,
    ) -> Result<T> {
        let (mut waited, mut asked_at, mut has_looked) = (Duration::ZERO, Duration::ZERO, false);
        let mut state = self.lock();
        loop {
            if let Some(outcome) = check(&mut state).or_else(|| state.broken.clone().map(Err)) {
                self.release(state);
                return outcome;
            } else if !state.unwritten.is_empty() {
                self.release(state);
                state = self.lock();
            } else if let Some(timeout) = timeout.filter(|&timeout| has_looked && waited >= timeout) {
                return Err(Error::Timeout { what: what(), timeout });
            } else if let Some(interrupt) = state.interrupt.clone().filter(|_| waited >= asked_at + SLICE) {
                drop(state);
                if interrupt() {
                    return Err(Error::Interrupted);
                }
                (state, asked_at) = (self.lock(), waited);
            } else {
                let began = Instant::now();
                state = self
                    .rest(state, timeout.map_or(SLICE, |timeout| timeout.saturating_sub(waited).min(SLICE)));
                // A longer gap means that this process was frozen or stopped.
                (waited, has_looked) = (waited + began.elapsed().min(2 * SLICE), true);
            }
        }
    }

    /// Waits for what other threads bring about, up to `limit`. Gives `None` then, or once the job is gone.
    pub fn idle<T>(
        &self,
        limit: Option<Duration>,
        mut check: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let (deadline, mut state) = (limit.map(|limit| Instant::now() + limit), self.lock());
        loop {
            let (outcome, left) =
                (check(&mut state), deadline.map(|it| it.saturating_duration_since(Instant::now())));
            if outcome.is_some() || state.broken.is_some() || left == Some(Duration::ZERO) {
                self.wake(&state);
                self.release(state);
                return outcome;
            }
            state = self.sleep(state, left.unwrap_or(Duration::from_secs(3600)));
        }
    }

    fn sleep<'a>(&'a self, mut state: Guard<'a>, limit: Duration) -> Guard<'a> {
        state.sleepers += 1;
        (state, _) = self.changed.wait_timeout(state, limit).unwrap_or_else(PoisonError::into_inner);
        state.sleepers -= 1;
        state
    }

    /// Returns when the state may have changed, or after `limit`.
    fn rest<'a>(self: &'a Arc<Self>, mut state: Guard<'a>, limit: Duration) -> Guard<'a> {
        if std::mem::replace(&mut state.is_watched, true) {
            return self.sleep(state, limit);
        }
        drop(state);
        let watch = |events| epoll::modify(&self.epoll, &self.socket, epoll::EventData::new_u64(0), events);
        let _ = watch(epoll::EventFlags::empty());
        let limit = Timespec::try_from(limit).ok();
        let _ = rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], limit.as_ref());
        let mut state = self.lock();
        self.read(&mut state);
        let _ = watch(epoll::EventFlags::IN);
        state.is_watched = false;
        state
    }

    fn read(self: &Arc<Self>, state: &mut State) {
        state.buffer.clear();
        match rustix::net::recv(&self.socket, spare_capacity(&mut state.buffer), RecvFlags::DONTWAIT) {
            Ok((1.., _)) => {
                state.reader.push(&state.buffer);
                state.digest(self);
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => state.hang_up("the job has ended"),
        }
        self.wake(state);
    }

    /// The life of the library's thread.
    fn listen(self: Arc<Self>) {
        let mut events = Vec::with_capacity(1);
        loop {
            events.clear();
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), None);
            let mut state = self.lock();
            if state.is_watched {
                // The watcher is about to read, and must not find the socket emptied behind its back.
                state = self.sleep(state, SLICE);
            } else {
                self.read(&mut state);
            }
            if state.broken.is_some() {
                return;
            }
            self.release(state);
        }
    }
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    sys::signal::spawn_deaf_thread(name, work).map(drop).map_err(Error::detached("start a thread"))
}
