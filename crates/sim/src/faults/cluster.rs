//! One attempt's tree of modelled daemons, and the messages on their way between them and the launcher.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use overlay::Tree;
use proto::{Error, Loss, Order, Report, Spec};
use snapshot::storage::Memory;
use wire::{DaemonId, Lane};

use super::host::{Host, State};
use super::lanes::{Delays, Lanes};
use super::scenario::{Fault, Scenario};
use crate::agenda::Agenda;

/// How long a host pauses. It is less than the timeout.
const PAUSE: Duration = Duration::from_secs(3);

/// What comes to a daemon, or from it.
pub(super) enum Arrival {
    Boot,
    Order(Order),
    /// No message: it marks the moment at which the daemon has had all the orders of a failed snapshot.
    SnapshotOver,
    Report(Report),
}

struct Node {
    host: Host,
    is_gone: bool,
    down: Lanes,
    up: Lanes,
}

pub(super) struct Cluster {
    spec: Rc<Spec>,
    tree: Tree,
    nodes: Vec<Node>,
    agenda: Agenda<(DaemonId, Arrival)>,
    delays: Delays,
    /// The machines that never come up.
    dead: BTreeSet<String>,
    now: Duration,
}

impl Cluster {
    pub fn start(
        now: Duration,
        spec: Rc<Spec>,
        scenario: &Scenario,
        storage: &Memory,
        dead: BTreeSet<String>,
    ) -> Self {
        let node = |daemon| Node {
            host: Host::new(DaemonId(daemon), spec.clone(), scenario, storage),
            is_gone: false,
            down: Lanes::default(),
            up: Lanes::default(),
        };
        let (tree, nodes) =
            (Tree::new(spec.daemons(), spec.settings.fanout), (0..spec.daemons()).map(node).collect());
        let delays = Delays::new(scenario.seed.map(|seed| seed ^ now.as_nanos() as u64));
        let mut cluster = Self { spec, tree, nodes, agenda: Agenda::new(), delays, dead, now };
        cluster.send(DaemonId::ROOT, Lane::Control, Arrival::Boot);
        cluster
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn dead_machines(&self) -> &BTreeSet<String> {
        &self.dead
    }

    pub fn daemons(&self) -> impl Iterator<Item = DaemonId> + use<> {
        (0..self.spec.daemons()).map(DaemonId)
    }

    /// Of a daemon that is gone, the last state.
    pub fn state(&self, daemon: DaemonId) -> &State {
        self.nodes[daemon.0 as usize].host.state()
    }

    pub fn is_gone(&self, daemon: DaemonId) -> bool {
        self.nodes[daemon.0 as usize].is_gone
    }

    /// When something next arrives, or ranks finish.
    pub fn next_time(&self) -> Option<Duration> {
        let finishes = self.nodes.iter().filter(|node| !node.is_gone).filter_map(|node| node.host.deadline());
        finishes.chain(self.agenda.next_time()).min()
    }

    /// Lets the ranks run until `now`.
    pub fn advance(&mut self, now: Duration) {
        if std::mem::replace(&mut self.now, now) < now || self.next_time() == Some(now) {
            self.daemons().for_each(|daemon| self.act(daemon, |host| host.advance(now)));
        }
    }

    /// Something that arrives now.
    pub fn pop(&mut self) -> Option<(DaemonId, Arrival)> {
        self.agenda.next_time().filter(|&time| time <= self.now)?;
        self.agenda.pop().map(|(_, arrival)| arrival)
    }

    pub fn send(&mut self, daemon: DaemonId, lane: Lane, arrival: Arrival) {
        let time = self.now + self.delays.next(daemon.0);
        self.agenda.add(self.nodes[daemon.0 as usize].down.arrival(lane, time), (daemon, arrival));
    }

    /// Has the daemon do something, unless it is gone, and sends its reports.
    pub fn act(&mut self, daemon: DaemonId, act: impl FnOnce(&mut Host)) {
        let node = &mut self.nodes[daemon.0 as usize];
        if !node.is_gone {
            act(&mut node.host);
            for (lane, report) in node.host.take_reports() {
                self.report(daemon, lane, Duration::ZERO, report);
            }
        }
    }

    fn report(&mut self, daemon: DaemonId, lane: Lane, after: Duration, report: Report) {
        let time = self.now + after + self.delays.next(daemon.0);
        let time = self.nodes[daemon.0 as usize].up.arrival(lane, time);
        let from = match report {
            Report::Lost(..) | Report::Unreachable(..) | Report::Silent(..) | Report::Heard(_) => {
                self.tree.parent(daemon.0).map_or(DaemonId::ROOT, DaemonId)
            }
            _ => daemon,
        };
        self.agenda.add(time, (from, Arrival::Report(report)));
    }

    pub fn boot(&mut self, daemon: DaemonId, fault: Option<Fault>) {
        if self.is_gone(daemon) || self.dead.contains(&self.spec.host_name(daemon)) {
            return;
        }
        let error =
            if let Some(Fault::Fails(kind)) = fault { Some(Error::new(kind, "injected")) } else { None };
        self.act(daemon, |host| host.boot(error));
        for branch in self.tree.branches(daemon.0) {
            self.send(DaemonId(branch.start), Lane::Control, Arrival::Boot);
        }
    }

    /// Breaks the link to a daemon, which takes all below it along.
    pub fn lose(&mut self, daemon: DaemonId) {
        let report = match self.state(daemon).is_up {
            true => Report::Lost(daemon, Loss::Link("its connection closed".into())),
            false => Report::Unreachable(daemon, Error::cannot_start_daemon("it refuses")),
        };
        self.remove(daemon, Duration::ZERO, Some(report));
    }

    /// Stops a daemon's machine for good. The launcher's own machine only loses its daemon.
    pub fn silence(&mut self, daemon: DaemonId) {
        if daemon == DaemonId::ROOT {
            return self.lose(daemon);
        }
        self.dead.insert(self.spec.host_name(daemon));
        let timeout = self.spec.settings.host_timeout;
        let report = self.state(daemon).is_up.then_some(Report::Lost(daemon, Loss::Silence(timeout)));
        self.remove(daemon, timeout, report);
    }

    fn remove(&mut self, daemon: DaemonId, after: Duration, report: Option<Report>) {
        if let Some(report) = report.filter(|_| !self.is_gone(daemon)) {
            self.report(daemon, Lane::Control, after, report);
        }
        self.tree.subtree(daemon.0).for_each(|below| self.nodes[below as usize].is_gone = true);
    }

    /// Holds up all that a daemon sends from now on.
    pub fn pause(&mut self, daemon: DaemonId) {
        if self.state(daemon).is_up && !self.is_gone(daemon) {
            self.report(daemon, Lane::Control, PAUSE / 2, Report::Silent(daemon, PAUSE / 2));
            self.report(daemon, Lane::Control, PAUSE, Report::Heard(daemon));
        }
    }
}
