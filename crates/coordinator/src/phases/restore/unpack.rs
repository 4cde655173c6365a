//! Gives the ranks of a job that saves itself the files in its snapshot.

use std::collections::BTreeMap;

use plan::HostId;
use proto::Ask;
use proto::request::{Access, FillPool, FindPool, LinkPool, Reply, Request, Source, Unpack};
use snapshot::PartSummary;
use tracing::info;
use wire::DaemonId;

use crate::attempt::{Attempt, PhaseError};
use crate::barrier::ask_hosts;
use crate::phases::relay::ask_about_parts;
use crate::task::{GoOnFrom, RestorePoint, RewindOutput};

/// The parts that each daemon has to unpack.
type Needs = BTreeMap<DaemonId, Vec<PartSummary>>;

pub(super) async fn unpack(attempt: &mut Attempt<'_>, point: &RestorePoint) -> Result<(), PhaseError> {
    info!("unpacking snapshot {}", point.seq);
    let has_same_ranks = attempt.spec().job.placement.size() == point.spec.job.placement.size();
    if !(has_same_ranks && unpack_own(attempt, point).await?) {
        fill_pools(attempt, point).await?;
        ask_hosts(attempt, LinkPool { seq: point.seq, has_messages: has_same_ranks }).await?;
    }
    attempt.perform(GoOnFrom { seq: point.seq }).await?;
    attempt.monitor_mut().count_as_exited(point.exited.iter());
    attempt.perform(RewindOutput { snapshot: Some((point.seq, point.output)) }).await
}

/// Gives each host its ranks' files, from the parts of whichever hosts those ranks ran on. Returns false if the ranks
/// need all files.
async fn unpack_own(attempt: &mut Attempt<'_>, point: &RestorePoint) -> Result<bool, PhaseError> {
    let (spec, mut needs) = (attempt.spec(), Needs::new());
    for part in &point.parts {
        let ranks = point.spec.job.placement.ranks_on(HostId(part.host));
        spec.daemons_of(&ranks).iter().for_each(|daemon| needs.entry(daemon).or_default().push(*part));
    }
    Ok(in_turns(attempt, point.seq, needs, |source| Unpack { source })
        .await?
        .into_iter()
        .all(|is_done| is_done))
}

/// The hosts that have their pool in common unpack each part once between them. Any other host unpacks all.
async fn fill_pools(attempt: &mut Attempt<'_>, point: &RestorePoint) -> Result<(), PhaseError> {
    let (common, alone): (Vec<_>, Vec<_>) =
        ask_hosts(attempt, FindPool).await?.each.into_iter().partition(|&(_, is_common)| is_common);
    let mut needs = Needs::from_iter(alone.into_iter().map(|(daemon, _)| (daemon, point.parts.clone())));
    for (part, &(daemon, _)) in point.parts.iter().zip(common.iter().cycle()) {
        needs.entry(daemon).or_default().push(*part);
    }
    in_turns(attempt, point.seq, needs, |source| FillPool { source }).await.map(drop)
}

/// Asks each daemon about one of its parts at a time.
async fn in_turns<T, R: Ask<Request, Reply, Reply = Access<T>>>(
    attempt: &mut Attempt<'_>,
    seq: u64,
    mut needs: Needs,
    request: fn(Source) -> R,
) -> Result<Vec<T>, PhaseError> {
    let mut replies = Vec::new();
    loop {
        let parts =
            Vec::from_iter(needs.iter_mut().filter_map(|(&daemon, parts)| Some((daemon, parts.pop()?))));
        if parts.is_empty() {
            return Ok(replies);
        }
        replies.extend(
            ask_about_parts(attempt, seq, &parts, request).await?.into_iter().map(|(_, reply)| reply),
        );
    }
}
