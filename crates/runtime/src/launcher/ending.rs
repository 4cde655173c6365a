//! Watching a job run, and ending it: find the cause, ask, kill, then wait for the last output.

use std::time::{Duration, Instant};

use plan::Rank;
use snapshot::Snapshot;
use wire::{Audience, Message, Order, Report, Tag};

use super::attempt::Attempt;
use super::wishes::Sequel;
use super::{Haste, READER_PATIENCE};
use crate::control::JobState;
use crate::failure::{self, Failure, period};

/// How long the search for a failure's cause may hold up the end of the job.
const INQUEST_LIMIT: Duration = Duration::from_secs(2);
/// Ranks that take longer than this to end are worth a word to a user who has pressed Ctrl-C.
const SLOW_ENDING: Duration = Duration::from_secs(1);

impl Attempt<'_> {
    /// Returns when every rank has ended, or the job has to be ended, or a snapshot has taken its place.
    pub(super) async fn supervise(&mut self) -> Option<(Snapshot, Sequel)> {
        while !self.verdict.is_alarmed() && !self.roster.have_all_ended() {
            if let Some((rank, _)) = self.deserter.filter(|&(_, deadline)| deadline <= Instant::now()) {
                self.miss_deserter(rank);
            } else if let Some(spawn) = self.questions.spawns.pop_front() {
                self.spawn_world(spawn).await;
            } else if let Some(wish) = self.launcher.wishes.begin() {
                if let retirement @ Some(_) = self.grant(wish).await {
                    return retirement;
                }
            } else {
                self.step(
                    self.deserter
                        .map(|(_, deadline)| deadline)
                        .into_iter()
                        .chain(self.launcher.wishes.due())
                        .min(),
                )
                .await;
            }
        }
        None
    }

    /// Ends the job if any rank may still be waiting for `rank`, which has left MPI without finalizing.
    fn miss_deserter(&mut self, rank: Rank) {
        let leavers = std::mem::take(&mut self.leavers);
        self.deserter = None;
        if self.spec.settings.keep_going || self.roster.running().iter().all(|other| leavers.contains(&other))
        {
            return;
        } else if self.roster.has_ended(rank) {
            return self.verdict.deserted(rank, true);
        }
        let host = self.spec.host_name(self.spec.daemon_of(rank));
        let message = format!(
            "the MPI program of rank {rank} on {host} ended without MPI_Finalize, and the script around it runs on"
        );
        self.verdict.interrupt(Failure::new(crate::status::DESERTED, message));
    }

    pub(super) async fn end(&mut self, is_retired: bool) {
        (self.state, self.failed_at) = (JobState::Ending, Some(self.age()));
        let has_failed = self.verdict.is_alarmed() && !self.verdict.is_interrupted();
        if has_failed && !is_retired {
            self.hold_inquest().await;
            self.verdict.cause().inspect(|exit| self.announce(exit));
        }
        self.verdict.close();
        // What ranks would save in a grace period, a restart would undo.
        let starts_again = has_failed && self.launcher.restarts < self.launcher.plan.survival.max_restarts;
        if self.roster.have_all_ended() {
            self.order(Audience::ALL, &Order::Finish);
        } else if is_retired {
            // Behind the order to retire, in its lane.
            self.root.send(Audience::ALL, Message::new(Tag::ORDER, &Order::Kill).bulk());
        } else {
            if !starts_again {
                self.terminate().await;
            }
            self.order(Audience::ALL, &Order::Kill);
        }
        self.drain().await;
    }

    async fn hold_inquest(&mut self) {
        let (deadline, in_haste) =
            (Instant::now() + INQUEST_LIMIT, |it: &Self| it.launcher.haste > Haste::None);
        self.order(Audience::ALL, &Order::Census);
        let counted = self
            .gather(Some(deadline), in_haste, |report| matches!(report, Report::Counted).then_some(()))
            .await;
        counted.given.into_keys().for_each(|daemon| self.verdict.clear(daemon));
        // A program may close its connections long before it exits, as Python does.
        while self.verdict.is_doubtful()
            && !self.roster.have_all_ended()
            && !in_haste(self)
            && Instant::now() < deadline
        {
            self.step(Some(deadline)).await;
        }
    }

    async fn terminate(&mut self) {
        let (grace, insisted) =
            (self.launcher.plan.presentation.grace, |it: &Self| it.launcher.haste == Haste::Insisted);
        if insisted(self) {
            return;
        }
        self.launcher.console.explain(|| "sending SIGTERM".to_owned());
        self.order(Audience::ALL, &Order::Terminate);
        let (began, vacant) = (Instant::now(), |report| matches!(report, Report::Vacant).then_some(()));
        let early = self.gather(Some(began + grace.min(SLOW_ENDING)), insisted, vacant).await;
        if !early.due.is_empty() && grace > SLOW_ENDING && !insisted(self) {
            if self.launcher.haste == Haste::Asked && self.launcher.console.has_watcher() {
                self.launcher
                    .console
                    .say(format!("the ranks have {} to end; Ctrl-C kills them at once", period(grace)));
            }
            self.gather_from(early.due, Some(began + grace), insisted, vacant).await;
        }
    }

    /// Waits for each host to clear up and send its last output. Only haste cuts that short.
    async fn drain(&mut self) {
        let drained = |report| matches!(report, Report::Drained).then_some(());
        let mut due = self.gather(None, |it| it.launcher.haste > Haste::None, drained).await.due;
        let began = Instant::now();
        while !due.is_empty() && began.elapsed() < self.patience() {
            due = self.gather(Some(Instant::now() + READER_PATIENCE), |_| false, drained).await.due;
            if !due.is_empty() && self.launcher.console.is_busy() {
                self.launcher.console.discard();
            }
        }
        if !due.is_empty() {
            let hosts = failure::hosts(&self.spec, &self.roster.topmost(&due).into_iter().collect());
            self.launcher
                .console
                .say(format!("not waiting for {hosts}, where the ranks will be ended without us"));
        }
    }

    /// How long hosts get to confirm the end of a job that is stopped.
    fn patience(&self) -> Duration {
        Duration::from_secs(if self.launcher.haste == Haste::Insisted { 1 } else { 3 })
    }

    /// Ends the daemons, and gives the verdict.
    pub(super) async fn dismiss(self) -> Result<(), Failure> {
        let patience = self.patience();
        self.root.dismiss(patience).await;
        self.launcher.console.explain(|| "the daemons have ended".to_owned());
        self.verdict.outcome(&self.spec)
    }
}
