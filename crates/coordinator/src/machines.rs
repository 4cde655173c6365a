//! Chooses the machines for a job's hosts when it restarts, moves or recovers.
//!
//! A *host* here is a group of ranks that once shared a machine. They share memory, so they stay together.

use plan::{Host, HostId, HostList, Placement, ProgramRequest, Rank, Request};
use proto::{Error, Spec, Starter};

/// Whether the two have the same name.
pub fn is_same(a: &Host, b: &Host) -> bool {
    a.name.eq_ignore_ascii_case(&b.name)
}

/// Whether `machine` is one of `machines`.
pub fn is_among(machines: &[Host], machine: &Host) -> bool {
    machines.iter().any(|other| is_same(other, machine))
}

/// Puts a job that goes on from a snapshot on `machines`. Images keep their hosts, and files can go anywhere.
pub fn move_to(spec: &mut Spec, machines: Vec<Host>) -> Result<(), Error> {
    if spec.saves_itself() && spec.attempt.starter != Starter::Join {
        return place_anew(spec, &machines);
    }
    spec.attempt.machines = machines.into_iter().collect();
    Ok(())
}

/// Places a job's ranks on `hosts` as if it were started there. `size` is a new number for a job of one program.
pub fn place_on(spec: &mut Spec, hosts: HostList, size: Option<u32>) -> Result<(), Error> {
    let ranks = |index| size.or(Some(spec.job.placement.program_ranks(index).len() as u32));
    let programs =
        (0..spec.job.programs.len()).map(|index| ProgramRequest { ranks: ranks(index), hosts: None });
    let programs = programs.collect();
    place(spec, hosts, programs)
}

/// Places a job whose programs are to start again. Hosts that get the same machine become one.
pub fn place_anew(spec: &mut Spec, machines: &[Host]) -> Result<(), Error> {
    let old = &spec.job.placement;
    if old.hosts().iter().map(|host| host.name).eq(machines.iter().map(|machine| &*machine.name)) {
        spec.attempt.machines = Default::default();
        return Ok(());
    }
    let program = |index| {
        let ranks = old.program_ranks(index);
        let slot = |rank| Host { slots: 1, ..machines[old.host_of(Rank(rank)).0 as usize].clone() };
        Ok(ProgramRequest { ranks: Some(ranks.len() as u32), hosts: Some(HostList::of(ranks.map(slot))?) })
    };
    let programs = (0..spec.job.programs.len()).map(program).collect::<Result<_, Error>>()?;
    // Each program names its own hosts, so the job's list is not used.
    let unused = HostList::single(&machines[0].name);
    place(spec, unused, programs)
}

fn place(spec: &mut Spec, hosts: HostList, programs: Vec<ProgramRequest>) -> Result<(), Error> {
    spec.job.placement =
        Placement::new(&Request { hosts, programs, ppn: None, map_by: spec.settings.binding.map_by })?;
    spec.attempt.machines = Default::default();
    Ok(())
}

/// Spreads the hosts over `machines`, of which there is at least one. Each machine keeps one that it has,
/// unless another has more room for it.
pub fn spread(spec: &Spec, machines: &[Host]) -> Vec<Host> {
    let mut free: std::collections::HashMap<_, _> =
        machines.iter().map(|machine| (machine.name.to_lowercase(), machine)).collect();
    let most_slots = machines.iter().map(|machine| machine.slots).max().unwrap_or(0);
    let stays = spec.machines().into_iter().enumerate().map(|(host, now)| {
        free.remove(&now.name.to_lowercase())
            .filter(|machine| machine.slots >= weight(spec, host).min(most_slots))
            .cloned()
    });
    fill(spec, stays.collect(), machines)
}

/// Takes the hosts off the machines that are `leaving`: each machine's to one of the `spares`, while those last,
/// and the rest to the machines that stay. `None` if that leaves nowhere to go.
pub fn evacuate(spec: &Spec, leaving: &[Host], spares: &mut Vec<Host>) -> Option<Vec<Host>> {
    let mut hosts: Vec<_> = spec.machines().into_iter().map(Some).collect();
    for machine in leaving {
        let mut its: Vec<_> = hosts
            .iter_mut()
            .filter(|host| host.as_ref().is_some_and(|host| is_same(host, machine)))
            .collect();
        let spare = (!its.is_empty() && !spares.is_empty()).then(|| spares.remove(0));
        its.iter_mut().for_each(|host| **host = spare.clone());
    }
    let staying = distinct(hosts.iter().flatten());
    (!staying.is_empty()).then(|| fill(spec, hosts, &staying))
}

/// Each machine once, in the order of first mention.
pub fn distinct<'a>(machines: impl IntoIterator<Item = &'a Host>) -> Vec<Host> {
    let mut seen = std::collections::HashSet::new();
    machines.into_iter().filter(|machine| seen.insert(machine.name.to_lowercase())).cloned().collect()
}

/// The machines, as `-H` takes them.
pub fn list(machines: &[Host]) -> String {
    plan::compress_hosts(distinct(machines).into_iter().map(login))
}

/// The machine, as ssh takes it.
pub fn login(Host { user, name, .. }: Host) -> String {
    user.map_or(name.clone(), |user| format!("{user}@{name}"))
}

fn weight(spec: &Spec, host: usize) -> u32 {
    spec.job.placement.ranks_on(HostId(host as u32)).len()
}

/// Gives each host that has no machine, the largest first, the one with the most free slots, or else the emptiest.
fn fill(spec: &Spec, mut hosts: Vec<Option<Host>>, machines: &[Host]) -> Vec<Host> {
    let (mut loads, mut homeless) = (std::collections::HashMap::<_, i64>::new(), Vec::new());
    for (host, machine) in hosts.iter().enumerate() {
        match machine {
            Some(machine) => {
                *loads.entry(machine.name.to_lowercase()).or_default() += i64::from(weight(spec, host))
            }
            None => homeless.push(host),
        }
    }
    let excess = |(index, machine): (usize, &Host)| {
        let load = loads.get(&machine.name.to_lowercase()).copied().unwrap_or(0);
        (load - i64::from(machine.slots), load, index)
    };
    let mut queue: std::collections::BTreeSet<_> = machines.iter().enumerate().map(excess).collect();
    homeless.sort_by_key(|&host| std::cmp::Reverse(weight(spec, host)));
    for host in homeless {
        let (excess, load, index) = queue.pop_first().unwrap_or_default();
        let weight = i64::from(weight(spec, host));
        queue.insert((excess + weight, load + weight, index));
        hosts[host] = Some(machines[index].clone());
    }
    hosts.into_iter().flatten().collect()
}
