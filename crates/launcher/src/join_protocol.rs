//! What the launchers of a job that is joined are told by their command lines, and tell each other.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use overlay::FenceAlgorithm;
use plan::{HostId, HostTable, Placement};
use proto::{AttemptSpec, CheckpointMode, Error, JobSpec, Settings, Spec};
use serde::{Deserialize, Serialize};
use wire::{Audience, Contact, DaemonId, Epoch, Frame, Identity, Message, Tag};

/// Where the hosts meet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// At this port of this host, which is one of them.
    Tcp(String, u16),
    /// Through a directory that they share.
    Directory(PathBuf),
    /// Through a Redis server.
    Redis(store::RedisUrl),
}

/// How one host joins a job.
#[derive(Clone, Debug)]
pub struct Join {
    /// Where they meet.
    pub place: Place,
    /// How many hosts the job needs, and how many it takes.
    pub nodes: RangeInclusive<u32>,
    /// This host's place in the order of ranks. Either all say, or none.
    pub node_rank: Option<u32>,
    /// Whether this host leads, if the user has said so and not given it a node rank.
    pub leads: Option<bool>,
    /// What `torchrun` calls this host's workers.
    pub role: String,
    /// The ranks of the whole job, if it is not one for each slot.
    pub ranks: Option<u32>,
    /// How many slots this host brings.
    pub slots: u32,
    /// What all hosts know and strangers do not.
    pub secret: store::Secret,
    /// Tells this job from others that meet there with the same secret.
    pub run_id: Option<String>,
    /// How long the hosts may take to come.
    pub timeout: Duration,
    /// How long the job waits for more, once it has as many as it needs.
    pub last_call: Duration,
    /// Whether the port is given up when the hosts have met, for the ranks to use.
    pub frees_port: bool,
}

/// From a follower.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FromFollower {
    /// Comes first.
    Hello(Hello),
    /// Its daemon cannot be started.
    Failed(Error),
    Signalled(i32),
    /// Its `--timeout` has run out, in a job that can be saved.
    TimedOut,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub name: String,
    pub slots: u32,
    pub node_rank: Option<u32>,
    pub role: String,
    /// What must be the same on all hosts.
    pub terms: (RangeInclusive<u32>, Option<u32>, bool, String),
}

/// From the leader.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FromLeader {
    /// Start a daemon, in place of any earlier one.
    Assign(Box<Assignment>),
    /// The job runs, and has no place for this host until it loses another.
    Spare,
    /// The job, or this host's part in it, has ended so.
    Ended(Result<(), Error>),
}

/// All that a follower takes from the leader.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Assignment {
    identity: Identity,
    parent: Contact,
    id: String,
    placement: Placement,
    mode: Option<CheckpointMode>,
    head: String,
    machines: HostTable,
    /// The hosts that share a machine with an earlier one.
    aliases: Vec<HostId>,
    roles: Vec<String>,
    is_restored: bool,
    generation: u32,
    restarts: u32,
    log_filter: Option<String>,
    fence: FenceAlgorithm,
    fanout: u32,
    host_timeout: Duration,
}

impl Assignment {
    pub fn new(identity: Identity, parent: Contact, Spec { job, attempt, settings }: &Spec) -> Self {
        Self {
            identity,
            parent,
            id: job.id.clone(),
            placement: job.placement.clone(),
            mode: job.mode,
            head: attempt.head.clone(),
            machines: attempt.machines.clone(),
            aliases: attempt.aliases.clone(),
            roles: attempt.roles.clone(),
            is_restored: attempt.is_restored,
            generation: attempt.generation,
            restarts: attempt.restarts,
            log_filter: attempt.log_filter.clone(),
            fence: settings.fence,
            fanout: settings.fanout,
            host_timeout: settings.host_timeout,
        }
    }

    /// Who the follower's daemon is, whom it dials, and its job, which is the follower's `own` in all else.
    pub fn accept(self, own: Spec) -> (Identity, Contact, Spec) {
        let Self { head, machines, aliases, is_restored, generation, restarts, log_filter, .. } = self;
        let Self { id, placement, roles, fence, fanout, host_timeout, .. } = self;
        let spec = Spec {
            job: JobSpec { id, placement, mode: own.job.mode.and(self.mode), ..own.job },
            attempt: AttemptSpec {
                head,
                machines,
                aliases,
                roles,
                is_restored,
                generation,
                restarts,
                log_filter,
                ..own.attempt
            },
            settings: Settings { fence, fanout, host_timeout, ..own.settings },
        };
        (self.identity, self.parent, spec)
    }
}

pub(crate) fn frame(body: &impl Serialize) -> Frame {
    Frame::new(Epoch::default(), DaemonId::ROOT, Audience::ALL, Message::new(Tag::JOIN, body))
}
