//! Merges streams into one file so that no line is torn, and labels the lines.
//!
//! The start of a line is shown at once, and its stream then has the *floor*: others wait until the line ends.
//! A stream loses the floor by pausing while others wait, since it may be waiting for them in turn.

use std::collections::{HashSet, VecDeque};
use std::time::Instant;

use bytes::Bytes;
use proto::Stream;
use proto::flow::LINE_TIMEOUT;
use serde::{Deserialize, Serialize};

use super::Piece;

/// A line longer than this loses the floor.
const MAX_LINE: usize = 64 << 20;
/// A smaller piece is a dot or a progress bar, and does not count as the line going on.
const REAL_PROGRESS: usize = 4096;

struct Floor {
    stream: Stream,
    length: usize,
    /// Whether its daemon has been asked for the next piece.
    urged: bool,
    deadline: Option<Instant>,
}

/// The unfinished line that was shown last. Part of the snapshot format.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct OpenLine {
    pub stream: Stream,
    has_floor: bool,
}

pub(super) struct Merge {
    /// Whether streams wait for each other. A single rank's need not.
    pub take_turns: bool,
    floor: Option<Floor>,
    /// Bounded by the daemons' credit.
    waiting: VecDeque<Piece>,
    /// The streams that have lost the floor in mid-line, and do not get it again for that line.
    interrupted: HashSet<Stream>,
    /// The stream whose unfinished line was shown last.
    open_line: Option<Stream>,
    ready: VecDeque<Piece>,
}

impl Merge {
    pub fn new(take_turns: bool) -> Self {
        let (waiting, ready) = Default::default();
        Self { take_turns, floor: None, waiting, interrupted: HashSet::new(), open_line: None, ready }
    }

    pub fn push(&mut self, piece: Piece) {
        if self.floor.as_ref().is_some_and(|floor| floor.stream != piece.stream) {
            self.waiting.push_back(piece);
        } else {
            self.show(piece);
            self.advance();
        }
    }

    /// The next piece to write.
    pub fn poll(&mut self) -> Option<Piece> {
        self.ready.pop_front()
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Piece> {
        self.waiting.iter()
    }

    pub fn drop_waiting(&mut self) {
        self.waiting.clear();
    }

    pub fn open_line(&self) -> Option<OpenLine> {
        let has_floor = |stream| self.floor.as_ref().is_some_and(|floor| floor.stream == stream);
        self.open_line.map(|stream| OpenLine { stream, has_floor: has_floor(stream) })
    }

    /// Goes on in a line that was begun before a snapshot. Nothing may be waiting.
    pub fn reopen(&mut self, OpenLine { stream, has_floor }: OpenLine) {
        self.open_line = Some(stream);
        self.floor = has_floor.then_some(Floor { stream, length: 0, urged: false, deadline: None });
    }

    /// Says that all has been written. Returns the stream that others wait for, once for each of its pieces.
    pub fn urge(&mut self, now: impl FnOnce() -> Instant) -> Option<Stream> {
        let floor = self.floor.as_mut().filter(|_| !self.waiting.is_empty())?;
        floor.deadline.get_or_insert_with(|| now() + LINE_TIMEOUT);
        (!std::mem::replace(&mut floor.urged, true)).then_some(floor.stream)
    }

    /// When [`Self::expire`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.floor.as_ref()?.deadline
    }

    pub fn expire(&mut self, now: Instant) {
        if let Some(floor) =
            self.floor.take_if(|floor| floor.deadline.is_some_and(|deadline| deadline <= now))
        {
            self.interrupted.insert(floor.stream);
            self.advance();
        }
    }

    /// Shows all that waits, since no more will come.
    pub fn release(&mut self) {
        while self.floor.take().is_some() {
            self.advance();
        }
    }

    /// Makes way for a line of the launcher's. Returns the stream whose line needs a newline first.
    pub fn break_line(&mut self) -> Option<Stream> {
        self.open_line.take()
    }

    fn advance(&mut self) {
        let may_speak = |floor: &Option<Floor>, piece: &Piece| {
            floor.as_ref().is_none_or(|floor| floor.stream == piece.stream)
        };
        while let Some(piece) = self
            .waiting
            .iter()
            .position(|piece| may_speak(&self.floor, piece))
            .and_then(|at| self.waiting.remove(at))
        {
            self.show(piece);
        }
    }

