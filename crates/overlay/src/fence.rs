//! Fences: every member daemon contributes once, and each gets all the contributions.
//!
//! Messages may come in any order, and before this daemon has heard of their fence.
//!
//! `auto` has to choose by size, which no member knows of the others. So it runs a first exchange that
//! suits small contributions, in which a large one is only announced. If any was, as all members then
//! know, those follow in a second exchange, around a ring.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use plan::RankSet;
use serde::{Deserialize, Serialize};
use wire::{Audience, DaemonId, FenceAlgorithm, Message, Tag};

use crate::Error;
use crate::schedule::{Pattern, Schedule};

/// The most fences that may be open on a daemon.
pub(crate) const MAX_OPEN: usize = 4096;
/// Up to this many members, Bruck takes no more steps than the tree does.
const MAX_BRUCK_MEMBERS: u32 = 4;
/// From this size, copying a contribution at the tree's root costs more than a message for each member.
const LARGE_BYTES: usize = 64 << 10;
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
    /// A fence is over. Here are the contributions, in the order of its members.
    Done(FenceId, Vec<Bytes>),
}

/// A contribution, or `None` for one that is kept for the second exchange.
type Piece = Option<Bytes>;

/// Describes a payload of joined pieces: whose each is, and how long.
#[derive(Serialize, Deserialize)]
struct Body {
    fence: FenceId,
    second: bool,
    pieces: Vec<(u32, Option<u32>)>,
}

#[derive(Debug, Default)]
struct Exchange {
    schedule: Option<Schedule>,
    pieces: BTreeMap<u32, Piece>,
    received: u32,
    steps_taken: u32,
}

#[derive(Debug, Default)]
struct Fence {
    members: Vec<DaemonId>,
    first: Exchange,
    second: Exchange,
    withheld: Bytes,
    result: Option<Vec<Bytes>>,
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

    /// The daemons to which this one will send in a fence among `members`, so that it can link to them early.
    pub fn partners(&self, members: &[DaemonId]) -> Vec<DaemonId> {
        let partners = self.schedule(members).map(|schedule| schedule.partners());
        partners.into_iter().flatten().map(|member| members[member as usize]).collect()
    }

    /// Joins a fence. Every member gives the same `members`, in the same order, and rounds in order.
    pub fn contribute(&mut self, id: FenceId, members: Vec<DaemonId>, data: Bytes) -> Result<(), Error> {
        let schedule =
            self.schedule(&members).ok_or(Error::Protocol("a fence that leaves out its own host"))?;
        let withhold = self.algorithm == FenceAlgorithm::Auto
            && schedule.members > MAX_BRUCK_MEMBERS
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
        for (member, length) in body.pieces {
            if length.is_some_and(|length| length as usize > payload.len()) {
                return Err(Error::Protocol("a piece of a fence that is cut short"));
            }
            exchange.pieces.insert(member, length.map(|length| payload.split_to(length as usize)));
            exchange.received += 1;
        }
        self.advance(body.fence);
        Ok(())
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<FenceOutput> {
        self.outputs.pop_front()
    }

    fn schedule(&self, members: &[DaemonId]) -> Option<Schedule> {
        let me = members.iter().position(|&member| member == self.me)? as u32;
        let members = members.len() as u32;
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

impl Fence {
    fn advance(&mut self, id: &FenceId, outputs: &mut VecDeque<FenceOutput>) {
        let mut send = |second, to: &[u32], pieces: &[(u32, &Piece)]| {
            let audience = to.iter().map(|&member| self.members[member as usize]).collect();
            outputs.push_back(FenceOutput::Send(audience, pack(id, second, pieces)));
        };
        let Some(schedule) = self.first.advance(|to, pieces| send(false, to, pieces)) else { return };
        if self.second.schedule.is_none() && self.first.pieces.values().any(Option::is_none) {
            self.second.begin(Schedule { pattern: Pattern::Ring, ..schedule }, Some(self.withheld.clone()));
        }
        if self.second.schedule.is_some()
            && self.second.advance(|to, pieces| send(true, to, pieces)).is_none()
        {
            return;
        }
        let piece =
            |member| [&self.first, &self.second].iter().find_map(|half| half.pieces.get(&member)?.clone());
        self.result = Some((0..schedule.members).map(|member| piece(member).unwrap_or_default()).collect());
    }
}

impl Exchange {
    fn begin(&mut self, schedule: Schedule, mine: Piece) {
        self.pieces.insert(schedule.me, mine);
        self.schedule = Some(schedule);
    }

    /// Takes every step that can be taken. Returns the schedule once nothing is left to send or receive.
    fn advance(&mut self, mut send: impl FnMut(&[u32], &[(u32, &Piece)])) -> Option<Schedule> {
        let schedule = self.schedule?;
        while let Some(step) = schedule.step(self.steps_taken) {
            if self.pieces.len() < step.count as usize {
                return None;
            }
            let members = (0..step.count).map(|offset| (step.first + offset) % schedule.members);
            let pieces: Vec<_> =
                members.map(|member| Some((member, self.pieces.get(&member)?))).collect::<Option<_>>()?;
            let length = |(_, piece): &(u32, &Piece)| piece.as_ref().map_or(0, Bytes::len);
            let mut batched = 0;
            let fits = |first: &_, next: &_| {
                batched += length(first);
                let fits = batched + length(next) <= BATCH_BYTES;
                batched = if fits { batched } else { 0 };
                fits
            };
            pieces.chunk_by(fits).for_each(|batch| send(&step.to, batch));
            self.steps_taken += 1;
        }
        (self.received >= schedule.expected()).then_some(schedule)
    }
}

fn pack(fence: &FenceId, second: bool, pieces: &[(u32, &Piece)]) -> Message {
    let payload = match pieces {
        [(_, Some(only))] => only.clone(),
        _ => pieces.iter().filter_map(|(_, piece)| piece.as_deref()).collect::<Vec<_>>().concat().into(),
    };
    let lengths =
        pieces.iter().map(|(member, piece)| (*member, piece.as_ref().map(|piece| piece.len() as u32)));
    Message::new(Tag::FENCE, &Body { fence: fence.clone(), second, pieces: lengths.collect() })
        .carrying(payload)
}
