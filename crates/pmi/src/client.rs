//! The plain values that describe a client, and a request of its that waits. Snapshots store them as they are.

use std::time::Duration;

use bytes::Bytes;
use plan::Rank;
use serde::{Deserialize, Serialize};

/// One connection to a server. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClientId(pub u64);

/// How far a rank has come, as far as the server knows. It may initialize again after finalizing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// It has not connected yet, and may be no MPI program at all.
    #[default]
    Unconnected,
    /// It has initialized, so other ranks may wait for it.
    Initialized,
    /// It has finalized.
    Finalized,
}

/// Who waits for a reply, and what their protocol needs to address it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Caller {
    pub client: ClientId,
    pub rank: Rank,
    pub reply_to: ReplyTo,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ReplyTo {
    Pmix {
        tag: u32,
    },
    #[serde(rename = "Meeting")]
    PmixCollective {
        tag: u32,
        #[serde(rename = "meeting")]
        collective: Collective,
    },
    Pmi1,
    Pmi2 {
        thread: Option<Bytes>,
    },
}

/// A PMIx operation that is carried out as a fence, and whose reply has more than a status.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Collective {
    Connect,
    /// Constructs the group with this name.
    Group(Bytes),
}

/// A request for the values of a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Get {
    pub caller: Caller,
    /// `None` asks for all of the rank's values.
    pub key: Option<Bytes>,
    pub timeout: Option<Duration>,
    pub mode: GetMode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum GetMode {
    Wait,
    /// A key that this host has never seen is not looked for elsewhere.
    Immediate,
    /// The rank's host is asked even if our copy seems current.
    Refresh,
    /// The same, by the separate command that libpmix 5 has for it, whose reply has another form.
    RefreshCommand,
}
