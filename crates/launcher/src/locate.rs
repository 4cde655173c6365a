//! Works out which of a job's machines are this one, and how daemons get to the others.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;

use plan::{Host, HostId, HostList, HostTable};
use proto::{Build, Error, OwnNode, Spec, Starter};
use wire::DaemonId;

/// This machine's name.
pub fn this_host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Completes `spec.attempt` for its machines, as seen from this one.
pub(crate) fn locate(spec: &mut Spec) -> Result<(), Error> {
    let (nodes, attempt) = (crate::batch::slurm_nodes(), &mut spec.attempt);
    (attempt.head, attempt.is_in_slurm) = (this_host(), nodes.is_some());
    if attempt.starter == Starter::Join {
        return Ok(());
    }
    let machines = if attempt.machines.is_empty() { spec.job.placement.hosts() } else { &attempt.machines };
    attempt.aliases = local_hosts(machines, &attempt.head);
    attempt.home = (!attempt.aliases.is_empty()).then(|| attempt.aliases.remove(0));
    (attempt.own_node, attempt.pbs_job) = (None, crate::batch::pbs_job());

    let nodes: HashSet<_> = nodes.iter().flat_map(HostList::hosts).map(|node| &*node.name).collect();
    let mut remote = (0..spec.daemons()).map(DaemonId).filter(|&daemon| spec.is_remote(daemon));
    let by_srun =
        spec.settings.ssh.is_none() && remote.all(|daemon| nodes.contains(&*spec.host_name(daemon)));
    spec.attempt.starter = if by_srun && spec.attempt.is_in_slurm { Starter::Slurm } else { Starter::Ssh };

    // Slurm accounts for a step, signals it, and gives it the network's credentials. A batch script has less.
    let head = &spec.attempt.head;
    if let Some(name) = nodes.iter().find(|node| is_name_of(node, head))
        && spec.attempt.starter == Starter::Slurm
        && (!spec.is_local() || crate::batch::wants_step())
        && let Some(host) = spec.attempt.home.take()
    {
        spec.attempt.own_node =
            Some(OwnNode { host, name: name.to_string(), devices: environment::device_lists() });
    }
    spec.attempt.build = (spec.daemons() > 1).then(this_build).transpose()?;
    Ok(())
}

/// The hosts that are this one.
fn local_hosts(hosts: &HostTable, head: &str) -> Vec<HostId> {
    let addresses = std::cell::LazyCell::new(|| sys::interface::addresses().unwrap_or_default());
    let is_local = |host: &Host| match host.name.parse::<IpAddr>() {
        _ if host.user.is_some() => false,
        Ok(ip) => ip.is_loopback() || addresses.iter().any(|address| address.ip == ip),
        Err(_) => host.name.eq_ignore_ascii_case("localhost") || is_name_of(&host.name, head),
    };
    (0..).map(HostId).zip(hosts.iter()).filter(|(_, host)| is_local(host)).map(|(id, _)| id).collect()
}

fn is_name_of(name: &str, head: &str) -> bool {
    [head, head.split('.').next().unwrap_or(head)].iter().any(|own| name.eq_ignore_ascii_case(own))
}

fn this_build() -> Result<Build, Error> {
    let find = || Ok::<_, io::Error>(Build { id: link::start::build_id()?, path: std::env::current_exe()? });
    find().map_err(Error::cannot("read rankrun's own executable"))
}
