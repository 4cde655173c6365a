//! `--join`: every host starts its own rankrun, and they meet.
//!
//! One of them, the *leader*, becomes the job's launcher. Each of the others, a *follower*, starts its host's daemon
//! when the leader summons it, shows that host's output, and exits with the leader's verdict. What a follower runs,
//! and which files it touches, is settled by its own command line alone.

mod follower;
mod leader;
mod meeting;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use plan::{HostId, Placement};
use serde::{Deserialize, Serialize};
use wire::{
    Audience, Contact, DaemonId, Epoch, FenceAlgorithm, Frame, Identity, Message, Problem, Spec, Starter, Tag,
};

pub(super) use self::leader::{Followers, Word};

use self::meeting::Role;
use super::{catch_signals, requests};
use crate::failure::Failure;
use crate::job::Plan;
use crate::wait::{self, Signals};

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
enum Plea {
    /// Comes first.
    Hello(Hello),
    Failed(Problem),
    Signalled(i32),
    /// Its `--timeout` has run out, in a job that can be saved.
    TimedOut,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Hello {
    name: String,
    slots: u32,
    node_rank: Option<u32>,
    /// What must be the same on all hosts.
    terms: (RangeInclusive<u32>, Option<u32>, bool, String),
}

/// From the leader.
#[derive(Debug, Serialize, Deserialize)]
enum Decree {
    Summons(Box<Summons>),
    /// The exit status and its reason, unless all went well.
    Verdict(Option<(u8, String)>),
}

/// All that a follower takes from the leader.
#[derive(Debug, Serialize, Deserialize)]
struct Summons {
    identity: Identity,
    parent: Contact,
    id: String,
    head: String,
    placement: Placement,
    machines: plan::HostTable,
    /// The hosts that share a machine with an earlier one.
    aliases: Vec<HostId>,
    is_restored: bool,
    saves_itself: bool,
    lives: u32,
    restarts: u32,
    fence: FenceAlgorithm,
    fanout: u32,
    host_timeout: Duration,
}

impl Summons {
    fn new(identity: Identity, parent: Contact, spec: &Spec) -> Self {
        Self {
            identity,
            parent,
            id: spec.id.clone(),
            head: spec.head.clone(),
            placement: spec.placement.clone(),
            machines: spec.machines.clone(),
            aliases: spec.aliases.clone(),
            is_restored: spec.is_restored,
            saves_itself: spec.saves_itself,
            lives: spec.lives,
            restarts: spec.restarts,
            fence: spec.settings.fence,
            fanout: spec.settings.fanout,
            host_timeout: spec.settings.host_timeout,
        }
    }

    /// Who the follower's daemon is, whom it dials, and its job, which is the follower's `own` in all else.
    fn accept(self, own: Spec) -> (Identity, Contact, Spec) {
        let Self { fence, fanout, host_timeout, .. } = self;
        let spec = Spec {
            id: self.id,
            head: self.head,
            placement: self.placement,
            machines: self.machines,
            aliases: self.aliases,
            is_restored: self.is_restored,
            saves_itself: self.saves_itself,
            lives: self.lives,
            restarts: self.restarts,
            settings: wire::Settings { fence, fanout, host_timeout, ..own.settings },
            ..own
        };
        (self.identity, self.parent, spec)
    }
}

/// Like [`run`](super::run), for one host's share of a job. The plan is of that host alone.
pub fn join(mut plan: Plan, join: Join) -> Result<(), Failure> {
    plan.spec.starter = Starter::Join;
    crate::environment::give_store_key(&mut plan.spec.environment, &join.secret);
    let terms = (join.nodes.clone(), join.ranks, plan.spec.is_savable, env!("CARGO_PKG_VERSION").to_owned());
    let hello = Hello { name: plan.spec.head.clone(), slots: join.slots, node_rank: join.node_rank, terms };
    let take_part = async {
        let mut signals = catch_signals(&plan)?;
        match unless_stopped(&mut signals, meeting::find_role(&join, &plan.spec)).await? {
            Role::Leader(venue) => leader::lead(plan, &join, hello, venue, signals).await,
            Role::Follower(connection) => follower::follow(plan, &join, hello, connection, signals).await,
        }
    };
    wait::block_on(take_part).map_err(Failure::cannot("start"))?
}

async fn unless_stopped<T>(
    signals: &mut Signals,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let stop = async {
        loop {
            if let Some(failure) = requests::stopped_by(signals.next().await) {
                return Err(failure);
            }
        }
    };
    tokio::select! {
        outcome = work => outcome,
        stopped = stop => stopped,
    }
}

fn frame(body: &impl Serialize) -> Frame {
    Frame::new(Epoch::default(), DaemonId::ROOT, Audience::ALL, Message::new(Tag::JOIN, body))
}
