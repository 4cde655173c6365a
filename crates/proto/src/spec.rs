//! What every daemon is told about its job when it starts.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::path::PathBuf;

use overlay::Tree;
use plan::{CpuSet, Host, HostId, HostSet, HostTable, Placement, Rank, RankSet, Topology};
use serde::{Deserialize, Serialize};
use wire::{Contact, DaemonId, DaemonSet, Identity};

use crate::error::Error;
use crate::settings::{Network, Settings};
use crate::text;

/// Starts the name of a [`Spec::shared_directory`].
pub const SHARED_PREFIX: &str = "rankrun.shared-";

/// Environment variables. A later one wins over an earlier one of its name.
pub type Variables = Vec<(OsString, OsString)>;

/// The first thing that a daemon reads. It comes on standard input, so the key is in no command line.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bootstrap {
    /// Who the daemon is.
    pub identity: Identity,
    /// Whom it dials; nobody, for the root.
    pub parent: Option<Contact>,
    /// The job.
    pub spec: Spec,
}

impl Bootstrap {
    /// Whether it is for all the tasks of a Slurm step, which have yet to find out who they are.
    pub fn is_for_slurm_step(&self) -> bool {
        self.identity.daemon == DaemonId::ROOT && self.parent.is_some()
    }
}

/// A job, placed and ready to start. What is only shown is in the [`Plan`](crate::Plan) around it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    /// What a snapshot saves, and a restart keeps.
    pub job: JobSpec,
    /// What holds for this tree of daemons alone.
    pub attempt: AttemptSpec,
    /// The user's choices, which a restart may change.
    pub settings: Settings,
}

/// What stays the same over all of a job's runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    /// Tells this job from all others.
    pub id: String,
    /// What people call it.
    pub name: String,
    /// Which ranks share a host.
    pub placement: Placement,
    /// What the ranks run. Without programs, daemons only describe their hosts.
    pub programs: Vec<Program>,
    /// The caller's variables that every rank gets.
    pub environment: Variables,
    /// The caller's umask.
    pub umask: u32,
    /// The rows and columns of the caller's stdout and stderr, where they are terminals.
    pub terminals: [Option<(u16, u16)>; 2],
    /// What ranks are told if they were started as `torchrun` would.
    pub elastic: Option<Elastic>,
    /// How it is saved, if at all.
    pub mode: Option<CheckpointMode>,
    /// Whether rank 0 is a job script, and the other ranks are the agents that start its steps.
    pub is_script: bool,
}

/// Where and how one attempt runs a job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AttemptSpec {
    /// The machine of each host. Empty while the hosts are the machines that the placement names.
    pub machines: HostTable,
    /// The hosts of the job's list that have no daemon. They get one if ranks are spawned there.
    pub unused: HostTable,
    /// Whether the job has this host for want of any list, and so has room for a rank on each core.
    pub has_no_list: bool,
    /// How many daemons there were each time before more were added for spawned ranks.
    pub additions: Vec<u32>,
    /// The worlds that were spawned before the last of those times.
    pub spawned: Vec<pmi::Spawned>,
    /// Whether the ranks come from memory images.
    pub is_restored: bool,
    /// How often the ranks have been started or restored before, by any launcher.
    pub generation: u32,
    /// How often this launcher has taken the job back to a snapshot or its start.
    pub restarts: u32,
    /// How daemons get to run on other machines.
    pub starter: Starter,
    /// Whether the job runs in a Slurm allocation.
    pub is_in_slurm: bool,
    /// The host that is the launcher's own, if the root has its ranks.
    pub home: Option<HostId>,
    /// The launcher's own node, if its ranks run in the Slurm step instead.
    pub own_node: Option<OwnNode>,
    /// In a step of a script, the place of each machine among the script's hosts.
    pub pool_hosts: Vec<u32>,
    /// What the script has set with `ulimit`.
    pub soft_limits: Vec<Option<u64>>,
    /// Its slots on the machines that it shares with other steps, by their names.
    pub shares: BTreeMap<String, Share>,
    /// The file in which the steps of an allocation take their slots.
    #[serde(with = "crate::path::optional")]
    pub ledger: Option<PathBuf>,
    /// The PBS job that daemons attach themselves to.
    pub pbs_job: Option<PbsJob>,
    /// The hosts that are the launcher's own under another name, and so need no ssh.
    pub aliases: Vec<HostId>,
    /// The `--role` of each host's `torchrun`. Empty if all have the same.
    pub roles: Vec<String>,
    /// The name of the launcher's host.
    pub head: String,
    /// The rankrun that launched the job, known where a daemon has to be found or sent.
    pub build: Option<Build>,
    /// The checkpoint directory, as an absolute path or a URL. A host that has joined the job has its own command line's.
    #[serde(with = "crate::path::optional")]
    pub checkpoints: Option<PathBuf>,
    /// If that is a URL, how it is reached.
    pub object_store: Option<ObjectStore>,
    /// The number of the launcher's lease on that directory, which the root daemon renews.
    pub lease: Option<u64>,
    /// What daemons and keepers log, if anything.
    pub log_filter: Option<String>,
}

