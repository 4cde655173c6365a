//! Reads the launcher's stdin, no further ahead than the slowest rank that takes it, and goes back in it when the
//! job goes back to a snapshot.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::task::{JoinHandle, spawn_blocking};
use wire::DaemonId;

use crate::failure::Failure;
use crate::flow::{self, INPUT_WINDOW};

const READ_BYTES: usize = 256 << 10;
/// How much is remembered of a stdin that cannot be read twice.
const MAX_HISTORY: u64 = 16 << 20;
/// How often a launcher in the background looks whether the terminal is its own again.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(200);

/// Stdin is shared with other programs, so it is left blocking, and a thread waits for it. Waiting and reading
/// are separate steps, so that nothing is taken from it while a snapshot is.
enum State {
    Idle,
    Waiting(JoinHandle<()>),
    /// Gives `None` if there was nothing after all.
    Reading(JoinHandle<Option<Bytes>>),
}

/// A place in stdin. Part of the snapshot format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Mark {
    /// How much the job had been sent.
    position: u64,
    has_ended: bool,
    file: Option<Place>,
}

impl Mark {
    /// How much the job has had of a stdin that cannot be read again, if it is in the middle of one.
    pub fn piped_bytes(&self) -> Option<u64> {
        (self.file.is_none() && !self.has_ended && self.position > 0).then_some(self.position)
    }
}

/// The file that stdin was, and the offset in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Place {
    path: OsString,
    offset: u64,
    modified: (i64, i64),
}

pub(super) struct Input {
    state: State,
    position: u64,
    has_ended: bool,
    /// The last pieces that were sent, and the memory that they take. `None` if the job never goes back.
    history: Option<(VecDeque<Bytes>, u64)>,
    /// Pieces to be sent again.
    replay: VecDeque<Bytes>,
    /// The position when the present daemons started.
    start: u64,
    /// Those that still have a reader, and how much each has passed on since.
    taken: BTreeMap<DaemonId, u64>,
}

impl Input {
    pub fn new(is_wanted: bool, may_go_back: bool) -> Self {
        let (history, replay, taken) = (may_go_back.then(Default::default), VecDeque::new(), BTreeMap::new());
        Self { state: State::Idle, position: 0, has_ended: !is_wanted, history, replay, start: 0, taken }
    }

    pub fn begin(&mut self, readers: impl Iterator<Item = DaemonId>) {
        (self.start, self.taken) = (self.position, readers.map(|daemon| (daemon, 0)).collect());
    }

    pub fn readers(&self) -> impl Iterator<Item = DaemonId> {
        self.taken.keys().copied()
    }

    pub fn taken(&mut self, daemon: DaemonId, taken: Option<u64>) {
        match taken {
            Some(taken) => self.taken.get_mut(&daemon).into_iter().for_each(|known| *known = taken),
            None => drop(self.taken.remove(&daemon)),
        }
    }

    /// Whether a piece is being taken from stdin, which [`Self::next`] will soon return.
    pub fn is_reading(&self) -> bool {
        matches!(self.state, State::Reading(_))
    }

    /// The next piece for [`Self::readers`], unless a read finds nothing. An empty one is the last.
    pub async fn next(&mut self) -> Option<Bytes> {
        loop {
            let is_wanted = !self.has_ended
                && self
                    .taken
                    .values()
                    .min()
                    .is_some_and(|taken| self.position < self.start + taken + INPUT_WINDOW);
            match &mut self.state {
                State::Reading(task) => {
                    let piece = task.await.unwrap_or(Some(Bytes::new()));
                    self.state = State::Idle;
                    self.replay.extend(piece);
                    return self.advance();
                }
                _ if !is_wanted => std::future::pending().await,
                _ if !self.replay.is_empty() => return self.advance(),
                State::Idle => self.state = State::Waiting(spawn_blocking(wait)),
                State::Waiting(task) => {
                    let _ = task.await;
                    self.state = State::Reading(spawn_blocking(read));
                }
            }
        }
    }

    fn advance(&mut self) -> Option<Bytes> {
        let piece = self.replay.pop_front()?;
        self.position += piece.len() as u64;
        self.has_ended = piece.is_empty();
        if let Some((history, size)) = &mut self.history {
            *size += u64::from(flow::cost(&piece));
            history.push_back(piece.clone());
            while *size > MAX_HISTORY
                && let Some(oldest) = history.pop_front()
            {
                *size -= u64::from(flow::cost(&oldest));
            }
        }
        Some(piece)
    }

