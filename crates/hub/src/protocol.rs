//! What a client and its hub say to each other.
//!
//! A program may be built against one release and run, or be restored, under a later one. So fields and variants
//! are only ever added, and a hub sends nothing that the version in a client's greeting does not know.
//! Their encoded names never change: `tests/protocol.rs` pins them. Snapshots store some of these types too.

use std::ffi::OsString;
use std::fmt;

use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

/// The version that this build speaks.
pub const VERSION: u32 = 1;
/// The variable that gives a rank the name of its hub's abstract Unix socket.
pub const VARIABLE: &str = "RANKRUN_HUB";
/// Tools have the numbers from here on, in place of ranks.
pub const FIRST_TOOL: u32 = 1 << 31;

/// How the names of a job's sockets start. The rest tells the hubs on one machine apart.
pub fn socket_prefix(user: u32, job: &str) -> String {
    format!("rankrun-hub/{user}/{job}/")
}

/// From a client.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Request {
    /// Comes first. A tool has no rank.
    Hello { version: u32, rank: Option<Rank> },
    /// The payload is a message for one rank, or else for all others.
    Send { to: Option<Rank>, tag: u32 },
    /// The program has taken messages of this cost from this sender.
    Taken(Rank, u64),
    /// Say when this rank has ended.
    Watch(Rank),
    /// Answer this with a [`Notice::Reply`] of this id.
    Ask(u64, Query),
    /// Join the next fence over these ranks, and answer with a [`Notice::Reply`].
    Fence { id: u64, ranks: RankSet, collect: bool },
    /// The fence over these ranks is slow: find out whether one of them has ended.
    #[serde(rename = "Inquire")]
    CheckFence(RankSet),
    /// The answer to a [`Notice::Ping`].
    Pong,
    /// The rank takes part in snapshots from now on, or has changed how. A snapshot that is under way may have missed it.
    #[serde(rename = "Engage")]
    HooksChanged,
    /// The program wants a snapshot.
    #[serde(rename = "Wish")]
    Checkpoint,
    /// Answers the [`Notice::Hook`] with this number.
    #[serde(rename = "Heed")]
    HookReply(u64, Result<HookReply, HookFailure>),
    /// The program has passed a safe point since it last said so. Only a hub that [`Welcome::hears_progress`] is sent this.
    Progress,
}

/// A request that the host of one rank can answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Query {
    /// Does this rank's library answer?
    Ping(Rank),
    /// Keep the payload under this key.
    Put(Key),
    /// The reply's payload is the value. With `waits` there is no reply until there is one.
    Get { key: Key, waits: bool },
    /// Nobody waits any more for this query, which had the same id.
    Forget(Box<Query>),
}

/// The name of a value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    /// The rank that puts it, unless any may.
    pub owner: Option<Rank>,
    /// The rest of its name.
    pub name: String,
}

/// From a hub.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Notice {
    /// Answers [`Request::Hello`].
    Welcome(Result<Box<Welcome>, String>),
    /// The payload is a message.
    Message { from: Rank, tag: u32 },
    /// This receiver has taken messages of this cost.
    Credit(Rank, u64),
    /// Ranks or a tool have ended. All their messages came before this.
    Ended(Ending),
    /// Answers the request with this id.
    Reply(u64, Result<(), Refusal>),
    /// Answer with [`Request::Pong`].
    Ping,
    /// The next step of a snapshot, with its number.
    #[serde(rename = "Cue")]
    Hook(u64, HookRequest),
    /// The job has been restored from memory images. Its tools are gone.
    Restored(JobInfo),
}

/// What a client is told first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    /// Its rank, or its number as a tool.
    pub rank: Rank,
    /// The job.
    #[serde(rename = "facts")]
    pub job: JobInfo,
    /// Whether it gets that rank's messages and hook requests, as the first of its processes to attach does.
    #[serde(rename = "is_principal")]
    pub is_primary: bool,
    /// The ranks that have been lost so far.
    pub losses: Vec<Ending>,
    /// The current step of the snapshot that is under way, with its number.
    #[serde(rename = "cue")]
    pub hook_request: Option<(u64, HookRequest)>,
    /// The directory that its rank's [`HookRequest::Prepare`] had filled, in the snapshot that the job was started from.
    pub restored_from: Option<OsString>,
    /// Whether it is to load the messages in that directory, as only the rank's first process does.
    pub takes_messages: bool,
    /// Whether the hub knows [`Request::Progress`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hears_progress: bool,
}

