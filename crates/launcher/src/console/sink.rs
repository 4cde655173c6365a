//! Writes output on a thread of its own, so that a reader or a disk that stalls holds up nothing else.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use bytes::{Buf, Bytes};
use proto::{Error, Stream, flow};
use tokio::sync::mpsc;
use wire::DaemonId;

use super::destination::{Destination, descriptor};
use super::mark::Mark;
use super::{Author, Piece, outlet};

/// The most pieces, and about the most bytes, in one write.
const BATCH: (usize, usize) = (256, 256 << 10);
/// About the most that is kept for a snapshot once the destination has failed.
const MAX_STRANDED: usize = 16 << 20;

/// Says that some pieces have been written, or dropped.
pub(super) struct Written {
    pub sink: usize,
    pieces: usize,
    pub debts: Vec<(DaemonId, u32)>,
    pub failure: Option<Error>,
    pub warning: Option<String>,
}

/// Where the files end that go back with the job.
#[derive(Clone, Default)]
pub(super) struct Marks {
    /// Of a log's copy.
    pub copy: Mark,
    pub files: HashMap<Stream, Mark>,
}

#[derive(Default)]
struct Queue(Mutex<Unwritten>, Condvar);

#[derive(Default)]
struct Unwritten {
    /// What the thread is writing: each piece's stream, and what a snapshot would hold of it.
    writing: Vec<(Stream, Bytes)>,
    /// Bounded by the daemons' credit.
    queued: VecDeque<Piece>,
    /// They count all that is no longer here.
    marks: Marks,
    /// Whether the log has bytes that its copy lacks.
    has_lost_copy: bool,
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
    /// Whether a snapshot holds the very bytes that the destination lacks, rather than whole pieces without labels.
    is_exact: bool,
    /// What an exact sink has dropped, and the memory that this takes.
    stranded: (Vec<(Stream, Bytes)>, usize),
}

impl Sink {
    pub fn new(
        index: usize,
        destination: Destination,
        is_exact: bool,
        written: mpsc::UnboundedSender<Written>,
    ) -> Self {
        let (queue, backlog, abandoned, stranded) = Default::default();
        Self { index, queue, destination: Some(destination), written, backlog, abandoned, is_exact, stranded }
    }

