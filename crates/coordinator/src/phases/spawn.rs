//! Places and starts the worlds that ranks spawn. A host gets a daemon only when it is to have a rank.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use plan::{Host, HostId, HostList, MapBy, Rank};
use pmi::{App, JobReply, Refusal};
use proto::request::{AddHosts, Grow};
use proto::{Error, Event, Growth, JobUpdate, Order, Program, Spec, Starter};
use wire::Audience;

use super::start::await_hosts;
use crate::attempt::{Attempt, PhaseError, Spawn};
use crate::barrier::Barrier;
use crate::task::{Locate, ReadHostfile};

/// Every host learns of the new world, and finds its programs, before any of its ranks starts.
pub(super) async fn spawn_world(attempt: &mut Attempt<'_>, spawn: Spawn) {
    let (asker, parent) = (spawn.asker, spawn.parent);
    let answer = match try_spawn(attempt, spawn).await {
        Ok(first) => JobReply::Spawned(first),
        // The rank is about to be ended, and the job has its own reason for that.
        Err(_) if attempt.has_failed() => return,
        Err(error) => {
            attempt.port().emit(Event::Warning(error.during(format!("rank {parent} cannot spawn"))));
            JobReply::Refused(Refusal::Invalid)
        }
    };
    asker.answer(attempt.port(), answer);
}

async fn try_spawn(
    attempt: &mut Attempt<'_>,
    Spawn { parent, apps, keys, .. }: Spawn,
) -> Result<Rank, Error> {
    let spec = attempt.spec();
    check(&spec, &apps)?;
    let inherited = &spec.job.programs[spec.job.placement.program_of(parent)];
    let mut hosts = Hosts::new(&spec, |rank| !attempt.monitor().processes().has_ended(rank));
    let mut shares = Vec::new();
    for app in &apps {
        let named = if !app.hosts.is_empty() {
            Some(HostList::parse(&String::from_utf8_lossy(&app.hosts))?)
        } else if !app.hostfile.is_empty() {
            let path = inherited.directory.join(OsStr::from_bytes(&app.hostfile));
            Some(attempt.perform(ReadHostfile { path }).await.map_err(reason)?)
        } else {
            None
        };
        let candidates = hosts.candidates(named, app.adds_hosts)?;
        shares.push(hosts.share(&candidates, app.ranks));
    }
    let (added, unused) = (hosts.added(), hosts.unused());
    if !added.is_empty() || unused.len() as u32 != spec.attempt.unused.len() {
        add_hosts(attempt, added, unused).await?;
    }
    let mut placement = attempt.spec().job.placement.clone();
    shares.into_iter().try_for_each(|shares| placement.append(shares))?;
    let world = pmi::Spawned { first_program: spec.job.programs.len(), parent, keys };
    let programs = apps.into_iter().map(|app| program(app, inherited)).collect();
    grow(attempt, Growth { world, placement, programs }).await
}

fn reason(failure: PhaseError) -> Error {
    match failure {
        PhaseError::Launcher(error) => error,
        PhaseError::Ending | PhaseError::Hosts(_) => Error::launcher("the job is ending"),
    }
}

/// Starts daemons on the `added` hosts. One that does not come up fails the job, as it would have at the start.
async fn add_hosts(attempt: &mut Attempt<'_>, added: Vec<Host>, unused: Vec<Host>) -> Result<(), Error> {
    let mut spec = Spec::clone(&attempt.spec());
    let known = spec.job.placement.hosts().len();
    spec.attempt.additions.push(spec.daemons());
    spec.job.placement.add_hosts(added)?;
    spec.attempt.unused = unused.into_iter().collect();
    // The daemons keep their numbers and their starter, so a new host that is the launcher's own is an alias.
    let located = attempt.perform(Locate { spec: spec.clone().into() }).await.map_err(reason)?;
    let own = located.own_host().into_iter().chain(located.attempt.aliases.iter().copied());
    spec.attempt.aliases.extend(own.filter(|host| host.0 >= known));
    spec.attempt.pool_hosts = located.attempt.pool_hosts;
    spec.attempt.build = spec.attempt.build.or(located.attempt.build);

    let (newest, barrier) =
        (spec.newest_daemons(), Barrier::daemons(attempt, AddHosts { spec: spec.clone().into() }));
    attempt.monitor_mut().add_hosts(spec);
    match barrier.finish(attempt).await {
        Err(failure @ PhaseError::Hosts(_)) => attempt.fail(failure),
        _ => drop(await_hosts(attempt, Duration::ZERO).await),
    }
    let are_up = attempt.monitor().processes().expected().is_empty() && !attempt.has_failed();
    attempt.monitor_mut().end_addition();
    attempt.repeat_go(newest.collect());
    if are_up { Ok(()) } else { Err(reason(PhaseError::Ending)) }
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

fn check(spec: &Spec, apps: &[App]) -> Result<(), Error> {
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
    Ok(())
}

/// The hosts that ranks may be spawned on: first those that have daemons, and then the others.
struct Hosts<'a> {
    spec: &'a Spec,
    all: Vec<Candidate>,
    /// By their names in lower case.
    indices: HashMap<String, usize>,
    /// How many have an id.
    used: u32,
}

