//! Reads the ranks' stdout and stderr, as fast as the launcher gives credit, and cuts them at line ends.
//!
//! In a job of several ranks, a piece either ends with a newline or has none.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use bytes::Bytes;
use link::wait;
use plan::Rank;
use proto::flow::{self, PIECE_BYTES};
use proto::{Channel, Spec, Stream};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::labels::{Labelled, Role};
use crate::poller::Poller;

/// How long the start of a line waits for its end before it is shown, as a prompt must be.
const PROMPT_DELAY: Duration = Duration::from_millis(20);
/// Text that comes in bursts of this size comes from a buffer, which has the rest of the last line.
const BURST_BYTES: usize = 4096;
/// What a pipe holds by default. One that is found full is widened, so that a flood takes fewer turns.
const NARROW_PIPE: usize = 64 << 10;
/// A user's pipes may hold only so much between them.
const MAX_WIDENED: usize = 8;
/// How much of a rank's stderr is kept, to be quoted if it fails.
const TAIL_BYTES: usize = 2048;

/// What has been read from a stream.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Text {
    #[serde(with = "serde_bytes")]
    unsent: Vec<u8>,
    #[serde(with = "serde_bytes")]
    tail: Vec<u8>,
}

/// Part of the snapshot format.
pub(crate) type Saved = Vec<(Stream, Text)>;

struct Outlet {
    /// `None` once it has ended.
    fd: Option<OwnedFd>,
    text: Text,
    is_terminal: bool,
    /// When the unfinished line is sent as it is.
    due: Option<Instant>,
    /// Whether others wait for this stream, so that its next piece needs no credit.
    urgent: bool,
}

pub(crate) struct Outputs {
    poller: Poller,
    outlets: BTreeMap<Stream, Outlet>,
    /// The tails of the stderr streams that have ended.
    last_words: BTreeMap<Rank, Vec<u8>>,
    /// In order of time. An entry whose outlet is due at another time is stale.
    timers: VecDeque<(Instant, Stream)>,
    /// The urgent streams, each with the time when the launcher will have stopped waiting for it.
    urgent: Vec<(Stream, Instant)>,
    /// The streams whose pipes have been widened.
    widened: Vec<Stream>,
    pieces: VecDeque<(Stream, Bytes)>,
    credit: i64,
    sent: u64,
    by_lines: bool,
    /// Whether the writers are dead, so that an empty pipe has ended whoever else holds it.
    closing: bool,
}

impl Outputs {
    pub fn new(spec: &Spec) -> io::Result<Self> {
        Ok(Self {
            poller: Poller::new()?,
            outlets: BTreeMap::new(),
            last_words: BTreeMap::new(),
            timers: VecDeque::new(),
            urgent: Vec::new(),
            widened: Vec::new(),
            pieces: VecDeque::new(),
            credit: flow::output_window(spec).into(),
            sent: 0,
            by_lines: spec.job.placement.size() > 1,
            closing: false,
        })
    }

    pub fn add(&mut self, stream: Stream, fd: OwnedFd) -> io::Result<()> {
        self.insert(stream, Some(fd), Text::default())
    }

    fn insert(&mut self, stream: Stream, fd: Option<OwnedFd>, text: Text) -> io::Result<()> {
        fd.iter().try_for_each(|fd| self.poller.add(fd, token(stream), EventFlags::IN))?;
        let is_terminal = fd.as_ref().is_some_and(rustix::termios::isatty);
        self.outlets.insert(stream, Outlet { fd, text, is_terminal, due: None, urgent: false });
        Ok(())
    }

    pub fn ends(&self) -> impl Iterator<Item = (u64, BorrowedFd<'_>)> {
        self.outlets.iter().filter_map(|(&stream, outlet)| {
            Some((Role::Output.label(token(stream)), outlet.fd.as_ref()?.as_fd()))
        })
    }

    pub fn save(&self) -> Saved {
        self.outlets.iter().map(|(&stream, outlet)| (stream, outlet.text.clone())).collect()
    }

    pub fn load(&mut self, saved: Saved, ends: &mut Labelled) -> io::Result<()> {
        for (stream, text) in saved {
            self.insert(stream, ends.remove(&Role::Output.label(token(stream))), text)?;
            self.poller.mark(token(stream));
        }
        Ok(())
    }

