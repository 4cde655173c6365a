//! Has the hosts record the job's changes to files, interval by interval.

use proto::request::Record;

use crate::attempt::{Attempt, PhaseError};
use crate::barrier::ask_hosts;
use crate::hang_guard::HangGuard;
use crate::task::{Interval, MeasureJournal};

/// Has every host record in an interval that has just begun. The ranks are frozen, or have yet to start.
pub(super) async fn record(
    attempt: &mut Attempt<'_>,
    guard: &mut HangGuard,
    Interval { journal, number }: Interval,
) -> Result<(), PhaseError> {
    let exempt = attempt.plan().policy.no_rollback.iter().map(Into::into).collect();
    ask_hosts(attempt, Record { journal, interval: number, exempt }).await?;
    guard.interval_began(attempt.perform(MeasureJournal).await?);
    Ok(())
}