    pub fn push(&mut self, piece: Piece) {
        self.backlog += 1;
        // Only a file has to be made for a stream that ends without a byte.
        let is_unused_screen =
            self.destination.as_ref().is_some_and(|it| !matches!(it, Destination::Files(_)));
        if self.abandoned || piece.bytes.is_empty() && is_unused_screen {
            return self.drop_pieces(&[piece]);
        }
        self.queue.lock().queued.push_back(piece);
        self.queue.1.notify_one();
        if let Some(destination) = self.destination.take() {
            let (index, queue, written) = (self.index, self.queue.clone(), self.written.clone());
            let is_exact = self.is_exact;
            let serve = move || queue.serve(index, destination, is_exact, &written);
            if let Err(error) = std::thread::Builder::new().spawn(serve) {
                let failure = Some(Error::cannot("start a thread")(error));
                let _ = self.written.send(Written { failure, ..Written::new(self.index, &[]) });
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

    /// Where the files end, and the ranks' output that comes after that.
    pub fn unwritten(&self) -> (Marks, Vec<(Stream, Bytes)>) {
        let queue = self.queue.lock();
        let queued = queue.queued.iter().map(|piece| piece.saved(self.is_exact));
        let pieces = queue.writing.iter().chain(&self.stranded.0).cloned().chain(queued);
        (queue.marks.clone(), pieces.filter(|(_, bytes)| !bytes.is_empty()).collect())
    }

    pub fn has_lost_copy(&self) -> bool {
        self.queue.lock().has_lost_copy
    }

    /// None of the ranks' output may be on its way.
    pub fn set_marks(&self, marks: Marks) {
        self.queue.lock().marks = marks;
    }

    pub fn hold(&self, is_held: bool) {
        self.queue.lock().is_held = is_held;
        self.queue.1.notify_one();
    }

    pub fn is_held(&self) -> bool {
        self.queue.lock().is_held
    }

    pub fn drop_held(&mut self) {
        let mut queue = self.queue.lock();
        let (before, is_held) = (queue.queued.len(), queue.is_held);
        queue.queued.retain(|piece| {
            !is_held || piece.author != Author::Rank || piece.saved(self.is_exact).1.is_empty()
        });
        self.backlog -= before - queue.queued.len();
    }

    /// Drops what is queued, and all that comes later.
    pub fn abandon(&mut self) {
        self.abandoned = true;
        let dropped = Vec::from(std::mem::take(&mut self.queue.lock().queued));
        self.drop_pieces(&dropped);
    }

    fn drop_pieces(&mut self, pieces: &[Piece]) {
        let (stranded, size) = &mut self.stranded;
        for piece in pieces.iter().filter(|piece| self.is_exact && !piece.bytes.is_empty()) {
            if *size < MAX_STRANDED {
                *size += flow::cost(&piece.bytes) as usize;
                stranded.push(piece.saved(true));
            }
        }
        let _ = self.written.send(Written::new(self.index, pieces));
    }
}

impl Written {
    fn new(sink: usize, pieces: &[Piece]) -> Self {
        let debts = pieces.iter().filter_map(|piece| piece.debt).collect();
        Self { sink, pieces: pieces.len(), debts, failure: None, warning: None }
    }
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, Unwritten> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(
        &self,
        sink: usize,
        mut destination: Destination,
        is_exact: bool,
        written: &mpsc::UnboundedSender<Written>,
    ) {
        let mut batch = Vec::new();
        loop {
            let copied = self.take_batch(&mut batch, is_exact);
            let outcome = destination.write(&batch, copied);
            if outcome.warning.is_some() {
                self.lock().has_lost_copy = true;
            }
            let stalled = self.settle(&mut batch, outcome.bytes, is_exact.then_some(&destination));
            let (is_last, failure, warning) = (outcome.failure.is_some(), outcome.failure, outcome.warning);
            if written.send(Written { failure, warning, ..Written::new(sink, &batch) }).is_err() || is_last {
                return;
            }
            if let Some(pause) = destination.pause() {
                let bytes =
                    |queue: &Unwritten| queue.queued.iter().map(|piece| piece.bytes.len()).sum::<usize>();
                let is_small =
                    |queue: &mut Unwritten| queue.queued.len() < BATCH.0 && bytes(queue) < BATCH.1 / 16;
                drop(self.1.wait_timeout_while(self.lock(), pause, is_small));
            }
            stalled.into_iter().for_each(|stream| outlet::await_room(descriptor(stream.1)));
        }
    }

    /// Returns the length of the log's copy.
    fn take_batch(&self, batch: &mut Vec<Piece>, is_exact: bool) -> u64 {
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
            queue.writing.push(piece.saved(is_exact));
            batch.push(piece);
        }
        queue.marks.copy.length
    }

    /// Notes that the first `bytes` of `batch` are written. An `exact` destination's rest goes back to the queue, and
    /// the stream that it starts with is returned.
    fn settle(
        &self,
        batch: &mut Vec<Piece>,
        mut bytes: usize,
        exact: Option<&Destination>,
    ) -> Option<Stream> {
        let queue = &mut *self.lock();
        queue.writing.clear();
        let destination = exact?;
        let first_unfinished = batch.iter_mut().position(|piece| {
            let done = &piece.bytes[..bytes.min(piece.bytes.len())];
            match destination {
                Destination::Log(..) if piece.author != Author::Launcher => queue.marks.copy.advance(done),
                Destination::Files(_) => queue.marks.files.entry(piece.stream).or_default().advance(done),
                _ => {}
            }
            let done = done.len();
            bytes -= done;
            piece.bytes.advance(done);
            !piece.bytes.is_empty()
        })?;
        batch.drain(first_unfinished..).rev().for_each(|piece| queue.queued.push_front(piece));
        queue.queued.front().map(|piece| piece.stream)
    }
}
