//! Gives a job the hosts, slots and order that its command line would have had under its own launcher.

use std::collections::{HashMap, HashSet};

use launcher::Job;
use plan::{BindTo, Binding, Host, HostList, MapBy};
use proto::{Error, Facts};

use super::line::{Line, Per, unsupported};
use super::{Dialect, dialect};

/// Sets the job's hosts, order and binding. Returns the hosts of each program that has its own.
pub fn arrange(line: &Line, job: &mut Job) -> Result<Vec<Option<HostList>>, Error> {
    let contents = line.hostfile.as_ref().map(|path| launcher::read_input(path, "hostfile")).transpose()?;
    let text = contents.as_deref().map(String::from_utf8_lossy);
    let dialect = dialect(line, text.as_deref())?;
    let list =
        |entries: &[String]| (!entries.is_empty()).then(|| HostList::parse(&entries.join(","))).transpose();
    let mut own = line.apps.iter().map(|app| list(&app.hosts)).collect::<Result<Vec<_>, _>>()?;
    let mut named = list(&line.hosts)?;
    if let [only] = &mut own[..] {
        named = only.take().or(named);
    } else if named.is_none() && contents.is_none() && own.iter().any(Option::is_some) {
        named = Some(HostList::of(own.iter().flatten().flat_map(|hosts| hosts.hosts()).cloned())?);
    }

    // Where no count is stated, each launcher has its own idea of one.
    let (allocation, is_counted) = (launcher::allocation()?, line.apps.iter().all(|app| app.ranks.is_some()));
    let (hosts, by_cores) = match (named, line.hostfile.as_ref().zip(contents.as_ref())) {
        (Some(named), _) => {
            let bare = bare_names(
                line.hosts.iter().chain(&line.apps[0].hosts).flat_map(|entries| entries.split(',')),
            );
            (named, if dialect == Dialect::Intel { bare } else { HashSet::new() })
        }
        (None, Some((path, contents))) => {
            let bare = bare_names(text.iter().flat_map(|text| text.lines()));
            (
                HostList::from_hostfile(&path.display().to_string(), contents)?,
                if dialect == Dialect::Hydra { HashSet::new() } else { bare },
            )
        }
        (None, None) => match allocation.clone() {
            Some(allocation) => (allocation, HashSet::new()),
            None => {
                let here = launcher::this_host();
                let by_cores = (dialect != Dialect::Hydra && (!is_counted || line.forbids_oversubscription))
                    .then(|| here.to_lowercase());
                (HostList::single(&here), by_cores.into_iter().collect())
            }
        },
    };
    let is_open = |host: &Host| host.slots == 1 && by_cores.contains(&host.name.to_lowercase());
    let needs_facts = line
        .density
        .map_or(allocation.is_none() && hosts.hosts().iter().any(is_open), |(_, per)| per != Per::Host);
    let facts = if needs_facts { examine(&hosts, job)? } else { HashMap::new() };
    let allotted: HashMap<_, _> =
        allocation.iter().flat_map(HostList::hosts).map(|host| (&host.name, host.slots)).collect();
    let slots = |host: &Host| match (line.density, facts.get(&host.name)) {
        (Some((ranks, per)), facts) => ranks.saturating_mul(facts.map_or(1, |facts| objects(facts, per))),
        (None, Some(facts)) if is_open(host) && line.counts_threads => facts.threads.max(1) as u32,
        (None, Some(facts)) if is_open(host) => objects(facts, Per::Core),
        (None, _) => allotted.get(&host.name).copied().filter(|_| is_open(host)).unwrap_or(host.slots),
    };
    let fill = |hosts: &HostList| {
        HostList::of(hosts.hosts().iter().map(|host| Host { slots: slots(host), ..host.clone() }))
    };
    let hosts = fill(&hosts)?;

    let room: u64 = hosts.hosts().iter().map(|host| u64::from(host.slots)).sum();
    let wanted: u64 = line.apps.iter().filter_map(|app| app.ranks).map(u64::from).sum();
    if wanted > room
        && (line.forbids_oversubscription || dialect == Dialect::OpenMpi && line.density.is_some())
    {
        return Err(Error::usage(format!("{wanted} ranks do not fit into {room} slots"))
            .help("give more hosts, or fewer ranks"));
    }
    job.settings.binding = binding(line, facts.values().next())?;
    if line.counts_threads && job.settings.binding.binds() {
        return Err(unsupported("--use-hwthread-cpus, together with a binding,"));
    }
    job.cycles = dialect != Dialect::OpenMpi && line.map_by != Some(MapBy::Node);
    job.hosts = Some(hosts);
    Ok(own.iter().map(|hosts| hosts.as_ref().map(fill).transpose()).collect::<Result<_, _>>()?)
}

/// The names among `entries` that stand alone, in lower case.
fn bare_names<'a>(entries: impl Iterator<Item = &'a str>) -> HashSet<String> {
    let entries =
        entries.filter_map(|entry| Some(entry.split('#').next()?.trim().trim_start_matches('\u{feff}')));
    let bare = entries
        .filter(|entry| !entry.contains([':', '=', ' ', '\t']))
        .filter_map(|entry| HostList::parse(entry).ok());
    bare.flat_map(|list| list.hosts().to_vec()).map(|host| host.name.to_lowercase()).collect()
}

/// Asks the hosts what they are made of, which takes a start of their daemons.
fn examine(hosts: &HostList, job: &Job) -> Result<HashMap<String, Facts>, Error> {
    let examination = launcher::examine(Some(hosts.clone()), job.settings.clone())?;
    examination.failure.map_or(Ok(()), Err)?;
    Ok(examination.hosts.into_iter().filter_map(|(name, finding)| Some((name, finding?.facts))).collect())
}

fn objects(facts: &Facts, per: Per) -> u32 {
    let count = match per {
        Per::Host => 1,
        Per::Socket => facts.sockets,
        Per::Numa => facts.numa_nodes,
        Per::Core => facts.cores,
    };
    count.max(1) as u32
}

fn binding(line: &Line, facts: Option<&Facts>) -> Result<Binding, Error> {
    let (mut map_by, mut implied, mut cpus_per_rank) =
        (line.map_by.unwrap_or_default(), line.implied_binding, line.cpus_per_rank);
    if let Some(rank_by) = line.rank_by.as_deref().filter(|&by| by.parse() != Ok(map_by)) {
        return Err(unsupported(&format!("--rank-by {rank_by}, in another order than the mapping's,")));
    }
    if let (Some((ranks, per)), Some(facts)) = (line.density, facts) {
        let (object, dealt) = match per {
            Per::Socket => (BindTo::Socket, MapBy::Socket),
            Per::Numa => (BindTo::Numa, MapBy::Numa),
            Per::Host | Per::Core => (BindTo::Core, MapBy::Slot),
        };
        // Where the ranks fill their object, neighbours can stay together. Otherwise they are dealt in turn.
        let cores = objects(facts, Per::Core) / objects(facts, per);
        let width =
            cpus_per_rank.or((line.bind_to == Some(BindTo::Core)).then_some(1)).unwrap_or(cores / ranks);
        implied = cpus_per_rank.is_none().then_some(object);
        if width.saturating_mul(ranks) == cores { cpus_per_rank = Some(width) } else { map_by = dealt }
    }
    Ok(match line.bind_to {
        Some(BindTo::None) => {
            Binding { map_by: if map_by == MapBy::Node { map_by } else { MapBy::Slot }, ..Binding::default() }
        }
        bind_to => Binding { map_by, bind_to: bind_to.or(implied).unwrap_or_default(), cpus_per_rank },
    })
}
