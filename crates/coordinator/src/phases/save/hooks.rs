//! Brings the programs that take part in a snapshot to their safe point and through their hooks, and lets them go.

use std::time::Duration;

use hub::HookSummary;
use hub::protocol::{HookFailure, HookRequest, Resumption};
use plan::RankSet;
use proto::request::{Count, Hook, Wake};
use proto::text::{self, period};
use proto::{Error, Kind, Order, Traffic};
use tracing::info;
use wire::DaemonId;

use super::super::fabric;
use super::WHAT;
use super::meter::Meter;
use crate::attempt::{Attempt, PhaseError};
use crate::barrier::{Barrier, ask_hosts};

/// Unless the user says, how long ranks may take to reach a safe point, and then to run their hooks.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The same for hooks that write the whole state of a program.
const SAVING_TIMEOUT: Duration = Duration::from_secs(600);

/// What all ranks said, and the daemons' traffic by then.
type Outcome = Result<(HookSummary, Traffic), PhaseError>;

pub(super) fn timeout(attempt: &Attempt<'_>) -> Duration {
    attempt.plan().policy.timeout.unwrap_or(TIMEOUT)
}

/// Tells the programs that a snapshot has begun, and hears how far they are.
pub(super) async fn count_safe_points(attempt: &mut Attempt<'_>) -> Outcome {
    attempt.count_checkpoint();
    if attempt.spec().attempt.home.is_none() {
        // The root has no ranks, but a tool there may ask for a snapshot, and says how many it has seen begin.
        attempt.port().order(DaemonId::ROOT.into(), Order::Hook(HookRequest::Count));
    }
    let help = "see whether it is stopped, or raise --checkpoint-timeout";
    ask(attempt, HookRequest::Count, timeout(attempt), "answer", help).await
}

/// Returns once every rank is at the same safe point, and has run its hooks.
pub(super) async fn quiesce(attempt: &mut Attempt<'_>, meter: &mut Meter) -> Outcome {
    let (spec, limit) = (attempt.spec(), timeout(attempt));
    if spec.saves_itself() {
        // A keeper replies once it has cleared the last snapshot's files from where the ranks are to write.
        ask_hosts(attempt, Count).await?;
    }
    let counted = count_safe_points(attempt).await?;
    if !counted.0.has_participants {
        return Ok(counted);
    }
    let target = counted.0.safe_points + 1;
    info!("the ranks make for safe point {target}");
    let help = if spec.saves_itself() {
        "with --checkpoint-mode app, the program must use rankrun's library: every rank gives on_save a function, and \
         calls safe_point equally often, outside critical sections; if it does, raise --checkpoint-timeout"
    } else {
        "call safe_point equally often in every rank, and outside critical sections, or raise --checkpoint-timeout"
    };
    let deed = format!("reach safe point {target}");
    ask(attempt, HookRequest::Gather(target), limit, &deed, help).await?;
    if !spec.saves_itself() {
        // Hooks may wait for each other, so none runs if a rank has added its own too late to be gathered.
        ask(attempt, HookRequest::Gather(target), limit, &deed, help).await?;
    }

    meter.pause(attempt.now());
    let limit =
        attempt.plan().policy.timeout.unwrap_or(if spec.saves_itself() { SAVING_TIMEOUT } else { TIMEOUT });
    let help =
        format!("`rankrun stacks {}` shows where it is; --checkpoint-timeout allows more time", spec.job.id);
    ask(attempt, HookRequest::Prepare(None), limit, "return from the hooks", &help).await
}

/// Has each rank write down the messages that it has not read or sent. None may be in flight.
pub(super) async fn save_messages(attempt: &mut Attempt<'_>) -> Outcome {
    ask(
        attempt,
        HookRequest::SaveMessages,
        timeout(attempt),
        "write down the unread messages",
        "raise --checkpoint-timeout",
    )
    .await
}

/// Ends the snapshot for the programs, whether or not it was taken. Doing so twice does no harm.
pub(super) fn resume(attempt: &Attempt<'_>) {
    attempt.order_hosts(Order::Hook(HookRequest::Resume(Resumption::Continue)));
}

/// Tells the hooks that the job stops, and gives them the grace period. The snapshot stands whatever they do.
pub(super) async fn run_stop_hooks(attempt: &mut Attempt<'_>) {
    if attempt.spec().saves_itself() || ask_hosts(attempt, Wake).await.is_ok() {
        fabric::resume(attempt).await;
        let _ =
            ask(attempt, HookRequest::Resume(Resumption::Stop), attempt.plan().limits.grace, "", "").await;
    }
}

/// `deed` is what the ranks that miss the `limit` did not do, and `help` is the remedy for that.
async fn ask(
    attempt: &mut Attempt<'_>,
    request: HookRequest,
    limit: Duration,
    deed: &str,
    help: &str,
) -> Outcome {
    let mut barrier = Barrier::hosts(attempt, Hook { request });
    let is_hopeless = |attempt: &Attempt<'_>, barrier: &Barrier<Hook>| {
        attempt.has_failed() || barrier.replies().last().is_some_and(|(_, summary)| summary.failure.is_some())
    };
    barrier.wait(attempt, attempt.now().checked_add(limit), is_hopeless).await;
    if !barrier.is_complete() {
        attempt.order_hosts(Order::Hurry);
    }
    let replies = barrier.finish(attempt).await?;
    let summary =
        replies.each.into_iter().map(|(_, summary)| summary).fold(HookSummary::default(), HookSummary::merge);

    let spec = attempt.spec();
    let blame = |ranks: &RankSet, what: &str, help: &str| {
        let hosts = spec.host_names(spec.daemons_of(ranks).iter());
        Error::failed(WHAT, format!("{} on {hosts} {what}", text::ranks(ranks)), help)
    };
    let error =
        match summary.failure.as_ref().map(|(rank, hindrance)| (RankSet::from_iter([*rank]), hindrance)) {
            _ if attempt.monitor().processes().have_all_ended() => return Err(PhaseError::Ending),
            Some((rank, HookFailure::Busy(what))) => {
                blame(&rank, what, "try again later, or raise --checkpoint-timeout").of_kind(Kind::NotNow)
            }
            Some((rank, HookFailure::Disabled)) => {
                blame(&rank, "has turned snapshots off", "try again when it has turned them on")
            }
            Some((rank, HookFailure::Failed(what))) => blame(&rank, what, ""),
            None if summary.missing.is_empty() => return Ok((summary, replies.traffic)),
            None => blame(&summary.missing, &format!("did not {deed} within {}", period(limit)), help),
        };
    Err(error.into())
}