/// What a host needs to use the job's prefix in an object store. No snapshot has it, and no host that joins is sent it.
#[derive(Clone, Serialize, Deserialize)]
pub struct ObjectStore {
    /// These take the place of the host's own, and may hold credentials.
    pub variables: Variables,
    /// The directory on the launcher's host in which the journal is written before it is pushed.
    #[serde(with = "crate::path::optional")]
    pub mirror: Option<PathBuf>,
}

impl std::fmt::Debug for ObjectStore {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("ObjectStore").field("mirror", &self.mirror).finish_non_exhaustive()
    }
}

/// Whether a variable of this name holds credentials for an object store.
pub fn is_credential(name: &OsStr) -> bool {
    let names = [
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    ];
    names.iter().any(|credential| name == *credential)
}

/// The node of a Slurm allocation on which the launcher runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OwnNode {
    /// The first host whose ranks run there.
    pub host: HostId,
    /// Slurm's name for it.
    pub name: String,
    /// The caller's lists of GPUs, which Slurm replaces in a step.
    pub devices: Variables,
}

/// A step's part of a machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    /// The numbers of its slots, in order.
    pub slots: Vec<u32>,
    /// How many of them each rank has.
    pub width: u32,
    /// How many slots the machine has.
    pub of: u32,
}

/// The PBS job in which the launcher runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PbsJob {
    /// PBS's name for it.
    pub id: String,
    /// Where `pbs_attach` is. A login through ssh may not have that directory on its `PATH`.
    #[serde(with = "crate::path")]
    pub attach: PathBuf,
}

impl Spec {
    /// How many daemons the job has: one for each host, and a root even if its host has no ranks.
    pub fn daemons(&self) -> u32 {
        self.job.placement.hosts().len() + u32::from(self.attempt.home.is_none())
    }

    /// How they are linked.
    pub fn tree(&self) -> Tree {
        Tree::new(self.daemons(), self.settings.fanout).grown(&self.attempt.additions)
    }

    /// Those that are started together, and last: all but the root, unless some were added.
    pub fn newest_daemons(&self) -> impl Iterator<Item = DaemonId> + use<> {
        (self.attempt.additions.last().copied().unwrap_or(1)..self.daemons()).map(DaemonId)
    }

    /// `MPI_UNIVERSE_SIZE`, as a host with so many `cores` gives it.
    pub fn universe(&self, cores: u32) -> u32 {
        let variables = self.job.programs.iter().take(1).flat_map(|first| first.environment.iter().rev());
        let named = variables.chain(&self.job.environment).find(|(name, _)| name == "MPIEXEC_UNIVERSE_SIZE");
        let own = if self.attempt.has_no_list {
            cores.saturating_sub(self.job.placement.host(HostId(0)).slots)
        } else {
            0
        };
        let slots = self.job.placement.hosts().slots() + self.attempt.unused.slots() + u64::from(own);
        named
            .and_then(|(_, size)| size.to_str()?.parse().ok())
            .unwrap_or(u32::try_from(slots).unwrap_or(u32::MAX))
    }