/// What a program may want to know of its job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobInfo {
    /// The job's id.
    pub id: String,
    /// How many ranks it has.
    pub size: u32,
    /// Each machine's name and ranks.
    pub hosts: Vec<(String, RankSet)>,
    /// How often it has been restarted, moved or recovered.
    pub restarts: u32,
    /// How it is saved, if at all.
    pub mode: Option<Mode>,
}

/// What a job's snapshots hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// Memory images, taken from outside.
    Image,
    /// Files that the program writes.
    App,
}

/// The end of some ranks, or of a tool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    /// The ranks, or the tool.
    pub ranks: RankSet,
    /// Where they ran.
    pub host: String,
    /// Whether they finished, failed or were lost.
    #[serde(rename = "fate")]
    pub kind: EndingKind,
    /// What happened, to follow a rank's name: `was killed by SIGSEGV`.
    pub how: String,
}

/// The kinds of [`Ending`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EndingKind {
    /// It exited with status 0, or was a tool.
    Finished,
    /// It failed.
    Failed,
    /// Its host was lost.
    HostLost,
}

/// Why a request was not met.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    /// The key has no value.
    NotFound,
    /// This rank has ended in this way.
    Ended(Rank, Ending),
    /// It makes no sense, or would pass a limit, as this says.
    Invalid(String),
}

/// A step of a snapshot. Each but [`HookRequest::Resume`] is sent once every rank has answered the step before.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HookRequest {
    /// Say how many safe points have been reached, and pass no other for now.
    Count,
    /// Go on to the safe point with this number, and stay there.
    Gather(u64),
    /// Run the hooks that come before a snapshot. A program that saves itself does so below this directory.
    Prepare(Option<OsString>),
    /// Write down, below that directory, the messages that are unread or unsent.
    #[serde(rename = "Stow")]
    SaveMessages,
    /// The snapshot is over, whether or not it was taken.
    Resume(Resumption),
}

/// What becomes of a rank after a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resumption {
    /// It goes on.
    Continue,
    /// It is about to be killed.
    Stop,
    /// It has been restored, where a new rank would have this environment.
    Restart(Vec<(OsString, OsString)>),
}

/// A rank has done what a [`HookRequest`] asked.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct HookReply {
    /// After [`HookRequest::Count`], how many safe points it has reached, if it is saved at those.
    pub safe_points: Option<u64>,
    /// After [`HookRequest::Prepare`], whether it has hooks that are to hear what follows.
    pub has_hooks: bool,
    /// Likewise, whether it has asked for the snapshot, and so waits until that is durable.
    pub awaits_commit: bool,
}

/// Why a rank has not done what a [`HookRequest`] asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HookFailure {
    /// It may succeed in a moment. The words follow the rank's name.
    Busy(String),
    /// Its program has turned snapshots off.
    Disabled,
    /// A hook has failed, with these words.
    Failed(String),
}

impl Ending {
    /// The end of a tool.
    pub fn of_tool(tool: Rank, host: &str) -> Self {
        let ranks = [tool].into_iter().collect();
        Self { ranks, host: host.into(), kind: EndingKind::Finished, how: "has left the job".into() }
    }
}

impl JobInfo {
    /// The machine that runs `rank`.
    pub fn host_of(&self, rank: Rank) -> Option<&str> {
        self.hosts.iter().find(|(_, ranks)| ranks.contains(rank)).map(|(name, _)| &**name)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ranks.iter().next() {
            Some(Rank(tool @ FIRST_TOOL..)) => write!(f, "tool {tool} {}", self.how),
            _ if self.ranks.len() > 1 => {
                write!(f, "each of ranks {} on {} {}", self.ranks, self.host, self.how)
            }
            _ => write!(f, "rank {} on {} {}", self.ranks, self.host, self.how),
        }
    }
}
