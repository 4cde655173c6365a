//! Puts a planned job on machines: works out which of them are this one, and how daemons get to the others.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;

use plan::{Host, HostId, HostList, HostTable, Placement, ProgramRequest, Request};
use wire::{Build, DaemonId, Spec, Starter};

use crate::failure::Failure;
use crate::job::this_host;

/// Puts the job's hosts on `machines`, or where its placement says if there are none, as seen from this one.
pub(crate) fn relocate(spec: &mut Spec, machines: Vec<Host>) -> Result<(), Failure> {
    let nodes = crate::batch::slurm_nodes();
    (spec.head, spec.machines, spec.is_in_slurm) =
        (this_host(), machines.into_iter().collect(), nodes.is_some());
    if spec.starter == Starter::Join {
        return Ok(());
    }
    spec.aliases = local_hosts(
        if spec.machines.is_empty() { spec.placement.hosts() } else { &spec.machines },
        &spec.head,
    );
    spec.home = (!spec.aliases.is_empty()).then(|| spec.aliases.remove(0));
    spec.build = (spec.daemons() > 1).then(this_build).transpose()?;
    let nodes: HashSet<_> = nodes.iter().flat_map(HostList::hosts).map(|node| &*node.name).collect();
    let mut remote = (0..spec.daemons()).map(DaemonId).filter(|&daemon| spec.is_remote(daemon));
    let by_srun =
        spec.settings.ssh.is_none() && remote.all(|daemon| nodes.contains(&*spec.host_name(daemon)));
    spec.starter = if by_srun && spec.is_in_slurm { Starter::Slurm } else { Starter::Ssh };
    Ok(())
}

/// Puts a job that goes on from a snapshot on `machines`. Images keep their hosts, and files can go anywhere.
pub(crate) fn move_to(spec: &mut Spec, machines: Vec<Host>) -> Result<(), Failure> {
    if spec.saves_itself && spec.starter != Starter::Join {
        place_anew(spec, &machines)
    } else {
        relocate(spec, machines)
    }
}

/// Places a job's ranks on `hosts` as if it were started there.
pub(crate) fn place_on(spec: &mut Spec, hosts: HostList) -> Result<(), Failure> {
    let program =
        |index| ProgramRequest { ranks: Some(spec.placement.program_ranks(index).len() as u32), hosts: None };
    let programs = (0..spec.programs.len()).map(program).collect();
    spec.placement =
        Placement::new(&Request { hosts, programs, ppn: None, map_by: spec.settings.binding.map_by })?;
    relocate(spec, Vec::new())
}

/// Places a job whose programs are to start again. Hosts that get the same machine become one.
pub(crate) fn place_anew(spec: &mut Spec, machines: &[Host]) -> Result<(), Failure> {
    if spec.placement.hosts().iter().map(|host| host.name).eq(machines.iter().map(|machine| &*machine.name)) {
        return relocate(spec, Vec::new());
    }
    let old = &spec.placement;
    let program = |index| {
        let ranks = old.program_ranks(index);
        let slots = ranks
            .clone()
            .map(|rank| Host { slots: 1, ..machines[old.host_of(plan::Rank(rank)).0 as usize].clone() });
        Ok(ProgramRequest { ranks: Some(ranks.len() as u32), hosts: Some(HostList::of(slots)?) })
    };
    let programs = (0..spec.programs.len()).map(program).collect::<Result<_, Failure>>()?;
    let hosts = HostList::single(&spec.head);
    spec.placement =
        Placement::new(&Request { hosts, programs, ppn: None, map_by: spec.settings.binding.map_by })?;
    relocate(spec, Vec::new())
}

/// The hosts that are this one.
fn local_hosts(hosts: &HostTable, head: &str) -> Vec<HostId> {
    let addresses = std::cell::LazyCell::new(|| sys::interface::addresses().unwrap_or_default());
    let is_local = |host: &Host| match host.name.parse::<IpAddr>() {
        _ if host.user.is_some() => false,
        Ok(ip) => ip.is_loopback() || addresses.iter().any(|address| address.ip == ip),
        Err(_) => {
            let short = head.split('.').next().unwrap_or(head);
            ["localhost", head, short].iter().any(|name| host.name.eq_ignore_ascii_case(name))
        }
    };
    (0..).map(HostId).zip(hosts.iter()).filter(|(_, host)| is_local(host)).map(|(id, _)| id).collect()
}

fn this_build() -> Result<Build, Failure> {
    let find = || Ok::<_, io::Error>(Build { id: crate::build_id()?, path: std::env::current_exe()? });
    find().map_err(Failure::cannot("read rankrun's own executable"))
}
