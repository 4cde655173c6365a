//! All that a process knows of its job, and how the hub's notices change it.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use hub::frame;
use hub::protocol::{Ending, FIRST_TOOL, Facts, Fate, Notice, Refusal, Request, Welcome};
use plan::Rank;

use crate::attendance::Part;
use crate::inbox::Inbox;
use crate::line::{Interrupt, Line};
use crate::losses::Handlers;
use crate::outbox::Outbox;
use crate::{Error, Result, stowage};

const READ_BYTES: usize = 256 << 10;

pub(crate) struct State {
    pub reader: frame::Reader,
    pub buffer: Vec<u8>,
    /// Frames for the hub.
    pub unwritten: VecDeque<Vec<u8>>,
    pub is_writing: bool,
    /// Whether one of the program's threads is waiting on the socket.
    pub is_watched: bool,
    pub sleepers: usize,
    pub broken: Option<Error>,
    pub interrupt: Option<Interrupt>,

    pub facts: Facts,
    last_id: u64,
    /// An entry for each request that is waited for.
    pub replies: HashMap<u64, Option<std::result::Result<Bytes, Refusal>>>,
    pub inbox: Inbox,
    pub outbox: Outbox,
    /// How many messages that this rank has sent to itself have yet to arrive.
    pub own_messages: u64,
    pub ends: Ends,
    pub handlers: Handlers,
    pub part: Part,
}

/// Who is known to have ended.
#[derive(Default)]
pub(crate) struct Ends {
    pub losses: Vec<Ending>,
    finished: BTreeMap<Rank, Ending>,
    /// Those whose end the hub has been asked to report.
    watched: HashSet<Rank>,
    /// The tools, and ranks spawned later, that have sent something.
    strangers: HashSet<Rank>,
    /// Every other rank below this one is known to have ended.
    first_living: u32,
}

impl Ends {
    /// The error for a call that involves `rank`, if that has ended.
    pub fn of(&self, rank: Rank) -> Option<Error> {
        let ending = self.losses.iter().find(|loss| loss.ranks.contains(rank)).or(self.finished.get(&rank));
        ending.map(|ending| Error::dead(rank, ending))
    }

    /// Notes that a tool has not come along to this life of the job.
    pub fn lose_tool(&mut self, tool: Rank) {
        self.strangers.insert(tool);
        self.finished.insert(tool, Ending::of_tool(tool, ""));
    }

    /// Asks to hear of the end of `rank`. An exit with status 0 is told to nobody else.
    pub fn watch(&mut self, rank: Rank, unwritten: &mut VecDeque<Vec<u8>>) {
        if self.watched.insert(rank) {
            unwritten.push_back(frame::start(&Request::Watch(rank), 0));
        }
    }
}

