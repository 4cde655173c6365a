//! The connection to the hub, shared by all of a process's threads.
//!
//! A thread that waits for something reads the socket itself, which spares each message a hand-over between threads.
//! While none does, the library's own thread reads, so that pings and snapshots need nothing of the program.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hub::frame;
use hub::protocol::{Notice, Request, VERSION, Welcome};
use plan::Rank;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::Pid;

use crate::error::{Error, Result};
use crate::state::State;
use crate::{app_snapshot, threads};

/// The longest that a wait sleeps at a time.
pub(crate) const SLICE: Duration = Duration::from_millis(50);
/// How often the hub hears that the program passes safe points.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
const READ_BYTES: usize = 256 << 10;

pub(crate) type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;
/// The life of a thread that runs the hooks, from the hook request with this number on.
pub(crate) type HookThread = fn(&Connection, u64);
type Guard<'a> = MutexGuard<'a, Shared>;

pub(crate) struct Connection {
    rank: Rank,
    size: u32,
    is_primary: bool,
    restored_from: Option<PathBuf>,
    hook_thread: HookThread,
    socket: UnixStream,
    /// What the library's thread waits on. A thread that reads for itself mutes the socket there.
    epoll: OwnedFd,
    process: Pid,
    shared: Mutex<Shared>,
    changed: Condvar,
    /// Held while frames are taken from the state and written, so that they keep their order.
    writing: Mutex<()>,
}

struct Shared {
    state: State,
    reader: frame::Reader,
    buffer: Vec<u8>,
    /// Whether a thread has taken a frame from the state and may not have written it yet.
    is_writing: bool,
    /// Whether one of the program's threads is waiting on the socket.
    is_polled: bool,
    /// How many threads wait on `changed`.
    sleepers: usize,
    interrupt: Option<Interrupt>,
}

impl Connection {
    /// Greets the hub at the other end of `socket`, as `rank` or else as a tool.
    pub fn open(mut socket: UnixStream, rank: Option<Rank>, hook_thread: HookThread) -> Result<Arc<Self>> {
        let mut reader = frame::Reader::default();
        let welcome = greet(&mut socket, rank, &mut reader).map_err(Error::detached("join the job"))?;
        let welcome = welcome.map_err(|why| Error::Detached(format!("cannot join the job: {why}")))?;
        let watch = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            epoll::add(&epoll, &socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            Ok(epoll)
        };
        let saved = welcome.restored_from.as_ref().map(Path::new);
        let messages = saved.filter(|_| welcome.takes_messages).map(app_snapshot::read_messages).transpose();
        let state =
            State::new(&welcome, messages.map_err(Error::detached("read the messages in the snapshot"))?);
        let buffer = Vec::with_capacity(READ_BYTES);
        let connection = Arc::new(Self {
            rank: welcome.rank,
            size: welcome.job.size,
            is_primary: welcome.is_primary,
            restored_from: saved.map(app_snapshot::restored_files_in),
            hook_thread,
            epoll: watch().map_err(Error::detached("join the job"))?,
            process: rustix::process::getpid(),
            shared: Mutex::new(Shared {
                state,
                reader,
                buffer,
                is_writing: false,
                is_polled: false,
                sleepers: 0,
                interrupt: None,
            }),
            changed: Condvar::new(),
            writing: Mutex::new(()),
            socket,
        });
        let mut shared = connection.lock();
        if let Some((serial, request)) = welcome.hook_request {
            connection.handle(&mut shared.state, Notice::Hook(serial, request), Bytes::new());
        }
        connection.handle_frames(&mut shared);
        connection.flush(shared);
        let (background, hears_progress) = (connection.clone(), welcome.hears_progress);
        threads::spawn_service("rankrun", move || background.listen(hears_progress))?;
        Ok(connection)
    }

    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// How many ranks the job had when this process attached.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Whether this process has its rank's messages and hooks.
    pub fn is_primary(&self) -> bool {
        self.is_primary
    }

    /// The program's files in the snapshot that it was started from.
    pub fn restored_from(&self) -> Option<&Path> {
        self.restored_from.as_deref()
    }

    pub fn set_interrupt(&self, interrupt: Interrupt) {
        // The earlier closure is the program's, and is dropped with the state unlocked.
        let earlier = self.lock().interrupt.replace(interrupt);
        drop(earlier);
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

    pub fn check_primary(&self) -> Result<()> {
        let why =
            "another process of this rank has attached first, and has its messages and its say in snapshots";
        self.check_process().and(if self.is_primary { Ok(()) } else { Err(Error::Invalid(why.into())) })
    }

    fn lock(&self) -> Guard<'_> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Uses the state for something that neither the hub nor a waiting thread needs to know of.
    pub fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        action(&mut self.lock().state)
    }