    /// Whether the ranks may be saved from outside.
    pub fn takes_images(&self) -> bool {
        self.job.mode == Some(CheckpointMode::Image)
    }

    /// Whether the job's snapshots hold files that its ranks write.
    pub fn saves_itself(&self) -> bool {
        self.job.mode == Some(CheckpointMode::App)
    }

    /// Whether rank 0's neighbours on its host read from its stdin too, as `torchrun`'s workers do.
    pub fn shares_stdin(&self) -> bool {
        self.job.elastic.is_some() && !self.takes_images()
    }

    /// Where the ranks of a job that saves itself have directories in common. The launcher makes it.
    pub fn shared_directory(&self) -> Option<PathBuf> {
        let lease =
            self.attempt.lease.filter(|_| self.saves_itself() && self.attempt.object_store.is_none())?;
        Some(self.attempt.checkpoints.as_ref()?.join(format!("{SHARED_PREFIX}{lease}")))
    }

    /// Whether the job has snapshots of either kind.
    pub fn is_savable(&self) -> bool {
        self.job.mode.is_some()
    }

    /// The daemons that have ranks.
    pub fn hosts(&self) -> BTreeSet<DaemonId> {
        (0..self.daemons()).map(DaemonId).filter(|&daemon| self.host_of(daemon).is_some()).collect()
    }

    /// The daemon that serves `host`.
    pub fn daemon_on(&self, host: HostId) -> DaemonId {
        match self.attempt.home {
            Some(home) if host == home => DaemonId::ROOT,
            Some(home) if host > home => DaemonId(host.0),
            _ => DaemonId(host.0 + 1),
        }
    }

    /// The daemon that serves `rank`.
    pub fn daemon_of(&self, rank: Rank) -> DaemonId {
        self.daemon_on(self.job.placement.host_of(rank))
    }

    /// The daemons that serve any of `ranks`.
    pub fn daemons_of(&self, ranks: &RankSet) -> DaemonSet {
        let home = self.attempt.home.map_or(u32::MAX, |home| home.0);
        let daemons = |hosts: Range<u32>| {
            let root = 0..u32::from(hosts.contains(&home));
            [
                root,
                hosts.start + 1..hosts.end.min(home) + 1,
                hosts.start.max(home.saturating_add(1))..hosts.end,
            ]
        };
        DaemonSet::of_runs(self.job.placement.hosts_of(ranks).runs().flat_map(daemons))
    }

    /// The hosts that `daemons` serve.
    pub fn hosts_of(&self, daemons: &DaemonSet) -> HostSet {
        let home = self.attempt.home.map_or(u32::MAX, |home| home.0);
        let hosts = |daemons: Range<u32>| {
            let root = self.attempt.home.filter(|_| daemons.start == 0).map_or(0..0, |_| home..home + 1);
            [
                root,
                daemons.start.max(1) - 1..(daemons.end - 1).min(home),
                daemons.start.max(home.saturating_add(1))..daemons.end,
            ]
        };
        HostSet::of_runs(daemons.runs().flat_map(hosts))
    }

    /// The host that `daemon` serves; none, for a root without ranks.
    pub fn host_of(&self, daemon: DaemonId) -> Option<HostId> {
        match self.attempt.home {
            home if daemon == DaemonId::ROOT => home,
            Some(home) if daemon.0 > home.0 => Some(HostId(daemon.0)),
            _ => Some(HostId(daemon.0 - 1)),
        }
    }

    /// The ranks that `daemon` runs.
    pub fn ranks_of(&self, daemon: DaemonId) -> RankSet {
        let host = self.host_of(daemon).filter(|_| !self.job.programs.is_empty());
        host.map(|host| self.job.placement.ranks_on(host)).unwrap_or_default()
    }

