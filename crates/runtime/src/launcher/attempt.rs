//! One tree of daemons, and all that goes on around it whichever step the job is at.
//!
//! The steps are plain sequences, in `startup`, `restoring`, `saving` and `ending`. Whenever they wait, they do so in
//! [`Attempt::step`], which keeps output, input, signals and visitors served.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use plan::Rank;
use wire::{Audience, Bootstrap, DaemonId, Epoch, Identity, JobKey, Message, Order, Report, Spec, Tag};

use super::archive::Origin;
use super::career::{End, Mishap};
use super::questions::Questions;
use super::root::Root;
use super::roster::Roster;
use super::stacks::Stacks;
use super::stalls::Stalls;
use super::verdict::Verdict;
use super::wishes::Sequel;
use super::{Haste, Launcher, console, machines};
use crate::control::JobState;
use crate::failure::{Failure, period};
use crate::wait;

/// How long the launcher waits for an order to leave before it stops itself.
const SUSPEND_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Attempt<'a> {
    pub launcher: &'a mut Launcher,
    pub spec: Spec,
    pub identity: Identity,
    pub root: Root,
    pub roster: Roster,
    pub verdict: Verdict,
    pub state: JobState,
    /// The first rank to leave without finalizing, and when the others' grace runs out.
    pub deserter: Option<(Rank, Instant)>,
    /// The ranks whose MPI programs have ended without finalizing.
    pub leavers: BTreeSet<Rank>,
    pub questions: Questions,
    pub stalls: Stalls,
    pub stacks: Option<Stacks>,
    /// The daemons whose machines are lost, or cannot take the job.
    pub unfit: BTreeSet<DaemonId>,
    /// Whether a file that the snapshot needs is missing, or not as it was.
    pub lacks_file: bool,
    /// Whether every machine could restart the job.
    pub is_movable: bool,
    /// Whether the job goes on from a snapshot.
    pub has_origin: bool,
    /// Whether the hosts have begun to rebuild the ranks.
    pub is_restoring: bool,
    /// How many snapshots have been begun.
    pub rehearsals: u64,
    /// When the ranks began to run, and the job's age then.
    pub released: Option<(Instant, Duration)>,
    /// The job's age when they stopped.
    pub failed_at: Option<Duration>,
    /// Whether the launcher is to stop itself, as for Ctrl-Z.
    pub is_suspending: bool,
}

/// What [`Attempt::gather`] got, and from whom it got nothing.
pub(super) struct Answers<T> {
    pub given: BTreeMap<DaemonId, T>,
    pub due: BTreeSet<DaemonId>,
}

impl<'a> Attempt<'a> {
    pub fn begin(launcher: &'a mut Launcher, spec: Spec, epoch: Epoch) -> Result<Self, Failure> {
        let identity = Identity {
            daemon: DaemonId::ROOT,
            epoch,
            key: JobKey(crate::random().map_err(Failure::cannot("make a key"))?),
        };
        let directory = launcher.archive.as_ref().map(|archive| archive.path().to_owned());
        let bootstrap = Bootstrap { identity, parent: None, spec, directory };
        let root = Root::start(&bootstrap).map_err(Failure::cannot("start a daemon on this host"))?;
        let Bootstrap { identity, spec, .. } = bootstrap;
        launcher.console.begin(&spec);
        Ok(Self {
            roster: Roster::new(&spec),
            verdict: Verdict::new(spec.settings.keep_going),
            state: JobState::Starting,
            deserter: None,
            leavers: BTreeSet::new(),
            questions: Questions::default(),
            stalls: Stalls::default(),
            stacks: None,
            unfit: BTreeSet::new(),
            lacks_file: false,
            is_movable: true,
            has_origin: false,
            is_restoring: false,
            rehearsals: 0,
            released: None,
            failed_at: None,
            is_suspending: false,
            launcher,
            identity,
            spec,
            root,
        })
    }

