//! Turns options into the description of a job, and launches it.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use launcher::{Job, Join, Place};
use plan::{Binding, CpuSet, HostList, Level, Pinning, ProgramRequest, Rankfile, Topology};
use proto::{CheckpointMode, CheckpointPolicy, Error, Plan, Presentation, Settings};
use store::Secret;

use crate::options::{Admission, Checkpoints, Hosts, Links, Monitoring, Program, Run, Schedule};
use crate::render;

const DEFAULT_KEEP: usize = 2;
/// Pods and batch tasks may start minutes apart.
const JOIN_TIMEOUT: Duration = Duration::from_secs(600);
const LAST_CALL: Duration = Duration::from_secs(30);
/// Starts the name of the directory for `torchrun`'s logs, where the user has named none.
pub const TORCH_LOGS: &str = "torchelastic_";

/// What every way of writing a command line comes down to.
pub struct Launch {
    pub job: Job,
    pub join: Option<Join>,
    pub dry_run: bool,
    pub json: bool,
    /// A copy of `/sys/devices/system`, for a dry run.
    pub topology: Option<PathBuf>,
    pub monitoring: Monitoring,
}

impl Launch {
    /// That of this host, unless the user has named another.
    pub fn topology(&self) -> Result<Topology, Error> {
        let Some(copy) = &self.topology else {
            let allowed = sys::process::allowed_cpus().map_err(Error::cannot("list the CPUs"))?;
            return Ok(Topology::read("/sys/devices/system".as_ref(), &allowed.into_iter().collect()));
        };
        if !copy.join("cpu/online").is_file() {
            return Err(Error::usage(format!("{} has no cpu/online", copy.display()))
                .help("give --topology a copy of a host's /sys/devices/system"));
        }
        Ok(Topology::read(copy, &CpuSet::default()))
    }

    pub fn execute(self) -> Result<(), Error> {
        if self.join.is_some() && self.job.programs.len() > 1 {
            return Err(Error::usage("--join takes one program on each host")
                .help("give each host its own on its own command line"));
        }
        if self.dry_run {
            let topology = self.topology()?;
            return render::placement(&self.job.plan()?, &topology, self.json);
        }
        let Self { job, join, monitoring, .. } = self;
        let reports = job.elastic.as_ref().and_then(|elastic| elastic.logs.as_deref()?.parent());
        let is_ours = |base: &&Path| {
            base.file_name().is_some_and(|name| name.as_bytes().starts_with(TORCH_LOGS.as_bytes()))
        };
        let reports = reports.filter(is_ours).map(Path::to_owned);
        let outcome = launcher::with_events(monitoring.events.as_deref(), || {
            let (mut plan, _slots) =
                if join.is_some() { (job.plan()?, Default::default()) } else { job.plan_on_free_slots()? };
            monitoring.amend(&mut plan);
            match join {
                Some(join) => launcher::join(plan, join),
                None => launcher::run(plan),
            }
        });
        reports.into_iter().for_each(|directory| remove_if_empty(&directory));
        outcome
    }
}

/// Removes the directories of a tree that hold no file.
fn remove_if_empty(directory: &Path) {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()))
        .for_each(|it| remove_if_empty(&it.path()));
    let _ = std::fs::remove_dir(directory);
}

impl Monitoring {
    pub fn amend(&self, plan: &mut Plan) {
        plan.limits.hang_timeout = self.hang_timeout.map_or(plan.limits.hang_timeout, |limit| limit.0);
        plan.presentation.has_summary = self.summary;
    }
}

/// How a host with one slot joins.
pub fn join(
    place: Place,
    nodes: RangeInclusive<u32>,
    node_rank: Option<u32>,
    admission: &Admission,
) -> Result<Join, Error> {
    if let Some(rank) = node_rank.filter(|rank| rank >= nodes.end()) {
        return Err(Error::usage(format!(
            "node rank {rank} is not among those of {} nodes, which count from 0",
            nodes.end()
        )));
    }
    let secret = match admission.insecure {
        true => Secret::public(),
        false => Secret::find(admission.secret_file.as_deref()).map_err(Error::usage)?,
    };
    Ok(Join {
        place,
        nodes,
        node_rank,
        leads: None,
        role: String::new(),
        ranks: None,
        slots: 1,
        secret,
        run_id: None,
        timeout: JOIN_TIMEOUT,
        last_call: LAST_CALL,
        frees_port: false,
    })
}

