//! What the launcher orders and what daemons report.

use std::net::IpAddr;
use std::time::Duration;

use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::{Contact, DaemonId, FenceAlgorithm, Lane};

/// From the launcher to daemons.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// The payload is the next piece of a program. An empty one ends it.
    Ship {
        /// Its index.
        program: usize,
    },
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
    /// Report the ranks that are dead or dying at this moment, then [`Report::Counted`].
    Census,
    /// Say which ranks have not joined this round of the fence over these ranks: if one of them ends, and with
    /// `true` at once too.
    Inquire(RankSet, u64, bool),
    /// Report every rank's call stacks.
    Stacks,
    /// The payload is a step in saving or restoring the job.
    Checkpoint,
    /// The payload answers a rank's question, or tells of a change in the job.
    Rule,
    /// For the root: time a round trip to every daemon.
    Ping,
    /// Time something, and report [`Report::Timed`].
    Trial(Trial),
    /// Ask every process to end, and report [`Report::Vacant`] when all have.
    Terminate,
    /// The ranks are done. Let their children finish writing, briefly, then do as for `Kill`.
    Finish,
    /// Kill every process, remove the job's files, and report [`Report::Drained`].
    Kill,
}

/// A measurement for `rankrun bench`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Trial {
    /// What each round does.
    pub work: Work,
    /// With how many bytes.
    pub bytes: usize,
    /// How many rounds there are.
    pub rounds: usize,
}

/// One round of a [`Trial`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Work {
    /// A round trip to this daemon, in this lane.
    PingPong(DaemonId, Lane),
    /// A fence of all hosts.
    Fence(FenceAlgorithm),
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
    /// In a job that goes on from files of its own, the ranks that had exited by then. `None` in any other.
    pub resumed_without: Option<RankSet>,
}

/// From a daemon to the launcher.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Report {
    /// Something that `-v` shows.
    Step(String),
    /// This daemon is not up yet, for this reason, and is being tried again.
    Retrying(DaemonId, Problem),
    /// This daemon cannot be started.
    Unreachable(DaemonId, Problem),
    /// This daemon is to be started by the rankrun that has joined for it.
    Summon(StartRequest),
    /// The sender is up.
    Ready(Ready),
    /// This child has been silent for so long.
    Silent(DaemonId, Duration),
    /// This child was silent, and is heard again.
    Heard(DaemonId),
    /// This daemon is lost.
    Lost(DaemonId, Loss),
    /// The sender cannot do its part.
    Failed(Problem),
    /// The round trip to this daemon took so long.
    Pong(DaemonId, Duration),
    /// The rounds of a trial took so long; and whether a link leads straight to its peer.
    Timed(Vec<Duration>, bool),
    /// One more piece of a program is written.
    Shipped,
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
    /// A rank ended in another way, or asked to end the job. The payload is the end of its stderr.
    Exited(Exit),
    /// A rank's MPI program has ended without finalizing. A script around it may still run.
    Left(Rank),
    /// Every rank that was dying at the census has been reported.
    Counted,
    /// Ranks have waited so long in this round of the fence over these ranks.
    Stalled(RankSet, u64, Duration),
    /// The answer to [`Order::Inquire`]: its fence, then the ranks here that have not joined.
    Missing(RankSet, u64, RankSet),
    /// The answer to [`Order::Stacks`]: each rank's threads, or why they cannot be read.
    Stacks(Vec<(Rank, Result<Vec<Thread>, String>)>),
    /// The payload is a rank's question to the whole job.
    Question,
    /// The sender knows of the world that is being spawned, and can start its share unless there is a problem.
    Grown(Option<Problem>),
    /// The payload answers an [`Order::Checkpoint`].
    Checkpoint,
    /// A program here wants a snapshot. The sender has seen so many begin.
    Wish(u64),
    /// This interval of the journal lacks a change to the job's files, for this reason.
    Unrecorded(u64, String),
    /// No process of the job is left here.
    Vacant,
    /// The sender got SIGTERM, or Slurm sent this signal to the ranks' stand-in.
    Signalled(i32),
    /// These processes could not be killed.
    Unkillable(Vec<u32>),
    /// The job's processes and files are gone, and all its output has been sent.
    Drained,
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
    pub problem: Option<Problem>,
    /// What the user should know before its ranks start.
    pub warnings: Vec<Problem>,
    /// Whether a snapshot was found to be restorable there.
    pub can_restore: bool,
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
    /// The cores that a job may use.
    pub cores: usize,
    /// Their hardware threads.
    pub threads: usize,
    /// The sockets that those are in.
    pub sockets: usize,
    /// The NUMA nodes that they are in.
    pub numa_nodes: usize,
    /// The hard limit on open files.
    pub file_limit: Option<u64>,
    /// What would hinder a job there.
    pub problems: Vec<Problem>,
}

/// Why something failed. Hosts that report equal ones share a message.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Problem {
    /// The exit status that it gives the launcher.
    pub status: u8,
    /// What failed, to be followed by where: `cannot start ./solver`.
    pub what: String,
    /// Why. Lines after the first give details.
    pub why: String,
    /// What to do about it; may be empty.
    pub help: String,
}

/// Stdout or stderr.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Channel {
    /// Descriptor 1.
    Stdout,
    /// Descriptor 2.
    Stderr,
}

/// One rank's stdout or stderr.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stream(pub Rank, pub Channel);

/// The end of a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exit {
    /// Which.
    pub rank: Rank,
    /// How.
    pub ending: Ending,
    /// Whether it was still well at its host's census, so that it cannot have caused the first failure.
    pub late: bool,
    /// Whether it had begun to use MPI and not finalized.
    pub unfinalized: bool,
}

/// How a rank ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// It exited with this status.
    Status(u8),
    /// This signal killed it.
    Signal(i32),
    /// SIGKILL killed it, and the kernel has killed a process for memory since the job began.
    OutOfMemory,
    /// It asked to end the job with this code and these words. It may still run.
    Abort(i32, String),
}

/// The call stack of one thread of a rank, or of a process below it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Thread {
    /// The name of its process.
    pub process: String,
    /// Its functions, innermost first.
    pub frames: Vec<String>,
}
