//! Fences: every member daemon contributes once, and each gets all the contributions.
//!
//! Messages may come in any order, and before this daemon has heard of their fence. Neighbours whose small
//! contributions are equal share one piece, so a fence that collects nothing costs a member the same at any size.
//!
//! `auto` has to choose by size, which no member knows of the others. So it runs a first exchange that
//! suits small contributions, in which a large one is only announced. If any was, as all members then
//! know, those follow in a second exchange, around a ring.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use plan::RankSet;
use serde::{Deserialize, Serialize};
use wire::{Audience, DaemonId, DaemonSet, Message, Tag};

use crate::schedule::{Pattern, Schedule};
use crate::{Error, FenceAlgorithm};

/// The most fences that may be open on a daemon.
pub(crate) const MAX_OPEN: usize = 4096;
/// Up to this many members, Bruck takes fewer steps than the tree does.
const MAX_BRUCK_MEMBERS: u32 = 2;
/// Among fewer members, the tree's root keeps up at any size.
const MIN_RING_MEMBERS: u32 = 5;
/// From this size, copying a contribution at the tree's root costs more than a message for each member.
const LARGE_BYTES: usize = 64 << 10;
/// Contributions up to this size are compared with their neighbours'.
const SHARED_BYTES: usize = 64;
/// Pieces are joined into messages of about this size.
const BATCH_BYTES: usize = 1 << 20;

/// Names one fence.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FenceId {
    /// The ranks that take part.
    pub ranks: RankSet,
    /// How many fences over those ranks came before.
    pub round: u64,
}

/// What the fences need done, or have to tell.
#[derive(Debug)]
pub enum FenceOutput {
    /// Send this.
    Send(Audience, Message),
    /// Link to this daemon, if need be. A ring's data would otherwise go by the tree.
    Connect(DaemonId),
    /// A fence is over. Here are the contributions, each with the members that made it, in their order.
    Done(FenceId, Vec<(DaemonSet, Bytes)>),
}

/// A contribution, or `None` for one that is kept for the second exchange.
type Piece = Option<Bytes>;

/// Describes a payload of joined pieces: the first and the number of the members that made each, and its length.
#[derive(Serialize, Deserialize)]
struct Body {
    fence: FenceId,
    second: bool,
    pieces: Vec<(u32, u32, Option<u32>)>,
}

#[derive(Debug, Default)]
struct Exchange {
    schedule: Option<Schedule>,
    /// By its first member, each with the member after its last.
    pieces: BTreeMap<u32, (u32, Piece)>,
    /// How many members those cover.
    known: u32,
    received: u32,
    steps_taken: u32,
}

#[derive(Debug, Default)]
struct Fence {
    members: DaemonSet,
    first: Exchange,
    second: Exchange,
    withheld: Bytes,
    result: Option<Vec<(DaemonSet, Bytes)>>,
}

/// The fences that are open on one daemon.
#[derive(Debug)]
pub struct Fences {
    me: DaemonId,
    algorithm: FenceAlgorithm,
    fanout: u32,
    open: BTreeMap<FenceId, Fence>,
    outputs: VecDeque<FenceOutput>,
}

impl Fences {
    /// All daemons of a job must give the same `algorithm` and `fanout`.
    pub fn new(me: DaemonId, algorithm: FenceAlgorithm, fanout: u32) -> Self {
        Self { me, algorithm, fanout, open: BTreeMap::new(), outputs: VecDeque::new() }
    }

    /// Changes the algorithm of the fences that this daemon has yet to join.
    pub fn set_algorithm(&mut self, algorithm: FenceAlgorithm) {
        self.algorithm = algorithm;
    }

    /// The daemons to which this one will send in a fence among `members`, so that it can link to them early.
    pub fn partners(&self, members: &DaemonSet) -> Vec<DaemonId> {
        self.schedule(members).map(|schedule| daemons(members, &schedule.partners())).unwrap_or_default()
    }

