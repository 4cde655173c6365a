//! Takes the network from the ranks' libfabric layer before they are frozen, and gives it one afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use proto::request::{CloseFabric, DrainFabric, JoinFabric, OpenFabric, ResumeFabric};
use proto::{Error, Event, Kind, Ready};
use tracing::info;
use wire::DaemonId;

use crate::attempt::{Attempt, FabricState, PhaseError};
use crate::barrier::ask_hosts;

const CANNOT_RESUME: &str = "cannot give MPI its network back";
/// How long traffic may stand still before it is at rest.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause between two counts, once the first few have not sufficed.
const COUNT_PAUSE: Duration = Duration::from_millis(2);

/// Decides whether ranks that start afresh get the layer. All must, or they could not reach each other.
pub(super) fn offer(attempt: &mut Attempt<'_>, hosts: &BTreeMap<DaemonId, Box<Ready>>) -> bool {
    let spec = attempt.spec();
    let (able, unable): (Vec<_>, Vec<_>) =
        spec.hosts().into_iter().partition(|daemon| hosts.get(daemon).is_some_and(|host| host.has_fabric));
    if unable.is_empty() {
        attempt.set_fabric(FabricState::Running);
    } else if !able.is_empty() {
        let why =
            format!("it cannot be used on {}, so MPI is told to use TCP", spec.host_names(unable.clone()));
        attempt.port().emit(Event::Warning(Error::failed("RDMA is turned off", why, "")));
    }
    unable.is_empty()
}

/// Brings MPI's traffic to rest, and has the ranks give up their devices. [`resume`] must follow, even after an error.
pub(super) async fn close(attempt: &mut Attempt<'_>) -> Result<(), PhaseError> {
    if attempt.fabric() == FabricState::Unused {
        return Ok(());
    }
    attempt.set_fabric(FabricState::Draining);
    if !drain(attempt).await? {
        let help =
            "try again later; a rank may be ending, or hold 4 GiB of messages that it has not received";
        let error = Error::failed("cannot save the job", "MPI's traffic does not come to rest", help);
        return Err(error.of_kind(Kind::NotNow).into());
    }
    attempt.set_fabric(FabricState::Closed);
    ask_hosts(attempt, CloseFabric).await.map(drop)
}

/// Returns whether the traffic has come to rest.
///
/// Layers answer requests while they drain, so one count that comes out even proves nothing. But if all that was sent
/// by one count had been received by the count before, nothing was in flight between the two, and nothing can follow.
async fn drain(attempt: &mut Attempt<'_>) -> Result<bool, PhaseError> {
    let (mut earlier, mut moved) = (None, attempt.now());
    loop {
        let each = ask_hosts(attempt, DrainFabric).await?.each;
        let (is_open, is_busy) =
            (each.iter().any(|(_, it)| it.is_open), each.iter().any(|(_, it)| it.is_busy));
        let (sent, received) =
            each.iter().fold((0, 0), |sum, (_, it)| (sum.0 + it.sent, sum.1 + it.received));
        let before = earlier.replace(received);
        if !is_open || before == Some(sent) && !is_busy {
            return Ok(true);
        } else if before != Some(received) {
            moved = attempt.now();
        } else if attempt.now() - moved > STALL_TIMEOUT {
            return Ok(false);
        } else {
            attempt.wait_until(Some(attempt.now() + COUNT_PAUSE), Attempt::is_over).await;
        }
    }
}

/// The same as [`resume`], for ranks that have come from images.
pub(super) async fn resume_restored(attempt: &mut Attempt<'_>) {
    attempt.set_fabric(FabricState::Closed);
    resume(attempt).await;
}

/// Lets MPI go on in ranks that are thawed, or fails the attempt. Doing so twice does no harm.
pub(super) async fn resume(attempt: &mut Attempt<'_>) {
    let state = attempt.fabric();
    if matches!(state, FabricState::Unused | FabricState::Running) {
        return;
    }
    attempt.set_fabric(FabricState::Running);
    let has_layer = if state == FabricState::Closed { reopen(attempt).await } else { Ok(true) };
    match has_layer {
        Ok(true) => ask_hosts(attempt, ResumeFabric).await.err().into_iter().for_each(|it| attempt.fail(it)),
        Ok(false) => attempt.set_fabric(FabricState::Unused),
        // With --keep-going the loss of a host is no failure, but the other ranks would wait for their network for ever.
        Err(PhaseError::Ending) if !attempt.is_over() => {
            attempt.interrupt(Error::failed(CANNOT_RESUME, "a host was lost in a snapshot", ""));
        }
        Err(failure) => attempt.fail(failure),
    }
}

/// Returns whether the ranks have the layer at all.
async fn reopen(attempt: &mut Attempt<'_>) -> Result<bool, PhaseError> {
    let warnings = match connect(attempt, false).await {
        Err(PhaseError::Hosts(errors)) => {
            attempt.spec().locate_errors(errors.iter().map(|(daemon, it)| (*daemon, it)))
        }
        Err(PhaseError::Launcher(error)) => vec![error],
        outcome => return outcome,
    };
    warnings.into_iter().for_each(|error| attempt.port().emit(Event::Warning(error)));
    info!("falling back to TCP");
    connect(attempt, true).await
}

async fn connect(attempt: &mut Attempt<'_>, falls_back: bool) -> Result<bool, PhaseError> {
    let replies = ask_hosts(attempt, OpenFabric { falls_back, interface: None }).await?.each;
    let opened = Vec::from_iter(replies.into_iter().filter_map(|(_, host)| host));
    let providers = Vec::from_iter(BTreeSet::from_iter(opened.iter().map(|host| host.provider.clone())));
    let unusable = |why| Error::failed(format!("cannot use {}", providers.join(" with ")), why, "").into();
    match providers.len() {
        0 => return Ok(false),
        1 => {}
        _ => return Err(unusable("not all hosts have RDMA")),
    }
    ask_hosts(
        attempt,
        JoinFabric { names: Bytes::from_iter(opened.into_iter().flat_map(|host| host.names)) },
    )
    .await?;
    if drain(attempt).await? { Ok(true) } else { Err(unusable("the ranks do not reach each other over it")) }
}