impl Checkpoints {
    pub fn mode(&self) -> CheckpointMode {
        if self.checkpoint_mode.as_deref() == Some("app") {
            CheckpointMode::App
        } else {
            CheckpointMode::Image
        }
    }

    pub fn policy(self) -> CheckpointPolicy {
        CheckpointPolicy {
            directory: self.checkpoint_dir,
            resume: self.resume,
            keep: DEFAULT_KEEP,
            ..Default::default()
        }
    }
}

impl Run {
    pub fn launch(mut self) -> Result<Launch, Error> {
        let (monitoring, topology) = (std::mem::take(&mut self.monitoring), self.topology.take());
        let (dry_run, json, joining) = (self.dry_run, self.json, &mut self.joining);
        let Some((place, nodes)) = joining.join.take().zip(joining.nodes.take()) else {
            return Ok(Launch { job: self.job()?, join: None, dry_run, json, topology, monitoring });
        };
        let join = join(place, nodes, joining.node_rank, &joining.admission)?;
        let (ranks, slots) = (self.first.ranks.take(), self.placement.ppn.unwrap_or(1));
        let join = Join { ranks, slots, timeout: self.links.start_timeout.unwrap_or(join.timeout), ..join };
        Ok(Launch {
            job: Job { hosts: Some(HostList::single(&launcher::this_host())), ..self.job()? },
            join: Some(join),
            dry_run,
            json,
            topology,
            monitoring,
        })
    }

    /// What stands before the first program holds for every program that does not say otherwise, but for `-n`.
    fn job(self) -> Result<Job, Error> {
        let Self { first, others, placement, streams, limits, checkpoints, .. } = self;
        if self.script && !others.is_empty() {
            return Err(Error::usage("--script takes one program")
                .help("put `--` before the script's name to pass it a `:`"));
        }
        if self.script && checkpoints.mode() == CheckpointMode::App {
            return Err(
                Error::usage("a --script is saved only as memory images").help("leave --checkpoint-mode out")
            );
        }
        let (hosts, shared, wdir) = (first.hosts.read()?, variables(&first.variables)?, first.wdir.clone());
        let first =
            Program { hosts: Hosts { hosts: Vec::new(), hostfile: None }, variables: Vec::new(), ..first };
        let program = |program: Program| {
            let mut words = program.words.into_iter();
            Ok(launcher::Program {
                path: words
                    .next()
                    .filter(|path| !path.is_empty())
                    .ok_or_else(|| Error::usage("the program's name is empty"))?,
                arguments: words.collect(),
                environment: [shared.clone(), variables(&program.variables)?].concat(),
                directory: program.wdir.or_else(|| wdir.clone()),
                placement: ProgramRequest { ranks: program.ranks, hosts: program.hosts.read()? },
            })
        };
        let job = Job {
            name: self.name,
            hosts,
            ppn: placement.ppn,
            programs: [first].into_iter().chain(others).map(program).collect::<Result<_, Error>>()?,
            settings: Settings {
                binding: Binding {
                    map_by: placement.map_by,
                    bind_to: placement.bind_to,
                    cpus_per_rank: placement.cpus_per_rank,
                },
                gpus_per_rank: placement.gpus_per_rank,
                readers: streams.stdin,
                tune: !self.no_tune,
                ship: self.ship,
                keep_going: self.keep_going,
                ..self.links.amend(Settings::default())
            },
            mode: checkpoints.mode(),
            policy: self.schedule.amend(checkpoints.policy()),
            is_script: self.script,
            cycles: false,
            placement: None,
            forwarded: None,
            elastic: None,
            presentation: Presentation {
                label: streams.label.then(|| "[%r] ".into()),
                output: streams.output,
                ..Presentation::default()
            },
            limits: proto::Limits { timeout: limits.timeout, grace: limits.grace, hang_timeout: None },
        };
        match placement.rankfile {
            Some(path) => place_by_rankfile(job, &path),
            None => Ok(job),
        }
    }
}

