//! Takes a snapshot. Whatever goes wrong, the job runs on, and the snapshots before this one stand.
//!
//! | Memory images | A program that saves itself |
//! |---|---|
//! | take memory for the copies; hooks | hooks, which write the files |
//! | take MPI's devices; freeze; bring TCP and the daemons' messages to rest | bring the daemons' messages to rest; ranks save theirs |
//! | copy the images, and write what does not fit; begin the journal's next interval | resume |
//! | resume | write the files into the parts |
//! | write the copies; relay; sync the job's files; commit | relay; commit |

mod hooks;
mod meter;

use std::collections::BTreeMap;
use std::time::Duration;

use hub::HookSummary;
use netvirt::{HostConnections, Pairing};
use plan::{HostId, RankSet};
use proto::control::{JobState, Response, Saved};
use proto::request::{
    BeginPart, Count, Destination, FinishPart, FlushOutput, Freeze, ListClosing, Part, SaveFiles, SaveImages,
    Settle, SyncFiles, TakeShare,
};
use proto::text::period;
use proto::{Error, Event, Kind, Order, Spec, Traffic};
use snapshot::Compression;
use tracing::info;
use wire::DaemonId;

use self::meter::Meter;
use super::{fabric, recording, relay};
use crate::attempt::{Attempt, PhaseError};
use crate::barrier::{Barrier, ask_each, ask_hosts};
use crate::control::{AfterCheckpoint, Caller, Checkpoint};
use crate::hang_guard::HangGuard;
use crate::interface::{Output, StreamOrder};
use crate::task::{
    Abandon, Begin, Commit, ContinueJournal, MarkInput, MarkOutput, MeasureJournal, RestorePoint, SavedOutput,
};

const WHAT: &str = "cannot save the job";
/// How long a snapshot waits for a moment at which the job can be saved.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a script's snapshot bears a refusal, which may be about a step that is just coming or going.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// The first and the longest pause between tries.
const RETRY_PAUSE: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(500));

/// A snapshot that is durable.
struct Taken {
    saved: Saved,
    point: Box<RestorePoint>,
    /// Whether hooks wait to hear what follows it.
    has_hooks: bool,
}

/// What holds for all the tries at one snapshot.
struct Saving {
    after: AfterCheckpoint,
    is_periodic: bool,
    /// Whether hosts copy the ranks' memory, and write it while the ranks run on.
    in_background: bool,
    meter: Meter,
}

/// Takes a snapshot, and answers those who asked for it. Returns it if the job is to be killed, to stop or to move.
pub(super) async fn checkpoint(
    attempt: &mut Attempt<'_>,
    guard: &mut HangGuard,
    Checkpoint { after, otherwise, is_periodic }: Checkpoint,
) -> Option<(Box<RestorePoint>, AfterCheckpoint)> {
    let in_background = after == AfterCheckpoint::Continue && attempt.spec().takes_images();
    let mut saving = Saving { after, is_periodic, in_background, meter: Meter::new(attempt.now()) };
    let (outcome, Saving { after, meter, .. }) = (save(attempt, guard, &mut saving).await, saving);
    let (now, has_failed, is_over) = (attempt.now(), attempt.has_failed(), attempt.is_over());
    let queue = attempt.control_mut().queue_mut();
    queue.note_cost(meter.cost(now));
    let Taken { saved, point, .. } = match outcome {
        Ok(taken) => taken,
        Err(error) => {
            let is_unheard = queue.finish(&Response::Failed(error.clone()), now).is_empty();
            let is_news = is_unheard && !is_over && queue.is_news(&error);
            attempt.port().emit(Event::SnapshotFailed { error, is_news });
            // A job that has failed keeps its own cause, but must not be recovered.
            otherwise
                .filter(|_| has_failed || !is_over)
                .into_iter()
                .for_each(|error| attempt.interrupt(error));
            return None;
        }
    };
    let response = Response::Saved(saved);
    match after {
        AfterCheckpoint::Continue => {
            queue.finish(&response, now);
            return None;
        }
        AfterCheckpoint::Stop => {
            queue.serve_all();
            queue.finish(&response, now).into_iter().for_each(Caller::hold);
        }
        AfterCheckpoint::Move(_) => queue.tell(&response),
        AfterCheckpoint::Resize => drop(queue.finish(&response, now)),
    }
    Some((point, after))
}