    /// Drops every stream, with what it holds.
    pub fn forget(&mut self) {
        self.outlets.clear();
    }

    /// Gives every stream that has something a turn. Returns whether there was any, and credit for it.
    pub fn catch_up(&mut self) -> bool {
        self.poller.collect();
        let has_work = self.credit > 0 && self.poller.waiting() > 0;
        self.work();
        has_work
    }

    /// Waits until [`Self::work`] has some.
    pub async fn ready(&mut self) {
        if self.credit > 0 {
            tokio::select! {
                () = self.poller.ready() => {}
                () = wait::until(self.timers.front().map(|&(due, _)| due)) => {}
            }
        } else if self.urgent.is_empty() {
            std::future::pending().await
        } else {
            // Nothing says when one pipe among those that wait their turn has more.
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub fn work(&mut self) {
        let now = Instant::now();
        for (due, stream) in self.timers.drain(..self.timers.partition_point(|&(due, _)| due <= now)) {
            if self.outlets.get(&stream).is_some_and(|outlet| outlet.due == Some(due)) {
                self.poller.mark(token(stream));
            }
        }
        for (stream, until) in std::mem::take(&mut self.urgent) {
            self.serve(stream, now);
            let Some(outlet) = self.outlets.get_mut(&stream) else { continue };
            outlet.urgent &= now < until;
            self.urgent.extend(outlet.urgent.then_some((stream, until)));
        }
        for _ in 0..self.poller.waiting() {
            if self.credit > 0
                && let Some(token) = self.poller.next_turn()
            {
                self.serve(stream_of(token), now);
            }
        }
    }

    fn serve(&mut self, stream: Stream, now: Instant) {
        let Some(outlet) = self.outlets.get_mut(&stream) else { return };
        let fresh = outlet.read(stream.1, self.closing);
        if let Some(fd) = outlet.fd.as_ref().filter(|_| {
            fresh >= NARROW_PIPE && self.widened.len() < MAX_WIDENED && !self.widened.contains(&stream)
        }) {
            let _ = rustix::pipe::fcntl_setpipe_size(fd, 2 * PIECE_BYTES);
            self.widened.push(stream);
        }
        let (unsent, ended) = (&mut outlet.text.unsent, outlet.fd.is_none());
        let whole =
            if self.by_lines { memchr::memrchr(b'\n', unsent).map_or(0, |at| at + 1) } else { unsent.len() };
        let rest = (whole > 0).then(|| unsent.split_off(whole));
        let lines = Bytes::from(rest.map(|rest| std::mem::replace(unsent, rest)).unwrap_or_default());

        if !lines.is_empty() || unsent.is_empty() {
            outlet.due = None;
        }
        let overdue = outlet.due.is_some_and(|due| due <= now) || outlet.urgent && lines.is_empty();
        let flush = ended || overdue || unsent.len() >= NARROW_PIPE;
        let start = if flush { Bytes::from(std::mem::take(unsent)) } else { Bytes::new() };
        let buffered = !lines.is_empty() && !outlet.is_terminal && is_from_buffer(fresh, unsent);
        if unsent.is_empty() {
            outlet.due = None;
        } else if outlet.due.is_none() && !buffered && (fresh > 0 || !lines.is_empty()) {
            outlet.due = Some(now + PROMPT_DELAY);
            self.timers.push_back((now + PROMPT_DELAY, stream));
        }
        outlet.urgent &= !ended && lines.is_empty() && start.is_empty();

        // A short read has emptied a pipe, but its end may have come with the same edge.
        if !ended && fresh > 0 {
            self.poller.mark(token(stream));
        }
        let last = ended.then(Bytes::new);
        for piece in [lines, start].into_iter().filter(|piece| !piece.is_empty()).chain(last) {
            self.credit -= i64::from(flow::cost(&piece));
            self.sent += piece.len() as u64;
            self.pieces.push_back((stream, piece));
        }
        if ended && let Some(outlet) = self.outlets.remove(&stream).filter(|_| stream.1 == Channel::Stderr) {
            self.last_words.insert(stream.0, outlet.text.tail);
        }
    }

    /// The next piece to send. An empty one ends its stream.
    pub fn poll(&mut self) -> Option<(Stream, Bytes)> {
        self.pieces.pop_front()
    }

    /// For a single rank that is no longer alone.
    pub fn cut_at_lines(&mut self) {
        self.by_lines = true;
    }

    pub fn grant(&mut self, credit: u32) {
        self.credit += i64::from(credit);
    }

    /// Sends the next piece of `stream` as soon as there is any.
    pub fn hurry(&mut self, stream: Stream) {
        if let Some(outlet) = self.outlets.get_mut(&stream).filter(|outlet| !outlet.urgent) {
            outlet.urgent = true;
            self.urgent.push((stream, Instant::now() + flow::LINE_TIMEOUT));
            self.work();
        }
    }

    /// The end of what `rank` has written to stderr, also where that still waits for credit.
    pub fn last_words(&mut self, rank: Rank) -> Bytes {
        let stream = Stream(rank, Channel::Stderr);
        let Some(outlet) = self.outlets.get_mut(&stream) else {
            return self.last_words.remove(&rank).unwrap_or_default().into();
        };
        // A terminal gives its contents in small pieces.
        while outlet.text.unsent.len() < 3 * PIECE_BYTES && outlet.read(stream.1, false) > 0 {}
        self.poller.mark(token(stream));
        outlet.text.tail.clone().into()
    }

    pub fn resize(&self, size: (u16, u16)) {
        for fd in
            self.outlets.values().filter(|outlet| outlet.is_terminal).filter_map(|outlet| outlet.fd.as_ref())
        {
            let _ = sys::terminal::resize(fd, size);
        }
    }

    /// Ends each stream once it is empty.
    pub fn close(&mut self) {
        self.closing = true;
        self.outlets.keys().for_each(|&stream| self.poller.mark(token(stream)));
    }

    pub fn have_ended(&self) -> bool {
        self.outlets.is_empty()
    }

    /// Whether the launcher's reader is what holds the streams up.
    pub fn is_held_up(&self) -> bool {
        self.credit <= 0
    }

    /// How many bytes have been sent in all.
    pub fn sent(&self) -> u64 {
        self.sent
    }
}

impl Outlet {
    /// Reads once, and returns how much came.
    fn read(&mut self, channel: Channel, closing: bool) -> usize {
        let (Some(fd), Text { unsent, tail }) = (&self.fd, &mut self.text) else { return 0 };
        // The buffer becomes the piece that is sent, so it is no larger than what waits.
        let (before, waiting) = (unsent.len(), rustix::io::ioctl_fionread(fd).unwrap_or(0) as usize);
        unsent.reserve_exact(waiting.clamp(1, PIECE_BYTES));
        match rustix::io::retry_on_intr(|| rustix::io::read(fd, spare_capacity(unsent))) {
            Ok(1..) => {}
            Err(Errno::AGAIN) if !closing => {}
            // A terminal ends with `EIO`.
            _ => self.fd = None,
        }
        let fresh = &unsent[before..];
        if channel == Channel::Stderr {
            tail.extend_from_slice(&fresh[fresh.len().saturating_sub(TAIL_BYTES)..]);
            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        }
        fresh.len()
    }
}

/// Whether a burst of so many bytes, which ends with the `start` of a line, is a buffer's worth of text. C's buffers
/// are whole blocks. Python's end anywhere, and so does a long menu with its prompt.
fn is_from_buffer(burst: usize, start: &[u8]) -> bool {
    let is_prompt =
        !burst.is_multiple_of(BURST_BYTES) && start.last().is_some_and(|last| b" :?>".contains(last));
    burst >= BURST_BYTES && !is_prompt && memchr::memchr2(0, b'\r', start).is_none()
}

fn token(Stream(rank, channel): Stream) -> u64 {
    u64::from(rank.0) << 1 | channel as u64
}

fn stream_of(token: u64) -> Stream {
    Stream(Rank((token >> 1) as u32), if token & 1 == 0 { Channel::Stdout } else { Channel::Stderr })
}
