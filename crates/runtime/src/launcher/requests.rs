//! What the launcher does when it gets a signal, or a command calls.

use std::fmt::Display;
use std::time::{Duration, Instant};

use plan::{Host, HostList};
use wire::{Audience, Order};

use super::attempt::Attempt;
use super::desk::Call;
use super::stacks::Stacks;
use super::wishes::Sequel;
use super::{Haste, Launcher, machines};
use crate::control::{JobState, Reply, Request};
use crate::failure::{Failure, status};
use crate::job::Plan;

/// Slurm sends a signal to every node, and perhaps to the launcher. Copies within this time count as one.
const ECHO: Duration = Duration::from_secs(1);

/// The last signal that was obeyed.
#[derive(Clone, Copy)]
pub(super) struct LastSignal {
    number: i32,
    time: Instant,
    was_relayed: bool,
}

impl Attempt<'_> {
    pub(super) fn signalled(&mut self, signal: i32) {
        self.obey_once(signal, false);
    }

    /// Takes a signal that a node got as if the launcher had.
    pub(super) fn relayed(&mut self, signal: i32) {
        if matches!(signal, libc::SIGUSR1 | libc::SIGUSR2) {
            self.obey_once(signal, true);
        }
    }

    fn obey_once(&mut self, number: i32, was_relayed: bool) {
        let is_echo = |last: LastSignal| {
            last.number == number && (last.was_relayed || was_relayed) && last.time.elapsed() < ECHO
        };
        if !self.launcher.last_signal.is_some_and(is_echo) {
            self.launcher.last_signal = Some(LastSignal { number, time: Instant::now(), was_relayed });
            self.obey(number);
        }
    }

    fn obey(&mut self, signal: i32) {
        if saves_and_stops(signal, &self.launcher.plan) {
            return self.terminated(signal, sys::signal::name(signal));
        } else if Some(signal) == self.launcher.plan.survival.signal {
            self.launcher.wishes.add(Sequel::Continue, None);
            return;
        } else if let Some(failure) = stopped_by(signal) {
            // Only a person asks twice.
            let is_insistent =
                signal == libc::SIGQUIT || signal == libc::SIGINT && self.launcher.haste > Haste::None;
            return self.interrupt(failure, if is_insistent { Haste::Insisted } else { Haste::Asked });
        }
        match (
            signal,
            sys::terminal::size(std::io::stdout()).or_else(|| sys::terminal::size(std::io::stderr())),
        ) {
            _ if self.state == JobState::Starting => {}
            (libc::SIGWINCH, Some((rows, columns))) => {
                self.order(Audience::ALL, &Order::Resize(rows, columns))
            }
            _ => self.order(Audience::ALL, &Order::Signal(signal)),
        }
        self.is_suspending = signal == libc::SIGTSTP;
    }

    pub(super) fn terminated(&mut self, signal: i32, by: impl Display) {
        let failure = Failure::new(status::of_signal(signal), format!("stopped by {by}"));
        match self.state {
            JobState::Starting if self.has_origin => {
                self.interrupt(
                    Failure::new(
                        status::SAVED,
                        format!("{failure} before the job had resumed; its snapshot stands"),
                    ),
                    Haste::Asked,
                );
            }
            _ => self.save_and_stop(failure),
        }
    }

    /// Ends the job with `failure`, unless it can be saved and stopped.
    pub(super) fn save_and_stop(&mut self, failure: Failure) {
        if self.spec.is_savable && matches!(self.state, JobState::Running | JobState::Saving) {
            self.launcher.wishes.add(Sequel::Stop, None).otherwise.get_or_insert(failure);
        } else {
            self.interrupt(failure, Haste::Asked);
        }
    }

    pub(super) fn answer(&mut self, call: Call) {
        if let Some((failure, haste)) = killed_by(&call.request) {
            self.interrupt(failure, haste);
            return self.launcher.desk.hold(call);
        }
        let refusal = |why: &str| Reply::Refused(why.into());
        let reply = match &call.request {
            Request::State => {
                Reply::State(self.state, machines::distinct(&machines::present(&self.spec)).len() as u32)
            }
            Request::Ranks => Reply::Ranks(self.roster.statuses(&self.spec)),
            Request::Settings => Reply::Settings(Box::new(self.launcher.plan.spec.settings.clone())),
            Request::Checkpoint { .. } | Request::Migrate { .. } if !self.spec.is_savable => {
                refusal("checkpoints are not enabled for it\n  help: start the job with --checkpoint-dir DIR")
            }
            &Request::Checkpoint { stop } => {
                self.launcher.wishes.add(if stop { Sequel::Stop } else { Sequel::Continue }, Some(call));
                return;
            }
            _ if self.state == JobState::Starting => refusal("its ranks have not started yet"),
            Request::Migrate { off, onto } => match self.route(off, onto.as_ref()) {
                Ok(machines) => {
                    self.launcher.wishes.add(Sequel::Move(machines), Some(call));
                    return;
                }
                Err(why) => Reply::Refused(why),
            },
            &Request::Kill(signal) => {
                self.order(Audience::ALL, &Order::Signal(signal));
                Reply::Done
            }
            Request::Stacks => {
                if self.stacks.is_none() {
                    self.order(Audience::ALL, &Order::Stacks);
                }
                return self
                    .stacks
                    .get_or_insert_with(|| Stacks::new(self.roster.at_work()))
                    .callers
                    .push(call);
            }
        };
        call.tell(reply);
    }

    /// The machine of each host after a move, or why there can be none.
    fn route(&self, off: &HostList, onto: Option<&HostList>) -> Result<Vec<Host>, String> {
        let present = machines::present(&self.spec);
        let is_among = |machines: &[Host], machine: &Host| {
            machines.iter().any(|other| machines::is_same(other, machine))
        };
        let mut targets = onto.map_or(&self.launcher.spares[..], HostList::hosts).to_vec();
        targets.retain(|target| onto.is_some() || !is_among(&present, target));
        if let Some(stranger) = off.hosts().iter().find(|machine| !is_among(&present, machine)) {
            let names = machines::list(&present);
            Err(format!("it has no ranks on {}\n  it runs on {names:.400}", stranger.name))
        } else if let Some(both) = targets.iter().find(|target| is_among(off.hosts(), target)) {
            Err(format!("{} is named by both --off and --onto", both.name))
        } else if self.launcher.followers.is_some() {
            Err("its hosts have joined it by themselves\n  help: stop it with `rankrun checkpoint --term`, and join again with --resume".into())
        } else if self.launcher.wishes.is_moving {
            Err("it is being moved already\n  help: try again when that is done".into())
        } else if !self.is_movable {
            Err("it could not go on where it is if the move failed\n  help: `rankrun doctor` says why it cannot be restarted there".into())
        } else {
            machines::evacuate(&self.spec, off.hosts(), &mut targets)
                .ok_or("that would leave it no host\n  help: name another with --onto".into())
        }
    }

    pub(super) fn hand_over_stacks(&mut self) {
        if let Some(stacks) = self.stacks.take() {
            stacks.hand_over(&self.spec, &self.roster.running());
        }
    }
}

