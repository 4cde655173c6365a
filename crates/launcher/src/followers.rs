//! The leader's links to the other launchers of a job that is joined.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use coordinator::task::{Regroup, Regrouped};
use coordinator::{Input, stopped_by};
use link::wait::{self, Task};
use link::{Arrival, Connection, Inbox, Link};
use proto::text::period;
use proto::{Error, Kind, Plan, Report, Spec};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use wire::{Contact, DaemonId, Identity};

use crate::join_protocol::{Assignment, FromFollower, FromLeader, Hello, Join, frame};
use crate::roster::Roster;
use crate::stderr::warn;

/// How many callers there may be beyond the hosts that the job takes.
const SPARE_CALLERS: usize = 1024;
/// How many calls and messages may wait for the leader.
const BACKLOG: usize = 64;
/// How long the last message gets to leave.
const PARTING_TIMEOUT: Duration = Duration::from_secs(1);

/// Links are numbered as they come, since a follower may be another daemon in each attempt.
pub(crate) struct Followers {
    links: BTreeMap<DaemonId, Link>,
    callers: u32,
    roster: Roster,
    inbox: (Inbox, mpsc::Receiver<(DaemonId, Arrival)>),
    calls: mpsc::Receiver<Connection>,
    listener: Option<Task>,
    join: Join,
    host_timeout: Duration,
    /// Whether the job can run on another number of hosts. Memory images cannot.
    is_resizable: bool,
    /// Whether it has `--max-restarts`, without which a host that is told to stop does not just leave.
    may_restart: bool,
    /// The signal that only asks for a snapshot.
    snapshot_signal: Option<i32>,
    /// Whether the job waits for hosts, and has no ranks.
    is_short: bool,
    /// When the hosts that have come are taken in, unless enough come earlier to fill the job.
    last_call: Option<Instant>,
    /// The links of the hosts that leave at the next restart, and their statuses.
    leaving: BTreeMap<DaemonId, Error>,
}

/// Tells a coordinator that the follower which serves `daemon` has left.
pub(crate) fn gone(daemon: DaemonId) -> Input {
    let error = Error::cannot_start_daemon("the rankrun that had joined there is gone");
    Input::Report(daemon, Report::Unreachable(daemon, error))
}

impl Followers {
    pub fn listen(listener: TcpListener, identity: Identity, own: Hello, join: &Join, plan: &Plan) -> Self {
        let (sender, calls) = mpsc::channel(BACKLOG);
        let is_resizable = join.nodes.start() < join.nodes.end() && !plan.spec.takes_images();
        Self {
            links: BTreeMap::new(),
            callers: 0,
            roster: Roster::new(own, join),
            inbox: mpsc::channel(BACKLOG),
            calls,
            listener: Some(Task::spawn(link::answer_calls(listener, identity, sender))),
            join: join.clone(),
            host_timeout: plan.spec.settings.host_timeout,
            is_resizable,
            may_restart: plan.policy.max_restarts > 0,
            snapshot_signal: plan.policy.signal.filter(|&signal| !plan.policy.saves_and_stops(signal)),
            is_short: true,
            last_call: None,
            leaving: BTreeMap::new(),
        }
    }

    /// Waits for the job's first hosts, and places it on them.
    pub async fn gather(&mut self, spec: &mut Spec) -> Result<(), Error> {
        let ((least, most), timeout) = (self.roster.bounds(), Instant::now() + self.join.timeout);
        let mut last_call = None;
        while self.roster.available() < most {
            last_call = (self.roster.available() >= least)
                .then(|| last_call.unwrap_or_else(|| Instant::now() + self.join.last_call));
            tokio::select! {
                _ = self.hear() => {}
                () = wait::until(last_call.or(Some(timeout))) => break,
            }
        }
        if self.join.frees_port {
            self.listener = None;
        }
        let missing = self.roster.reseat();
        if missing > 0 {
            let (count, limit, names) = (least - missing, period(self.join.timeout), self.roster.names());
            let help = "check that the others have started with the same --join or --rdzv-endpoint, or allow more time with --start-timeout";
            return Err(Error::launcher(format!(
                "only {count} of {least} hosts joined within {limit}: {names:.400}"
            ))
            .help(help)
            .help(store::Secret::HOW_TO_SHARE));
        }
        self.is_short = false;
        self.roster.place(spec)
    }

    /// Lets go of the hosts that are lost or leave, and takes in those that wait. A job that `keeps_size` takes
    /// only replacements, from now on.
    pub fn regroup(
        &mut self,
        Regroup { mut spec, lost, snapshot }: Regroup,
        keeps_size: bool,
    ) -> Result<Regrouped, Error> {
        let lost = lost.into_iter().filter_map(|daemon| self.roster.link_of(daemon));
        let left_out = Error::launcher("the job goes on without this host")
            .detail("it was silent, or could not run its ranks")
            .help("start rankrun here again to offer it anew");
        self.leaving.extend(Vec::from_iter(lost.map(|link| (link, left_out.clone()))));
        for (link, status) in std::mem::take(&mut self.leaving) {
            self.tell(link, &FromLeader::Ended(Err(status)));
            self.roster.remove(link);
        }
        if keeps_size && std::mem::take(&mut self.is_resizable) {
            warn(
                Error::launcher("the job keeps its size, since each rank has saved files of its own")
                    .help("have the program save with on_save_shared"),
            );
        }
        let missing = if keeps_size { self.roster.replace() } else { self.roster.reseat() };
        (self.is_short, self.last_call) = (missing > 0, None);
        if self.is_short {
            return Ok(Regrouped::Short {
                missing,
                timeout: self.listener.as_ref().map(|_| self.join.timeout),
            });
        } else if snapshot.is_some() && spec.takes_images() {
            self.roster.locate(&mut spec);
        } else {
            self.roster.place(&mut spec)?;
        }
        Ok(Regrouped::Ready(spec))
    }