struct Candidate {
    host: Host,
    /// Given with its first rank.
    id: Option<HostId>,
    /// Its running ranks, less its slots.
    excess: i64,
}

impl<'a> Hosts<'a> {
    fn new(spec: &'a Spec, is_running: impl Fn(Rank) -> bool) -> Self {
        let placement = &spec.job.placement;
        let mut hosts =
            Self { spec, all: Vec::new(), indices: HashMap::new(), used: placement.hosts().len() };
        for (id, Host { slots, .. }) in (0..).map(HostId).zip(placement.hosts().iter()) {
            let index = hosts.add(Host { slots, ..spec.machine(id) });
            hosts.all[index].id = Some(id);
            hosts.all[index].excess +=
                placement.ranks_on(id).iter().filter(|&rank| is_running(rank)).count() as i64;
        }
        // One of these may have taken the place of a lost host.
        for host in spec.attempt.unused.iter() {
            if !hosts.indices.contains_key(&host.name.to_lowercase()) {
                hosts.add(host);
            }
        }
        hosts
    }

    fn add(&mut self, host: Host) -> usize {
        self.indices.entry(host.name.to_lowercase()).or_insert(self.all.len());
        self.all.push(Candidate { excess: -i64::from(host.slots), host, id: None });
        self.all.len() - 1
    }

    /// The indices of the `named` hosts, or else of all.
    fn candidates(&mut self, named: Option<HostList>, may_add: bool) -> Result<Vec<usize>, Error> {
        let Some(named) = named else { return Ok((0..self.all.len()).collect()) };
        let spec = self.spec;
        let find = |host: &Host| {
            let own = spec.own_host().filter(|_| host.name == "localhost" || host.name == spec.attempt.head);
            match self.indices.get(&host.name.to_lowercase()).copied().or(own.map(|id| id.0 as usize)) {
                Some(index) => Ok(index),
                None if spec.takes_images() => {
                    Err(Error::launcher(format!("the job has no rank on {}", host.name))
                        .help("start it with one there: a job with memory images keeps to its hosts"))
                }
                None if may_add => Ok(self.add(host.clone())),
                None => Err(Error::launcher(format!("{} is not one of the job's hosts", host.name))
                    .help("list it when you start the job, or use the key add-host or add-hostfile")),
            }
        };
        named.hosts().iter().map(find).collect()
    }

    /// Fills the free slots of the `candidates` in order, unless the job is mapped by node. Every other rank goes to the
    /// one that has the most slots free, or the fewest ranks beyond them.
    fn share(&mut self, candidates: &[usize], mut ranks: u32) -> Vec<(HostId, u32)> {
        let mut shares = vec![0; candidates.len()];
        if self.spec.settings.binding.map_by != MapBy::Node {
            for (&index, share) in candidates.iter().zip(&mut shares) {
                *share = (-self.all[index].excess).clamp(0, ranks.into()) as u32;
                ranks -= *share;
            }
        }
        let excess = |(at, &index): (usize, &usize)| (self.all[index].excess + i64::from(shares[at]), at);
        let mut queue = BTreeSet::from_iter(candidates.iter().enumerate().map(excess));
        for _ in 0..ranks {
            let Some((excess, at)) = queue.pop_first() else { break };
            shares[at] += 1;
            queue.insert((excess + 1, at));
        }
        let take = |(&index, share): (&usize, u32)| {
            let candidate = &mut self.all[index];
            candidate.excess += i64::from(share);
            let id = *candidate.id.get_or_insert(HostId(self.used));
            self.used = self.used.max(id.0 + 1);
            (id, share)
        };
        candidates.iter().zip(shares).filter(|&(_, share)| share > 0).map(take).collect()
    }

    /// Those that get their first ranks, in the order of their ids.
    fn added(&self) -> Vec<Host> {
        let later = &self.all[self.spec.job.placement.hosts().len() as usize..];
        let mut added = Vec::from_iter(later.iter().filter(|it| it.id.is_some()));
        added.sort_by_key(|candidate| candidate.id);
        added.into_iter().map(|candidate| candidate.host.clone()).collect()
    }

    fn unused(&self) -> Vec<Host> {
        self.all.iter().filter(|candidate| candidate.id.is_none()).map(|it| it.host.clone()).collect()
    }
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
