//! One tree of daemons, and all that goes on around it whichever step the job is at.
//!
//! The steps are plain sequences, in `startup` and `ending`. Whenever they wait, they do so in
//! [`Attempt::step`], which keeps output, input, signals and visitors served.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use plan::{Rank, RankSet};
use wire::{Audience, DaemonId, Ending, Epoch, Message, Order, Report, Spec, Tag};

use super::desk::{Call, Stacks};
use super::root::Root;
use super::roster::{Presence, Roster};
use super::stalls::Stalls;
use super::verdict::Verdict;
use super::{Haste, Launcher, console};
use crate::control::{JobState, Reply, Request};
use crate::failure::{self, Failure, period, place, problem, status};
use crate::link::Arrival;
use crate::wait;

/// How long the launcher waits for an order to leave before it stops itself.
const SUSPEND_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Attempt<'a> {
    pub launcher: &'a mut Launcher,
    pub spec: Spec,
    pub root: Root,
    pub roster: Roster,
    pub verdict: Verdict,
    pub state: JobState,
    /// The first rank to exit 0 without finalizing, and when the others' grace runs out.
    pub deserter: Option<(Rank, Instant)>,
    stalls: Stalls,
    stacks: Option<Stacks>,
}

/// What [`Attempt::gather`] got, and from whom it got nothing.
pub(super) struct Answers<T> {
    pub given: BTreeMap<DaemonId, T>,
    pub due: BTreeSet<DaemonId>,
}

impl<'a> Attempt<'a> {
    pub fn begin(launcher: &'a mut Launcher, spec: Spec, epoch: Epoch) -> Result<Self, Failure> {
        let root = Root::start(&spec, epoch).map_err(Failure::cannot("start a daemon on this host"))?;
        launcher.console.begin(&spec);
        Ok(Self {
            roster: Roster::new(&spec),
            verdict: Verdict::default(),
            state: JobState::Starting,
            deserter: None,
            stalls: Stalls::default(),
            stacks: None,
            launcher,
            spec,
            root,
        })
    }

    pub async fn run(mut self) -> Result<(), Failure> {
        if self.start().await {
            self.supervise().await;
            self.end().await;
        }
        self.dismiss().await
    }

    pub fn order(&self, audience: Audience, order: &Order) {
        self.root.send(audience, Message::new(Tag::ORDER, order));
    }

    /// Waits until every daemon at work has sent a report that `pick` takes, or `deadline`, or `give_up` says so.
    pub async fn gather<T>(
        &mut self,
        deadline: Option<Instant>,
        give_up: impl Fn(&Self) -> bool,
        pick: impl FnMut(Report) -> Option<T>,
    ) -> Answers<T> {
        self.gather_from(self.roster.at_work(), deadline, give_up, pick).await
    }

    /// Like [`Self::gather`], for the daemons that are `due`.
    pub async fn gather_from<T>(
        &mut self,
        due: BTreeSet<DaemonId>,
        deadline: Option<Instant>,
        give_up: impl Fn(&Self) -> bool,
        mut pick: impl FnMut(Report) -> Option<T>,
    ) -> Answers<T> {
        let mut answers = Answers { given: BTreeMap::new(), due };
        let mut losses = self.roster.losses();
        while !answers.due.is_empty()
            && !give_up(self)
            && deadline.is_none_or(|deadline| Instant::now() < deadline)
        {
            if let Some((daemon, report)) = self.step(deadline).await
                && let Some(answer) = pick(report)
            {
                answers.due.remove(&daemon);
                answers.given.insert(daemon, answer);
            }
            if std::mem::replace(&mut losses, self.roster.losses()) != losses {
                answers.due.retain(|&daemon| self.roster.is_at_work(daemon));
            }
        }
        answers
    }

    /// Waits for one event or `deadline`, and deals with it. Returns a report that is for the present step.
    pub async fn step(&mut self, deadline: Option<Instant>) -> Option<(DaemonId, Report)> {
        let launcher = &mut *self.launcher;
        tokio::select! {
            arrival = self.root.next() => return self.arrive(arrival),
            event = launcher.console.next() => self.show(event),
            piece = launcher.input.next(), if self.state == JobState::Running => self.feed(piece),
            signal = launcher.signals.next() => self.signalled(signal).await,
            call = launcher.desk.next() => self.answer(call),
            () = wait::until(launcher.timeout) => {
                let failure = launcher.time_out();
                self.interrupt(failure, Haste::Asked);
            }
            () = wait::until(self.stacks.as_ref().map(|stacks| stacks.deadline)) => self.hand_over_stacks(),
            () = wait::until(deadline) => {}
        }
        None
    }

    fn arrive(&mut self, arrival: Arrival) -> Option<(DaemonId, Report)> {
        let why = match arrival {
            Arrival::Frame(frame) => match wire::decode(&frame.message.body) {
                Ok(report) => {
                    return self
                        .note(frame.sender, report, frame.message.payload)
                        .map(|report| (frame.sender, report));
                }
                Err(error) => error.to_string(),
            },
            Arrival::Closed(why) => why,
        };
        match self.root.last_words() {
            Some(problem) => {
                self.note(DaemonId::ROOT, Report::Unreachable(DaemonId::ROOT, problem), Bytes::new())
            }
            None => self.note(DaemonId::ROOT, Report::Lost(DaemonId::ROOT, why), Bytes::new()),
        };
        None
    }

