//! Brings the programs that take part in a snapshot to their safe point and through their hooks, and lets them go.

use std::time::{Duration, Instant};

use hub::Tally;
use hub::protocol::{Cue, Hindrance, Sequel};
use plan::RankSet;
use wire::DaemonId;

use super::attempt::Attempt;
use super::steps::Halt;
use crate::checkpoint::{Answer, Step, Traffic};
use crate::failure::{self, Failure, period};

/// Unless the user says, how long ranks may take to reach a safe point, and then to run their hooks.
const PATIENCE: Duration = Duration::from_secs(60);
/// The same for hooks that write the whole state of a program.
const SAVING_PATIENCE: Duration = Duration::from_secs(600);

impl Attempt<'_> {
    pub(super) fn patience_with_ranks(&self) -> Duration {
        self.launcher.plan.survival.patience.unwrap_or(PATIENCE)
    }

    /// Tells the programs that a snapshot has begun, and hears how far they are.
    pub(super) async fn count_safe_points(&mut self) -> Result<(Tally, Traffic), Halt> {
        self.rehearsals += 1;
        if self.spec.home.is_none() {
            // It has no ranks, but its tools' wishes say which snapshot they came after.
            self.give(DaemonId::ROOT.into(), &Step::Cue(Cue::Count));
        }
        let help = "see whether it is stopped, or raise --checkpoint-timeout";
        self.cue(Cue::Count, self.patience_with_ranks(), "answer", help).await
    }

    /// Returns once every hook has run, with what the ranks said of that and the traffic so far.
    pub(super) async fn rehearse(&mut self) -> Result<(Tally, Traffic), Halt> {
        if self.spec.saves_itself {
            // A keeper answers once it has cleared the last snapshot's files from where the ranks are to write.
            self.take_all(&Step::Count).await?;
        }
        let (limit, counted) = (self.patience_with_ranks(), self.count_safe_points().await?);
        if !counted.0.has_cast {
            return Ok(counted);
        }
        let target = counted.0.safe_points + 1;
        self.launcher.console.explain(|| format!("the ranks make for safe point {target}"));
        let help = if self.spec.saves_itself {
            "with --checkpoint-mode app, the program must use rankrun's library: every rank gives on_save a function, and calls safe_point equally often, outside critical sections; if it does, raise --checkpoint-timeout"
        } else {
            "call safe_point equally often in every rank, and outside critical sections, or raise --checkpoint-timeout"
        };
        let deed = format!("reach safe point {target}");
        self.cue(Cue::Gather(target), limit, &deed, help).await?;
        if !self.spec.saves_itself {
            // Hooks may wait for each other, so none runs if a rank has added its own too late to be gathered.
            self.cue(Cue::Gather(target), limit, &deed, help).await?;
        }

        let limit = self.launcher.plan.survival.patience.unwrap_or(if self.spec.saves_itself {
            SAVING_PATIENCE
        } else {
            PATIENCE
        });
        let help = format!(
            "`rankrun stacks {}` shows where it is; --checkpoint-timeout allows more time",
            self.spec.id
        );
        self.cue(Cue::Prepare(None), limit, "return from the hooks", &help).await
    }

    /// Has each rank write down the messages that it has not read or sent. None may be in flight.
    pub(super) async fn stow_messages(&mut self) -> Result<(), Halt> {
        let limit = self.patience_with_ranks();
        self.cue(Cue::Stow, limit, "write down the unread messages", "raise --checkpoint-timeout")
            .await
            .map(drop)
    }

    /// Ends the snapshot for the programs, whether or not it was taken. Doing so twice does no harm.
    pub(super) fn dismiss_cast(&self) {
        self.give_all(&Step::Cue(Cue::Resume(Sequel::Continue)));
    }

    /// Tells the hooks that the job stops, and gives them the grace period.
    pub(super) async fn bid_farewell(&mut self) {
        if self.spec.saves_itself || self.take_all(&Step::Wake).await.is_ok() {
            let _ = self.cue(Cue::Resume(Sequel::Stop), self.launcher.plan.presentation.grace, "", "").await;
        }
    }

    /// `deed` is what ranks that miss the limit did not do.
    async fn cue(
        &mut self,
        cue: Cue,
        limit: Duration,
        deed: &str,
        help: &str,
    ) -> Result<(Tally, Traffic), Halt> {
        self.give_all(&Step::Cue(cue));
        let round = self.answers(self.hosts(), Instant::now().checked_add(limit)).await?;
        let tallies = round
            .answers
            .into_values()
            .filter_map(|it| if let Answer::Heeded(tally) = it { Some(tally) } else { None });
        let tally = tallies.fold(Tally::default(), Tally::merge);
        let blame = |ranks: &RankSet, what: &str, help: &str| {
            let who = format!(
                "cannot save the job: {} on {} ",
                failure::ranks(ranks),
                failure::hosts(&self.spec, &self.spec.daemons_of(ranks).iter().collect())
            );
            Failure::launcher(failure::explained(&who, what, help))
        };
        match tally.hindrance.as_ref().map(|(rank, hindrance)| (RankSet::from_iter([*rank]), hindrance)) {
            _ if self.roster.have_all_ended() => Err(Halt::Alarmed),
            Some((rank, Hindrance::Busy(what))) => {
                Err(Halt::Busy(blame(&rank, what, "try again later, or raise --checkpoint-timeout")))
            }
            Some((rank, Hindrance::Disabled)) => {
                Err(blame(&rank, "has turned snapshots off", "try again when it has turned them on").into())
            }
            Some((rank, Hindrance::Failed(what))) => Err(blame(&rank, what, "").into()),
            None if !tally.missing.is_empty() => {
                Err(blame(&tally.missing, &format!("did not {deed} within {}", period(limit)), help).into())
            }
            None => Ok((tally, round.traffic)),
        }
    }
}