    /// Joins a fence. Every member gives the same `members`, and rounds in order.
    pub fn contribute(&mut self, id: FenceId, members: DaemonSet, data: Bytes) -> Result<(), Error> {
        let schedule =
            self.schedule(&members).ok_or(Error::Protocol("a fence that leaves out its own host"))?;
        let withhold = self.algorithm == FenceAlgorithm::Auto
            && schedule.members >= MIN_RING_MEMBERS
            && data.len() >= LARGE_BYTES;
        let fence = self.find(&id)?;
        fence.members = members;
        if withhold {
            fence.withheld = data;
            fence.first.begin(schedule, None);
        } else {
            fence.first.begin(schedule, Some(data));
        }
        self.advance(id);
        Ok(())
    }

    /// Takes a message with [`Tag::FENCE`].
    pub fn handle(&mut self, message: Message) -> Result<(), Error> {
        let (body, mut payload) = (wire::decode::<Body>(&message.body)?, message.payload);
        let fence = self.find(&body.fence)?;
        let exchange = if body.second { &mut fence.second } else { &mut fence.first };
        for (first, count, length) in body.pieces {
            if length.is_some_and(|length| length as usize > payload.len()) {
                return Err(Error::Protocol("a piece of a fence that is cut short"));
            }
            exchange.fill(
                first..first.saturating_add(count),
                length.map(|length| payload.split_to(length as usize)),
            );
            exchange.received = exchange.received.saturating_add(count);
        }
        self.advance(body.fence);
        Ok(())
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<FenceOutput> {
        self.outputs.pop_front()
    }

    fn schedule(&self, members: &DaemonSet) -> Option<Schedule> {
        let (me, members) = (members.position(self.me)?, members.len());
        let pattern = match self.algorithm {
            FenceAlgorithm::Ring => Pattern::Ring,
            FenceAlgorithm::Bruck => Pattern::Bruck,
            FenceAlgorithm::Auto if members <= MAX_BRUCK_MEMBERS => Pattern::Bruck,
            FenceAlgorithm::Auto | FenceAlgorithm::Tree => Pattern::Tree { fanout: self.fanout },
        };
        Some(Schedule { pattern, me, members })
    }

    fn find(&mut self, id: &FenceId) -> Result<&mut Fence, Error> {
        if self.open.len() >= MAX_OPEN && !self.open.contains_key(id) {
            return Err(Error::TooManyFences);
        }
        Ok(self.open.entry(id.clone()).or_default())
    }

    fn advance(&mut self, id: FenceId) {
        if let Some(fence) = self.open.get_mut(&id) {
            fence.advance(&id, &mut self.outputs);
        }
        // A later round can finish first, and then waits for its turn.
        let oldest = FenceId { round: 0, ..id };
        while let Some((id, fence)) = self.open.range_mut(&oldest..).next()
            && id.ranks == oldest.ranks
            && let Some(result) = fence.result.take()
        {
            let id = id.clone();
            self.open.remove(&id);
            self.outputs.push_back(FenceOutput::Done(id, result));
        }
    }
}

/// A piece and the members, by their positions, that made it.
type Share = (Range<u32>, Piece);

impl Fence {
    fn advance(&mut self, id: &FenceId, outputs: &mut VecDeque<FenceOutput>) {
        let Self { members, first, second, .. } = self;
        let sending = |is_second, to: &[u32], shares: &[Share]| {
            FenceOutput::Send(daemons(members, to), pack(id, is_second, shares))
        };
        let Some(schedule) = first.advance(|to, shares| outputs.push_back(sending(false, to, shares))) else {
            return;
        };
        if second.schedule.is_none() && first.pieces.values().any(|(_, piece)| piece.is_none()) {
            let ring = Schedule { pattern: Pattern::Ring, ..schedule };
            let partners: Vec<_> = daemons(members, &ring.partners());
            outputs.extend(partners.into_iter().map(FenceOutput::Connect));
            second.begin(ring, Some(self.withheld.clone()));
        }
        if second.schedule.is_some()
            && second.advance(|to, shares| outputs.push_back(sending(true, to, shares))).is_none()
        {
            return;
        }
        let whole = |(members, piece): Share| match piece {
            None => self.second.shares(members).unwrap_or_default(),
            piece => vec![(members, piece)],
        };
        let shares = self.first.shares(0..schedule.members).into_iter().flatten().flat_map(whole);
        self.result = Some(
            shares.map(|(members, piece)| (self.members.slice(members), piece.unwrap_or_default())).collect(),
        );
    }
}

impl Exchange {
    fn begin(&mut self, schedule: Schedule, mine: Piece) {
        self.fill(schedule.me..schedule.me + 1, mine);
        self.schedule = Some(schedule);
    }

