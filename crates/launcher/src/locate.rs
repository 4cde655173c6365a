//! Works out which of a job's machines are this one, and how daemons get to the others.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;
use std::sync::LazyLock;

use plan::{Host, HostId, HostList, HostTable};
use pool::{Directory, Pool};
use proto::{Build, Error, OwnNode, Spec, Starter};
use sys::interface::Address;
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
    if let Some((_, pool)) = Directory::current() {
        return locate_in_script(spec, pool);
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

/// A step has only its script's hosts, by the names that they had at first, and the agents there.
fn locate_in_script(spec: &mut Spec, pool: &Pool) -> Result<(), Error> {
    if pool.is_saved && spec.is_savable() {
        return Err(Error::usage("this step has --checkpoint-dir, and is saved with its script already")
            .help("leave the step's options for checkpoints out"));
    }
    let (hosts, attempt) = (pool.list(), &spec.attempt);
    let positions = Positions::new(&hosts, &attempt.head);
    let position = |host: Host| {
        positions.of(&host).map(|at| at as u32).ok_or_else(|| {
            let names = plan::compress_hosts(hosts.iter().map(|host| &*host.name));
            Error::usage(format!("{} is not one of the script's hosts, which are {names:.400}", host.name))
                .help("name some of those, or none")
        })
    };
    let pool_hosts = spec.machines().into_iter().map(position).collect::<Result<Vec<_>, _>>()?;
    let mut own = (0..).map(HostId).zip(&pool_hosts).filter(|(_, at)| **at == 0).map(|(id, _)| id);
    let (attempt, settings) = (&mut spec.attempt, &mut spec.settings);
    (attempt.home, attempt.aliases) = (own.next(), own.collect());
    (attempt.starter, attempt.is_in_slurm, attempt.pool_hosts) = (Starter::Agent, false, pool_hosts);
    attempt.build = (!attempt.aliases.is_empty()).then(this_build).transpose()?;
    attempt.soft_limits = pool::soft_limits();
    // The script's job is to notice a lost host first, and recover with the step.
    settings.host_timeout = settings.host_timeout.max(pool.host_timeout.saturating_mul(2));
    settings.network = settings.network.take().or(pool.network.clone());
    settings.ports = settings.ports.take().or(pool.ports.clone());
    Ok(())
}

/// Finds the hosts that a step names among those of its script or allocation.
pub(crate) struct Positions {
    by_name: HashMap<String, usize>,
    head: String,
    own: Option<usize>,
}

impl Positions {
    pub fn new(hosts: &[Host], head: &str) -> Self {
        let named = hosts.iter().enumerate().map(|(at, host)| (host.name.to_lowercase(), at));
        let short = named.clone().rev().filter_map(|(name, at)| Some((short_name(&name)?.to_owned(), at)));
        let own = Directory::current()
            .map(|_| 0)
            .or_else(|| hosts.iter().position(|it| is_name_of(&it.name, head)));
        Self { by_name: short.chain(named).collect(), head: head.into(), own }
    }

    pub fn of(&self, host: &Host) -> Option<usize> {
        let name = host.name.to_lowercase();
        let listed = self.by_name.get(&name).or_else(|| self.by_name.get(short_name(&name)?));
        listed.copied().or_else(|| self.own.filter(|_| is_local(host, &self.head)))
    }
}

/// A name without its domain, if it has one.
fn short_name(name: &str) -> Option<&str> {
    name.split_once('.').filter(|_| name.parse::<IpAddr>().is_err()).map(|(short, _)| short)
}

/// The hosts that are this one.
fn local_hosts(hosts: &HostTable, head: &str) -> Vec<HostId> {
    (0..).map(HostId).zip(hosts.iter()).filter(|(_, host)| is_local(host, head)).map(|(id, _)| id).collect()
}

/// Tells whether a host is this one.
pub fn own_host_test() -> impl Fn(&Host) -> bool {
    let head = this_host();
    move |host| is_local(host, &head)
}

fn is_local(host: &Host, head: &str) -> bool {
    static ADDRESSES: LazyLock<Vec<Address>> =
        LazyLock::new(|| sys::interface::addresses().unwrap_or_default());
    match host.name.parse::<IpAddr>() {
        _ if host.user.is_some() => false,
        Ok(ip) => ip.is_loopback() || ADDRESSES.iter().any(|address| address.ip == ip),
        Err(_) => host.name.eq_ignore_ascii_case("localhost") || is_name_of(&host.name, head),
    }
}

fn is_name_of(name: &str, head: &str) -> bool {
    [head, head.split('.').next().unwrap_or(head)].iter().any(|own| name.eq_ignore_ascii_case(own))
}

fn this_build() -> Result<Build, Error> {
    let find = || Ok::<_, io::Error>(Build { id: link::start::build_id()?, path: std::env::current_exe()? });
    find().map_err(Error::cannot("read rankrun's own executable"))
}
