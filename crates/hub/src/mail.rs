//! What hubs say to each other, and what they ask of their owners.
//!
//! Mail is addressed by rank and never by daemon, since daemons are numbered anew after a restart.

use bytes::Bytes;
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::protocol::{Ending, Query, Refusal};
use crate::{ClientId, Hub, Tally};

/// From one hub to others. It must arrive in the order in which it was sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mail(pub(crate) Letter);

impl Mail {
    /// Whether it is one rank's message to another, which makes a direct link between their hosts worth having.
    pub fn invites_reply(&self) -> bool {
        matches!(self.0, Letter::Message { to: Some(_), .. })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Letter {
    Message {
        from: Rank,
        to: Option<Rank>,
        tag: u32,
    },
    Credit {
        from: Rank,
        to: Rank,
        cost: u64,
    },
    Watch {
        rank: Rank,
        by: Rank,
    },
    /// For one rank that has an interest in it, or else for all.
    Ended(Option<Rank>, Ending),
    Ask(Caller, Query),
    Reply(Caller, Result<(), Refusal>),
    Inquire {
        ranks: RankSet,
        by: Rank,
    },
    /// The fences over these ranks can never end, from this round on.
    Broken {
        ranks: RankSet,
        round: u64,
        refusal: Refusal,
    },
}

/// Who waits for a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Caller {
    pub rank: Rank,
    pub client: ClientId,
    pub id: u64,
}

/// The hubs that mail is for. The sender's is never among them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Addressees {
    /// That of this rank or tool.
    HubOf(Rank),
    /// Those of these ranks.
    HubsOf(RankSet),
    /// All.
    All,
}

/// Something for a hub's owner to do, in the order given.
#[derive(Debug, Serialize, Deserialize)]
pub enum Output {
    /// Write to a connection.
    Send(ClientId, Bytes),
    /// Close a connection, once it has what was sent to it. The hub has forgotten it.
    Close(ClientId),
    /// Deliver mail and its payload to [`Hub::hear`].
    Mail(Addressees, Mail, Bytes),
    /// Every member here has joined this round of the fence over these ranks. Gather the data among the members'
    /// hosts, even if this is the only one, and call [`Hub::fence_done`].
    Fence(RankSet, u64, Bytes),
    /// A program wants a snapshot.
    Wish,
    /// This came of the last cue.
    Tally(Tally),
}

impl Hub {
    /// Takes mail from another hub.
    pub fn hear(&mut self, Mail(letter): Mail, payload: Bytes) {
        match letter {
            Letter::Message { from, to, tag } => self.deliver(from, to, tag, payload),
            Letter::Credit { from, to, cost } => self.credit(from, to, cost),
            Letter::Watch { rank, by } => self.watch(rank, by),
            Letter::Ended(to, ending) => self.announce(to, ending),
            Letter::Ask(caller, query) => self.answer(caller, query, payload),
            Letter::Reply(caller, outcome) => self.pass_reply(caller, outcome, payload),
            Letter::Inquire { ranks, by } => self.inquiry(ranks, by),
            Letter::Broken { ranks, round, refusal } => self.break_fences(&ranks, round, refusal),
        }
    }

    /// Sends a letter, and takes this hub's share of it at once.
    pub(crate) fn mail(&mut self, to: Addressees, letter: Letter, payload: Bytes) {
        match to {
            Addressees::HubOf(rank) if self.is_local(rank) => self.hear(Mail(letter), payload),
            Addressees::HubOf(_) => self.outputs.push_back(Output::Mail(to, Mail(letter), payload)),
            _ => {
                self.outputs.push_back(Output::Mail(to, Mail(letter.clone()), payload.clone()));
                self.hear(Mail(letter), payload);
            }
        }
    }

    pub(crate) fn write_to(&mut self, rank: Rank, letter: Letter) {
        self.mail(Addressees::HubOf(rank), letter, Bytes::new());
    }

    pub(crate) fn reply(&mut self, caller: Caller, outcome: Result<Bytes, Refusal>) {
        let payload = outcome.clone().unwrap_or_default();
        self.mail(Addressees::HubOf(caller.rank), Letter::Reply(caller, outcome.map(drop)), payload);
    }
}

impl Caller {
    /// Sorts before all others.
    pub const FIRST: Self = Self { rank: Rank(0), client: ClientId(0), id: 0 };
}
