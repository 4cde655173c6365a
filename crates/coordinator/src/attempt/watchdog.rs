//! Finds a job that makes no progress.
//!
//! One rank that makes progress shows that the job does. So only that rank, the *witness*, is looked at in each round,
//! which costs a large job no more than a small one. When the witness stands still, all ranks are looked at, until there
//! is a new witness or the time is up. The hosts then make sure, and say where their ranks stand.

use std::time::{Duration, Instant};

use plan::Rank;
use proto::control::JobState;
use proto::request::{Diagnose, Diagnosis, FindProgress, Reply};
use proto::{Error, Event, RequestId};
use tracing::debug;
use wire::DaemonId;

use super::blame;
use super::poll::Poll;
use crate::monitor::Monitor;
use crate::port::Port;

/// The shortest and the longest time between rounds. Within those it is a quarter of the timeout.
const INTERVAL: (Duration, Duration) = (Duration::from_millis(100), Duration::from_millis(750));
/// The timeout and the interval for a job that has no `--hang-timeout`.
const UNASKED: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(15));
/// For how long the hosts make sure, at most. That is the last part of the timeout.
const CHECK_TIME: Duration = Duration::from_secs(1);

pub(super) struct Watchdog {
    /// `None` if a hang is only told of.
    limit: Option<Duration>,
    timeout: Duration,
    interval: Duration,
    step: Step,
    round: u64,
    /// When this round and the one before began.
    began: [Option<Instant>; 2],
    witness: Option<Rank>,
    /// For how long all ranks have been seen to stand still, once they have.
    stillness: Option<Duration>,
    /// The job has made progress after this moment.
    progress_after: Option<Instant>,
    has_found_hang: bool,
}

enum Step {
    /// Until this time, or else until the ranks run.
    Idle(Option<Instant>),
    Looking(Poll<FindProgress>),
    Checking(Poll<Diagnose>),
    Off,
}

impl Watchdog {
    pub fn new(limit: Option<Duration>) -> Self {
        let (timeout, interval) = limit.map_or(UNASKED, |it| (it, (it / 4).clamp(INTERVAL.0, INTERVAL.1)));
        let (began, stillness, progress_after) = Default::default();
        let (step, witness) = (Step::Idle(None), Some(Rank(0)));
        Self {
            limit,
            timeout,
            interval,
            step,
            round: 1,
            began,
            witness,
            stillness,
            progress_after,
            has_found_hang: false,
        }
    }

    pub fn deadline(&self, monitor: &Monitor) -> Option<Instant> {
        match (&self.step, monitor.state()) {
            (Step::Idle(due), JobState::Running) if !monitor.is_adding_hosts() => *due,
            _ => None,
        }
    }

    /// Whether the job is known to have made progress after `moment`.
    pub fn has_progressed_after(&self, moment: Instant) -> bool {
        self.progress_after >= Some(moment)
    }

    /// Looks as soon as the ranks run again, so that progress after a snapshot is seen before the next one.
    pub fn note_cut(&mut self, moment: Instant) {
        if let (Step::Idle(Some(due)), Some(_)) = (&mut self.step, self.limit) {
            *due = moment;
        }
    }

    /// Whether it has ended the attempt.
    pub fn has_found_hang(&self) -> bool {
        self.has_found_hang
    }

    pub fn awaits(&self, id: RequestId) -> bool {
        match &self.step {
            Step::Looking(poll) => poll.id() == id,
            Step::Checking(poll) => poll.id() == id,
            _ => false,
        }
    }

    pub fn add_reply(&mut self, daemon: DaemonId, reply: Result<Box<Reply>, Error>) {
        match &mut self.step {
            Step::Looking(poll) => poll.add_reply(daemon, reply),
            Step::Checking(poll) => poll.add_reply(daemon, reply),
            _ => {}
        }
    }

