//! Ending an attempt: find the cause of a failure, ask the ranks to end, kill them, then wait for the last output.

use std::time::Duration;

use proto::control::JobState;
use proto::request::{Census, MeasureUsage, Terminate};
use proto::{Event, Exit, Order};
use tracing::info;
use wire::Audience;

use crate::attempt::{Attempt, USAGE_TIMEOUT};
use crate::barrier::Barrier;
use crate::control::{AfterCheckpoint, Shutdown};
use crate::interface::{Output, StreamOrder};

/// How long a reader of the output that has fallen behind can keep a launcher that was told to stop.
pub const READER_TIMEOUT: Duration = Duration::from_millis(500);
/// How long the search for a failure's cause may hold up the end of the job.
const ROOT_CAUSE_TIMEOUT: Duration = Duration::from_secs(2);
/// Ranks that take longer than this to end are worth a word to a user who has pressed Ctrl-C.
const SLOW_ENDING: Duration = Duration::from_secs(1);

/// `after` says what follows, if a snapshot has taken the job's place.
pub(super) async fn shut_down(attempt: &mut Attempt<'_>, after: Option<&AfterCheckpoint>) {
    attempt.monitor_mut().set_state(JobState::Ending);
    let has_failed = attempt.has_failed() && !attempt.monitor().cause().is_interrupted();
    if has_failed && after.is_none() {
        find_root_cause(attempt).await;
    }
    attempt.monitor_mut().cause_mut().close();
    if attempt.plan().presentation.has_summary {
        measure_usage(attempt).await;
    }

    let spec = attempt.spec();
    let order = if let Some(after) = after {
        // Of a program that saves itself and moves, the last output is still to come.
        Order::KillSaved { drops_output: spec.takes_images() || *after == AfterCheckpoint::Stop }
    } else if attempt.monitor().processes().have_all_ended() {
        Order::Finish
    } else {
        // What ranks would save in a grace period, a restart would undo.
        if !(has_failed && spec.attempt.restarts < attempt.plan().policy.max_restarts) {
            terminate(attempt).await;
        }
        Order::Kill
    };
    attempt.port().order(Audience::ALL, order);
    drain(attempt).await;
}

async fn find_root_cause(attempt: &mut Attempt<'_>) {
    let deadline = Some(attempt.now() + ROOT_CAUSE_TIMEOUT);
    let mut census = Barrier::daemons(attempt, Census);
    census.wait(attempt, deadline, |attempt, _| attempt.control().shutdown().is_some()).await;
    census.replies().iter().for_each(|&(daemon, ())| attempt.monitor_mut().cause_mut().clear(daemon));
    // A program may close its connections long before it exits, as Python does.
    let is_settled = |attempt: &Attempt<'_>| {
        let monitor = attempt.monitor();
        !monitor.cause().is_doubtful()
            || monitor.processes().have_all_ended()
            || attempt.control().shutdown().is_some()
    };
    attempt.wait_until(deadline, is_settled).await;
    if let Some(exit) = attempt.monitor().cause().blamed() {
        let (spec, Exit { rank, ending, .. }) = (attempt.spec(), exit.clone());
        let host = spec.host_name(spec.daemon_of(rank));
        attempt.port().emit(Event::RankFailed { rank, host, ending, goes_on: false });
        attempt.monitor().announce(exit);
    }
}

async fn measure_usage(attempt: &mut Attempt<'_>) {
    let mut barrier = Barrier::daemons(attempt, MeasureUsage);
    barrier.wait(attempt, Some(attempt.now() + USAGE_TIMEOUT), |attempt, _| attempt.is_forced()).await;
    attempt.port().emit(Event::Used(barrier.replies().iter().flat_map(|(_, usage)| usage.clone()).collect()));
}

/// Asks the ranks to end, and gives the ranks their grace period.
async fn terminate(attempt: &mut Attempt<'_>) {
    if attempt.is_forced() {
        return;
    }
    let signal = attempt.control().ending_signal();
    info!("sending {}", sys::signal::name(signal));
    let (began, grace) = (attempt.now(), attempt.plan().limits.grace);
    let mut barrier = Barrier::daemons(attempt, Terminate { signal });
    barrier.wait(attempt, Some(began + grace.min(SLOW_ENDING)), |attempt, _| attempt.is_forced()).await;
    if !barrier.is_complete()
        && grace > SLOW_ENDING
        && attempt.control().shutdown() == Some(Shutdown::Graceful)
    {
        attempt.port().emit(Event::GracePeriod(grace));
    }
    barrier.wait(attempt, Some(began + grace), |attempt, _| attempt.is_forced()).await;
}

/// Waits for each host to clear up and send its last output. Only a shutdown cuts that short.
async fn drain(attempt: &mut Attempt<'_>) {
    let is_drained = |attempt: &Attempt<'_>| !attempt.monitor().processes().is_any_at_work();
    attempt.wait_until(None, |attempt| is_drained(attempt) || attempt.control().shutdown().is_some()).await;
    let began = attempt.now();
    while attempt.now() < began + attempt.shutdown_timeout() {
        attempt.wait_until(Some(attempt.now() + READER_TIMEOUT), is_drained).await;
        if is_drained(attempt) {
            return;
        }
        attempt.port().send(Output::Streams(StreamOrder::DropLaggingOutput));
    }
    let processes = attempt.monitor().processes();
    let hosts = attempt.spec().host_names(processes.topmost(&processes.at_work()));
    attempt.port().emit(Event::ShutdownUnconfirmed { hosts });
}