    /// Keeps the roster. Returns the next message that bears on the job, its link, and the daemon there if there is
    /// one. A link that has closed has no message.
    async fn hear(&mut self) -> (DaemonId, Option<DaemonId>, Option<FromFollower>) {
        loop {
            let (link, message) = tokio::select! {
                Some(connection) = self.calls.recv() => {
                    self.add(connection);
                    continue;
                }
                Some((link, arrival)) = self.inbox.1.recv() => match arrival {
                    Arrival::Frame(frame) => (link, wire::decode(&frame.message.body).ok()),
                    Arrival::Closed(_) => (link, None),
                }
            };
            let daemon = self.roster.daemon_of(link);
            match &message {
                None => {
                    self.links.remove(&link);
                    self.roster.remove(link);
                }
                Some(FromFollower::Hello(_)) if self.roster.knows(link) => continue,
                Some(FromFollower::Hello(hello)) => {
                    if let Err(why) = self.roster.add(link, hello.clone()) {
                        // The caller closes the link when it has read this.
                        let refusal = Error::launcher("cannot join the job").because(why);
                        self.tell(link, &FromLeader::Ended(Err(refusal)));
                        continue;
                    }
                }
                Some(_) => {}
            }
            return (link, daemon, message);
        }
    }

    fn add(&mut self, connection: Connection) {
        let has_room = self.links.len() < self.roster.bounds().1 + SPARE_CALLERS;
        if has_room && connection.keep_alive(self.host_timeout).is_ok() {
            self.callers = self.callers.wrapping_add(1);
            let number = DaemonId(self.callers);
            let link = Link::new(number, connection.socket, Some(connection.cipher), self.inbox.0.clone());
            link.listen();
            self.links.insert(number, link);
        }
    }

    fn tell(&self, link: DaemonId, message: &FromLeader) -> bool {
        self.links.get(&link).map(|link| link.send(frame(message))).is_some()
    }

    /// What a follower of the running job has to say.
    pub async fn next(&mut self) -> Input {
        loop {
            let last_call = self.last_call;
            let input = tokio::select! {
                (link, daemon, message) = self.hear() => self.understand(link, daemon, message),
                () = wait::until(last_call) => {
                    self.last_call = None;
                    self.roster.can_grow().then_some(Input::HostsCame)
                }
            };
            if let Some(input) = input {
                return input;
            }
        }
    }

    fn understand(
        &mut self,
        link: DaemonId,
        daemon: Option<DaemonId>,
        message: Option<FromFollower>,
    ) -> Option<Input> {
        Some(match (daemon, message) {
            (None, Some(FromFollower::Hello(_))) => return self.welcome(link),
            (Some(daemon), Some(FromFollower::Signalled(signal))) => match self.lets_leave(link, signal) {
                true => Input::HostLeaving(daemon, signal),
                false => Input::FollowerSignal(daemon, signal),
            },
            (Some(daemon), Some(FromFollower::TimedOut)) => Input::FollowerTimedOut(daemon),
            (Some(daemon), Some(FromFollower::Failed(error))) => {
                let error = if error.status() == 0 { error.of_kind(Kind::Launcher) } else { error };
                Input::Report(daemon, Report::Unreachable(daemon, error))
            }
            (Some(daemon), None) => gone(daemon),
            _ => return None,
        })
    }

    /// The ranks run on during the last call, so that hosts which come together cost one restart.
    fn welcome(&mut self, link: DaemonId) -> Option<Input> {
        if self.is_short {
            return Some(Input::HostsCame);
        } else if self.is_resizable && self.roster.can_grow() {
            let is_full = self.roster.available() == self.roster.bounds().1;
            let end = Instant::now() + if is_full { Duration::ZERO } else { self.join.last_call };
            self.last_call = Some(self.last_call.map_or(end, |earlier| earlier.min(end)));
        } else {
            self.tell(link, &FromLeader::Spare);
        }
        None
    }

    /// Whether the job goes on without a host that has got `signal`.
    fn lets_leave(&mut self, link: DaemonId, signal: i32) -> bool {
        self.leaving.retain(|&other, _| other != link && self.roster.knows(other));
        let staying = self.roster.available() - self.leaving.len() - 1;
        let is_allowed = self.is_resizable
            && self.may_restart
            && staying >= self.roster.bounds().0
            && Some(signal) != self.snapshot_signal;
        let status = stopped_by(signal).filter(|_| is_allowed);
        status
            .map(|status| self.leaving.insert(link, status.detail("the job goes on without this host")))
            .is_some()
    }

    /// Has a follower start its daemon. Returns false if it is gone.
    pub fn assign(&self, identity: Identity, parent: Contact, spec: &Spec) -> bool {
        let link = self.roster.link_of(identity.daemon);
        let assignment = FromLeader::Assign(Assignment::new(identity, parent, spec).into());
        link.is_some_and(|link| self.tell(link, &assignment))
    }

    /// Tells every follower how the job has ended.
    pub async fn dismiss(self, outcome: &Result<(), Error>) {
        let last = frame(&FromLeader::Ended(outcome.clone()));
        self.links.values().for_each(|link| link.send(last.clone()));
        let flush = async {
            for link in self.links.values() {
                link.flush().await;
            }
        };
        let _ = tokio::time::timeout(PARTING_TIMEOUT, flush).await;
    }
}