/// Tries until a snapshot is taken, or its hindrance has lasted too long.
async fn save(attempt: &mut Attempt<'_>, guard: &mut HangGuard, saving: &mut Saving) -> Result<Taken, Error> {
    let (began, mut pause) = (attempt.now(), RETRY_PAUSE.0);
    while !attempt.is_over() {
        let failure = match try_to_save(attempt, guard, saving).await {
            // A rank that was killed meanwhile, or a host that was lost, does not spoil a snapshot that is whole.
            Ok(taken) if saving.after == AfterCheckpoint::Continue => {
                resume(attempt, &mut saving.meter, true).await;
                return Ok(taken);
            }
            Ok(taken) => {
                // Ranks that are not frozen would run on from when their daemon hangs up until they are killed.
                if taken.has_hooks || attempt.spec().saves_itself() {
                    hooks::run_stop_hooks(attempt).await;
                }
                return Ok(taken);
            }
            Err(failure) => failure,
        };
        resume(attempt, &mut saving.meter, true).await;
        attempt.order_hosts(Order::DropPart);
        // Only a forced shutdown does not wait for this.
        let _ = attempt.perform(Abandon).await;
        let Some((error, timeout)) = judge(attempt, failure) else { break };
        let may_spare_memory = error.kind() == Kind::LowMemory && std::mem::take(&mut saving.in_background);
        if attempt.now() - began >= timeout && !may_spare_memory {
            return Err(error);
        }
        info!("trying again in {}: {error}", period(pause));
        attempt.wait_until(Some(attempt.now() + pause), Attempt::is_over).await;
        pause = (pause * 2).min(RETRY_PAUSE.1);
    }
    Err(Error::launcher("the job ended before it could be saved"))
}

/// The error of a try, and for how long further tries are worth it. `None` if the job is ending.
fn judge(attempt: &Attempt<'_>, failure: PhaseError) -> Option<(Error, Duration)> {
    let timeout = |error: &Error| match error.kind() {
        Kind::NotNow => RETRY_TIMEOUT,
        // A stop that has been asked for meanwhile gets a try of its own.
        Kind::Stuck if !attempt.control().queue().is_stopping() => {
            attempt.plan().policy.timeout.unwrap_or(RETRY_TIMEOUT)
        }
        Kind::Launcher if attempt.spec().job.is_script => STEP_TIMEOUT,
        _ => Duration::ZERO,
    };
    match failure {
        PhaseError::Ending => None,
        PhaseError::Launcher(error) if error.kind() == Kind::NotNow => Some((error, hooks::timeout(attempt))),
        PhaseError::Launcher(error) => Some((error, Duration::ZERO)),
        PhaseError::Hosts(errors) => {
            let (daemon, error) = errors.into_iter().min_by_key(|(_, error)| timeout(error))?;
            let timeout = timeout(&error);
            Some((error.on(&attempt.spec().host_name(daemon)), timeout))
        }
    }
}

/// Thaws the ranks, and with `ends_hooks` lets their hooks return too. Doing so twice does no harm.
async fn resume(attempt: &mut Attempt<'_>, meter: &mut Meter, ends_hooks: bool) {
    if attempt.monitor().state() == JobState::Saving {
        attempt.order_hosts(Order::Thaw);
        attempt.port().send(Output::Streams(StreamOrder::ResumeOutput));
        attempt.monitor_mut().set_state(JobState::Running);
        fabric::resume(attempt).await;
    }
    if ends_hooks {
        hooks::resume(attempt);
        meter.resume(attempt.now());
    }
}

