//! Takes the ranks' output back with the job, where that output is in files.

use super::archive::Record;
use super::attempt::Attempt;
use super::console::{Rollback, Streams};
use super::steps::Halt;

impl Attempt<'_> {
    /// Takes the output back to `record`, or to the job's start, and writes what the snapshot holds of it. Call it just
    /// before the ranks run.
    pub(super) async fn take_output_back(&mut self, record: Option<&Record>) -> Result<(), Halt> {
        let leave = &self.launcher.plan.survival.no_rollback;
        let start = Streams::default();
        let streams = record.map_or(Some(&start), |record| record.streams.as_ref());
        if let Some(mut rollback) = self.launcher.console.rollback(&self.spec, streams, leave) {
            // Messages come between the two, so that none splits a line that the snapshot left unfinished.
            for work in [Rollback::cut, Rollback::refill] {
                self.await_files().await?;
                self.launcher.console.hold_back();
                let outcome = self.offload(move || Ok((work(&mut rollback), rollback).1)).await;
                self.launcher.console.carry_on();
                rollback = outcome?;
                rollback.take_messages().into_iter().for_each(|message| self.launcher.console.say(message));
            }
            self.launcher.console.go_on(&self.spec, streams, rollback);
        }
        record.into_iter().for_each(|record| self.launcher.console.replay(&self.spec, &record.output));
        Ok(())
    }

    async fn await_files(&mut self) -> Result<(), Halt> {
        while !self.verdict.is_alarmed() {
            if !self.launcher.console.is_busy_with_files() {
                return Ok(());
            }
            self.step(None).await;
        }
        Err(Halt::Alarmed)
    }
}
