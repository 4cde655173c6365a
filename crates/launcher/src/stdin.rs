//! Reads the launcher's stdin, no further ahead than the slowest rank that takes it, and goes back in it when the
//! job goes back to a snapshot.

mod pipeline;

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, IsTerminal, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use bytes::Bytes;
use proto::flow::INPUT_WINDOW;
use proto::{Error, Plan, Readers, flow};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::task::{JoinHandle, spawn_blocking};
use wire::DaemonId;

use self::pipeline::{Digest, Finding, Fingerprint, HEAD_BYTES, Skip};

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
    /// Stdin is not what the job needs, so no more of it is passed on, not even its end.
    Refused,
}

/// A place in stdin. Part of the snapshot format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Mark {
    /// How much the job had been sent.
    position: u64,
    has_ended: bool,
    file: Option<Place>,
    /// What the job has had of the last stdin that gave it anything, unless that was a file or a terminal.
    #[serde(default)]
    pipeline: Option<Fingerprint>,
}

impl Mark {
    /// How much the job has had of a stdin that can be neither read again nor recognised, if it is in the middle of one.
    pub fn piped_bytes(&self) -> Option<u64> {
        let is_unknown = self.file.is_none() && self.pipeline.is_none();
        (is_unknown && !self.has_ended && self.position > 0).then_some(self.position)
    }
}

/// The file that stdin was, and the offset in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Place {
    path: OsString,
    offset: u64,
    modified: (i64, i64),
}

pub(crate) struct Stdin {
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
    /// Of this stdin, up to where `history` begins. `None` if no later launcher needs to recognise it.
    digest: Option<Digest>,
    /// What the job has had of an earlier launcher's stdin.
    inherited: Option<Fingerprint>,
    /// While this stdin may be that one again.
    skip: Option<Box<Skip>>,
    /// Whether the command line is one that was run before, so that the same stdin is expected.
    is_resumed: bool,
    news: Option<Result<String, Error>>,
}

impl Stdin {
    pub fn new(Plan { spec, policy, .. }: &Plan) -> Self {
        let is_pipeline = spec.takes_images() && !io::stdin().is_terminal() && as_file().is_none();
        Self {
            state: State::Idle,
            position: 0,
            has_ended: spec.settings.readers == Readers::Nobody,
            history: (spec.is_savable() || policy.max_restarts > 0).then(Default::default),
            replay: VecDeque::new(),
            start: 0,
            taken: BTreeMap::new(),
            digest: is_pipeline.then(Digest::default),
            inherited: None,
            skip: None,
            is_resumed: policy.resume,
            news: None,
        }
    }

    /// What the user should know about the last read, or why the job cannot go on with this stdin.
    pub fn take_news(&mut self) -> Option<Result<String, Error>> {
        self.news.take()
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
                    match (piece, self.skip.take()) {
                        (Some(piece), Some(skip)) => self.recognise(skip, piece),
                        (piece, skip) => {
                            self.skip = skip;
                            self.replay.extend(piece);
                        }
                    }
                    return self.advance();
                }
                State::Refused => std::future::pending().await,
                // Even a job that has had all of a pipeline reads it again, or its writer would die of SIGPIPE.
                _ if !is_wanted && self.skip.is_none() => std::future::pending().await,
                _ if !self.replay.is_empty() => return self.advance(),
                State::Idle => self.state = State::Waiting(spawn_blocking(wait)),
                State::Waiting(task) => {
                    let _ = task.await;
                    self.state = State::Reading(spawn_blocking(read));
                }
            }
        }
    }

    fn recognise(&mut self, skip: Box<Skip>, piece: Bytes) {
        let (had, is_last) = (self.inherited.as_ref().map_or(0, |it| it.length), piece.is_empty());
        let rest = match skip.take(piece) {
            Finding::Undecided(skip) => return self.skip = Some(skip),
            _ if self.has_ended => return,
            Finding::Same(digest, rest) => {
                self.digest = self.digest.take().and(Some(*digest));
                // So few bytes may be the same by chance.
                self.news = (had < HEAD_BYTES as u64)
                    .then(|| Ok(format!("skipped the first {had} bytes of stdin, which the job has had")));
                rest
            }
            Finding::Other(bytes) => {
                self.news = (self.is_resumed && !bytes.is_empty()).then(|| {
                    Ok(format!(
                        "the job has had {had} bytes of stdin already, and the new stdin, which begins otherwise, follows them"
                    ))
                });
                bytes
            }
            Finding::Changed => {
                self.state = State::Refused;
                return self.news = Some(Err(Error::launcher(format!(
                    "stdin begins as it did before, but does not repeat the {had} bytes that the job has had"
                ))
                .help("give the same input again, or only what follows those bytes")));
            }
        };
        self.replay.extend((!rest.is_empty()).then_some(rest).into_iter().chain(is_last.then(Bytes::new)));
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
                self.digest.iter_mut().for_each(|digest| digest.add(&oldest));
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
        // Until a file is known to be the job's input, a place in it means nothing.
        let file = file().filter(|_| self.skip.is_none() && !matches!(self.state, State::Refused));
        let pipeline = if file.is_none() { self.fingerprint() } else { None };
        Mark { position: self.position, has_ended: self.has_ended, file, pipeline }
    }

    fn fingerprint(&self) -> Option<Fingerprint> {
        let own = self.digest.clone().and_then(|mut digest| {
            self.history.as_ref()?.0.iter().for_each(|piece| digest.add(piece));
            digest.fingerprint()
        });
        own.or_else(|| self.inherited.clone())
    }

    /// Makes the input go on from `mark`, which this launcher has passed, or else an earlier one made.
    /// Returns what the user should know about that.
    pub async fn rewind(&mut self, mark: &Mark, has_passed: bool) -> Result<Option<String>, Error> {
        if self.is_reading() {
            self.next().await;
            self.take_news().transpose()?;
        }
        if !has_passed {
            self.inherited = mark.pipeline.clone();
            self.skip = mark.pipeline.clone().filter(|_| !io::stdin().is_terminal()).map(Skip::new);
        }
        let is_midway = !mark.has_ended && mark.position > 0;
        let warning = match &mark.file {
            Some(place) if is_midway || has_passed && !mark.has_ended => {
                let path = place.path.display();
                let is_changed = place
                    .seek(has_passed)
                    .map_err(Error::cannot(format!("go on reading stdin from {path}")))?;
                (self.replay, self.history) = (VecDeque::new(), None);
                is_changed.then(|| format!("stdin goes on in {path}, which has changed since the snapshot"))
            }
            _ if has_passed => self.recall(mark).map(|()| None)?,
            _ => None,
        };
        (self.position, self.has_ended) = (mark.position, mark.has_ended);
        Ok(warning)
    }

    fn recall(&mut self, mark: &Mark) -> Result<(), Error> {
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
        Err(Error::launcher("cannot go back: the job has read too much of stdin since")
            .help("redirect stdin from a file, which can be read again"))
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
