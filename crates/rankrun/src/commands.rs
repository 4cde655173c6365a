//! Carries out a parsed command line.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use plan::{Binding, HostList, ProgramRequest};
use runtime::{Failure, Job, Presentation, Survival, control};
use wire::Settings;

use crate::options::{Command, Hosts, Links, Program, Restart, Run, Schedule};
use crate::render::{self, print};

const DEFAULT_KEEP: usize = 2;

pub fn execute(command: Command) -> Result<(), Failure> {
    match command {
        Command::Run(run) => {
            let (dry_run, json) = (run.dry_run, run.json);
            let plan = run.job()?.plan()?;
            if dry_run { render::placement(&plan, json) } else { runtime::run(plan) }
        }
        Command::Ps { job: None, json } => render::jobs(&control::list()?, json),
        Command::Ps { job: Some(job), json } => render::ranks(&control::find(&job)?.ranks()?, json),
        Command::Kill { job, signal } => control::find(&job)?.kill(signal),
        Command::Stacks { job } => print(render::stacks(&control::find(&job)?.stacks()?)),
        Command::Checkpoint { job, term } => {
            let saved = match control::find(&job.to_string_lossy()) {
                Err(_) if job.is_dir() => control::mailbox::checkpoint(&job, term),
                found => found?.checkpoint(term),
            };
            print(render::saved(&saved?))
        }
        Command::Restart(restart) => {
            let Restart { directory, seq, force, hosts, timeout, schedule, links } = *restart;
            runtime::restart(runtime::Restart { directory, seq, force, hosts: hosts.read()? }, |plan| {
                plan.presentation.timeout = timeout.or(plan.presentation.timeout);
                plan.survival = schedule.amend(std::mem::take(&mut plan.survival));
                plan.spec.settings = links.amend(plan.spec.settings.clone());
            })
        }
        Command::Migrate { job, off, onto } => control::find(&job)?.migrate(off, onto),
        Command::Inspect { directory, verify, json } => {
            let inspection = runtime::inspect(&directory, verify)?;
            render::snapshots(&inspection, json)?;
            inspection.damage.filter(|_| verify).map_or(Ok(()), Err)
        }
        Command::Doctor { hosts, links } => {
            let examination = runtime::examine(hosts.read()?, links.amend(Settings::default()))?;
            print(render::examination(&examination))?;
            examination.failure.map_or(Ok(()), Err)
        }
    }
}

impl Run {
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
                ..self.links.amend(Settings::default())
            },
            survival: self.schedule.amend(Survival {
                directory: checkpoints.checkpoint_dir,
                resume: checkpoints.resume,
                keep: DEFAULT_KEEP,
                ..Survival::default()
            }),
            presentation: Presentation {
                label: streams.label,
                output: streams.output,
                timeout: limits.timeout,
                grace: limits.grace,
            },
        })
    }
}

impl Links {
    /// `settings`, but for what these options say.
    fn amend(self, settings: Settings) -> Settings {
        Settings {
            fence: self.fence.unwrap_or(settings.fence),
            ssh: self.ssh.map_or(settings.ssh, |words| words.0),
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
    fn amend(self, survival: Survival) -> Survival {
        Survival {
            every: self.checkpoint_every.or(survival.every),
            signal: self.checkpoint_signal.or(survival.signal),
            compress: self.checkpoint_compress || survival.compress,
            keep: self.keep.map_or(survival.keep, |keep| keep as usize),
            max_restarts: self.max_restarts.unwrap_or(survival.max_restarts),
            spares: self.spare.map_or(survival.spares, |spares| spares.hosts().to_vec()),
            ..survival
        }
    }
}

impl Hosts {
    fn read(&self) -> Result<Option<HostList>, Failure> {
        let Some(path) = &self.hostfile else {
            return Ok((!self.hosts.is_empty())
                .then(|| HostList::parse(&self.hosts.join(",")))
                .transpose()?);
        };
        let (name, mut contents) = (path.display().to_string(), Vec::new());
        // One byte more than the limit, for the parser to refuse.
        let read = File::open(path)
            .and_then(|file| file.take(plan::MAX_HOSTFILE_BYTES as u64 + 1).read_to_end(&mut contents));
        read.map_err(|error| Failure::usage(Failure::cannot(format!("read the hostfile {name}"))(error)))?;
        Ok(Some(HostList::from_hostfile(&name, &contents)?))
    }
}

fn variables(assignments: &[OsString]) -> Result<wire::Variables, Failure> {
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
