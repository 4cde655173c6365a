//! The reserved keys by which a PMIx client learns about its job, its host and the ranks.
//!
//! A client starts with facts about the first rank and those of its own host, and asks about others if it cares.

use bytes::Bytes;
use plan::{HostId, Rank};

use super::pack::{Packer, Value};
use crate::job::Job;
use crate::limits::{MAX_LISTED_HOSTS, MAX_LISTED_RANKS};
use crate::mapping::process_mapping;
use crate::service::Service;
use crate::world::World;

/// The reply to a client's first request, which is the same for all of them and has no status.
pub(super) fn pack(service: &Service, world: &World) -> Bytes {
    let job = service.job();
    let mut data = Packer::default();
    data.item().string(&world.namespace).pairs(&[
        ("pmix.jobid", Value::Text(&world.namespace)),
        ("pmix.job.size", Value::U32(world.size())),
        ("pmix.univ.size", Value::U32(job.universe)),
        ("pmix.max.size", Value::U32(job.universe)),
        ("pmix.job.napps", Value::U32(world.programs.len() as u32)),
        ("pmix.num.nodes", Value::U32(job.placement.hosts_of(&world.all()).len())),
        ("pmix.tmpdir", Value::Text(&job.session_dir)),
        ("pmix.nsdir", Value::Text(&job.session_dir)),
        // The launcher removes those, so a rank that finishes early must not.
        ("pmix.tdir.rmclean", Value::Bool(true)),
    ]);
    if let Some(spawned) = world.index.checked_sub(1).map(|index| &job.spawned[index]) {
        let parents = job.world_of(spawned.parent);
        data.pairs(&[
            ("pmix.spawned", Value::Bool(true)),
            ("pmix.parent", Value::Process(&parents.namespace, parents.own(spawned.parent))),
        ]);
    }
    // This makes Open MPI 5 yield when idle.
    if job.oversubscribed {
        data.pairs(&[("pmix.ndosub", Value::Bool(true))]);
    }
    if let Some(topology) = service.topology() {
        data.pairs(&[("pmix.hwlocxml2", Value::Text(&topology.xml))]);
    }
    pack_programs(job, world, &mut data);
    pack_other_hosts(job, world, &mut data);
    pack_host(service, world, &mut data);
    // MPICH asks where the first rank is on the fabric. libpmix 6 crashes on such a key unless it knows the rank's host.
    let first = Some(Rank(world.ranks.start)).filter(|&rank| !service.ranks().is_local(rank));
    for rank in first.into_iter().chain(service.ranks().local_in(world)) {
        let mut blob = Packer::default();
        blob.item().word(world.own(rank)).pairs(&rank_facts(job, rank));
        data.pairs(&[("pmix.pblob", Value::Bytes(&blob.finish()))]);
    }
    data.finish()
}

fn pack_programs(job: &Job, world: &World, data: &mut Packer) {
    for (index, program) in job.programs[world.programs.clone()].iter().enumerate() {
        let ranks = job.placement.program_ranks(world.programs.start + index);
        data.pairs(&[(
            "pmix.app.arr",
            Value::Infos(&[
                ("pmix.appnum", Value::U32(index as u32)),
                ("pmix.app.size", Value::U32(ranks.end - ranks.start)),
                ("pmix.aldr", Value::Rank(world.own(Rank(ranks.start)))),
                ("pmix.app.argv", Value::Text(&program.argv.join(" "))),
                ("pmix.wdir", Value::Text(&program.wdir)),
            ]),
        )]);
    }
}

