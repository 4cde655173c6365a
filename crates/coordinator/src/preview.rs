//! `restart --dry-run`: takes a restart as far as it goes without changing anything.

use std::time::Duration;

use journal::{Action, Conflict, Difference};
use proto::{Error, Event};
use wire::Epoch;

use crate::attempt::{Attempt, PhaseError};
use crate::control::Control;
use crate::machines;
use crate::phases::restore::Restore;
use crate::phases::start::await_hosts;
use crate::recovery::{Entry, find_newest};
use crate::task::{FindChangedOutput, RestorePoint, VerifyData};

/// After a first host has failed, how long the others get to say whether they fail too.
const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(10);

/// What a restart would do.
#[derive(Debug, Default)]
pub struct Preview {
    /// The snapshot that it would go on from.
    pub snapshot: u64,
    /// The machines that it would run on.
    pub hosts: String,
    /// The files that it would take back, in the order of their paths.
    pub files: Vec<Difference>,
    /// How many more there are than a host can list.
    pub unlisted: usize,
    /// The files that stand in its way.
    pub conflicts: Vec<Conflict>,
    /// What it would then say.
    pub refusal: Option<Error>,
}

pub(crate) async fn run(control: &mut Control, entry: Entry) -> Result<Preview, Error> {
    let (port, mut spec) = (control.port().clone(), control.plan().spec.clone());
    spec.attempt.is_restored = spec.takes_images();
    let mut point = entry.point.ok_or_else(|| Error::launcher("there is no snapshot"))?;
    loop {
        let mut attempt = Attempt::begin(control, spec.clone(), Epoch::default()).await?;
        let mut restore = Restore::new(Some(&point), entry.is_forced, false);
        let preview = preview(&mut attempt, &restore, &point).await.unwrap_or_else(|failure| {
            restore.give_up(&mut attempt, failure);
            Preview::default()
        });
        attempt.end().await?;
        let Some(damage) = restore.into_damage() else { return Ok(preview) };
        let earlier = if entry.is_pinned { None } else { find_newest(&port, Some(point.seq)).await? };
        let Some(earlier) = earlier else { return Err(damage) };
        port.emit(Event::SnapshotPassedOver { seq: point.seq, damage });
        point = earlier;
    }
}

async fn preview(
    attempt: &mut Attempt<'_>,
    restore: &Restore<'_>,
    point: &RestorePoint,
) -> Result<Preview, PhaseError> {
    let (plan, spec) = (attempt.plan(), attempt.spec());
    let preview =
        Preview { snapshot: point.seq, hosts: machines::list(&spec.machines()), ..Preview::default() };
    await_hosts(attempt, STRAGGLER_TIMEOUT).await;
    if attempt.has_failed() {
        return Err(PhaseError::Ending);
    }
    // A real restart verifies the data as it loads it.
    attempt.perform(VerifyData { seq: point.seq }).await?;
    if spec.saves_itself() {
        return Ok(preview);
    }
    let (_, rollback) = restore.examine(attempt, point, true).await?;
    let (mut files, unlisted) = rollback.changes(&plan.policy);
    let output = attempt.perform(FindChangedOutput { seq: point.seq }).await?;
    files.extend(output.into_iter().map(|path| Difference { path, action: Action::Revert }));
    files.sort();
    files.dedup();
    Ok(Preview {
        files,
        unlisted,
        conflicts: rollback.conflicts(),
        refusal: rollback.refusal(&plan),
        ..preview
    })
}
