//! What the launcher tells daemons to do.

use std::net::IpAddr;

use hub::protocol::HookRequest;
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};
use wire::{Lane, Message, Tag};

use crate::ask::RequestId;
use crate::rank::Stream;
use crate::request::Request;

/// From the launcher to daemons.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Do this, and send one [`Report::Reply`](crate::Report::Reply) with this id.
    Request(RequestId, Box<Request>),
    /// Start the ranks.
    Go(Go),
    /// The payload is the next piece of stdin. An empty one ends it.
    Input,
    /// This much more of the daemon's output has been written out.
    Credit(u32),
    /// Others wait for this stream's line to end: send its next piece, with or without credit.
    Continue(Stream),
    /// The caller's terminal now has these rows and columns.
    Resize(u16, u16),
    /// Send this signal to the ranks.
    Signal(i32),
    /// Report the ranks that are [missing](crate::Report::Missing) in this round of the fence over these ranks: when
    /// one of them ends, and with `true` at once too.
    Inquire(RankSet, u64, bool),
    /// Pass this on to the ranks.
    Update(JobUpdate),
    /// For the root: time a round trip to every daemon.
    Ping,
    /// Pass this on to the programs that take part in snapshots, and wait for none of them.
    Hook(HookRequest),
    /// Reply to the last [`Hook`](crate::request::Hook) request now, unless that is done.
    Hurry,
    /// Let frozen ranks go on.
    Thaw,
    /// Give up the part that was begun, and free its memory.
    DropPart,
    /// Let restored ranks run.
    Release,
    /// The ranks are done. Let their children finish writing, briefly, then do as for `Kill`.
    Finish,
    /// Kill every process, remove the job's files, and report [`Drained`](crate::Report::Drained).
    Kill,
    /// Like `Kill`, for a job whose place a snapshot has taken. It does not overtake the steps of that snapshot.
    KillSaved {
        /// Whether the snapshot holds the output that is still on this host, so that none of it may be shown.
        drops_output: bool,
    },
}

impl Order {
    /// The order as it is sent. The steps of a snapshot go in the bulk lane: in order, and behind any stdin.
    pub fn message(&self) -> Message {
        let lane = match self {
            Self::Request(_, request) => request.lane(),
            Self::Input
            | Self::Hook(_)
            | Self::Hurry
            | Self::Thaw
            | Self::DropPart
            | Self::Release
            | Self::KillSaved { .. } => Lane::Bulk,
            _ => Lane::Control,
        };
        Message { lane, ..Message::new(Tag::ORDER, self) }
    }
}

/// What the hosts can know only once all are up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Go {
    /// The address of rank 0's host.
    pub master_address: IpAddr,
    /// A free port there.
    pub master_port: u16,
    /// Whether MPI's TCP transport has to be kept off networks that lead nowhere.
    pub steer: bool,
    /// Whether ranks get the libfabric layer.
    pub has_fabric: bool,
    /// In a job that goes on from files of its own, the ranks that had exited by then. `None` in any other.
    pub resumed_without: Option<RankSet>,
}

/// What ranks learn of a job that changes while it runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JobUpdate {
    /// The answer to the [`JobRequest`](crate::Report::JobRequest) with this number.
    Answer(u64, pmi::JobReply),
    /// A rank has raised a PMIx event.
    Raise(pmi::Event),
    /// For MPI: this rank has died, and the others go on.
    Died(Rank),
    /// For programs that link rankrun's library: ranks have failed.
    Lost(hub::protocol::Ending),
    /// Start the ranks from this one on, which the last [`Grow`](crate::request::Grow) added.
    Populate(Rank),
}