async fn try_to_save(
    attempt: &mut Attempt<'_>,
    guard: &mut HangGuard,
    Saving { after, is_periodic, in_background, meter }: &mut Saving,
) -> Result<Taken, PhaseError> {
    meter.begin_try(attempt.now());
    let (seq, plan, spec) = (begin(attempt, *in_background).await?, attempt.plan(), attempt.spec());
    let goes_on = *after == AfterCheckpoint::Continue;

    // Stdin still flows meanwhile, since a rank may need it to get to its safe point.
    let (summary, traffic) = hooks::quiesce(attempt, meter).await?;
    attempt.monitor_mut().set_state(JobState::Saving);
    attempt.perform(MarkInput).await?;
    let (frozen, age) = (attempt.now(), attempt.monitor().age());
    meter.pause(frozen);
    guard.note_progress(attempt.has_progressed());
    let exited = match spec.saves_itself() {
        true => take_files(attempt, meter, after, &summary, traffic).await?,
        false => take_images(attempt, guard, seq, after).await?,
    };
    if goes_on {
        resume(attempt, meter, !summary.awaits_commit).await;
        info!("the job was frozen for {}", period(attempt.now() - frozen));
    }

    let written = finish_parts(attempt, *is_periodic).await?;
    written.iter().for_each(|(_, part)| meter.note_interference(part.interference));
    let kept = written.iter().filter(|(_, part)| part.is_kept).map(|(daemon, part)| (*daemon, part.summary));
    relay::upload(attempt, &Vec::from_iter(kept)).await?;
    if spec.takes_images() {
        ask_hosts(attempt, SyncFiles).await?;
    }

    let mut parts = Vec::from_iter(written.into_iter().map(|(_, part)| part.summary));
    parts.sort_by_key(|part| part.host);
    // The attempt's settings may have limits that hold for a recovery alone.
    let spec = Spec { settings: plan.spec.settings.clone(), ..Spec::clone(&spec) };
    // A job that recovers by itself must be able to get back to before a hang.
    let recovers = plan.policy.every.is_some() && plan.policy.max_restarts > 0;
    let may_hang = spec.takes_images() && (recovers || plan.limits.hang_timeout.is_some());
    let spared = if may_hang { guard.spared(age) } else { Vec::new() };
    // Stop hooks run after the snapshot and may write files, so with hooks it cannot be marked final.
    let is_final = !goes_on && !summary.has_hooks;
    let cost = meter.cost(attempt.now());
    let point = Box::new(RestorePoint { seq, parts, spec, exited, age, cost, output: SavedOutput::InFlight });
    let committed = attempt.perform(Commit { point: point.clone(), is_final, spared }).await?;

    guard.commit(seq);
    attempt.pass(&point);
    attempt.note_cut(frozen);
    let (cost, new_bytes) = (meter.cost(attempt.now()), point.parts.iter().map(|part| part.bytes).sum());
    committed.unpruned.into_iter().for_each(|error| attempt.port().emit(Event::Warning(error)));
    attempt.port().emit(Event::Snapshot { seq, cost, bytes: committed.saved.bytes, new_bytes });
    info!("snapshot {seq} is durable, after {}", period(cost.duration));
    Ok(Taken { saved: committed.saved, point, has_hooks: summary.has_hooks })
}

/// Gives the snapshot's number.
async fn begin(attempt: &mut Attempt<'_>, in_background: bool) -> Result<u64, PhaseError> {
    let begun = begin_parts(attempt, in_background).await;
    if let Err(PhaseError::Launcher(_) | PhaseError::Hosts(_)) = begun {
        // A program that has asked for the snapshot waits until it hears that one has begun.
        let _ = hooks::count_safe_points(attempt).await;
    }
    begun
}

async fn begin_parts(attempt: &mut Attempt<'_>, in_background: bool) -> Result<u64, PhaseError> {
    require_static(attempt)?;
    let ((seq, token), spec) = (attempt.perform(Begin).await?, attempt.spec());
    let compression = if attempt.plan().policy.compress { Compression::Lz4 } else { Compression::None };
    let to = Destination { seq, token, compression };
    let requests = Vec::from_iter((0..spec.job.placement.hosts().len()).map(HostId).map(|host| {
        (spec.daemon_on(host), BeginPart { to, earlier: attempt.latest_part(host), in_background })
    }));
    ask_each(attempt, requests).await.map(|_| seq)
}

/// A job that runs to its end meanwhile does not wait for a snapshot that only the clock has asked for.
async fn finish_parts(
    attempt: &mut Attempt<'_>,
    is_periodic: bool,
) -> Result<Vec<(DaemonId, Part)>, PhaseError> {
    let mut barrier = Barrier::hosts(attempt, FinishPart);
    if is_periodic {
        barrier.wait(attempt, None, |attempt, _| attempt.is_over()).await;
        if !barrier.is_complete() {
            return Err(PhaseError::Ending);
        }
    }
    Ok(barrier.finish(attempt).await?.each)
}

