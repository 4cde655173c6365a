//! What daemons tell the launcher.

use std::net::IpAddr;
use std::time::Duration;

use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};
use wire::{Contact, DaemonId};

use crate::ask::RequestId;
use crate::error::Error;
use crate::rank::{Exit, Stream};
use crate::request::Reply;

/// From a daemon to the launcher.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Report {
    /// The answer to a request, with the sender's traffic at that moment.
    Reply(RequestId, Result<Box<Reply>, Error>, Traffic),
    /// So many bytes of so many are done, and the reply to this request is still to come.
    Progress(RequestId, u64, u64),
    /// A line of the sender's log.
    Log(String),
    /// This daemon is not up yet, for this reason, and is being tried again.
    Retrying(DaemonId, Error),
    /// This daemon cannot be started.
    Unreachable(DaemonId, Error),
    /// This daemon is to be started by the rankrun that has joined for it.
    StartByFollower(StartRequest),
    /// The sender is up.
    Ready(Box<Ready>),
    /// This child has been silent for so long.
    Silent(DaemonId, Duration),
    /// This child was silent, and is heard again.
    Heard(DaemonId),
    /// This daemon is lost.
    Lost(DaemonId, Loss),
    /// The sender cannot do its part.
    Failed(Error),
    /// Something is amiss, and the job goes on.
    Warning(Error),
    /// Another job has taken the checkpoint directory over, or may, since this one has long been cut off from it.
    LockLost(Error),
    /// The round trip to this daemon took so long.
    Pong(DaemonId, Duration),
    /// These ranks run, with these pids.
    Started(Vec<(Rank, u32)>),
    /// The payload is the next piece of a stream.
    Output(Stream),
    /// These streams have ended.
    Closed(Vec<Stream>),
    /// Every reader here has taken this much of stdin, in all. `None` once no reader is left.
    InputTaken(Option<u64>),
    /// These ranks have exited with status 0, and owe nothing to MPI.
    Finished(RankSet),
    /// A rank ended in another way, or asked to end the job.
    Exited(Exit),
    /// A rank's MPI program has ended without finalizing. A script around it may still run.
    Left(Rank),
    /// Ranks have waited so long in this round of the fence over these ranks.
    Stalled(RankSet, u64, Duration),
    /// In this round of the fence over the first ranks, the second have not joined. They are all on the sender's host.
    Missing(RankSet, u64, RankSet),
    /// A rank asks something of the whole job. The number comes back with the answer.
    JobRequest(u64, Rank, pmi::JobRequest),
    /// A program here wants a snapshot. The sender has seen so many begin.
    CheckpointWanted(u64),
    /// This interval of the journal lacks a change to the job's files, for this reason.
    Unrecorded(u64, String),
    /// The libfabric layer has opened this network, or MPI does without it, as this warning says.
    Network(Result<String, Error>),
    /// The sender got SIGTERM, or Slurm sent this signal to the ranks' stand-in.
    Signalled(i32),
    /// These processes could not be killed.
    Unkillable(Vec<u32>),
    /// The job's processes and files are gone, and all its output has been sent.
    Drained,
}

/// How many messages of fences and hubs a daemon has sent and received.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    /// To other daemons.
    pub sent: u64,
    /// From them.
    pub received: u64,
}

impl std::ops::Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sent: self.sent + other.sent, received: self.received + other.received }
    }
}

/// How a daemon was lost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Loss {
    /// Nothing has come from it for so long: its host is down, cut off or frozen.
    Silence(Duration),
    /// Its link broke, for this reason. Its host may be well.
    Link(String),
}

/// From a daemon that cannot ssh to its child, to the root, which may.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StartRequest {
    /// The daemon to start.
    pub daemon: DaemonId,
    /// Whom it is to dial.
    pub parent: Contact,
}

/// What a daemon found on its host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ready {
    /// Its address on the path that works.
    pub address: IpAddr,
    /// All its addresses but loopback's.
    pub addresses: Vec<IpAddr>,
    /// Whether it has a bridge for containers or virtual machines.
    pub has_bridge: bool,
    /// The port that it holds for PyTorch, if it serves rank 0.
    pub master_port: Option<u16>,
    /// Why its ranks cannot start.
    pub error: Option<Error>,
    /// What the user should know before its ranks start.
    pub warnings: Vec<Error>,
    /// Whether a snapshot was found to be restorable there.
    pub can_restore: bool,
    /// Whether its ranks can be given the libfabric layer.
    pub has_fabric: bool,
    /// The rest, for a job without programs.
    pub facts: Option<Facts>,
}

/// What `doctor` shows of a host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Facts {
    /// The interface on the path that works.
    pub interface: String,
    /// The kernel's release and the CPU's architecture.
    pub kernel: String,
    /// The cores, sockets and so on that a job may use.
    pub shape: plan::Shape,
    /// The hard limit on open files.
    pub file_limit: Option<u64>,
    /// What would hinder a job there.
    pub problems: Vec<Error>,
}
