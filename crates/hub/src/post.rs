//! Messages between ranks, the credit that paces them, pings, and news of the ranks that have ended.
//!
//! A rank's end is announced by its own hub, along the same ways as its messages, so it never overtakes them.

use bytes::Bytes;
use plan::Rank;

use crate::clients::pieces;
use crate::limits::{MAX_WAITING, cost};
use crate::mail::{Addressees, Caller, Letter};
use crate::protocol::{Ending, FIRST_TOOL, Fate, Notice, Refusal};
use crate::{Hub, Output};

impl Hub {
    /// Notes that a rank of this host has exited with status 0. Only those who wait for it are told.
    pub fn rank_finished(&mut self, rank: Rank) {
        let (ranks, host) = ([rank].into_iter().collect(), self.host.clone());
        self.end(rank, Ending { ranks, host, fate: Fate::Finished, how: "has exited".into() });
    }

    /// Tells the job of a loss. Call it on the hub of a rank that has failed, or on every hub for a lost host.
    pub fn lose(&mut self, ending: Ending) {
        if ending.fate == Fate::HostLost {
            return self.announce(None, ending);
        }
        self.mail(Addressees::All, Letter::Ended(None, ending.clone()), Bytes::new());
        ending.ranks.iter().for_each(|rank| self.end(rank, ending.clone()));
    }

    pub(crate) fn end(&mut self, rank: Rank, ending: Ending) {
        let Some(resident) = self.residents.get_mut(&rank) else { return };
        (resident.ending, resident.early) = (Some(ending.clone()), Vec::new());
        let (watchers, pingers) =
            (std::mem::take(&mut resident.watchers), std::mem::take(&mut resident.pingers));
        for watcher in watchers.into_iter().filter(|_| ending.fate == Fate::Finished) {
            self.write_to(watcher, Letter::Ended(Some(watcher), ending.clone()));
        }
        for caller in pingers.into_iter().chain(self.values.abandon(rank)) {
            self.reply(caller, Err(Refusal::Ended(rank, ending.clone())));
        }
        self.desert_fences(rank, &ending);
        self.excuse(rank, true);
    }

    pub(crate) fn announce(&mut self, to: Option<Rank>, ending: Ending) {
        let notice = Notice::Ended(ending.clone());
        match to {
            Some(rank) => self.tell_rank(rank, &notice),
            None if self.losses.contains(&ending) => {}
            None => {
                self.tell_all(&notice);
                self.lose_fences(&ending);
                self.losses.push(ending);
            }
        }
    }

    /// How a rank or tool of this host has ended, if it has.
    pub(crate) fn ending_of(&self, rank: Rank) -> Option<Ending> {
        self.residents
            .get(&rank)
            .map_or_else(|| Some(Ending::of_tool(rank, &self.host)), |it| it.ending.clone())
    }

    pub(crate) fn watch(&mut self, rank: Rank, by: Rank) {
        match self.ending_of(rank) {
            Some(ending) => self.write_to(by, Letter::Ended(Some(by), ending)),
            None => _ = self.residents.entry(rank).and_modify(|resident| _ = resident.watchers.insert(by)),
        }
    }

    pub(crate) fn deliver(&mut self, from: Rank, to: Option<Rank>, tag: u32, payload: Bytes) {
        if let Some(ending) = to.and_then(|to| self.ending_of(to)) {
            return self.write_to(from, Letter::Ended(Some(from), ending));
        }
        let (cost, pieces) = (cost(payload.len()), pieces(&Notice::Message { from, tag }, payload));
        let addressed = to.map_or(Rank(0)..=Rank(FIRST_TOOL - 1), |to| to..=to);
        for (&rank, resident) in self.residents.range_mut(addressed) {
            if resident.ending.is_none() && (to.is_some() || rank != from) {
                *resident.owed.entry(from).or_default() += cost;
                match resident.principal {
                    Some(client) => {
                        self.outputs.extend(pieces.clone().map(|bytes| Output::Send(client, bytes)))
                    }
                    None => resident.early.extend(pieces.clone()),
                }
            }
        }
    }

    pub(crate) fn taken(&mut self, rank: Rank, sender: Rank, cost: u64) {
        if let Some(owed) = self.residents.get_mut(&rank).and_then(|resident| resident.owed.get_mut(&sender))
        {
            *owed = owed.saturating_sub(cost);
            self.write_to(sender, Letter::Credit { from: rank, to: sender, cost });
        }
    }

    pub(crate) fn credit(&mut self, from: Rank, to: Rank, cost: u64) {
        self.tell_rank(to, &Notice::Credit(from, cost));
    }

    pub(crate) fn ping(&mut self, caller: Caller, rank: Rank) {
        match (self.ending_of(rank), self.residents.get_mut(&rank)) {
            (Some(ending), _) => self.reply(caller, Err(Refusal::Ended(rank, ending))),
            (None, Some(resident)) if resident.pingers.len() < MAX_WAITING => {
                resident.pingers.insert(caller);
                self.sound(rank);
            }
            _ => self.reply(caller, Err(Refusal::Invalid(format!("too many pings wait for rank {rank}")))),
        }
    }

    /// Pings `rank` if anyone wants that. One ping at a time serves all, so a stopped rank gathers none.
    pub(crate) fn sound(&mut self, rank: Rank) {
        if let Some(resident) = self.residents.get_mut(&rank)
            && resident.principal.is_some()
            && !resident.pingers.is_empty()
            && !std::mem::replace(&mut resident.is_pinged, true)
        {
            self.tell_rank(rank, &Notice::Ping);
        }
    }

    pub(crate) fn pong(&mut self, rank: Rank) {
        let Some(resident) = self.residents.get_mut(&rank) else { return };
        resident.is_pinged = false;
        std::mem::take(&mut resident.pingers)
            .into_iter()
            .for_each(|caller| self.reply(caller, Ok(Bytes::new())));
    }
}