    /// Starts the ranks, from `origin` if there is one, and sees them to their end.
    pub async fn run(mut self, origin: Option<&Origin>) -> End {
        self.has_origin = origin.is_some();
        let started = self.start(origin).await;
        let mut retirement = None;
        if started == Ok(true) {
            retirement = self.supervise().await;
            self.end(retirement.is_some()).await;
        }
        let unfit = Vec::from_iter(
            self.unfit.iter().filter_map(|&daemon| Some(self.spec.machine(self.spec.host_of(daemon)?))),
        );
        let (unfit, age) = (machines::distinct(&unfit), self.failed_at);
        let (has_lost_host, lacks_file) = (self.roster.losses() > 0, self.lacks_file);
        match (started, retirement, self.dismiss().await) {
            (Err(damage), ..) => End::Damaged(damage),
            (_, Some((snapshot, sequel)), _) => End::Retired(snapshot, sequel),
            (.., Err(failure)) => End::Failed(Mishap { failure, age, unfit, has_lost_host, lacks_file }),
            (.., Ok(())) => End::Finished,
        }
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
            if let Some((daemon, report, _)) = self.step(deadline).await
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
    pub async fn step(&mut self, deadline: Option<Instant>) -> Option<(DaemonId, Report, Bytes)> {
        if self.is_suspending {
            let _ = tokio::time::timeout(SUSPEND_PATIENCE, self.root.flush()).await;
            self.is_suspending = false;
            let _ = sys::signal::send(rustix::process::getpid(), libc::SIGSTOP);
        }
        let is_feeding = self.state == JobState::Running
            || self.state == JobState::Saving && self.launcher.input.is_reading();
        let launcher = &mut *self.launcher;
        tokio::select! {
            arrival = self.root.next() => return self.arrive(arrival),
            event = launcher.console.next() => self.show(event),
            piece = launcher.input.next(), if is_feeding => self.feed(piece),
            signal = launcher.signals.next() => self.signalled(signal),
            Some(word) = async { Some(launcher.followers.as_mut()?.next().await) } => self.heed(word),
            left = launcher.curfew.fall(), if self.state == JobState::Running => {
                launcher.console.say(format!("the allocation ends in {}, so the job is being saved", period(left)));
                launcher.wishes.add(Sequel::Stop, None);
            }
            call = launcher.desk.next() => self.answer(call),
            () = wait::until(launcher.timeout) => {
                let failure = launcher.time_out();
                self.save_and_stop(failure);
            }
            () = wait::until(self.stacks.as_ref().map(|stacks| stacks.deadline)) => self.hand_over_stacks(),
            () = wait::until(self.questions.names.deadline()) => self.answer_lookups(),
            () = wait::until(deadline) => {}
        }
        None
    }

    fn show(&mut self, event: console::Event) {
        match event {
            // A `| tee log` dies of the very signal that asks for the last snapshot.
            console::Event::Broken(failure) => self.save_and_stop(failure),
            // The rest is about an earlier attempt's output.
            _ if self.state == JobState::Starting => {}
            console::Event::Written => {}
            console::Event::Credit(daemon, credit) => self.order(daemon.into(), &Order::Credit(credit)),
            console::Event::Awaited(stream) => {
                self.order(self.spec.daemon_of(stream.0).into(), &Order::Continue(stream))
            }
        }
    }

    fn feed(&mut self, piece: Option<Bytes>) {
        match self.launcher.input.take_news() {
            Some(Ok(message)) => self.launcher.console.say(message),
            Some(Err(failure)) => self.interrupt(failure, Haste::Asked),
            None => {}
        }
        let Some(piece) = piece else { return };
        let readers = self.launcher.input.readers().collect();
        self.root.send(readers, Message::new(Tag::ORDER, &Order::Input).carrying(piece).bulk());
    }

    pub fn interrupt(&mut self, failure: Failure, haste: Haste) {
        self.verdict.interrupt(failure);
        self.launcher.haste = self.launcher.haste.max(haste);
    }

    /// How long the job has run, over all its lives.
    pub fn age(&self) -> Duration {
        self.released.map(|(then, age)| age + then.elapsed()).unwrap_or_default()
    }
}