    /// Where the job's input stands. Nothing may be being read.
    pub fn mark(&self) -> Mark {
        let unsent: u64 = self.replay.iter().map(|piece| piece.len() as u64).sum();
        let file = || {
            let mut file = as_file()?;
            Some(Place {
                path: std::fs::read_link("/proc/self/fd/0").ok()?.into(),
                offset: file.stream_position().ok()?.checked_sub(unsent)?,
                modified: modified(&file.metadata().ok()?),
            })
        };
        Mark { position: self.position, has_ended: self.has_ended, file: file() }
    }

    /// Makes the input go on from `mark`, which this launcher has passed, or else an earlier one made.
    /// Returns what the user should know about that.
    pub async fn rewind(&mut self, mark: &Mark, has_passed: bool) -> Result<Option<String>, Failure> {
        if self.is_reading() {
            self.next().await;
        }
        let is_midway = !mark.has_ended && mark.position > 0;
        let warning = match &mark.file {
            Some(place) if is_midway || has_passed && !mark.has_ended => {
                let path = place.path.display();
                let is_changed = place
                    .seek(has_passed)
                    .map_err(Failure::cannot(format!("go on reading stdin from {path}")))?;
                (self.replay, self.history) = (VecDeque::new(), None);
                is_changed.then(|| format!("stdin goes on in {path}, which has changed since the snapshot"))
            }
            _ if has_passed => self.recall(mark).map(|()| None)?,
            _ => None,
        };
        (self.position, self.has_ended) = (mark.position, mark.has_ended);
        Ok(warning)
    }

    fn recall(&mut self, mark: &Mark) -> Result<(), Failure> {
        let (history, size) = self.history.get_or_insert_default();
        while (self.position > mark.position || self.has_ended && !mark.has_ended)
            && let Some(piece) = history.pop_back()
        {
            *size -= u64::from(flow::cost(&piece));
            (self.position, self.has_ended) = (self.position - piece.len() as u64, false);
            self.replay.push_front(piece);
        }
        if self.position <= mark.position {
            return Ok(());
        }
        Err(Failure::launcher(
            "cannot go back: the job has read too much of stdin since\n  help: redirect stdin from a file, which can be read again",
        ))
    }
}

impl Place {
    /// Moves stdin here. Returns whether the file has changed.
    fn seek(&self, is_open: bool) -> io::Result<bool> {
        if !is_open {
            rustix::stdio::dup2_stdin(File::open(&self.path)?)?;
        }
        let mut file = as_file().ok_or(Errno::SPIPE)?;
        let metadata = file.metadata()?;
        if metadata.len() < self.offset {
            return Err(io::Error::other(format!(
                "the job has read {} bytes of it, and it is now shorter",
                self.offset
            )));
        }
        file.seek(SeekFrom::Start(self.offset))?;
        Ok(modified(&metadata) != self.modified)
    }
}

fn modified(metadata: &Metadata) -> (i64, i64) {
    (metadata.mtime(), metadata.mtime_nsec())
}

fn as_file() -> Option<File> {
    let file = File::from(rustix::io::fcntl_dupfd_cloexec(io::stdin(), 0).ok()?);
    file.metadata().ok()?.is_file().then_some(file)
}

fn wait() {
    let stdin = io::stdin();
    loop {
        let _ = rustix::event::poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None);
        if !is_in_background() {
            return;
        }
        std::thread::sleep(BACKGROUND_PAUSE);
    }
}

fn is_in_background() -> bool {
    rustix::termios::tcgetpgrp(io::stdin()).is_ok_and(|owner| owner != rustix::process::getpgrp())
}

fn read() -> Option<Bytes> {
    let mut piece = Vec::with_capacity(READ_BYTES);
    match rustix::io::read(io::stdin(), spare_capacity(&mut piece)) {
        Err(Errno::AGAIN | Errno::INTR) => None,
        Err(Errno::IO) if is_in_background() => None,
        _ => {
            piece.shrink_to_fit();
            Some(piece.into())
        }
    }
}