impl Launcher {
    /// Answers a call when, for the reason `why`, no ranks are at hand. Returns a failure if the call ends the job.
    pub(super) fn answer_without_ranks(&mut self, call: Call, state: JobState, why: &str) -> Option<Failure> {
        let killed = killed_by(&call.request);
        match call.request {
            _ if killed.is_some() => self.desk.hold(call),
            Request::State => call.tell(Reply::State(state, self.plan.spec.placement.hosts().len())),
            _ => call.tell(Reply::Refused(why.into())),
        }
        killed.map(|(failure, _)| failure)
    }
}

/// Whether `signal` stops the job through no wish of a person's, so that it is saved first if it can be.
pub(super) fn saves_and_stops(signal: i32, plan: &Plan) -> bool {
    signal == libc::SIGTERM || signal == libc::SIGHUP && plan.survival.signal != Some(signal)
}

/// The failure that `signal` means, if it is one that stops the job.
pub(super) fn stopped_by(signal: i32) -> Option<Failure> {
    matches!(signal, libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGQUIT)
        .then(|| Failure::new(status::of_signal(signal), format!("stopped by {}", sys::signal::name(signal))))
}

fn killed_by(request: &Request) -> Option<(Failure, Haste)> {
    let &Request::Kill(signal @ (libc::SIGTERM | libc::SIGINT | libc::SIGKILL)) = request else {
        return None;
    };
    let haste = if signal == libc::SIGKILL { Haste::Insisted } else { Haste::Asked };
    Some((Failure::new(status::of_signal(signal), "stopped by `rankrun kill`"), haste))
}
