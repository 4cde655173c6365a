//! Whom a process can exchange messages with, and which of them are known to have ended.

use std::collections::{BTreeMap, HashSet};

use hub::protocol::{Ending, EndingKind, FIRST_TOOL, Request};
use plan::Rank;

use super::send_queue::SendQueue;
use crate::error::{Error, Result};

pub(crate) struct Peers {
    me: Rank,
    size: u32,
    losses: Vec<Ending>,
    finished: BTreeMap<Rank, Ending>,
    /// The peers whose end the hub has been asked to report.
    watched: HashSet<Rank>,
    /// The tools, and the ranks spawned later, that have sent this process something.
    outsiders: HashSet<Rank>,
    /// Every other rank below this one is known to have ended.
    first_living: u32,
}

impl Peers {
    pub(super) fn new(me: Rank, size: u32, losses: Vec<Ending>) -> Self {
        let (finished, watched, outsiders) = Default::default();
        Self { me, size, losses, finished, watched, outsiders, first_living: 0 }
    }

    /// `rank`, if that is someone to send to or receive from.
    pub fn check(&self, rank: u32) -> Result<Rank> {
        match rank < self.size || self.outsiders.contains(&Rank(rank)) {
            true => Ok(Rank(rank)),
            false => Err(Error::Invalid(format!("there is no rank {rank} in a job of {}", self.size))),
        }
    }

    /// The failed ranks and lost hosts, oldest first.
    pub fn losses(&self) -> &[Ending] {
        &self.losses
    }

    /// The error for a call that involves `rank`, if that has ended.
    pub(super) fn error_if_ended(&self, rank: Rank) -> Option<Error> {
        let ending = self.losses.iter().find(|loss| loss.ranks.contains(rank)).or(self.finished.get(&rank));
        ending.map(|ending| Error::dead(rank, ending))
    }

    /// Returns whether `ending` is a loss that was not known.
    pub(super) fn ended(&mut self, ending: Ending) -> bool {
        if ending.kind == EndingKind::Finished {
            self.finished.extend(ending.ranks.iter().map(|rank| (rank, ending.clone())));
            return false;
        }
        let is_new = !self.losses.contains(&ending);
        self.losses.extend(is_new.then_some(ending));
        is_new
    }

    /// Notes a message from `sender`. Returns whether that is a new outsider, which may have the number of a tool that
    /// has left.
    pub(super) fn heard_from(&mut self, sender: Rank) -> bool {
        let is_new = sender.0 >= self.size
            && (self.outsiders.insert(sender) | self.finished.remove(&sender).is_some());
        if is_new {
            self.watched.remove(&sender);
        }
        is_new
    }

    /// Notes that a tool was attached before the job's restart, and so is gone.
    pub(super) fn lose_tool(&mut self, tool: Rank) {
        self.outsiders.insert(tool);
        self.finished.insert(tool, Ending::of_tool(tool, ""));
    }

    pub(super) fn lose_all_tools(&mut self) {
        let tools = Vec::from_iter(self.outsiders.iter().copied().filter(|it| it.0 >= FIRST_TOOL));
        tools.into_iter().for_each(|tool| self.lose_tool(tool));
    }

    /// Asks the hub to report the end of `rank`. An exit with status 0 is reported only on request.
    pub(super) fn watch(&mut self, rank: Rank, queue: &mut SendQueue) {
        if self.watched.insert(rank) {
            queue.request(&Request::Watch(rank));
        }
    }

    /// Whether another rank, or an outsider, may still be alive.
    ///
    /// One living peer is reason enough to wait for a message. So only that peer is watched, and after its end the next.
    pub(super) fn watch_any_living(&mut self, queue: &mut SendQueue) -> bool {
        while self.first_living < self.size
            && (self.first_living == self.me.0 || self.error_if_ended(Rank(self.first_living)).is_some())
        {
            self.first_living += 1;
        }
        let rank = (self.first_living < self.size).then_some(Rank(self.first_living));
        let living =
            rank.or_else(|| self.outsiders.iter().copied().find(|&it| self.error_if_ended(it).is_none()));
        living.inspect(|&peer| self.watch(peer, queue)).is_some()
    }
}