fn place_by_rankfile(mut job: Job, path: &Path) -> Result<Job, Error> {
    if job.programs.iter().any(|program| program.placement.hosts.is_some()) {
        return Err(
            Error::usage("the rankfile names the hosts of all programs").help("leave -H out after the `:`")
        );
    }
    let hosts = job.hosts.clone().map_or_else(launcher::allocation, |hosts| Ok(Some(hosts)))?;
    let ranks = Vec::from_iter(job.programs.iter().map(|program| program.placement.ranks));
    let (placement, slots) =
        read_rankfile(path, Some(Level::Core))?.place(&ranks, hosts.as_ref().map_or(&[], HostList::hosts))?;
    job.hosts = Some(hosts.map_or_else(|| HostList::of(placement.hosts().iter()), Ok)?);
    job.settings.pinning = Some(Pinning::Ranks(slots));
    job.settle(placement, false).map(|()| job)
}

pub fn read_rankfile(path: &Path, unit: Option<Level>) -> Result<Rankfile, Error> {
    Ok(Rankfile::parse(&path.display().to_string(), &launcher::read_input(path, "rankfile")?, unit)?)
}

impl Links {
    /// `settings`, but for what these options say.
    pub fn amend(self, settings: Settings) -> Settings {
        Settings {
            fence: self.fence.unwrap_or(settings.fence),
            ssh: self.ssh.map(|words| words.0).or(settings.ssh),
            network: self.network.or(settings.network),
            fabric: self.fabric.unwrap_or(settings.fabric),
            ports: self.ports.or(settings.ports),
            fanout: self.fanout.unwrap_or(settings.fanout),
            start_timeout: self.start_timeout.or(settings.start_timeout),
            host_timeout: self.host_timeout.unwrap_or(settings.host_timeout),
            verbose: self.verbose,
            ..settings
        }
    }
}

impl Schedule {
    /// `policy`, but for what these options say.
    pub fn amend(self, policy: CheckpointPolicy) -> CheckpointPolicy {
        let no_rollback = BTreeSet::from_iter(policy.no_rollback.into_iter().chain(self.no_rollback));
        CheckpointPolicy {
            no_rollback: no_rollback.into_iter().collect(),
            overwrites: self.overwrite,
            every: self.checkpoint_every.or(policy.every),
            signal: self.checkpoint_signal.or(policy.signal),
            margin: self.checkpoint_margin.or(policy.margin),
            timeout: self.checkpoint_timeout.or(policy.timeout),
            compress: self.checkpoint_compress || policy.compress,
            keep: self.keep.map_or(policy.keep, |keep| keep as usize),
            max_restarts: self.max_restarts.unwrap_or(policy.max_restarts),
            spares: self.spare.map_or(policy.spares, |spares| spares.hosts().to_vec()),
            ..policy
        }
    }
}

impl Hosts {
    pub fn read(&self) -> Result<Option<HostList>, Error> {
        let Some(path) = &self.hostfile else {
            self.hosts.iter().try_for_each(|list| check_hosts(list))?;
            return Ok((!self.hosts.is_empty())
                .then(|| HostList::parse(&self.hosts.join(",")))
                .transpose()?);
        };
        launcher::read_hostfile(path).map(Some)
    }
}

pub fn variables(assignments: &[OsString]) -> Result<proto::Variables, Error> {
    let variable = |assignment: &OsString| {
        let mut parts = assignment.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        let name = parts
            .next()
            .filter(|name| !name.is_empty())
            .ok_or_else(|| Error::usage("-x takes NAME or NAME=VALUE"))?;
        let value =
            parts.next().map(OsStr::to_owned).or_else(|| std::env::var_os(name)).ok_or_else(|| {
                let name = name.display();
                Error::usage(format!("-x names {name}, which is not set"))
                    .help(format!("export it, or write -x {name}=VALUE"))
            })?;
        Ok((name.to_owned(), value))
    };
    assignments.iter().map(variable).collect()
}

/// Refuses a hostfile in the place of a list of hosts. A file may well be named after a host, so its name has to tell.
fn check_hosts(list: &str) -> Result<(), Error> {
    let tells =
        list.contains('/') || list.ends_with(".txt") || ["hosts", "hostfile", "machinefile"].contains(&list);
    if tells && Path::new(list).is_file() {
        return Err(
            Error::usage(format!("-H takes names of hosts, and {list} is a file")).help("use --hostfile")
        );
    }
    Ok(())
}
