//! What a run is given: a job, its hosts, and the faults that befall them.

use std::time::Duration;

use plan::Host;
use proto::{CheckpointMode, Kind, Plan, Settings};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::job;

/// A job of two ranks on each of `node1`, `node2`, …, which need ten seconds of running time.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// How it is saved.
    pub mode: CheckpointMode,
    /// How many hosts it has.
    pub hosts: u32,
    /// The most children of a daemon.
    pub fanout: u32,
    /// How many spares it has: `spare1`, `spare2`, ….
    pub spares: u32,
    /// Whether the launcher runs on `node1`, and not on a host without ranks.
    pub is_at_home: bool,
    /// Whether every machine sees the snapshots. Otherwise only `node1` does.
    pub shares_storage: bool,
    /// Whether its ranks have hooks, as those of a program that saves itself always do.
    pub has_hooks: bool,
    /// The bytes by which each part is made longer.
    pub padding: usize,
    /// `--checkpoint-every`.
    pub every: Option<Duration>,
    /// `--max-restarts`.
    pub max_restarts: u32,
    /// `--keep-going`.
    pub keep_going: bool,
    /// `--timeout`.
    pub timeout: Option<Duration>,
    /// What goes wrong, and when.
    pub faults: Vec<(When, Fault)>,
    /// Chooses the delay of each message and task. Without it the delays are fixed.
    pub seed: Option<u64>,
}

/// When a fault comes. It befalls the host that takes the step, or else some host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// Before the step with this index.
    Step(usize),
    /// Before the step with this name, after so many others of that name.
    Before(&'static str, usize),
    /// At this time. It befalls the last host.
    Time(Duration),
}

/// Something that goes wrong, or that the user does at an awkward moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The daemon's link breaks. Its machine is well.
    HostLost,
    /// The machine is silent for good.
    HostSilent,
    /// The machine is silent for less than the timeout.
    HostPaused,
    /// The host's first rank crashes.
    RankDies,
    /// The host's ranks finish as soon as they run.
    RanksFinish,
    /// A part of the newest snapshot is overwritten.
    PartDamaged,
    /// The launcher gets this signal.
    Signal(i32),
    /// The launcher cannot write the ranks' output.
    OutputFails,
    /// `rankrun kill` with this signal.
    Kill(i32),
    /// `rankrun checkpoint`.
    Checkpoint,
    /// `rankrun checkpoint --term`.
    CheckpointAndStop,
    /// `rankrun migrate`, off the host.
    Migrate,
    /// `rankrun stacks`.
    Stacks,

    /// The step fails.
    Fails(Kind),
    /// The step fails, and so does each later step of its name on that machine.
    KeepsFailing(Kind),
    /// The step gets the reply to another kind of request.
    WrongReply,
    /// A failure with the id of the request before precedes the step's reply.
    StaleReply,
    /// The ranks do not answer a hook request.
    HookHangs,
    /// A rank answers a hook request with "not now".
    HookBusy,
}

impl Fault {
    /// Those that can come at any moment.
    pub const AT_ANY_TIME: [Self; 15] = [
        Self::HostLost,
        Self::HostSilent,
        Self::HostPaused,
        Self::RankDies,
        Self::RanksFinish,
        Self::PartDamaged,
        Self::Signal(libc::SIGTERM),
        Self::Signal(libc::SIGINT),
        Self::Signal(libc::SIGQUIT),
        Self::OutputFails,
        Self::Kill(libc::SIGTERM),
        Self::Checkpoint,
        Self::CheckpointAndStop,
        Self::Migrate,
        Self::Stacks,
    ];

    /// Those that change the reply to any step. Other kinds of failure mean something only at some steps.
    pub const IN_REPLIES: [Self; 3] =
        [Self::KeepsFailing(Kind::Launcher), Self::WrongReply, Self::StaleReply];

    /// Those that change the reply to a hook request.
    pub const IN_HOOKS: [Self; 2] = [Self::HookHangs, Self::HookBusy];
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            mode: CheckpointMode::Image,
            hosts: 2,
            fanout: 32,
            spares: 0,
            is_at_home: false,
            shares_storage: true,
            has_hooks: false,
            padding: 0,
            every: None,
            max_restarts: 0,
            keep_going: false,
            timeout: None,
            faults: Vec::new(),
            seed: None,
        }
    }
}

impl Scenario {
    /// Any job, with several faults that tend to come close together.
    pub fn random(seed: u64) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let kinds = [Kind::Launcher, Kind::NotNow, Kind::Stuck, Kind::Damaged, Kind::Outdated];
        let failures = [kinds.map(Fault::Fails), kinds.map(Fault::KeepsFailing)].concat();
        let all = [&Fault::AT_ANY_TIME[..], &Fault::IN_REPLIES, &Fault::IN_HOOKS, &failures].concat();
        let mut faults = Vec::new();
        for _ in 0..random.random_range(1..4) {
            let (first, millis) = (random.random_range(0..150), random.random_range(0..12_000));
            let cause =
                [Fault::RankDies, Fault::HostLost, Fault::HostSilent, Fault::Migrate, Fault::Checkpoint];
            faults
                .extend(cause.choose(&mut random).map(|&it| (When::Time(Duration::from_millis(millis)), it)));
            for _ in 0..random.random_range(1..4) {
                let when = When::Step(first + random.random_range(0..6));
                faults.extend(all.choose(&mut random).map(|&fault| (when, fault)));
            }
        }
        Self {
            mode: if random.random() { CheckpointMode::Image } else { CheckpointMode::App },
            hosts: random.random_range(1..5),
            fanout: random.random_range(1..4),
            spares: random.random_range(0..3),
            is_at_home: random.random(),
            shares_storage: random.random(),
            has_hooks: random.random(),
            padding: 0,
            every: random.random_ratio(3, 4).then(|| Duration::from_secs(random.random_range(2..6))),
            max_restarts: random.random_range(0..5),
            keep_going: random.random_ratio(1, 8),
            timeout: random.random_ratio(1, 8).then(|| Duration::from_millis(random.random_range(0..15_000))),
            faults,
            seed: Some(seed),
        }
    }

    /// The same with one more fault.
    pub fn with(mut self, when: When, fault: Fault) -> Self {
        self.faults.push((when, fault));
        self
    }

    pub(super) fn plan(&self) -> Plan {
        let machines = |prefix: &'static str, count| {
            (1..=count).map(move |number| Host { name: format!("{prefix}{number}"), user: None, slots: 2 })
        };
        let (fanout, keep_going, host_timeout) = (self.fanout, self.keep_going, Duration::from_secs(5));
        let settings = Settings { fanout, keep_going, host_timeout, ..Settings::default() };
        let mut plan = job::plan(machines("node", self.hosts), settings).expect("the job has a host");
        (plan.spec.job.mode, plan.spec.attempt.checkpoints) = (Some(self.mode), Some("/snapshots".into()));
        if self.is_at_home {
            plan.spec.attempt.head = "node1".into();
        }
        plan.limits.timeout = self.timeout;
        (plan.policy.every, plan.policy.max_restarts) =
            (self.every.map(proto::Period::Fixed), self.max_restarts);
        plan.policy.spares = machines("spare", self.spares).collect();
        plan
    }
}
