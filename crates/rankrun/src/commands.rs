//! Carries out a parsed command line.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use plan::{Binding, HostList, ProgramRequest};
use runtime::{Failure, Job, Join, Place, Presentation, Survival, control};
use store::Secret;
use wire::Settings;

use crate::options::{Admission, Checkpoints, Command, Hosts, Links, Program, Restart, Run, Schedule};
use crate::render::{self, print};

const DEFAULT_KEEP: usize = 2;
/// Pods and batch tasks may start minutes apart.
const JOIN_TIMEOUT: Duration = Duration::from_secs(600);
const LAST_CALL: Duration = Duration::from_secs(30);

pub fn execute(command: Command) -> Result<(), Failure> {
    match command {
        Command::Run(run) => run.launch()?.execute(),
        Command::Mpiexec { words } => crate::mpiexec::translate(words)?.execute(),
        Command::Torchrun { words } => crate::torchrun::translate(words)?.execute(),
        Command::Ps { job: None, json } => render::jobs(&control::list()?, json),
        Command::Ps { job: Some(job), json } => render::ranks(&control::find(&job)?.ranks()?, json),
        Command::Kill { job, signal } => match control::find(&job) {
            Err(_) if Path::new(&job).is_dir() => control::mailbox::kill(job.as_ref(), signal),
            found => found?.kill(signal),
        },
        Command::Stacks { job } => print(render::stacks(&control::find(&job)?.stacks()?)),
        Command::Checkpoint { job, term } => {
            let saved = match control::find(&job.to_string_lossy()) {
                Err(_) if job.is_dir() => control::mailbox::checkpoint(&job, term),
                found => found?.checkpoint(term),
            };
            print(render::saved(&saved?))
        }
        Command::Restart(restart) => {
            let Restart { directory, seq, force, dry_run, json, hosts, timeout, schedule, links } = *restart;
            let request = runtime::Restart { directory, seq, force, hosts: hosts.read()? };
            let amend = |plan: &mut runtime::Plan| {
                plan.presentation.timeout = timeout.map_or(plan.presentation.timeout, |limit| limit.0);
                plan.survival = schedule.amend(std::mem::take(&mut plan.survival));
                plan.spec.settings = links.amend(plan.spec.settings.clone());
            };
            if !dry_run {
                return runtime::restart(request, amend);
            }
            let preview = runtime::preview_restart(request, amend)?;
            render::restart::preview(&preview, json)?;
            preview.refusal.map_or(Ok(()), Err)
        }
        Command::Migrate { job, off, onto } => {
            let job = control::find(&job)?;
            // The job is not disturbed for a machine that is plainly of no use.
            if let Some(onto) = &onto {
                let unfit = runtime::examine(Some(onto.clone()), job.settings()?)?.failure;
                unfit.map_or(Ok(()), |why| {
                    Err(Failure::launcher(format!("the job stays where it is: {why}")))
                })?;
            }
            job.migrate(off, onto)
        }
        Command::Inspect { directory, verify, json } => {
            let inspection = runtime::inspect(&directory, verify)?;
            render::snapshots(&inspection, json)?;
            inspection.damage.filter(|_| verify).map_or(Ok(()), Err)
        }
        Command::Bench(bench) => bench.execute(),
        Command::Completions { shell } => print(shell.script().into()),
        Command::ManPages { directory } => crate::manual::write_pages(&directory),
        Command::Doctor { hosts, links } => {
            let examination = runtime::examine(hosts.read()?, links.amend(Settings::default()))?;
            print(render::examination(&examination))?;
            examination.failure.map_or(Ok(()), Err)
        }
    }
}

/// What every way of writing a command line comes down to.
pub struct Launch {
    pub job: Job,
    pub join: Option<Join>,
    pub dry_run: bool,
    pub json: bool,
}

impl Launch {
    pub fn execute(self) -> Result<(), Failure> {
        if self.join.is_some() && self.job.programs.len() > 1 {
            return Err(Failure::usage(
                "--join takes one program on each host\n  help: give each host its own on its own command line",
            ));
        }
        match (self.job.plan()?, self.join) {
            (plan, _) if self.dry_run => render::placement(&plan, self.json),
            (plan, Some(join)) => runtime::join(plan, join),
            (plan, None) => runtime::run(plan),
        }
    }
}

