//! The leader's links to the other launchers of a job that is joined.

use std::collections::BTreeMap;
use std::time::Duration;

use coordinator::Input;
use link::wait::Task;
use link::{Arrival, Connection, Inbox, Link};
use proto::{Error, Kind, Report, Spec};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use wire::{Contact, DaemonId, Identity};

use crate::join_protocol::{Assignment, FromFollower, FromLeader, frame};

/// How many callers there may be beyond the hosts that the job takes.
const SPARE_CALLERS: usize = 64;
/// How long the last message gets to leave.
const PARTING_TIMEOUT: Duration = Duration::from_secs(1);

/// Links are numbered as they come, since no follower is any daemon until all have come.
pub(crate) struct Followers {
    links: BTreeMap<DaemonId, Link>,
    callers: u32,
    /// The link of each host after the first.
    members: Vec<DaemonId>,
    inbox: (Inbox, mpsc::Receiver<(DaemonId, Arrival)>),
    calls: mpsc::Receiver<Connection>,
    listener: Option<Task>,
    max_links: usize,
    host_timeout: Duration,
}

/// Tells a coordinator that the follower which serves `daemon` has left.
pub(crate) fn gone(daemon: DaemonId) -> Input {
    let error = Error::cannot_start_daemon("the rankrun that had joined there is gone");
    Input::Report(daemon, Report::Unreachable(daemon, error))
}

impl Followers {
    /// Takes calls for a job of up to so many `hosts`.
    pub fn listen(listener: TcpListener, identity: Identity, hosts: usize, host_timeout: Duration) -> Self {
        let (sender, calls) = mpsc::channel(SPARE_CALLERS);
        Self {
            links: BTreeMap::new(),
            callers: 0,
            members: Vec::new(),
            inbox: mpsc::channel(SPARE_CALLERS),
            calls,
            listener: Some(Task::spawn(link::answer_calls(listener, identity, sender))),
            max_links: hosts + SPARE_CALLERS,
            host_timeout,
        }
    }

    pub fn free_port(&mut self) {
        self.listener = None;
    }

    /// Makes these links the hosts after the first, in this order.
    pub fn admit(&mut self, members: Vec<DaemonId>) {
        self.members = members;
    }

    pub fn hang_up(&mut self, link: DaemonId) {
        self.links.remove(&link);
    }

    /// The next message on any link, or `None` for one that has closed.
    pub async fn hear(&mut self) -> (DaemonId, Option<FromFollower>) {
        loop {
            tokio::select! {
                Some(connection) = self.calls.recv() => self.add(connection),
                Some((link, arrival)) = self.inbox.1.recv() => {
                    let Arrival::Frame(frame) = arrival else { return (link, None) };
                    return (link, wire::decode(&frame.message.body).ok());
                }
            }
        }
    }

    fn add(&mut self, connection: Connection) {
        if self.links.len() < self.max_links && connection.keep_alive(self.host_timeout).is_ok() {
            self.callers = self.callers.wrapping_add(1);
            let number = DaemonId(self.callers);
            let link = Link::new(number, connection.socket, Some(connection.cipher), self.inbox.0.clone());
            link.listen();
            self.links.insert(number, link);
        }
    }

    /// The caller closes the link when it has read this.
    pub fn turn_away(&self, link: DaemonId, why: &str) {
        let refusal = FromLeader::Ended(Err(Error::launcher("cannot join the job").because(why)));
        self.links.get(&link).into_iter().for_each(|link| link.send(frame(&refusal)));
    }

    /// What a follower of the running job has to say.
    pub async fn next(&mut self) -> Input {
        loop {
            let (link, message) = self.hear().await;
            if message.is_none() {
                self.hang_up(link);
            }
            let daemon =
                self.members.iter().position(|&member| member == link).map(|at| DaemonId(at as u32 + 1));
            match (daemon, message) {
                (Some(daemon), Some(FromFollower::Signalled(signal))) => {
                    return Input::FollowerSignal(daemon, signal);
                }
                (Some(daemon), Some(FromFollower::TimedOut)) => return Input::FollowerTimedOut(daemon),
                (Some(daemon), Some(FromFollower::Failed(error))) => {
                    let error = if error.status() == 0 { error.of_kind(Kind::Launcher) } else { error };
                    return Input::Report(daemon, Report::Unreachable(daemon, error));
                }
                (Some(daemon), None) => return gone(daemon),
                _ => self.turn_away(link, "it has started without this host, and will not grow"),
            }
        }
    }

    /// Has a follower start its daemon. Returns false if it is gone.
    pub fn assign(&self, identity: Identity, parent: Contact, spec: &Spec) -> bool {
        let member = (identity.daemon.0 as usize).checked_sub(1).and_then(|at| self.members.get(at));
        let assignment = frame(&FromLeader::Assign(Assignment::new(identity, parent, spec).into()));
        member.and_then(|member| self.links.get(member)).map(|link| link.send(assignment)).is_some()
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
