//! The PMIx requests and replies of jobs that change: spawning, names, connecting worlds, and groups.

use std::time::Duration;

use bytes::Bytes;
use plan::{Rank, RankSet};

use super::code::kind;
use super::job_data;
use super::pack::Packer;
use super::unpack::{Error, Info, Result, Unpacker};
use crate::client::Collective;
use crate::error::Refusal;
use crate::job_request::{App, JobReply, JobRequest};
use crate::limits::MAX_DIRECTIVES;
use crate::service::Service;

const FIRST_READ: u64 = 1;

fn find<'a>(infos: &'a [Info<'a>], key: &str) -> Option<&'a Info<'a>> {
    infos.iter().find(|info| info.key == key.as_bytes())
}

pub fn publish(body: &mut Unpacker<'_>) -> Result<JobRequest> {
    let (_user, infos) = (body.item()?.word()?, body.infos()?);
    // Directives and data share the list.
    let data = infos.iter().filter(|info| !info.key.starts_with(b"pmix."));
    let names =
        data.map(|info| (Bytes::copy_from_slice(info.key), Bytes::copy_from_slice(info.value))).collect();
    Ok(JobRequest::Publish {
        names,
        once: find(&infos, "pmix.persist").and_then(Info::number) == Some(FIRST_READ),
    })
}

fn names(body: &mut Unpacker<'_>) -> Result<Vec<Bytes>> {
    let (_user, count) = (body.item()?.word()?, body.item()?.size()?);
    if count > MAX_DIRECTIVES {
        return Err(Error::Refused(Refusal::Exhausted));
    }
    (0..count).map(|_| Ok(Bytes::copy_from_slice(body.item()?.key()?))).collect()
}

pub fn lookup(body: &mut Unpacker<'_>) -> Result<JobRequest> {
    let (names, infos) = (names(body)?, body.infos()?);
    let seconds = find(&infos, "pmix.timeout")
        .and_then(Info::number)
        .filter(|seconds| (1..=i32::MAX as u64).contains(seconds));
    // It is a count, in which 0 means all, or else a flag.
    let awaited = find(&infos, "pmix.wait").map_or(0, |wait| match wait.number() {
        _ if wait.is_flag() && !wait.is_set() => 0,
        Some(count @ 1..) if !wait.is_flag() => count.min(names.len() as u64) as usize,
        _ => names.len(),
    });
    Ok(JobRequest::Lookup { names, awaited, timeout: seconds.map(Duration::from_secs) })
}

pub fn unpublish(body: &mut Unpacker<'_>) -> Result<JobRequest> {
    names(body).map(JobRequest::Unpublish)
}

pub fn spawn(body: &mut Unpacker<'_>) -> Result<JobRequest> {
    let shared = body.infos()?;
    let strings = |body: &mut Unpacker<'_>, count| {
        (0..count).map(|_| body.string().map(Bytes::copy_from_slice)).collect::<Result<Vec<_>>>()
    };
    let apps = body.list(MAX_DIRECTIVES, |body| {
        let (command, count) = (Bytes::copy_from_slice(body.string()?), body.number(kind::INT)?);
        let (arguments, count) = (strings(body, count)?, body.word()?);
        let (variables, directory, ranks) =
            (strings(body, count.into())?, body.string()?, body.number(kind::INT)?);
        let own = (0..body.size()?).map(|_| body.info()).collect::<Result<Vec<_>>>()?;
        let text = |key| find(&own, key).or(find(&shared, key)).and_then(Info::text).map(str::as_bytes);
        let (added, added_file) = (text("pmix.addhost"), text("pmix.addhostfile"));
        Ok(App {
            words: [command].into_iter().chain(arguments.into_iter().skip(1)).collect(),
            variables,
            directory: Bytes::copy_from_slice(text("pmix.wdir").unwrap_or(directory)),
            hosts: Bytes::copy_from_slice(added.or(text("pmix.host")).unwrap_or_default()),
            hostfile: Bytes::copy_from_slice(added_file.or(text("pmix.hostfile")).unwrap_or_default()),
            adds_hosts: added.or(added_file).is_some(),
            ranks: ranks.try_into().unwrap_or(u32::MAX),
        })
    })?;
    Ok(JobRequest::Spawn { apps, keys: Vec::new() })
}

pub fn pack_job_reply(service: &Service, job_reply: JobReply) -> Packer {
    let (job, mut reply) = (service.job(), Packer::reply());
    match job_reply {
        JobReply::Done => {}
        JobReply::Refused(refusal) => return Packer::with_status(Err(refusal)),
        JobReply::Spawned(first) => drop(reply.raw(&job_data::pack(service, &job.world_of(first)))),
        JobReply::Found(found) => {
            reply.list(found.len());
            for (name, owner, value) in found {
                let world = job.world_of(owner);
                reply.string(&world.namespace).word(world.own(owner)).string(name).raw(&value);
            }
        }
    }
    reply
}

/// The reply to `rank`, whose libpmix has the major version `release`, once round `round` over `ranks` is done.
pub fn pack_collective_reply(
    service: &Service,
    rank: Rank,
    release: u8,
    collective: &Collective,
    ranks: &RankSet,
    round: u64,
) -> Packer {
    let (job, mut reply) = (service.job(), Packer::reply());
    match collective {
        Collective::Connect => {
            let (own, worlds) = (job.world_of(rank).index, 0..=job.spawned.len());
            let worlds = worlds.filter(|&index| index != own).map(|index| job.world(index));
            for world in worlds.filter(|world| {
                ranks.runs().any(|run| run.start < world.ranks.end && world.ranks.start < run.end)
            }) {
                let data = job_data::pack(service, &world);
                reply.item().size(data.len() as u64).raw(&data);
            }
        }
        Collective::Group(name) => {
            reply.list(ranks.len() as usize);
            for rank in ranks.iter() {
                let world = job.world_of(rank);
                reply.string(&world.namespace).word(world.own(rank));
            }
            let is_recent = release >= 6;
            if is_recent {
                reply.item().raw(&[true.into()]);
            }
            reply.item().size(context_id(name, ranks, round));
            if is_recent {
                reply.list(0);
            }
        }
    }
    reply
}

/// A number that all members work out alike and no other group has, but by chance: FNV-1a, kept clear of the
/// small numbers that libraries reserve.
fn context_id(name: &[u8], ranks: &RankSet, round: u64) -> u64 {
    let runs = ranks.runs().flat_map(|run| [run.start, run.end]).flat_map(u32::to_le_bytes);
    let bytes = name.iter().copied().chain(runs).chain(round.to_le_bytes());
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
        >> 2
        | 1 << 62
}