/// MPICH wants to know the host of every rank. Version 4.2 reads a map, and the others resolve each host and its
/// ranks. libpmix asks the server for those from 5.0.7 on; before that it looks only here.
fn pack_other_hosts(job: &Job, world: &World, data: &mut Packer) {
    if let Some(map) = job.spawned.is_empty().then(|| process_mapping(&job.placement)).flatten() {
        data.pairs(&[("pmix.anlmap", Value::Name(map))]);
    }
    let hosts = job.placement.hosts_of(&world.all());
    if hosts.len() > MAX_LISTED_HOSTS || world.size() > MAX_LISTED_RANKS {
        return;
    }
    data.pairs(&[("pmix.nlist", Value::Name(host_list(job, world)))]);
    for host in hosts.iter().filter(|&host| host != job.host) {
        let peers = Vec::from_iter(peers(job, world, host).map(|number| number.to_string()));
        let facts = [
            ("pmix.hname", Value::Name(job.placement.host(host).name)),
            ("pmix.nodeid", Value::U32(host.0)),
            ("pmix.lpeers", Value::Name(peers.join(","))),
        ];
        data.pairs(&[("pmix.node.arr", Value::Infos(&facts))]);
    }
}

fn host_list(job: &Job, world: &World) -> String {
    Vec::from_iter(job.placement.hosts_of(&world.all()).iter().map(|host| job.placement.host(host).name))
        .join(",")
}

/// The numbers that the ranks of `world` on `host` have in it.
fn peers(job: &Job, world: &World, host: HostId) -> impl Iterator<Item = u32> {
    let ranks = Vec::from_iter(job.placement.ranks_on(host).iter());
    ranks.into_iter().filter(|rank| world.ranks.contains(&rank.0)).map(|rank| world.own(rank))
}

/// The reply to `PMIx_Resolve_nodes`.
pub(super) fn resolve_hosts(job: &Job, world: &World) -> Packer {
    let mut reply = Packer::reply();
    reply.item().string(host_list(job, world));
    reply
}

/// The reply to `PMIx_Resolve_peers`. A `host` that is not the job's has no ranks.
pub(super) fn resolve_peers(job: &Job, world: &World, host: Option<HostId>) -> Packer {
    let peers = Vec::from_iter(host.into_iter().flat_map(|host| peers(job, world, host)));
    let mut reply = Packer::reply();
    peers.iter().fold(reply.list(peers.len()), |list, &number| list.string(&world.namespace).word(number));
    reply
}

fn pack_host(service: &Service, world: &World, data: &mut Packer) {
    let numbers: Vec<_> = service.ranks().local_in(world).map(|rank| world.own(rank)).collect();
    let (size, Some(&leader)) = (numbers.len() as u32, numbers.first()) else { return };
    let peers = numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let facts = [
        ("pmix.hname", Value::Name(service.job().host_name())),
        ("pmix.nodeid", Value::U32(service.job().host.0)),
        // Without these two Open MPI runs, but silently does without shared memory.
        ("pmix.lpeers", Value::Text(&peers)),
        ("pmix.local.size", Value::U32(size)),
        ("pmix.node.size", Value::U32(service.ranks().local().len() as u32)),
        ("pmix.lldr", Value::Rank(leader)),
    ];
    data.pairs(&[("pmix.node.arr", Value::Infos(&facts))]);
}

/// What the placement says of any rank, and for a local one, its binding.
pub(super) fn rank_facts(job: &Job, rank: Rank) -> Vec<(&'static str, Value<'_>)> {
    let placement = &job.placement;
    let (host, program) = (placement.host_of(rank), placement.program_of(rank));
    let local_rank = placement.local_rank(rank);
    // PMIx has 16 bits for it, of which the highest number means "invalid".
    let short = |rank| u16::try_from(rank).unwrap_or(u16::MAX);
    let mut facts = vec![
        ("pmix.grank", Value::Rank(rank.0)),
        ("pmix.appnum", Value::U32((program - job.world_of(rank).programs.start) as u32)),
        ("pmix.apprank", Value::Rank(rank.0 - placement.program_ranks(program).start)),
        ("pmix.lrank", Value::U16(short(job.local_rank(rank)))),
        ("pmix.nrank", Value::U16(short(local_rank))),
        ("pmix.nodeid", Value::U32(host.0)),
        ("pmix.hname", Value::Name(placement.host(host).name)),
    ];
    if let Some(binding) = job.bindings.get(local_rank as usize).filter(|_| host == job.host) {
        facts.push(("pmix.cpuset", Value::Text(&binding.cpuset)));
        facts.push(("pmix.locstr", Value::Text(&binding.locality)));
    }
    facts
}