    /// Notes the piece of those of `members` that have none yet. The tree brings a subtree its own again.
    fn fill(&mut self, Range { mut start, end }: Range<u32>, piece: Piece) {
        while start < end {
            match self.pieces.range(..=start).next_back() {
                Some((_, &(known_end, _))) if known_end > start => start = known_end,
                _ => {
                    let gap_end = self.pieces.range(start..end).next().map_or(end, |(&next, _)| next);
                    self.pieces.insert(start, (gap_end, piece.clone()));
                    (self.known, start) = (self.known + (gap_end - start), gap_end);
                }
            }
        }
    }

    /// The pieces of `members`, if all have come.
    fn shares(&self, Range { mut start, end }: Range<u32>) -> Option<Vec<Share>> {
        let mut shares: Vec<Share> = Vec::new();
        while start < end {
            let (_, (its_end, piece)) =
                self.pieces.range(..=start).next_back().filter(|(_, (its_end, _))| *its_end > start)?;
            let its_end = end.min(*its_end);
            match shares.last_mut().filter(|(_, last)| length(piece) <= SHARED_BYTES && last == piece) {
                Some((members, _)) => members.end = its_end,
                None => shares.push((start..its_end, piece.clone())),
            }
            start = its_end;
        }
        Some(shares)
    }

    /// Takes every step that can be taken. Returns the schedule once nothing is left to send or receive.
    fn advance(&mut self, mut send: impl FnMut(&[u32], &[Share])) -> Option<Schedule> {
        let schedule = self.schedule?;
        while let Some(step) = schedule.step(self.steps_taken) {
            if self.known < step.count {
                return None;
            }
            let end = step.first + step.count;
            let mut shares = self.shares(step.first..end.min(schedule.members))?;
            shares.extend(self.shares(0..end.saturating_sub(schedule.members))?);
            let mut batched = 0;
            let fits = |first: &Share, next: &Share| {
                batched += length(&first.1);
                let fits = batched + length(&next.1) <= BATCH_BYTES;
                batched = if fits { batched } else { 0 };
                fits
            };
            shares.chunk_by(fits).for_each(|batch| send(&step.to, batch));
            self.steps_taken += 1;
        }
        (self.received >= schedule.expected()).then_some(schedule)
    }
}

/// The members at these positions.
fn daemons<T: FromIterator<DaemonId>>(members: &DaemonSet, positions: &[u32]) -> T {
    positions.iter().filter_map(|&position| members.slice(position..position + 1).iter().next()).collect()
}

fn length(piece: &Piece) -> usize {
    piece.as_ref().map_or(0, Bytes::len)
}

fn pack(fence: &FenceId, second: bool, shares: &[Share]) -> Message {
    let payload = match shares {
        [(_, Some(only))] => only.clone(),
        _ => shares.iter().filter_map(|(_, piece)| piece.as_deref()).collect::<Vec<_>>().concat().into(),
    };
    let describe = |(members, piece): &Share| {
        (members.start, members.len() as u32, piece.as_ref().map(|piece| piece.len() as u32))
    };
    let body = Body { fence: fence.clone(), second, pieces: shares.iter().map(describe).collect() };
    Message::new(Tag::FENCE, &body).carrying(payload)
}