    fn show(&mut self, mut piece: Piece) {
        let (stream, length) = (piece.stream, piece.bytes.len());
        let is_unfinished = piece.bytes.last().is_some_and(|&last| last != b'\n');
        let floor = self.floor.take().unwrap_or(Floor { stream, length: 0, urged: false, deadline: None });
        if !is_unfinished {
            self.interrupted.remove(&stream);
        } else if floor.length > MAX_LINE || length < REAL_PROGRESS && piece.bytes.contains(&b'\r') {
            self.interrupted.insert(stream);
        } else if self.take_turns && !self.interrupted.contains(&stream) {
            let deadline = floor.deadline.filter(|_| length < REAL_PROGRESS);
            self.floor = Some(Floor { stream, length: floor.length + length, urged: false, deadline });
        }

        if length > 0 {
            if let Some(label) = &piece.route.label {
                piece.bytes = self.labelled(label, &piece);
            }
            self.open_line = is_unfinished.then_some(stream);
        } else if piece.route.label.is_some() && self.open_line.take_if(|open| *open == stream).is_some() {
            piece.bytes = Bytes::from_static(b"\n");
        }
        self.ready.push_back(piece);
    }

    fn labelled(&self, label: &str, piece: &Piece) -> Bytes {
        let mut out = Vec::with_capacity(piece.bytes.len() + 64);
        let time = piece.route.timestamp.as_deref().map(sys::time::local_now).unwrap_or_default();
        let mut at_start = self.open_line != Some(piece.stream);
        if at_start && self.open_line.is_some() {
            out.push(b'\n');
        }
        let ends = memchr::memchr_iter(b'\n', &piece.bytes).map(|at| at + 1).chain([piece.bytes.len()]);
        let mut start = 0;
        for end in ends {
            if start < end && std::mem::replace(&mut at_start, true) {
                out.extend_from_slice(&time);
                out.extend_from_slice(label.as_bytes());
            }
            out.extend_from_slice(&piece.bytes[start..end]);
            start = end;
        }
        out.into()
    }
}

#[cfg(test)]
mod tests {
    use plan::Rank;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use proto::Channel;

    use super::*;

    fn push(merge: &mut Merge, rank: u32, text: &str) {
        let stream = Stream(Rank(rank), Channel::Stdout);
        merge.push(Piece {
            stream,
            bytes: Bytes::copy_from_slice(text.as_bytes()),
            unlabelled: Bytes::new(),
            route: super::super::Route { label: Some(format!("[{rank}] ").into()), ..Default::default() },
            debt: None,
            author: super::super::Author::Rank,
        });
    }

    fn shown(merge: &mut Merge) -> String {
        std::iter::from_fn(|| merge.poll())
            .map(|piece| String::from_utf8(piece.bytes.into()).unwrap())
            .collect()
    }

    #[test]
    fn a_line_that_pauses_holds_others_up_only_so_long() {
        let (mut merge, now) = (Merge::new(true), Instant::now());
        push(&mut merge, 0, "name? ");
        assert_eq!((merge.urge(|| now), merge.deadline()), (None, None));
        push(&mut merge, 1, "hello\n");
        assert_eq!(shown(&mut merge), "[0] name? ");
        assert_eq!((merge.urge(|| now).map(|stream| stream.0), merge.urge(|| now)), (Some(Rank(0)), None));
        merge.expire(now + LINE_TIMEOUT);
        push(&mut merge, 0, ".");
        push(&mut merge, 1, "again\n");
        assert_eq!(shown(&mut merge), "\n[1] hello\n[0] .\n[1] again\n");
    }

    #[test]
    fn a_progress_bar_holds_nobody_up() {
        let mut merge = Merge::new(true);
        push(&mut merge, 0, "\r10%");
        push(&mut merge, 1, "hello\n");
        assert_eq!(shown(&mut merge), "[0] \r10%\n[1] hello\n");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_ranks_lines_come_out_whole_and_in_order(pieces in prop::collection::vec((0..4u32, "[a-z]{1,3}|([a-z]{0,3}\n){1,3}"), 0..40)) {
            let mut merge = Merge::new(true);
            pieces.iter().for_each(|(rank, text)| push(&mut merge, *rank, text));
            (0..4).for_each(|rank| push(&mut merge, rank, ""));
            let shown = shown(&mut merge);
            for rank in 0..4 {
                let written: String = pieces.iter().filter(|piece| piece.0 == rank).map(|piece| &*piece.1).collect();
                let label = format!("[{rank}] ");
                prop_assert!(shown.lines().filter_map(|line| line.strip_prefix(&label)).eq(written.lines()));
            }
        }
    }
}