    fn note(&mut self, from: DaemonId, report: Report, payload: Bytes) -> Option<Report> {
        let console = &mut self.launcher.console;
        match report {
            Report::Output(stream) => console.push(from, stream, payload),
            Report::InputTaken(taken) => self.launcher.input.taken(from, taken),
            Report::Step(step) => console.explain(|| step),
            Report::Unreachable(daemon, problem) if self.roster.presence(daemon) == Presence::Expected => {
                self.verdict.problem(daemon, problem);
                self.roster.lose(daemon);
            }
            Report::Lost(daemon, why) => {
                if self.roster.is_needed(daemon) {
                    let help =
                        "check the host and its network; --host-timeout sets how long a silence is borne";
                    let help = if why.contains("silent") { help } else { "" };
                    self.verdict.problem(daemon, problem("lost the daemon", why, help));
                }
                self.roster.lose(daemon);
            }
            Report::Silent(daemon, silence) => {
                let (host, limit) = (self.spec.host_name(daemon), period(self.spec.settings.host_timeout));
                console.say(format!(
                    "{host} has been silent for {}; it counts as lost after {limit}",
                    period(silence)
                ));
            }
            Report::Heard(daemon) => console.say(format!("{} is heard again", self.spec.host_name(daemon))),
            Report::Failed(problem) => self.verdict.problem(from, problem),
            Report::Terminated => {
                let message = format!("stopped by a SIGTERM to the daemon on {}", self.spec.host_name(from));
                self.interrupt(Failure::new(status::of_signal(libc::SIGTERM), message), Haste::Asked);
            }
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
                console.explain(|| format!("rank {} ended: {:?}", exit.rank, exit.ending));
                self.roster.ended(exit.rank, &exit.ending);
                if exit.unfinalized && exit.ending == Ending::Status(0) {
                    self.deserter
                        .get_or_insert((exit.rank, Instant::now() + self.launcher.presentation.grace));
                }
                self.verdict.exited(exit, payload);
            }
            Report::Stalled(ranks, round, waited) => {
                let hosts = std::cell::LazyCell::new(|| self.spec.placement.hosts_of(&ranks));
                if self.stalls.stalled(&ranks, round, waited, || hosts.len()) {
                    let audience = hosts.iter().map(|&host| self.spec.daemon_on(host)).collect();
                    self.order(audience, &Order::Inquire(ranks.clone(), round));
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
            self.verdict.deserted(rank, false);
        } else if let Some((waited, missing)) = self.stalls.answered(ranks, round, missing) {
            let hosts =
                self.spec.placement.hosts_of(&missing).into_iter().map(|host| self.spec.daemon_on(host));
            self.launcher.console.say(format!(
                "ranks have waited {} in a fence for {} on {}\n  help: `rankrun stacks {}` shows what each is doing",
                period(waited),
                failure::ranks(&missing),
                failure::hosts(&self.spec, &hosts.collect()),
                self.spec.id,
            ));
        }
    }

    fn show(&mut self, event: console::Event) {
        match event {
            console::Event::Written => {}
            console::Event::Credit(daemon, credit) => self.order(daemon.into(), &Order::Credit(credit)),
            console::Event::Awaited(stream) => {
                self.order(self.spec.daemon_of(stream.0).into(), &Order::Continue(stream))
            }
            console::Event::Broken(failure) => self.interrupt(failure, Haste::Asked),
        }
    }

    fn feed(&mut self, piece: Bytes) {
        let readers = self.launcher.input.readers().collect();
        self.root.send(readers, Message::new(Tag::ORDER, &Order::Input).carrying(piece).bulk());
    }

    pub fn interrupt(&mut self, failure: Failure, haste: Haste) {
        self.verdict.interrupt(failure);
        self.launcher.haste = self.launcher.haste.max(haste);
    }

    async fn signalled(&mut self, signal: i32) {
        if let Some(failure) = stopped_by(signal) {
            // Only a person asks twice. Schedulers and closing terminals send their signal to every process in reach.
            let again = self.launcher.haste > Haste::None && signal == libc::SIGINT;
            return self.interrupt(
                failure,
                if again || signal == libc::SIGQUIT { Haste::Insisted } else { Haste::Asked },
            );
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
        if signal == libc::SIGTSTP {
            let _ = tokio::time::timeout(SUSPEND_PATIENCE, self.root.flush()).await;
            let _ = sys::signal::send(rustix::process::getpid(), libc::SIGSTOP);
        }
    }

    fn answer(&mut self, call: Call) {
        match call.request {
            Request::State => call.reply(Reply::State(self.state)),
            Request::Ranks => call.reply(Reply::Ranks(self.roster.statuses(&self.spec))),
            Request::Kill(signal @ (libc::SIGTERM | libc::SIGINT | libc::SIGKILL)) => {
                let failure = Failure::new(status::of_signal(signal), "stopped by `rankrun kill`");
                self.interrupt(failure, if signal == libc::SIGKILL { Haste::Insisted } else { Haste::Asked });
                self.launcher.desk.hold(call);
            }
            _ if self.state == JobState::Starting => {
                call.reply(Reply::Refused("its ranks have not started yet".into()))
            }
            Request::Kill(signal) => {
                self.order(Audience::ALL, &Order::Signal(signal));
                call.reply(Reply::Done);
            }
            Request::Stacks => {
                if self.stacks.is_none() {
                    self.order(Audience::ALL, &Order::Stacks);
                }
                self.stacks.get_or_insert_with(|| Stacks::new(self.roster.at_work())).callers.push(call);
            }
        }
    }

    fn hand_over_stacks(&mut self) {
        if let Some(stacks) = self.stacks.take() {
            stacks.hand_over(&self.spec, &self.roster.running());
        }
    }
}

/// The failure that `signal` means, if it is one that stops the job.
pub(super) fn stopped_by(signal: i32) -> Option<Failure> {
    matches!(signal, libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGQUIT)
        .then(|| Failure::new(status::of_signal(signal), format!("stopped by {}", sys::signal::name(signal))))
}
