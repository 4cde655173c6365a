//! What hubs say to each other.
//!
//! Mail is addressed by rank and never by daemon, since daemons are numbered anew after a restart. A snapshot
//! stores these types as they are.

use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::protocol::{Ending, Query, Refusal};

/// One connection to a hub. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClientId(pub u64);

/// From one hub to others. It must arrive in the order in which it was sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mail(pub(crate) MailBody);

impl Mail {
    /// Whether it is one rank's message to another, which makes a direct link between their hosts worth having.
    pub fn invites_reply(&self) -> bool {
        matches!(self.0, MailBody::Message { to: Some(_), .. })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum MailBody {
    Message {
        from: Rank,
        to: Option<Rank>,
        tag: u32,
    },
    /// `from` has taken messages of this cost that `to` had sent.
    Credit {
        from: Rank,
        to: Rank,
        cost: u64,
    },
    /// Tell `by` when `rank` has ended.
    Watch {
        rank: Rank,
        by: Rank,
    },
    /// For one rank that has an interest in it, or else for all.
    Ended(Option<Rank>, Ending),
    Ask(Caller, Query),
    Reply(Caller, Result<(), Refusal>),
    /// Tell the hub of `by` if a fence over `ranks` can never end.
    #[serde(rename = "Inquire")]
    WatchFence {
        ranks: RankSet,
        by: Rank,
    },
    /// The fences over these ranks can never end, from this round on.
    #[serde(rename = "Broken")]
    FenceBroken {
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

impl Caller {
    /// Sorts before all others.
    pub const FIRST: Self = Self { rank: Rank(0), client: ClientId(0), id: 0 };
}

/// The hubs that mail is for. The sender's is never among them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Addressees {
    /// The hub of this rank or tool.
    HubOf(Rank),
    /// The hubs of these ranks.
    HubsOf(RankSet),
    /// All.
    All,
}
