//! Places and starts the worlds that ranks spawn.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use bytes::Bytes;
use plan::{Host, HostId, HostList, Rank};
use pmi::{Answer, App, Refusal};
use wire::{Audience, Program, Report, Spec, Starter};

use super::attempt::Attempt;
use super::questions::Spawn;
use crate::dynamic::{Growth, Ruling};
use crate::environment;
use crate::failure::Failure;

impl Attempt<'_> {
    /// Every host learns of the new world, and finds its programs, before any of its ranks starts.
    pub(super) async fn spawn_world(&mut self, ((daemon, ticket), parent, apps, keys): Spawn) {
        let first = Rank(self.spec.placement.size());
        let outcome = match plan_growth(&self.spec, parent, apps, keys, |rank| !self.roster.has_ended(rank)) {
            Ok(growth) => self.grow(growth).await,
            Err(failure) => Err(failure),
        };
        let answer = match outcome {
            Ok(()) => Answer::Spawned(first),
            Err(failure) => {
                self.launcher.console.say(format!("rank {parent} cannot spawn: {failure}"));
                Answer::Refused(Refusal::Invalid)
            }
        };
        self.rule(daemon.into(), &Ruling::Answer(ticket, answer));
    }

    async fn grow(&mut self, growth: Growth) -> Result<(), Failure> {
        let ranks = self.spec.placement.size()..growth.placement.size();
        growth.apply(&mut self.spec);
        self.roster.grow(ranks.end);
        self.launcher.console.take_turns();
        self.rule(Audience::ALL, &Ruling::Grow(growth));
        let pick = |report| if let Report::Grown(problem) = report { Some(problem) } else { None };
        let answers = self.gather(None, |it| it.verdict.is_alarmed(), pick).await;
        match answers.given.into_iter().find_map(|(daemon, problem)| Some((daemon, problem?))) {
            None if !self.verdict.is_alarmed() => {
                self.rule(Audience::ALL, &Ruling::Populate(Rank(ranks.start)));
                Ok(())
            }
            refusal => {
                // Their numbers stay taken.
                ranks.for_each(|rank| self.roster.ended(Rank(rank), &wire::Ending::Status(0)));
                Err(refusal.map_or(Failure::launcher("the job is ending"), |(daemon, problem)| {
                    Failure::of(&problem, &self.spec.host_name(daemon), "")
                }))
            }
        }
    }
}

/// Each new rank goes to the host that has the most slots free, among those that its program names.
fn plan_growth(
    spec: &Spec,
    parent: Rank,
    apps: Vec<App>,
    keys: Vec<(Bytes, Bytes)>,
    is_running: impl Fn(Rank) -> bool,
) -> Result<Growth, Failure> {
    if spec.starter == Starter::Join {
        return Err(Failure::launcher("the hosts of a job that is joined run only their own programs"));
    }
    let total = apps.iter().map(|app| u64::from(app.ranks)).sum::<u64>() + u64::from(spec.placement.size());
    if apps.is_empty()
        || apps.iter().any(|app| app.ranks == 0 || app.words.is_empty())
        || total > plan::MAX_RANKS.into()
    {
        return Err(Failure::launcher(format!(
            "each program needs a name and a rank or more, and a job has at most {}",
            plan::MAX_RANKS
        )));
    }
    let (old, inherited) = (&spec.placement, &spec.programs[spec.placement.program_of(parent)]);
    let load = |(id, host): (HostId, Host)| {
        old.ranks_on(id).iter().filter(|&rank| is_running(rank)).count() as i64 - i64::from(host.slots)
    };
    let mut loads: Vec<_> = (0..).map(HostId).zip(old.hosts().iter()).map(load).collect();
    let (mut placement, mut programs) = (old.clone(), Vec::new());
    for app in apps {
        let mut queue: BTreeSet<_> =
            candidates(spec, &app.hosts)?.into_iter().map(|host| (loads[host.0 as usize], host)).collect();
        let mut shares = BTreeMap::<HostId, u32>::new();
        for _ in 0..app.ranks {
            let Some((load, host)) = queue.pop_first() else { break };
            (loads[host.0 as usize], *shares.entry(host).or_default()) =
                (load + 1, shares.get(&host).unwrap_or(&0) + 1);
            queue.insert((load + 1, host));
        }
        placement.append(shares)?;
        programs.push(program(app, inherited));
    }
    Ok(Growth {
        world: pmi::Spawned { first_program: spec.programs.len(), parent, keys },
        placement,
        programs,
    })
}

fn candidates(spec: &Spec, list: &[u8]) -> Result<Vec<HostId>, Failure> {
    let all = (0..spec.placement.hosts().len()).map(HostId);
    if list.is_empty() {
        return Ok(all.collect());
    }
    let find = |wanted: &Host| {
        let is_it = |&host: &HostId| spec.machine(host).name.eq_ignore_ascii_case(&wanted.name);
        let found = all.clone().find(is_it).or(spec.home.filter(|_| wanted.name == "localhost"));
        found.ok_or_else(|| {
            Failure::launcher(format!(
                "the job has no rank on {}\n  help: start it with one there",
                wanted.name
            ))
        })
    };
    HostList::parse(&String::from_utf8_lossy(list))?.hosts().iter().map(find).collect()
}

fn program(app: App, parent: &Program) -> Program {
    let text = |bytes: &[u8]| OsString::from(OsStr::from_bytes(bytes));
    let variables = app.variables.iter().filter_map(|entry| {
        let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
        Some((text(name), text(&value[1..])))
    });
    let inherited = parent.environment.iter().filter(|(name, _)| name != environment::PARENT_PORT).cloned();
    Program {
        path: text(&app.words[0]),
        arguments: app.words[1..].iter().map(|word| text(word)).collect(),
        environment: inherited.chain(environment::for_spawned(variables.collect())).collect(),
        directory: parent.directory.join(text(&app.directory)).components().collect(),
    }
}