    /// The name of the host on which `daemon` runs.
    pub fn host_name(&self, daemon: DaemonId) -> String {
        self.host_of(daemon).map_or_else(|| self.attempt.head.clone(), |host| self.machine(host).name)
    }

    /// The machine that runs the ranks of `host`.
    pub fn machine(&self, host: HostId) -> Host {
        self.attempt.machines.get(host).unwrap_or_else(|| self.job.placement.host(host))
    }

    /// The job's part of the machine of `host`, unless it has all of that.
    pub fn share(&self, host: HostId) -> Option<&Share> {
        self.attempt.shares.get(&self.machine(host).name)
    }

    /// The machine of each host.
    pub fn machines(&self) -> Vec<Host> {
        (0..self.job.placement.hosts().len()).map(|host| self.machine(HostId(host))).collect()
    }

    /// The CPUs of each rank of `host`, whose machine has `topology`. Empty if they are unbound.
    pub fn cpus_on(&self, host: HostId, topology: &Topology) -> Result<Vec<CpuSet>, plan::Error> {
        let (placement, Settings { binding, pinning, .. }) = (&self.job.placement, &self.settings);
        if pinning.is_none() && !binding.binds() {
            return Ok(Vec::new());
        }
        // After a restart, other hosts of the job may be on this machine too.
        let all =
            if self.attempt.machines.is_empty() { host.0..host.0 + 1 } else { 0..placement.hosts().len() };
        let here = all.map(HostId).filter(|&other| self.machine(other).name == self.machine(host).name);
        let ranks = Vec::from_iter(here.flat_map(|host| Vec::from_iter(placement.ranks_on(host).iter())));
        let cpus = match pinning {
            Some(pinning) => {
                let programs = Vec::from_iter(ranks.iter().map(|&rank| (rank, placement.program_of(rank))));
                pinning.assign(topology, &placement.host(host), &programs)?
            }
            None => binding.assign(topology, ranks.len() as u32)?,
        };
        Ok(ranks.into_iter().zip(cpus).filter(|it| placement.host_of(it.0) == host).map(|it| it.1).collect())
    }

    /// Whether `daemon` runs on another machine than the launcher.
    pub fn is_remote(&self, daemon: DaemonId) -> bool {
        self.host_of(daemon)
            .is_some_and(|host| Some(host) != self.own_host() && !self.attempt.aliases.contains(&host))
    }

    /// The node on which `daemon` is to run in the Slurm step, unless it starts another way.
    pub fn step_node(&self, daemon: DaemonId) -> Option<String> {
        if self.attempt.starter != Starter::Slurm || daemon == DaemonId::ROOT {
            None
        } else if self.is_remote(daemon) {
            Some(self.host_name(daemon))
        } else {
            self.attempt.own_node.as_ref().map(|node| node.name.clone())
        }
    }

    /// The host that is the launcher's own, if that has ranks.
    pub fn own_host(&self) -> Option<HostId> {
        self.attempt.home.or(self.attempt.own_node.as_ref().map(|node| node.host))
    }

    /// Whether `daemon` was started by a rankrun that joined the job, and so trusts no order with its files.
    pub fn is_guest(&self, daemon: DaemonId) -> bool {
        self.attempt.starter == Starter::Join && daemon != DaemonId::ROOT
    }

    /// Whether every rank runs on the launcher's machine.
    pub fn is_local(&self) -> bool {
        self.attempt.starter != Starter::Join
            && self.own_host().is_some()
            && self.attempt.aliases.len() as u32 + 1 == self.job.placement.hosts().len()
    }

    /// The one network to use, if there is any.
    pub fn network(&self) -> Option<Network> {
        let loopback = Network::Subnet(IpAddr::from(Ipv4Addr::LOCALHOST).into());
        let stays_here = self.is_local() && self.attempt.unused.is_empty();
        self.settings.network.clone().or((stays_here && self.daemons() > 1).then_some(loopback))
    }

