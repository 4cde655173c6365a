//! Carries out a parsed command line.

use launcher::control;
use proto::{Error, Kind};

use crate::options::{Command, Restart};
use crate::render::{self, print};

pub fn execute(command: Command) -> Result<(), Error> {
    match command {
        Command::Run(run) => run.launch()?.execute(),
        Command::Mpiexec { words } => crate::mpiexec::translate(words)?.execute(),
        Command::Torchrun { words } => crate::torchrun::translate(words)?.execute(),
        Command::Ps { job: None, json, .. } => render::jobs(&control::list()?, json),
        Command::Ps { job: Some(job), watch: true, .. } => render::ranks::watch(&control::find(&job)?),
        Command::Ps { job: Some(job), json, .. } => {
            let job = control::find(&job)?;
            job.steps()?
                .map_or_else(|| render::ranks::list(&job.ranks()?, json), |it| render::steps(&it, json))
        }
        Command::Debug { job, rank } => crate::debug::attach(&control::find(&job)?, rank),
        Command::Kill { job, signal } => match control::find(&job) {
            Err(_) if launcher::is_location(job.as_ref()) => control::mailbox::kill(job.as_ref(), signal),
            found => found?.kill(signal),
        },
        Command::Stacks { job } => print(render::stacks(&control::find(&job)?.stacks()?)),
        Command::Checkpoint { job, term } => {
            let saved = match control::find(&job.to_string_lossy()) {
                Err(_) if launcher::is_location(&job) => control::mailbox::checkpoint(&job, term),
                found => found?.checkpoint(term),
            };
            print(render::saved(&saved?))
        }
        Command::Restart(restart) => {
            let Restart {
                directory,
                seq,
                ranks,
                force,
                dry_run,
                json,
                hosts,
                timeout,
                monitoring,
                schedule,
                links,
            } = *restart;
            let request = launcher::Restart { directory, seq, ranks, force, hosts: hosts.read()? };
            let amend = |plan: &mut proto::Plan| {
                plan.limits.timeout = timeout.map_or(plan.limits.timeout, |limit| limit.0);
                monitoring.amend(plan);
                plan.policy = schedule.amend(std::mem::take(&mut plan.policy));
                plan.spec.settings = links.amend(plan.spec.settings.clone());
            };
            if !dry_run {
                return launcher::with_events(monitoring.events.as_deref(), || {
                    launcher::restart(request, amend)
                });
            }
            let preview = launcher::preview_restart(request, amend)?;
            render::restart::preview(&preview, json)?;
            preview.refusal.map_or(Ok(()), Err)
        }
        Command::Migrate { job, off, onto } => {
            let job = control::find(&job)?;
            // The job is not disturbed for a machine that is plainly of no use.
            if let Some(onto) = &onto {
                let unfit = launcher::examine(Some(onto.clone()), job.settings()?)?.failure;
                unfit.map_or(Ok(()), |why| {
                    Err(why.during("the job stays where it is").of_kind(Kind::Launcher))
                })?;
            }
            job.migrate(off, onto)
        }
        Command::Inspect { directory, verify, json } => {
            let inspection = launcher::inspect(&directory, verify)?;
            render::snapshots(&inspection, json)?;
            inspection.damage.filter(|_| verify).map_or(Ok(()), Err)
        }
        Command::Bench(bench) => bench.execute(),
        Command::Completions { shell } => print(shell.script().into()),
        Command::ManPages { directory } => crate::manual::write_pages(&directory),
        Command::Doctor { hosts, checkpoint_dir, links } => {
            crate::doctor::run(hosts, links, checkpoint_dir.as_deref())
        }
    }
}