/// Gives the ranks that had exited by then.
async fn take_images(
    attempt: &mut Attempt<'_>,
    guard: &mut HangGuard,
    seq: u64,
    after: &AfterCheckpoint,
) -> Result<RankSet, PhaseError> {
    let spec = attempt.spec();
    fabric::close(attempt).await?;
    let frozen = ask_hosts(attempt, Freeze).await?;
    let settled = ask_hosts(attempt, Settle).await?;
    await_quiet(attempt, frozen.traffic, settled.traffic).await?;
    let pairings = pair(attempt, settled.each).await?;
    let requests =
        pairings.into_iter().map(|(host, pairing)| (spec.daemon_on(HostId(host)), SaveImages { pairing }));
    let outside =
        ask_each(attempt, requests).await?.each.into_iter().flat_map(|(_, connections)| connections);
    require_static(attempt)?;
    outside.for_each(|connection| attempt.port().emit(Event::OutsideConnection(connection)));

    // Only now has every host sent its unwritten data to the file server.
    guard.interval_ended(attempt.perform(MeasureJournal).await?);
    let interval = attempt.perform(ContinueJournal { snapshot: seq }).await?;
    recording::record(attempt, guard, interval).await?;

    let exited = attempt.monitor().processes().exited();
    let is_stopping = match after {
        AfterCheckpoint::Continue => false,
        // A stop that was asked for meanwhile takes the place of a move.
        AfterCheckpoint::Move(_) | AfterCheckpoint::Resize => attempt.control().queue().is_stopping(),
        AfterCheckpoint::Stop => true,
    };
    guard.note_progress(attempt.perform(MarkOutput { is_stopping }).await?);
    Ok(exited)
}

/// Finds the other end of each TCP connection that leaves a host.
async fn pair(
    attempt: &mut Attempt<'_>,
    ends: Vec<(DaemonId, HostConnections)>,
) -> Result<BTreeMap<u32, Pairing>, PhaseError> {
    let spec = attempt.spec();
    let unsettled = |error| PhaseError::Hosts(vec![(DaemonId::ROOT, Error::of_engine(WHAT, error))]);
    let mut ends =
        BTreeMap::from_iter(ends.into_iter().filter_map(|(it, ends)| Some((spec.host_of(it)?.0, ends))));
    let pairings = netvirt::pair(&ends).map_err(unsettled)?;
    if !pairings.values().any(Pairing::has_outside) {
        return Ok(pairings);
    }
    for (daemon, closing) in ask_hosts(attempt, ListClosing).await?.each {
        spec.host_of(daemon)
            .and_then(|host| ends.get_mut(&host.0))
            .into_iter()
            .for_each(|it| it.closing = closing.clone());
    }
    netvirt::pair(&ends).map_err(unsettled)
}

/// Gives the ranks that had exited by then. `summary` and `traffic` are from the end of the hooks.
async fn take_files(
    attempt: &mut Attempt<'_>,
    meter: &mut Meter,
    after: &AfterCheckpoint,
    summary: &HookSummary,
    traffic: Traffic,
) -> Result<RankSet, PhaseError> {
    let counted = ask_hosts(attempt, Count).await?;
    await_quiet(attempt, traffic, counted.traffic).await?;
    hooks::save_messages(attempt).await?;
    require_static(attempt)?;
    let exited = attempt.monitor().processes().exited();
    if *after == AfterCheckpoint::Continue && !summary.awaits_commit {
        hooks::resume(attempt);
        meter.resume(attempt.now());
    }
    if attempt.spec().job.placement.hosts().len() > 1 {
        ask_hosts(attempt, TakeShare).await?;
    }
    ask_hosts(attempt, SaveFiles).await?;
    let is_stopping = *after == AfterCheckpoint::Stop;
    if is_stopping {
        ask_hosts(attempt, FlushOutput).await?;
    }
    attempt.perform(MarkOutput { is_stopping }).await?;
    Ok(exited)
}

fn require_static(attempt: &Attempt<'_>) -> Result<(), Error> {
    let why = match (attempt.is_dynamic(), attempt.monitor().processes().has_failures()) {
        (true, _) => "its ranks have spawned others, or used published names",
        (_, true) => "one of its ranks has died",
        _ => return Ok(()),
    };
    Err(Error::failed(WHAT, why, "let the program write restart files of its own"))
}

/// Counts the daemons' messages until all that were sent by the end of one count had come by the end of the count
/// before. Then no message is between hosts, and no fence is done on one host and open on another.
async fn await_quiet(
    attempt: &mut Attempt<'_>,
    mut earlier: Traffic,
    mut later: Traffic,
) -> Result<(), PhaseError> {
    let deadline = attempt.now() + hooks::timeout(attempt);
    while earlier.received != later.sent {
        if attempt.now() > deadline {
            let help = "keep their other threads quiet from on_save on";
            return Err(Error::failed(WHAT, "its ranks do not stop sending", help).into());
        }
        earlier = std::mem::replace(&mut later, ask_hosts(attempt, Count).await?.traffic);
    }
    Ok(())
}