    /// Takes the next step, if that is due.
    pub fn advance(&mut self, port: &Port, monitor: &mut Monitor) {
        if monitor.state() != JobState::Running || monitor.cause().has_failed() || monitor.is_adding_hosts() {
            return;
        }
        self.step = match std::mem::replace(&mut self.step, Step::Off) {
            Step::Idle(None) => self.pause(port),
            Step::Idle(Some(due)) if due <= port.now() => self.look(port, monitor),
            Step::Looking(mut poll) => match poll.is_complete(monitor) {
                true => self.weigh(port, monitor, poll),
                false => Step::Looking(poll),
            },
            Step::Checking(mut poll) => match poll.is_complete(monitor) {
                true => self.conclude(port, monitor, poll),
                false => Step::Checking(poll),
            },
            step => step,
        };
    }

    fn pause(&self, port: &Port) -> Step {
        let left =
            self.stillness.map(|it| self.timeout.saturating_sub(it + self.check_time()).max(INTERVAL.0));
        Step::Idle(Some(port.now() + left.map_or(self.interval, |left| left.min(self.interval))))
    }

    fn check_time(&self) -> Duration {
        CHECK_TIME.min(self.timeout / 4)
    }

    fn look(&mut self, port: &Port, monitor: &Monitor) -> Step {
        (self.round, self.began) = (self.round + 1, [Some(port.now()), self.began[0]]);
        let request = FindProgress { round: self.round, witness: self.witness };
        Step::Looking(Poll::begin(
            port,
            monitor,
            self.witness.map(|it| monitor.spec().daemon_of(it)),
            request,
        ))
    }

    fn weigh(&mut self, port: &Port, monitor: &Monitor, poll: Poll<FindProgress>) -> Step {
        let is_own = |daemon, rank: Rank| monitor.spec().ranks_of(daemon).contains(rank);
        let mut found = poll
            .replies
            .into_iter()
            .filter_map(|(daemon, reply)| reply.ok()?.filter(|&it| is_own(daemon, it)));
        if let witness @ Some(_) = found.next() {
            (self.witness, self.stillness, self.progress_after) = (witness, None, self.began[1]);
            return self.pause(port);
        } else if self.witness.take().is_some() {
            return self.look(port, monitor);
        }
        // Time in which nobody has looked does not count: the job may have been suspended, or frozen for a snapshot.
        let step = self.began[0].zip(self.began[1]).map_or(Duration::ZERO, |(now, before)| now - before);
        let stillness = self.stillness.map_or(Duration::ZERO, |it| it + step.min(self.interval * 2));
        self.stillness = Some(stillness);
        if stillness + self.check_time() < self.timeout {
            return self.pause(port);
        }
        Step::Checking(Poll::begin(port, monitor, None, Diagnose { time: self.check_time() }))
    }

    fn conclude(&mut self, port: &Port, monitor: &mut Monitor, poll: Poll<Diagnose>) -> Step {
        self.stillness = None;
        if poll.replies.iter().any(|(_, reply)| matches!(reply, Ok(Diagnosis::Progress))) {
            self.progress_after = self.began[0];
        }
        let standstill =
            |(_, reply)| if let Ok(Diagnosis::Standstill(groups)) = reply { Some(groups) } else { None };
        let replies = poll.replies.into_iter().map(standstill).collect::<Option<Vec<_>>>();
        let groups = replies.map(|replies| replies.concat()).filter(|groups| match self.limit {
            Some(_) => blame::is_hung(groups),
            None => blame::is_surely_stuck(groups),
        });
        let Some(groups) = groups else {
            debug!("the ranks seemed to stand still, but are not hung");
            return self.pause(port);
        };
        let hang = blame::describe(monitor.spec(), groups, self.timeout, self.limit.is_some());
        self.has_found_hang = self.limit.is_some();
        port.emit(Event::Hung { hang: hang.clone(), goes_on: !self.has_found_hang });
        if self.has_found_hang {
            monitor.cause_mut().interrupt(hang.report);
        }
        Step::Off
    }
}
