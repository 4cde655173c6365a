//! Writes output on a thread of its own, so that a reader or a disk that stalls holds up nothing else.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use tokio::sync::mpsc;
use wire::{Channel, DaemonId, Stream};

use super::Piece;
use super::routes::name;
use crate::failure::{Failure, status};

/// The most pieces, and about the most bytes, in one write.
const BATCH: (usize, usize) = (256, 256 << 10);
/// The most files of `--output` that are open at once.
const MAX_OPEN_FILES: usize = 256;

pub(super) enum Destination {
    /// The launcher's own stdout and stderr.
    Screen,
    Files(Files),
}

pub(super) struct Files {
    appends: bool,
    begun: HashSet<Arc<Path>>,
    open: HashMap<Arc<Path>, File>,
}

/// Says that some pieces have been written, or dropped.
pub(super) struct Written {
    pub sink: usize,
    pieces: usize,
    pub debts: Vec<(DaemonId, u32)>,
    pub failure: Option<Failure>,
}

#[derive(Default)]
struct Queue(Mutex<Unwritten>, Condvar);

#[derive(Default)]
struct Unwritten {
    /// What the thread is writing, as the ranks wrote it.
    writing: Vec<(Stream, Bytes)>,
    /// Bounded by the daemons' credit.
    queued: VecDeque<Piece>,
    is_held: bool,
}

pub(super) struct Sink {
    index: usize,
    queue: Arc<Queue>,
    /// Until the first piece comes and the thread takes it.
    destination: Option<Destination>,
    written: mpsc::UnboundedSender<Written>,
    backlog: usize,
    abandoned: bool,
}

impl Sink {
    pub fn new(index: usize, destination: Destination, written: mpsc::UnboundedSender<Written>) -> Self {
        Self {
            index,
            queue: Arc::default(),
            destination: Some(destination),
            written,
            backlog: 0,
            abandoned: false,
        }
    }

    pub fn push(&mut self, piece: Piece) {
        self.backlog += 1;
        // Only a file has to be made for a stream that ends without a byte.
        let is_nothing = piece.bytes.is_empty() && matches!(self.destination, Some(Destination::Screen));
        if self.abandoned || is_nothing {
            let _ = self.written.send(Written::new(self.index, &[piece], None));
            return;
        }
        self.queue.lock().queued.push_back(piece);
        self.queue.1.notify_one();
        if let Some(mut destination) = self.destination.take() {
            let (index, queue, written) = (self.index, self.queue.clone(), self.written.clone());
            let thread = std::thread::Builder::new().spawn(move || {
                let mut batch = Vec::new();
                loop {
                    queue.take_batch(&mut batch);
                    let failure = destination.write(&batch).err();
                    queue.lock().writing.clear();
                    let is_last = failure.is_some();
                    if written.send(Written::new(index, &batch, failure)).is_err() || is_last {
                        return;
                    }
                }
            });
            if let Err(error) = thread {
                let _ = self.written.send(Written::new(
                    self.index,
                    &[],
                    Some(Failure::cannot("start a thread")(error)),
                ));
            }
        }
    }

    pub fn count(&mut self, written: &Written) {
        self.backlog -= written.pieces;
        if written.failure.is_some() {
            self.abandon();
        }
    }

    /// How many pieces are not written yet.
    pub fn backlog(&self) -> usize {
        if self.abandoned { 0 } else { self.backlog }
    }

    pub fn is_busy(&self) -> bool {
        self.backlog() > 0
    }

    pub fn is_writing(&self) -> bool {
        !self.queue.lock().writing.is_empty()
    }

    pub fn unwritten(&self) -> Vec<(Stream, Bytes)> {
        let queue = self.queue.lock();
        queue
            .writing
            .iter()
            .cloned()
            .chain(queue.queued.iter().map(|piece| (piece.stream, piece.unlabelled.clone())))
            .collect()
    }

    pub fn hold(&self, is_held: bool) {
        self.queue.lock().is_held = is_held;
        self.queue.1.notify_one();
    }

