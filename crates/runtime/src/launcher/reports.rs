//! What the launcher does with the reports that may come at any step of a job.

use std::time::Instant;

use bytes::Bytes;
use plan::RankSet;
use wire::{Audience, DaemonId, Ending, Identity, Loss, Order, Report, StartRequest};

use super::attempt::Attempt;
use super::join::Word;
use super::roster::Presence;
use crate::control::JobState;
use crate::dynamic::Ruling;
use crate::failure::{self, period, place};
use crate::link::Arrival;

impl Attempt<'_> {
    /// Returns a report that is for the present step, with its sender and payload.
    pub(super) fn arrive(&mut self, arrival: Arrival) -> Option<(DaemonId, Report, Bytes)> {
        let why = match arrival {
            Arrival::Frame(frame) => match wire::decode(&frame.message.body) {
                Ok(report) => {
                    return self
                        .note(frame.sender, report, frame.message.payload.clone())
                        .map(|report| (frame.sender, report, frame.message.payload));
                }
                Err(error) => error.to_string(),
            },
            Arrival::Closed(why) => why,
        };
        match self.root.last_words() {
            Some(problem) => {
                self.note(DaemonId::ROOT, Report::Unreachable(DaemonId::ROOT, problem), Bytes::new())
            }
            None => self.note(DaemonId::ROOT, Report::Lost(DaemonId::ROOT, Loss::Link(why)), Bytes::new()),
        };
        None
    }

    fn note(&mut self, from: DaemonId, report: Report, payload: Bytes) -> Option<Report> {
        let console = &mut self.launcher.console;
        match report {
            Report::Output(stream) => {
                self.launcher.headway.has_output = true;
                console.push(&self.spec, from, stream, payload)
            }
            Report::Closed(streams) => {
                streams.into_iter().for_each(|it| console.push(&self.spec, from, it, Bytes::new()))
            }
            Report::Finished(ranks) => {
                console.explain(|| format!("{} exited with status 0", failure::ranks(&ranks)));
                ranks.iter().for_each(|rank| self.roster.ended(rank, &Ending::Status(0)));
            }
            Report::InputTaken(taken) => self.launcher.input.taken(from, taken),
            Report::Step(step) => console.explain(|| step),
            Report::Unreachable(daemon, problem) if self.roster.presence(daemon) == Presence::Expected => {
                self.refuse(daemon, problem);
                self.roster.lose(daemon);
            }
            Report::Summon(StartRequest { daemon, parent }) if from == DaemonId::ROOT => {
                let identity = Identity { daemon, ..self.identity.clone() };
                if !self
                    .launcher
                    .followers
                    .as_ref()
                    .is_some_and(|followers| followers.summon(identity, parent, &self.spec))
                {
                    self.heed(Word::Gone(daemon));
                }
            }
            Report::Lost(daemon, loss) => self.lose(daemon, loss),
            Report::Silent(daemon, silence) => {
                let (host, limit) = (self.spec.host_name(daemon), period(self.spec.settings.host_timeout));
                console.say(format!(
                    "{host} has been silent for {}; it counts as lost after {limit}",
                    period(silence)
                ));
            }
            Report::Heard(daemon) => console.say(format!("{} is heard again", self.spec.host_name(daemon))),
            Report::Failed(problem) => self.verdict.problem(from, problem),
            Report::Signalled(signal) if signal != libc::SIGTERM => self.relayed(signal),
            Report::Signalled(_) => self.terminated(
                libc::SIGTERM,
                format!("a SIGTERM to the daemon on {}", self.spec.host_name(from)),
            ),
            Report::Unkillable(pids) => {
                let pids: Vec<_> = pids.iter().take(16).map(u32::to_string).collect();
                console.say(format!(
                    "cannot kill processes on {}: pid {}",
                    self.spec.host_name(from),
                    pids.join(", ")
                ));
            }
            Report::Started(pids) => {
                console.explain(|| format!("{} started", place(&self.spec, &[from].into())));
                pids.into_iter().for_each(|(rank, pid)| self.roster.started(rank, pid));
            }
            Report::Exited(exit) => {
                console.explain(|| format!("rank {} {}", exit.rank, super::verdict::describe(&exit.ending)));
                self.roster.ended(exit.rank, &exit.ending);
                if exit.unfinalized && exit.ending == Ending::Status(0) {
                    self.deserter
                        .get_or_insert((exit.rank, Instant::now() + self.launcher.plan.presentation.grace));
                }
                if self.verdict.tolerates(&exit) && self.state != JobState::Ending {
                    let host = self.spec.host_name(from);
                    self.launcher.console.say(format!(
                        "rank {} on {host} {}; the others go on",
                        exit.rank,
                        super::verdict::describe(&exit.ending)
                    ));
                    self.rule(Audience::ALL, &Ruling::Died(exit.rank));
                    self.announce(&exit);
                } else if exit.ending == Ending::Status(0) && exit.unfinalized {
                    self.announce(&exit);
                }
                self.verdict.exited(exit, payload);
            }
            // One that its daemon sent before it heard of the snapshot that is under way is served by that.
            Report::Wish(seen) if seen == self.rehearsals && self.spec.is_savable => {
                self.launcher.wishes.add(super::wishes::Sequel::Continue, None);
            }
            Report::Unrecorded(interval, why) => self.note_unrecorded(interval, &why),
            Report::Question => self.consider(from, &payload),
            Report::Left(rank) => {
                self.leavers.insert(rank);
                self.deserter.get_or_insert((rank, Instant::now() + self.launcher.plan.presentation.grace));
            }
            Report::Stalled(ranks, round, waited) => {
                let daemons = std::cell::LazyCell::new(|| self.spec.daemons_of(&ranks));
                if self.stalls.stalled(&ranks, round, waited, || daemons.len() as usize) {
                    console.explain(|| format!("{} waits in a fence", self.spec.host_name(from)));
                    let inquiry =
                        Order::Inquire(ranks.clone(), round, waited >= super::stalls::WORTH_A_WARNING);
                    self.order(daemons.iter().collect(), &inquiry);
                }
            }
            Report::Missing(ranks, round, missing) => self.miss(&ranks, round, &missing),
            Report::Stacks(stacks) => {
                if self.stacks.as_mut().is_some_and(|gathering| gathering.add(from, stacks)) {
                    self.hand_over_stacks();
                }
            }
            Report::Drained => {
                self.roster.set(from, Presence::Drained);
                return Some(report);
            }
            report => return Some(report),
        }
        None
    }

    fn miss(&mut self, ranks: &RankSet, round: u64, missing: &RankSet) {
        if let Some(rank) = missing.iter().find(|&rank| self.roster.has_ended(rank)) {
            if self.spec.settings.keep_going {
                return self.rule(Audience::ALL, &Ruling::Died(rank));
            }
            self.verdict.deserted(rank, false);
        } else if let Some((waited, missing)) = self.stalls.answered(ranks, round, missing) {
            self.launcher.console.say(format!(
                "ranks have waited {} in MPI's start-up or shutdown (a fence) for {} on {}\n  help: `rankrun stacks {}` shows what each is doing",
                period(waited),
                failure::ranks(&missing),
                failure::hosts(&self.spec, &self.spec.daemons_of(&missing).iter().collect()),
                self.spec.id,
            ));
        }
    }

    /// Takes a word from a rankrun that has joined the job.
    pub(super) fn heed(&mut self, word: Word) {
        let (daemon, problem) = match word {
            Word::Signalled(daemon, signal)
                if super::requests::saves_and_stops(signal, &self.launcher.plan) =>
            {
                let by = format!("{} on {}", sys::signal::name(signal), self.spec.host_name(daemon));
                return self.terminated(signal, by);
            }
            Word::Signalled(daemon, signal) => {
                if let Some(mut failure) = super::requests::stopped_by(signal)
                    .filter(|_| Some(signal) != self.launcher.plan.survival.signal)
                {
                    failure.message += &format!(" on {}", self.spec.host_name(daemon));
                    self.interrupt(failure, super::Haste::Asked);
                } else if self.spec.is_savable {
                    self.launcher.wishes.add(super::wishes::Sequel::Continue, None);
                }
                return;
            }
            Word::TimedOut(_) if self.launcher.plan.presentation.timeout.is_some() => {
                let failure = self.launcher.time_out();
                return self.save_and_stop(failure);
            }
            Word::TimedOut(daemon) => {
                return self
                    .terminated(libc::SIGTERM, format!("--timeout on {}", self.spec.host_name(daemon)));
            }
            Word::Failed(daemon, problem) => (daemon, problem),
            Word::Gone(daemon) => {
                (daemon, crate::start::cannot_start("the rankrun that had joined there is gone", ""))
            }
        };
        self.note(daemon, Report::Unreachable(daemon, problem), Bytes::new());
    }
}
