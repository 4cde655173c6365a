//! Places and starts the worlds that ranks spawn.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use bytes::Bytes;
use plan::{Host, HostId, HostList, Rank};
use pmi::{App, JobReply, Refusal};
use proto::request::Grow;
use proto::{Error, Event, Growth, JobUpdate, Order, Program, Spec, Starter};
use wire::Audience;

use crate::attempt::{Attempt, Spawn};
use crate::barrier::Barrier;

/// Every host learns of the new world, and finds its programs, before any of its ranks starts.
pub(super) async fn spawn_world(attempt: &mut Attempt<'_>, Spawn { asker, parent, apps, keys }: Spawn) {
    let (spec, processes) = (attempt.spec(), attempt.monitor().processes());
    let outcome = match plan_growth(&spec, parent, apps, keys, |rank| !processes.has_ended(rank)) {
        Ok(growth) => grow(attempt, growth).await,
        Err(error) => Err(error),
    };
    let answer = outcome.map(JobReply::Spawned).unwrap_or_else(|error| {
        attempt.port().emit(Event::Warning(error.during(format!("rank {parent} cannot spawn"))));
        JobReply::Refused(Refusal::Invalid)
    });
    asker.answer(attempt.port(), answer);
}

/// Returns the new world's first rank.
async fn grow(attempt: &mut Attempt<'_>, growth: Growth) -> Result<Rank, Error> {
    let ranks = attempt.spec().job.placement.size()..growth.placement.size();
    attempt.monitor_mut().grow(&growth);
    let mut barrier = Barrier::daemons(attempt, Grow { growth: growth.into() });
    barrier.wait(attempt, None, |attempt, _| attempt.has_failed()).await;
    let error = match barrier.errors().first() {
        Some((daemon, error)) => error.clone().on(&attempt.spec().host_name(*daemon)),
        None if attempt.has_failed() => Error::launcher("the job is ending"),
        None => {
            attempt.port().order(Audience::ALL, Order::Update(JobUpdate::Populate(Rank(ranks.start))));
            return Ok(Rank(ranks.start));
        }
    };
    // Their numbers stay taken.
    attempt.monitor_mut().count_as_exited(ranks.map(Rank));
    Err(error)
}

/// Each new rank goes to the host that has the most slots free, among those that its program names.
fn plan_growth(
    spec: &Spec,
    parent: Rank,
    apps: Vec<App>,
    keys: Vec<(Bytes, Bytes)>,
    is_running: impl Fn(Rank) -> bool,
) -> Result<Growth, Error> {
    if spec.attempt.starter == Starter::Join {
        return Err(Error::launcher("the hosts of a job that is joined run only their own programs"));
    }
    let total =
        apps.iter().map(|app| u64::from(app.ranks)).sum::<u64>() + u64::from(spec.job.placement.size());
    if apps.is_empty()
        || apps.iter().any(|app| app.ranks == 0 || app.words.is_empty())
        || total > plan::MAX_RANKS.into()
    {
        return Err(Error::launcher(format!(
            "each program needs a name and a rank or more, and a job has at most {}",
            plan::MAX_RANKS
        )));
    }
    let (old, inherited) = (&spec.job.placement, &spec.job.programs[spec.job.placement.program_of(parent)]);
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
        world: pmi::Spawned { first_program: spec.job.programs.len(), parent, keys },
        placement,
        programs,
    })
}

fn candidates(spec: &Spec, list: &[u8]) -> Result<Vec<HostId>, Error> {
    let all = (0..spec.job.placement.hosts().len()).map(HostId);
    if list.is_empty() {
        return Ok(all.collect());
    }
    let find = |wanted: &Host| {
        let is_it = |&host: &HostId| spec.machine(host).name.eq_ignore_ascii_case(&wanted.name);
        let found = all.clone().find(is_it).or(spec.own_host().filter(|_| wanted.name == "localhost"));
        found.ok_or_else(|| {
            Error::launcher(format!("the job has no rank on {}", wanted.name)).help("start it with one there")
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