    /// Changes the state, and lets the hub and the waiting threads know.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut shared = self.lock();
        let outcome = change(&mut shared.state);
        self.wake(&shared);
        self.flush(shared);
        outcome
    }

    /// Unlocks the state, and writes what it has for the hub.
    fn flush(&self, shared: Guard<'_>) {
        // What another thread has taken and not yet written must be on its way too, before a send counts as done.
        if !shared.state.has_frames() && !shared.is_writing {
            return;
        }
        drop(shared);
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let mut shared = self.lock();
        while let Some(frame) = shared.state.next_frame() {
            shared.is_writing = true;
            drop(shared);
            let mut rest = &frame[..];
            // If this fails, the reader finds the end of the stream.
            while !rest.is_empty()
                && let Ok(length) =
                    rustix::io::retry_on_intr(|| rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL))
            {
                rest = &rest[length..];
            }
            shared = self.lock();
        }
        shared.is_writing = false;
    }

    fn wake(&self, shared: &Shared) {
        if shared.sleepers > 0 {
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
        let mut shared = self.lock();
        loop {
            if let Some(outcome) =
                check(&mut shared.state).or_else(|| shared.state.broken().cloned().map(Err))
            {
                self.flush(shared);
                return outcome;
            } else if shared.state.has_frames() {
                self.flush(shared);
                shared = self.lock();
            } else if let Some(timeout) = timeout.filter(|&timeout| has_looked && waited >= timeout) {
                return Err(Error::Timeout { what: what(), timeout });
            } else if let Some(interrupt) = shared.interrupt.clone().filter(|_| waited >= asked_at + SLICE) {
                drop(shared);
                if interrupt() {
                    return Err(Error::Interrupted);
                }
                (shared, asked_at) = (self.lock(), waited);
            } else {
                let began = Instant::now();
                shared = self
                    .poll(shared, timeout.map_or(SLICE, |timeout| timeout.saturating_sub(waited).min(SLICE)));
                // A longer gap means that this process was frozen or stopped.
                (waited, has_looked) = (waited + began.elapsed().min(2 * SLICE), true);
            }
        }
    }

    /// Waits until `check` has an outcome, and leaves the socket to other threads. Returns `None` after `limit`, or once
    /// the job is gone.
    pub fn wait_passively<T>(
        &self,
        limit: Option<Duration>,
        mut check: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let (deadline, mut shared) = (limit.map(|limit| Instant::now() + limit), self.lock());
        loop {
            let (outcome, left) =
                (check(&mut shared.state), deadline.map(|it| it.saturating_duration_since(Instant::now())));
            if outcome.is_some() || shared.state.broken().is_some() || left == Some(Duration::ZERO) {
                self.wake(&shared);
                self.flush(shared);
                return outcome;
            }
            shared = self.sleep(shared, left.unwrap_or(Duration::from_secs(3600)));
        }
    }

    fn sleep<'a>(&'a self, mut shared: Guard<'a>, limit: Duration) -> Guard<'a> {
        shared.sleepers += 1;
        (shared, _) = self.changed.wait_timeout(shared, limit).unwrap_or_else(PoisonError::into_inner);
        shared.sleepers -= 1;
        shared
    }

    /// Reads the socket, or sleeps if another thread does. Returns when the state may have changed, or after `limit`.
    fn poll<'a>(self: &'a Arc<Self>, mut shared: Guard<'a>, limit: Duration) -> Guard<'a> {
        if std::mem::replace(&mut shared.is_polled, true) {
            return self.sleep(shared, limit);
        }
        drop(shared);
        let watch = |events| epoll::modify(&self.epoll, &self.socket, epoll::EventData::new_u64(0), events);
        let _ = watch(epoll::EventFlags::empty());
        let limit = Timespec::try_from(limit).ok();
        let _ = rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], limit.as_ref());
        let mut shared = self.lock();
        self.read(&mut shared);
        let _ = watch(epoll::EventFlags::IN);
        shared.is_polled = false;
        shared
    }

    fn read(self: &Arc<Self>, shared: &mut Shared) {
        shared.buffer.clear();
        match rustix::net::recv(&self.socket, spare_capacity(&mut shared.buffer), RecvFlags::DONTWAIT) {
            Ok((1.., _)) => {
                shared.reader.push(&shared.buffer);
                self.handle_frames(shared);
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => shared.state.hang_up("the job has ended"),
        }
        self.wake(shared);
    }

    /// Takes in every whole notice that has been read.
    fn handle_frames(self: &Arc<Self>, Shared { state, reader, .. }: &mut Shared) {
        loop {
            match reader.next_frame() {
                Ok(Some((notice, payload))) => self.handle(state, notice, payload),
                Ok(None) => return,
                Err(error) => return state.hang_up(&format!("cannot understand the job's daemon: {error}")),
            }
        }
    }

    fn handle(self: &Arc<Self>, state: &mut State, notice: Notice, payload: Bytes) {
        state.handle(notice, payload, |serial| {
            let connection = self.clone();
            threads::spawn("rankrun-hooks", move || (connection.hook_thread)(&connection, serial))
        });
    }

    /// The life of the library's thread.
    fn listen(self: Arc<Self>, reports_progress: bool) {
        let (mut events, mut reported) = (Vec::with_capacity(1), (0, Instant::now()));
        let timeout = Timespec::try_from(PROGRESS_INTERVAL).ok().filter(|_| reports_progress);
        let safe_points = self.with(|state| state.hooks(|hooks| hooks.safe_points()));
        loop {
            events.clear();
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref());
            let mut shared = self.lock();
            if reports_progress
                && safe_points.count() > reported.0
                && reported.1.elapsed() >= PROGRESS_INTERVAL
            {
                reported = (safe_points.count(), Instant::now());
                shared.state.request(&Request::Progress);
            }
            if shared.is_polled {
                // A thread of the program's is about to read, and must not find the socket emptied behind its back.
                shared = self.sleep(shared, SLICE);
            } else {
                self.read(&mut shared);
            }
            if shared.state.broken().is_some() {
                return;
            }
            self.flush(shared);
        }
    }
}

/// Returns the hub's welcome, or its reason for a refusal. What the hub has sent after that stays in `reader`.
fn greet(
    socket: &mut UnixStream,
    rank: Option<Rank>,
    reader: &mut frame::Reader,
) -> io::Result<std::result::Result<Box<Welcome>, String>> {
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
}