    /// `node[3-4]`, cut short if the names are many and unlike.
    pub fn host_names(&self, daemons: impl IntoIterator<Item = DaemonId>) -> String {
        const COLUMNS: usize = 400;
        let names = Vec::from_iter(daemons.into_iter().map(|daemon| self.host_name(daemon)));
        let (count, names) = (names.len(), plan::compress_hosts(names));
        if names.len() <= COLUMNS { names } else { format!("{count} hosts: {names:.COLUMNS$}…") }
    }

    /// `node[3-4] (ranks 8-15)`.
    pub fn place(&self, daemons: &BTreeSet<DaemonId>) -> String {
        let sets = Vec::from_iter(daemons.iter().map(|&daemon| self.ranks_of(daemon)));
        let hosts = self.host_names(daemons.iter().copied());
        match RankSet::of_runs(sets.iter().flat_map(RankSet::runs)) {
            none if none.is_empty() => hosts,
            some => format!("{hosts} ({})", text::ranks(&some)),
        }
    }

    /// Each distinct error once, at the place of all the daemons that met it.
    pub fn locate_errors<'a>(&self, errors: impl IntoIterator<Item = (DaemonId, &'a Error)>) -> Vec<Error> {
        let mut shared = BTreeMap::<&Error, BTreeSet<DaemonId>>::new();
        errors.into_iter().for_each(|(daemon, error)| _ = shared.entry(error).or_default().insert(daemon));
        let locate = |(error, daemons): (&Error, BTreeSet<DaemonId>)| {
            let only = daemons.first().filter(|_| daemons.len() == 1);
            error.clone().at(self.place(&daemons), &only.map_or("HOST".into(), |&it| self.host_name(it)))
        };
        shared.into_iter().map(locate).collect()
    }
}

/// A world that ranks spawn.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Growth {
    /// What PMIx and PMI tell of it.
    pub world: pmi::Spawned,
    /// Of the whole job, with that world last.
    pub placement: Placement,
    /// What its ranks run.
    pub programs: Vec<Program>,
}

impl JobSpec {
    /// Adds a world.
    pub fn grow(&mut self, growth: &Growth) {
        self.placement = growth.placement.clone();
        self.programs.extend(growth.programs.iter().cloned());
    }
}

/// How a job is saved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CheckpointMode {
    /// As memory images, taken from outside.
    #[default]
    Image,
    /// As files that its ranks write.
    App,
}

/// How daemons get to run on other machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Starter {
    /// Each by its parent, through a remote shell.
    #[default]
    Ssh,
    /// All by the root, through one `srun`.
    Slurm,
    /// Each by a rankrun that the user has started there, with a command line of its own.
    Join,
    /// All by the root, through the agents of the script whose step this is.
    Agent,
}

/// What `torchrun` tells its workers beyond their ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Elastic {
    /// Holds a directory for each attempt, and in it one for each local rank.
    #[serde(with = "crate::path::optional")]
    pub logs: Option<PathBuf>,
    /// Whether every worker is told that it is local rank 0.
    pub is_virtual: bool,
}

impl Elastic {
    /// The directory for a worker's logs and its report of an error.
    pub fn directory(&self, restarts: u32, local_rank: u32) -> Option<PathBuf> {
        Some(self.logs.as_ref()?.join(format!("attempt_{restarts}/{local_rank}")))
    }
}

/// One of a job's programs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    /// The program, as the user named it.
    pub path: OsString,
    /// Its arguments.
    pub arguments: Vec<OsString>,
    /// What `-x` sets, which wins over all else.
    pub environment: Variables,
    /// Where it runs.
    #[serde(with = "crate::path")]
    pub directory: PathBuf,
}

/// One build of rankrun.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Build {
    /// What `rankrun --build-id` prints.
    pub id: String,
    /// Where the launcher's is, in case the hosts share that file system.
    #[serde(with = "crate::path")]
    pub path: PathBuf,
}
