//! `restart --dry-run`: takes a restart as far as it goes without changing anything.

use std::time::Duration;

use journal::{Action, Conflict, Difference};
use wire::Epoch;

use super::archive::{Archive, Origin, passing_over};
use super::attempt::Attempt;
use super::console::changed_streams;
use super::{Launcher, catch_signals, machines};
use crate::failure::Failure;
use crate::job::{Plan, Presentation};
use crate::wait;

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
    pub refusal: Option<Failure>,
}

pub(super) fn run(
    mut plan: Plan,
    archive: Archive,
    mut origin: Origin,
    is_pinned: bool,
    is_forced: bool,
) -> Result<Preview, Failure> {
    plan.spec.is_restored = !plan.spec.saves_itself;
    // So that the launcher opens neither files for output nor a mailbox.
    plan.presentation = Presentation::default();
    let work = async {
        let spec = plan.spec.clone();
        let mut launcher = Launcher::new(catch_signals(&plan)?, plan, None)?;
        (launcher.archive, launcher.is_forced) = (Some(archive.clone()), is_forced);
        let mut try_each = async || loop {
            let mut attempt = Attempt::begin(&mut launcher, spec.clone(), Epoch::default())?;
            let outcome = attempt.preview(&archive, &origin).await;
            attempt.dismiss().await?;
            match outcome {
                Ok(preview) => return Ok(preview),
                Err(damage) if is_pinned => return Err(Failure::launcher(damage)),
                Err(damage) => {
                    let seq = origin.snapshot.seq;
                    let earlier = archive.newest(Some(seq), |warning| launcher.console.say(warning))?;
                    origin = earlier.ok_or_else(|| Failure::launcher(&damage))?;
                    launcher.console.say(passing_over(seq, &damage));
                }
            }
        };
        let outcome = try_each().await;
        launcher.close(Ok(())).await.and(outcome)
    };
    wait::block_on(work).map_err(Failure::cannot("start"))?
}

impl Attempt<'_> {
    /// An error says what is wrong with the snapshot. Any other failure is the verdict's.
    async fn preview(&mut self, archive: &Archive, origin: &Origin) -> Result<Preview, String> {
        let hosts = machines::list(&machines::present(&self.spec));
        let preview = Preview { snapshot: origin.snapshot.seq, hosts, ..Preview::default() };
        self.await_hosts(STRAGGLER_TIMEOUT).await;
        if self.verdict.is_alarmed() {
            return Ok(preview);
        }
        // A real restart verifies the data as it loads it.
        let snapshot = origin.snapshot.clone();
        let verified = self.offload(move || Ok(snapshot.verify(snapshot::Verify::Data))).await;
        verified.unwrap_or(Ok(())).map_err(|damage| damage.to_string())?;
        if self.spec.saves_itself {
            return Ok(preview);
        }
        let rollback = match self.verify(origin, true).await {
            Ok((_, rollback)) => rollback,
            Err(halt) => return self.give_up_restoring(halt, Some(origin)).map(|()| preview),
        };
        let (job, leave) =
            ((&self.spec, &origin.record.plan.presentation), &self.launcher.plan.survival.no_rollback);
        let output = origin.record.streams.as_ref().map(|it| changed_streams(archive.path(), job, it, leave));
        let output = output.into_iter().flatten().map(|path| Difference { path, action: Action::Revert });
        let mut files =
            Vec::from_iter(rollback.differences.iter().cloned().chain(rollback.cuts(leave)).chain(output));
        files.sort();
        files.dedup();
        let (refusal, unlisted) = (rollback.refusal(archive.path()), rollback.unlisted);
        Ok(Preview {
            files,
            unlisted,
            conflicts: rollback.conflicts.into_iter().collect(),
            refusal,
            ..preview
        })
    }
}
