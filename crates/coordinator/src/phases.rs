//! The phases of one attempt, in their order: start or restore, run and save, shut down.

mod fabric;
mod recording;
mod relay;
pub(crate) mod restore;
mod save;
mod shutdown;
mod spawn;
pub(crate) mod start;

use std::time::Duration;

use plan::Host;
use proto::Error;

pub use self::shutdown::READER_TIMEOUT;

use self::restore::Restore;
use crate::attempt::Attempt;
use crate::control::AfterCheckpoint;
use crate::hang_guard::HangGuard;
use crate::machines;
use crate::task::RestorePoint;

/// How an attempt ended.
pub(crate) enum End {
    Finished,
    /// The job was saved, to be stopped or moved.
    Saved(Box<RestorePoint>, AfterCheckpoint),
    /// The snapshot that it began from is damaged, or no longer fits the job's files.
    Damaged(Error),
    Failed(FailedAttempt),
}

pub(crate) struct FailedAttempt {
    pub error: Error,
    /// How long the job had run in all, if this attempt's ranks ran.
    pub age: Option<Duration>,
    /// The machines that are lost, or cannot take the job.
    pub unfit: Vec<Host>,
    pub has_lost_host: bool,
    /// Whether the ranks had long made no progress.
    pub is_hung: bool,
    /// Whether a file that the snapshot needs is missing, or not as it was.
    pub lacks_file: bool,
}

/// Starts the ranks, or restores them as `restore` says, and sees them to their end.
pub(crate) async fn run(mut attempt: Attempt<'_>, mut restore: Restore<'_>, guard: &mut HangGuard) -> End {
    let (mut saved, mut age) = (None, None);
    if start::start(&mut attempt, &mut restore, guard).await {
        saved = supervise(&mut attempt, guard).await;
        age = Some(attempt.monitor().age());
        guard.note_progress(attempt.is_hung() && attempt.has_progressed());
        shutdown::shut_down(&mut attempt, saved.as_ref().map(|(_, after)| after)).await;
    }
    let unfit = machines::distinct(&attempt.monitor().unfit_machines());
    let (has_lost_host, lacks_file) = (attempt.monitor().processes().losses() > 0, restore.lacks_file());
    let is_hung = attempt.is_hung();
    match (restore.into_damage(), saved, attempt.end().await) {
        (Some(damage), ..) => End::Damaged(damage),
        (_, Some((point, after)), _) => End::Saved(point, after),
        (.., Err(error)) => {
            End::Failed(FailedAttempt { error, age, unfit, has_lost_host, is_hung, lacks_file })
        }
        (.., Ok(())) => End::Finished,
    }
}

/// Returns when every rank has ended, or the job has to be ended, or a snapshot has taken its place.
async fn supervise(
    attempt: &mut Attempt<'_>,
    guard: &mut HangGuard,
) -> Option<(Box<RestorePoint>, AfterCheckpoint)> {
    while !attempt.is_over() {
        let (now, unfinalized) = (attempt.now(), attempt.monitor().unfinalized_deadline());
        if unfinalized.is_some_and(|deadline| deadline <= now) {
            attempt.monitor_mut().judge_unfinalized();
        } else if let Some(spawn) = attempt.take_spawn() {
            spawn::spawn_world(attempt, spawn).await;
        } else if let Some(checkpoint) = attempt.control_mut().queue_mut().begin(now) {
            if let saved @ Some(_) = save::checkpoint(attempt, guard, checkpoint).await {
                return saved;
            }
        } else {
            attempt.wait(unfinalized.into_iter().chain(attempt.control().queue().due()).min()).await;
        }
    }
    None
}