/// How a host with one slot joins.
pub fn join(
    place: Place,
    nodes: RangeInclusive<u32>,
    node_rank: Option<u32>,
    admission: &Admission,
) -> Result<Join, Failure> {
    if let Some(rank) = node_rank.filter(|rank| rank >= nodes.end()) {
        return Err(Failure::usage(format!(
            "node rank {rank} is not among those of {} nodes, which count from 0",
            nodes.end()
        )));
    }
    let secret = match admission.insecure {
        true => Secret::public(),
        false => Secret::find(admission.secret_file.as_deref()).map_err(Failure::usage)?,
    };
    Ok(Join {
        place,
        nodes,
        node_rank,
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
    pub fn survival(self) -> Survival {
        Survival {
            directory: self.checkpoint_dir,
            resume: self.resume,
            is_by_program: self.checkpoint_mode.as_deref() == Some("app"),
            keep: DEFAULT_KEEP,
            ..Survival::default()
        }
    }
}

impl Run {
    pub fn launch(mut self) -> Result<Launch, Failure> {
        let (dry_run, json, joining) = (self.dry_run, self.json, &mut self.joining);
        let Some((place, nodes)) = joining.join.take().zip(joining.nodes.take()) else {
            return Ok(Launch { job: self.job()?, join: None, dry_run, json });
        };
        let join = join(place, nodes, joining.node_rank, &joining.admission)?;
        let (ranks, slots) = (self.first.ranks.take(), self.placement.ppn.unwrap_or(1));
        let join = Join { ranks, slots, timeout: self.links.start_timeout.unwrap_or(join.timeout), ..join };
        Ok(Launch {
            job: Job { hosts: Some(HostList::single(&runtime::this_host())), ..self.job()? },
            join: Some(join),
            dry_run,
            json,
        })
    }

    /// What stands before the first program holds for every program that does not say otherwise, but for `-n`.
    fn job(self) -> Result<Job, Failure> {
        let Self { first, others, placement, streams, limits, checkpoints, .. } = self;
        let (hosts, shared, wdir) = (first.hosts.read()?, variables(&first.variables)?, first.wdir.clone());
        let first =
            Program { hosts: Hosts { hosts: Vec::new(), hostfile: None }, variables: Vec::new(), ..first };
        let program = |program: Program| {
            let mut words = program.words.into_iter();
            Ok(runtime::Program {
                path: words
                    .next()
                    .filter(|path| !path.is_empty())
                    .ok_or_else(|| Failure::usage("the program's name is empty"))?,
                arguments: words.collect(),
                environment: [shared.clone(), variables(&program.variables)?].concat(),
                directory: program.wdir.or_else(|| wdir.clone()),
                placement: ProgramRequest { ranks: program.ranks, hosts: program.hosts.read()? },
            })
        };
        Ok(Job {
            name: self.name,
            hosts,
            ppn: placement.ppn,
            programs: [first].into_iter().chain(others).map(program).collect::<Result<_, Failure>>()?,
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
            survival: self.schedule.amend(checkpoints.survival()),
            cycles: false,
            elastic: None,
            presentation: Presentation {
                label: streams.label.then(|| "[%r] ".into()),
                logs: None,
                output: streams.output,
                timeout: limits.timeout,
                grace: limits.grace,
            },
        })
    }
}

impl Links {
    /// `settings`, but for what these options say.
    pub fn amend(self, settings: Settings) -> Settings {
        Settings {
            fence: self.fence.unwrap_or(settings.fence),
            ssh: self.ssh.map(|words| words.0).or(settings.ssh),
            network: self.network.or(settings.network),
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
    /// `survival`, but for what these options say.
    pub fn amend(self, survival: Survival) -> Survival {
        let no_rollback = BTreeSet::from_iter(survival.no_rollback.into_iter().chain(self.no_rollback));
        Survival {
            no_rollback: no_rollback.into_iter().collect(),
            overwrites: self.overwrite,
            every: self.checkpoint_every.or(survival.every),
            signal: self.checkpoint_signal.or(survival.signal),
            margin: self.checkpoint_margin.or(survival.margin),
            patience: self.checkpoint_timeout.or(survival.patience),
            compress: self.checkpoint_compress || survival.compress,
            keep: self.keep.map_or(survival.keep, |keep| keep as usize),
            max_restarts: self.max_restarts.unwrap_or(survival.max_restarts),
            spares: self.spare.map_or(survival.spares, |spares| spares.hosts().to_vec()),
            ..survival
        }
    }
}

impl Hosts {
    pub fn read(&self) -> Result<Option<HostList>, Failure> {
        let Some(path) = &self.hostfile else {
            self.hosts.iter().try_for_each(|list| crate::advice::check_hosts(list))?;
            return Ok((!self.hosts.is_empty())
                .then(|| HostList::parse(&self.hosts.join(",")))
                .transpose()?);
        };
        Ok(Some(HostList::from_hostfile(
            &path.display().to_string(),
            &runtime::read_input(path, "hostfile")?,
        )?))
    }
}

pub fn variables(assignments: &[OsString]) -> Result<wire::Variables, Failure> {
    let variable = |assignment: &OsString| {
        let mut parts = assignment.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        let name = parts
            .next()
            .filter(|name| !name.is_empty())
            .ok_or_else(|| Failure::usage("-x takes NAME or NAME=VALUE"))?;
        let value =
            parts.next().map(OsStr::to_owned).or_else(|| std::env::var_os(name)).ok_or_else(|| {
                Failure::usage(format!(
                    "-x names {0}, which is not set\n  help: export it, or write -x {0}=VALUE",
                    name.display()
                ))
            })?;
        Ok((name.to_owned(), value))
    };
    assignments.iter().map(variable).collect()
}