impl State {
    pub fn new(welcome: &Welcome, reader: frame::Reader) -> Result<Self> {
        let mut state = Self {
            reader,
            buffer: Vec::with_capacity(READ_BYTES),
            unwritten: VecDeque::new(),
            is_writing: false,
            is_watched: false,
            sleepers: 0,
            broken: None,
            interrupt: None,
            facts: welcome.facts.clone(),
            last_id: 0,
            replies: HashMap::new(),
            inbox: Inbox::default(),
            outbox: Outbox::new(welcome.rank, welcome.facts.size),
            own_messages: 0,
            ends: Ends { losses: welcome.losses.clone(), ..Ends::default() },
            handlers: Handlers::default(),
            part: Part::default(),
        };
        if let Some(saved) = welcome.restored_from.as_ref().filter(|_| welcome.takes_messages) {
            stowage::unstow(&mut state, saved.as_ref())
                .map_err(Error::detached("read the messages in the snapshot"))?;
        }
        Ok(state)
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn request(&mut self, request: &Request) {
        self.unwritten.push_back(frame::start(request, 0));
    }

    /// `rank`, if that is someone to send to or receive from.
    pub fn peer(&self, rank: u32) -> Result<Rank> {
        let size = self.facts.size;
        match rank < size || self.ends.strangers.contains(&Rank(rank)) {
            true => Ok(Rank(rank)),
            false => Err(Error::Invalid(format!("there is no rank {rank} in a job of {size}"))),
        }
    }

    /// The error for a receive of `me` from any rank, if nobody is left to send to it.
    ///
    /// One living sender is reason enough to wait, so only that one is watched, and its end leads to the next.
    pub fn no_sender_left(&mut self, me: Rank, tag: u32) -> Option<Error> {
        let (ends, size) = (&mut self.ends, self.facts.size);
        // A tool hears when the job ends. A job of one rank can only be waiting for a tool, or for its own threads.
        let last = (0..size).rev().map(Rank).find(|&rank| rank != me).filter(|_| me.0 < FIRST_TOOL)?;
        while ends.first_living < size
            && (ends.first_living == me.0 || ends.of(Rank(ends.first_living)).is_some())
        {
            ends.first_living += 1;
        }
        let rank = (ends.first_living < size).then_some(Rank(ends.first_living));
        if let Some(sender) =
            rank.or_else(|| ends.strangers.iter().copied().find(|&it| ends.of(it).is_none()))
        {
            ends.watch(sender, &mut self.unwritten);
            return None;
        }
        (self.own_messages == 0).then(|| Error::Dead {
            rank: last.0,
            message: format!("no sender is left for a message with tag {tag}: every rank but {me} has ended"),
        })
    }

    pub fn hang_up(&mut self, why: &str) {
        self.broken.get_or_insert(Error::Detached(why.into()));
        self.handlers.stop();
    }

    /// Takes in every whole notice that has been read.
    pub fn digest(&mut self, line: &Arc<Line>) {
        loop {
            match self.reader.next_frame() {
                Ok(Some((notice, payload))) => self.take(line, notice, payload),
                Ok(None) => return,
                Err(error) => return self.hang_up(&format!("cannot understand the job's daemon: {error}")),
            }
        }
    }

    fn take(&mut self, line: &Arc<Line>, notice: Notice, payload: Bytes) {
        match notice {
            Notice::Welcome(_) => {}
            Notice::Message { from, tag } => {
                // A tool may have the number of one that has left.
                if from.0 >= self.facts.size
                    && (self.ends.strangers.insert(from) | self.ends.finished.remove(&from).is_some())
                {
                    self.ends.watched.remove(&from);
                    self.outbox.forget(from);
                }
                self.own_messages = self.own_messages.saturating_sub(u64::from(from == line.rank));
                self.inbox.arrive(from, tag, payload, true, &mut self.unwritten);
            }
            Notice::Credit(receiver, cost) => {
                self.outbox.credit(receiver, cost);
                self.pump();
            }
            Notice::Ended(ending) => self.ended(ending),
            Notice::Reply(id, outcome) => {
                self.replies.entry(id).and_modify(|reply| *reply = Some(outcome.map(|()| payload)));
            }
            Notice::Ping => self.request(&Request::Pong),
            Notice::Cue(serial, cue) => line.take_cue(self, serial, cue),
            Notice::Restored(facts) => {
                self.facts = Facts { size: self.facts.size, ..facts };
                self.part.rounds += 1;
                let tools: Vec<_> =
                    self.ends.strangers.iter().copied().filter(|it| it.0 >= FIRST_TOOL).collect();
                tools.into_iter().for_each(|tool| self.ends.lose_tool(tool));
                self.pump();
            }
        }
    }

    fn ended(&mut self, ending: Ending) {
        if ending.fate == Fate::Finished {
            self.ends.finished.extend(ending.ranks.iter().map(|rank| (rank, ending.clone())));
        } else if !self.ends.losses.contains(&ending) {
            self.ends.losses.push(ending);
            self.handlers.rouse();
        }
        self.pump();
    }

    /// Sends the waiting messages that may go now.
    pub fn pump(&mut self) {
        self.outbox.pump(&mut self.ends, &mut self.unwritten);
    }
}
