//! Has the hosts record the job's changes to files, interval by interval.

use journal::Journal;

use super::attempt::Attempt;
use super::steps::Halt;
use crate::checkpoint::{JournalAddress, Recording, Step};
use crate::failure::{Failure, period};

impl Attempt<'_> {
    /// Begins the interval after `snapshot`, which is being taken.
    pub(super) async fn continue_journal(&mut self, snapshot: u64) -> Result<(), Halt> {
        let length = self.journal_length().await?;
        self.launcher.headway.freeze(length);
        self.begin_interval(move |journal| journal.begin(snapshot, journal.newest()?)).await
    }

    /// Has every host record in the interval that `begin` makes.
    pub(super) async fn begin_interval(
        &mut self,
        begin: impl FnOnce(&Journal) -> Result<u64, journal::Error> + Send + 'static,
    ) -> Result<(), Halt> {
        let Some(archive) = self.launcher.archive.clone() else { return Ok(()) };
        let exempt = self.launcher.plan.survival.no_rollback.clone();
        let recording = self.offload(move || {
            let interval = begin(&archive.journal()).map_err(Failure::launcher)?;
            Ok(Recording { journal: JournalAddress::of(archive.path()), interval, exempt })
        });
        let step = Step::Record(recording.await?);
        self.take_all(&step).await?;
        self.launcher.headway.idle_journal = self.journal_length().await?;
        Ok(())
    }

    async fn journal_length(&mut self) -> Result<u64, Halt> {
        let journal = self.launcher.archive.as_ref().map(|archive| archive.journal());
        self.offload(move || Ok(journal.map_or(0, |journal| journal.newest_length()))).await
    }

    /// The job has made a change that is not in the journal.
    pub(super) fn note_unrecorded(&mut self, interval: u64, why: &str) {
        self.launcher.unrecorded = self.launcher.unrecorded.max(Some(interval));
        let wait = self.launcher.wishes.replace_all();
        let when = if wait.is_zero() { "now".into() } else { format!("in {}", period(wait)) };
        self.launcher.console.say(format!(
            "cannot record a change to the job's files: {why}\n  \
             the job runs on, but cannot go back to before this moment, so a snapshot is taken {when}"
        ));
    }
}
