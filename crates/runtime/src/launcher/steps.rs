//! Takes the hosts through one step of saving or restoring.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use wire::{Audience, DaemonId, Message, Order, Report, Tag};

use super::attempt::Attempt;
use crate::checkpoint::{Answer, Reply, Setback, Step, Traffic};
use crate::failure::{Failure, problem};

/// Why a sequence of steps was broken off.
pub(super) enum Halt {
    /// The job has failed or was stopped; the verdict says why.
    Alarmed,
    /// Never empty.
    Setbacks(Vec<(DaemonId, Setback)>),
    /// A program is not ready, and may be in a moment.
    Busy(Failure),
    Launcher(Failure),
}

impl<E: Into<Failure>> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::Launcher(error.into())
    }
}

/// Every host's answer, and the sum of their traffic when they gave them.
pub(super) struct Round {
    pub answers: BTreeMap<DaemonId, Answer>,
    pub traffic: Traffic,
}

impl Attempt<'_> {
    /// The daemons that have ranks.
    pub(super) fn hosts(&self) -> BTreeSet<DaemonId> {
        (0..self.spec.daemons()).map(DaemonId).filter(|&daemon| self.spec.host_of(daemon).is_some()).collect()
    }

    /// All steps go in the bulk lane: in order, and behind any stdin.
    pub(super) fn give(&self, audience: Audience, step: &Step) {
        self.root
            .send(audience, Message::new(Tag::ORDER, &Order::Checkpoint).carrying(wire::encode(step)).bulk());
    }

    pub(super) fn give_all(&self, step: &Step) {
        self.give(
            Audience::AllBut(self.spec.home.is_none().then_some(DaemonId::ROOT).into_iter().collect()),
            step,
        );
    }

    pub(super) async fn take_all(&mut self, step: &Step) -> Result<Round, Halt> {
        self.give_all(step);
        self.answers(self.hosts(), None).await
    }

    /// Gives each of some hosts a step of its own.
    pub(super) async fn take_each(
        &mut self,
        steps: impl IntoIterator<Item = (DaemonId, Step)>,
    ) -> Result<Round, Halt> {
        let due =
            steps.into_iter().map(|(daemon, step)| (self.give(daemon.into(), &step), daemon).1).collect();
        self.answers(due, None).await
    }

    /// At the `deadline` for a cue, or once a rank is hindered, the hosts are told to wait no longer for theirs.
    pub(super) async fn answers(
        &mut self,
        mut due: BTreeSet<DaemonId>,
        mut deadline: Option<Instant>,
    ) -> Result<Round, Halt> {
        let (mut round, mut setbacks) =
            (Round { answers: BTreeMap::new(), traffic: Traffic::default() }, Vec::new());
        let what = if self.released.is_some() { "saving" } else { "restoring" };
        let (mut bar, mut bytes, mut done) =
            (self.launcher.console.progress(what, 0, true), BTreeMap::new(), 0);
        // Hosts that restore wait for each other, and one that has given up would keep the rest waiting.
        while !due.is_empty() && (setbacks.is_empty() || !self.is_restoring) {
            if self.verdict.is_alarmed() {
                return Err(Halt::Alarmed);
            }
            if deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                self.give_all(&Step::Hurry);
            }
            let Some((daemon, Report::Checkpoint, payload)) = self.step(deadline).await else { continue };
            let unreadable = |error| {
                (Err(Setback::Failed(problem("cannot read an answer", error, ""))), Traffic::default())
            };
            let (answer, traffic): Reply = wire::decode(&payload).unwrap_or_else(unreadable);
            match answer {
                Ok(Answer::Progress(its_done, its_total)) => {
                    let (was_done, was_total) =
                        bytes.insert(daemon, (its_done, its_total)).unwrap_or_default();
                    (done, bar.total) = (done + its_done - was_done, bar.total + its_total - was_total);
                    bar.show(done);
                    self.launcher.wishes.show_progress(done, bar.total);
                    continue;
                }
                Ok(answer) => {
                    if matches!(&answer, Answer::Heeded(tally) if tally.hindrance.is_some()) {
                        deadline = deadline.map(|_| Instant::now());
                    }
                    round.answers.insert(daemon, answer);
                }
                Err(setback) => setbacks.push((daemon, setback)),
            }
            round.traffic = round.traffic + traffic;
            due.remove(&daemon);
        }
        if setbacks.is_empty() { Ok(round) } else { Err(Halt::Setbacks(setbacks)) }
    }

    /// Does something that may wait for a disk, and keeps the job served meanwhile.
    pub(super) async fn offload<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Halt> {
        let mut task = tokio::task::spawn_blocking(work);
        while self.launcher.haste < super::Haste::Insisted {
            tokio::select! {
                outcome = &mut task => return Ok(outcome.map_err(Failure::launcher)??),
                _ = self.step(None) => {}
            }
        }
        Err(Halt::Alarmed)
    }
}