    pub fn drop_held(&mut self) {
        let mut queue = self.queue.lock();
        let (before, is_held) = (queue.queued.len(), queue.is_held);
        queue.queued.retain(|piece| !is_held || piece.unlabelled.is_empty());
        self.backlog -= before - queue.queued.len();
    }

    /// Drops what is queued, and all that comes later.
    pub fn abandon(&mut self) {
        self.abandoned = true;
        let dropped = Vec::from(std::mem::take(&mut self.queue.lock().queued));
        let _ = self.written.send(Written::new(self.index, &dropped, None));
    }
}

impl Written {
    fn new(sink: usize, pieces: &[Piece], failure: Option<Failure>) -> Self {
        Self {
            sink,
            pieces: pieces.len(),
            debts: pieces.iter().filter_map(|piece| piece.debt).collect(),
            failure,
        }
    }
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, Unwritten> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_batch(&self, batch: &mut Vec<Piece>) {
        batch.clear();
        let mut queue = self
            .1
            .wait_while(self.lock(), |queue| queue.is_held || queue.queued.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        let mut bytes = 0;
        while batch.len() < BATCH.0
            && bytes < BATCH.1
            && let Some(piece) = queue.queued.pop_front()
        {
            bytes += piece.bytes.len();
            queue.writing.push((piece.stream, piece.unlabelled.clone()));
            batch.push(piece);
        }
    }
}

impl Destination {
    /// Unless it `appends`, a file that is there is emptied first.
    pub fn files(appends: bool) -> Self {
        Self::Files(Files { appends, begun: HashSet::new(), open: HashMap::new() })
    }

    fn write(&mut self, batch: &[Piece]) -> Result<(), Failure> {
        match self {
            Self::Screen => batch.chunk_by(|a, b| a.stream.1 == b.stream.1).try_for_each(write_to_screen),
            Self::Files(files) => {
                batch.chunk_by(|a, b| a.route.file == b.route.file).try_for_each(|pieces| {
                    let Some(path) = &pieces[0].route.file else { return Ok(()) };
                    files.write(path, pieces).map_err(Failure::cannot(format!("write {}", path.display())))
                })
            }
        }
    }
}

impl Files {
    fn write(&mut self, path: &Arc<Path>, pieces: &[Piece]) -> io::Result<()> {
        let file = match self.open.remove(path) {
            Some(file) => file,
            None => {
                let appends = self.appends || !self.begun.insert(path.clone());
                path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
                File::options().create(true).write(true).append(appends).truncate(!appends).open(path)?
            }
        };
        write_all(file.as_fd(), pieces)?;
        if self.open.len() < MAX_OPEN_FILES && pieces.last().is_some_and(|last| !last.bytes.is_empty()) {
            self.open.insert(path.clone(), file);
        }
        Ok(())
    }
}

fn write_to_screen(pieces: &[Piece]) -> Result<(), Failure> {
    let channel = pieces[0].stream.1;
    let fd = if channel == Channel::Stdout { rustix::stdio::stdout() } else { rustix::stdio::stderr() };
    let is_device = || rustix::fs::fstat(fd).is_ok_and(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFCHR);
    match write_all(fd, pieces) {
        Err(Errno::PIPE) => Err(Failure::new(status::of_signal(libc::SIGPIPE), "")),
        // A job that has survived the closing of its terminal is meant to.
        Err(Errno::IO) if is_device() => Ok(()),
        outcome => outcome.map_err(Failure::cannot(format!("write to {}", name(channel)))),
    }
}

fn write_all(fd: BorrowedFd<'_>, pieces: &[Piece]) -> Result<(), Errno> {
    let mut slices: Vec<_> = pieces
        .iter()
        .filter(|piece| !piece.bytes.is_empty())
        .map(|piece| IoSlice::new(&piece.bytes))
        .collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match rustix::io::writev(fd, rest) {
            Ok(written) => IoSlice::advance_slices(&mut rest, written),
            // Whoever shares the descriptor may have made it non-blocking.
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
