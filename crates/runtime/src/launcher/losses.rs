//! What the launcher does about a lost rank or host: tells the others, who under `--keep-going` go on.

use hub::protocol::{Ending, Fate};
use plan::RankSet;
use wire::{Audience, DaemonId, Exit, Loss};

use super::attempt::Attempt;
use super::verdict::describe;
use crate::control::JobState;
use crate::dynamic::Ruling;
use crate::failure::{self, period, problem};

impl Attempt<'_> {
    /// The rank's own daemon passes the news on, behind the rank's last messages.
    pub(super) fn announce(&self, exit: &Exit) {
        let daemon = self.spec.daemon_of(exit.rank);
        let (ranks, host) = (RankSet::from_iter([exit.rank]), self.spec.host_name(daemon));
        self.rule(
            daemon.into(),
            &Ruling::Lost(Ending { ranks, host, fate: Fate::Failed, how: describe(&exit.ending) }),
        );
    }

    pub(super) fn lose(&mut self, daemon: DaemonId, loss: Loss) {
        if self.roster.is_needed(daemon) {
            let (why, help) = match loss {
                Loss::Link(why) => (why, ""),
                Loss::Silence(silence) => {
                    self.unfit.insert(daemon);
                    (
                        format!("it has been silent for {}", period(silence)),
                        "check the host and its network; --host-timeout sets how long silence is borne",
                    )
                }
            };
            let is_running = matches!(self.state, JobState::Running | JobState::Saving);
            // A job that can go back to a snapshot, or to its start, loses less by that.
            let goes_on = is_running
                && self.spec.settings.keep_going
                && daemon != DaemonId::ROOT
                && !(self.verdict.is_alarmed()
                    || self.spec.is_savable
                    || self.launcher.plan.survival.max_restarts > 0);
            for lost in self.roster.at_work_below(daemon).into_iter().filter(|_| is_running) {
                self.lose_ranks(lost, if lost == daemon { &why } else { "the way to it is gone" }, goes_on);
            }
            match goes_on {
                true => self.verdict.bear(daemon, problem("lost the daemon", why, help)),
                false => self.verdict.problem(daemon, problem("lost the daemon", why, help)),
            }
        }
        self.roster.lose(daemon);
    }

    fn lose_ranks(&mut self, daemon: DaemonId, why: &str, goes_on: bool) {
        let (ranks, host) = (self.spec.ranks_of(daemon), self.spec.host_name(daemon));
        let running: RankSet = ranks.iter().filter(|&rank| !self.roster.has_ended(rank)).collect();
        if running.is_empty() {
            return;
        } else if goes_on {
            self.launcher
                .console
                .say(format!("lost {host} with {}: {why}; any others go on", failure::ranks(&running)));
            self.launcher.input.taken(daemon, None);
            for rank in running.iter() {
                self.roster.ended(rank, &wire::Ending::Signal(libc::SIGKILL));
                self.rule(Audience::ALL, &Ruling::Died(rank));
            }
        }
        let how = format!("was lost with its host: {why}");
        self.rule(Audience::ALL, &Ruling::Lost(Ending { ranks: running, host, fate: Fate::HostLost, how }));
    }
}
