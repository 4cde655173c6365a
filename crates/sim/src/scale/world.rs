//! The loop that carries out what simulated daemons do, at the times that the model gives, and injects faults.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::time::Duration;

use overlay::{Timing, Tree};
use proto::{Bootstrap, Spec};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wire::{DaemonId, Epoch, Identity, JobKey};

use super::daemon::{Daemon, Deed, Input};
use super::heap;
use super::launcher::{self, Action, Launcher};
use super::machinery::Machinery;
use super::model::{Model, Outcome};
use crate::agenda::Agenda;

/// A crash comes at most this long after its host's start.
const CRASH_WINDOW: Duration = Duration::from_secs(3);
/// While links are left to break, one frame in so many on a direct link breaks it.
const BREAK_ODDS: u32 = 8;
/// A frame below this size is a heartbeat, and no sign that the job is getting anywhere.
const HEARTBEAT_BYTES: usize = 48;
/// The trips that a link takes to come up: TCP's and Noise's two each, and the proofs of freshness.
const HANDSHAKE_TRIPS: u32 = 6;

enum Event {
    At(DaemonId, Input),
    /// The first's login to the second has got as far as a shell.
    LoggedIn(DaemonId, DaemonId),
    /// The first, which has just started, dials its parent.
    Booted(DaemonId, DaemonId),
    Report(DaemonId, Vec<u8>),
    Crash(DaemonId),
}

#[derive(Default)]
struct Host {
    daemon: Option<Daemon>,
    heap: isize,
    logins: u32,
    /// The children that wait for a turn at logging in.
    waiting: VecDeque<DaemonId>,
    /// Whether it has nothing more to learn: it has swept, exited or crashed.
    is_settled: bool,
    /// Whether it knows that the job is over.
    is_alerted: bool,
}

struct World<'a> {
    model: &'a Model,
    spec: Spec,
    tree: Tree,
    /// What the decoded bootstrap takes on a daemon's heap.
    spec_bytes: isize,
    hosts: Vec<Host>,
    launcher: Launcher,
    agenda: Agenda<Event>,
    machinery: Machinery,
    random: SmallRng,
    doomed: BTreeSet<DaemonId>,
    broken: HashSet<(DaemonId, DaemonId)>,
    first_fault: Option<Duration>,
    last_alerted: Duration,
    /// The hosts that have started and are not settled.
    unsettled: u32,
    outcome: Outcome,
}

/// Runs the job to its end.
pub fn simulate(model: &Model) -> Result<Outcome, plan::Error> {
    let (plan, mut random) = (launcher::plan(model)?, SmallRng::seed_from_u64(model.seed));
    let spec = plan.spec.clone();
    let identity = Identity { daemon: DaemonId::ROOT, epoch: Epoch::default(), key: JobKey([0; 32]) };
    let bootstrap = wire::encode(&Bootstrap { identity, parent: None, spec: spec.clone() });
    let (_, _, spec_bytes) = heap::measure(|| wire::decode::<Bootstrap>(&bootstrap));
    let daemons = spec.daemons();
    let mut world = World {
        tree: Tree::new(daemons, model.fanout),
        hosts: (0..daemons).map(|_| Host::default()).collect(),
        launcher: Launcher::new(plan),
        agenda: Agenda::new(),
        machinery: Machinery::new(model, daemons as usize + 1),
        doomed: (0..model.crashes).map(|_| DaemonId(random.random_range(1..daemons))).collect(),
        broken: HashSet::new(),
        first_fault: None,
        last_alerted: Duration::ZERO,
        unsettled: 0,
        outcome: Outcome { bootstrap_bytes: bootstrap.len(), ..Outcome::default() },
        model,
        spec,
        spec_bytes,
        random,
    };
    world.run();
    let known_after = world
        .first_fault
        .filter(|_| world.launcher.has_failed())
        .map(|it| world.last_alerted.saturating_sub(it));
    Ok(Outcome {
        hung: world.unsettled,
        fault_known_after: known_after.map(|it| it.as_secs_f64()),
        ..world.outcome
    })
}

impl World<'_> {
    fn run(&mut self) {
        // Placing takes the launcher about as long for each host as a frame does.
        let start = self
            .machinery
            .work_aside(Duration::ZERO, self.model.daemon_cost + self.model.frame_cost * self.model.hosts);
        self.tell_launcher(start, coordinator::Input::Tick);
        let mut last_news = start;
        loop {
            let next = self.agenda.next_time();
            if let Some(deadline) = self.launcher.deadline().filter(|&it| next.is_none_or(|next| it < next)) {
                let now = self.spend(self.hosts.len(), deadline, 0);
                self.tell_launcher(now, coordinator::Input::Tick);
                continue;
            }
            let Some((now, event)) = self.agenda.pop() else { return };
            let is_quiet = match &event {
                Event::At(_, Input::Frame(_, bytes)) => bytes.len() < HEARTBEAT_BYTES,
                event => matches!(event, Event::At(_, Input::Tick)),
            };
            last_news = if is_quiet { last_news } else { now };
            if now > last_news + 2 * self.model.host_timeout && self.launcher.deadline().is_none() {
                return;
            }
            self.handle(now, event);
        }
    }

    fn handle(&mut self, now: Duration, event: Event) {
        let model = self.model;
        match event {
            Event::At(daemon, input) => self.give(now, daemon, input),
            Event::LoggedIn(parent, child) if self.host(parent).daemon.is_some() => {
                let host = self.host(parent);
                host.logins -= 1;
                host.waiting.pop_front().into_iter().for_each(|next| self.log_in(now, parent, next));
                let bytes = model.binary + self.outcome.bootstrap_bytes;
                let sent = self.machinery.work(parent.0 as usize, now, self.cost_of(bytes));
                let arrived = self.machinery.send(parent.0 as usize, sent, bytes);
                let booted = self.machinery.work_aside(arrived, model.daemon_cost + self.cost_of(bytes));
                self.agenda.add(booted, Event::Booted(child, parent));
            }
            Event::Booted(daemon, parent) if daemon == parent || self.host(parent).daemon.is_some() => {
                let (state, grown, _) = heap::measure(|| Daemon::new(daemon, &self.spec));
                *self.host(daemon) = Host { daemon: Some(state), heap: grown, ..Host::default() };
                self.unsettled += 1;
                let linked = self.dial(now, daemon, parent);
                self.agenda
                    .add(linked + Timing::new(model.host_timeout).interval, Event::At(daemon, Input::Tick));
                if self.doomed.contains(&daemon) {
                    self.agenda
                        .add(linked + CRASH_WINDOW.mul_f64(self.random.random()), Event::Crash(daemon));
                }
            }
            Event::LoggedIn(..) | Event::Booted(..) => {}
            Event::Report(from, body) => {
                let done = self.spend(self.hosts.len(), now, body.len());
                let report = wire::decode(&body).expect("a report reads back");
                self.tell_launcher(done, coordinator::Input::Report(from, report));
            }
            Event::Crash(daemon) => {
                self.first_fault.get_or_insert(now);
                self.host(daemon).daemon = None;
                self.settle(Duration::ZERO, daemon);
            }
        }
    }

    fn tell_launcher(&mut self, now: Duration, input: coordinator::Input) {
        const ROOT: DaemonId = DaemonId::ROOT;
        for action in self.launcher.take(now, input, &mut self.outcome) {
            let event = match action {
                Action::Start => Event::Booted(ROOT, ROOT),
                Action::Send(audience, message) => Event::At(ROOT, Input::Order(audience, message)),
                // Once every host has swept, nothing is left to measure.
                Action::Stop if self.unsettled == 0 => continue,
                Action::Stop => Event::At(ROOT, Input::Stop),
            };
            self.agenda.add(now, event);
        }
    }

    fn host(&mut self, daemon: DaemonId) -> &mut Host {
        &mut self.hosts[daemon.0 as usize]
    }

    fn cost_of(&self, bytes: usize) -> Duration {
        self.model.kibibyte_cost.mul_f64(bytes as f64 / 1024.0)
    }

    /// When `process` has taken in something of this size. What comes while it is busy shares a system call.
    fn spend(&mut self, process: usize, now: Duration, bytes: usize) -> Duration {
        let call = if self.machinery.is_idle(process, now) { self.model.call_cost } else { Duration::ZERO };
        self.machinery.work(process, now, call + self.model.frame_cost + self.cost_of(bytes))
    }

    fn give(&mut self, now: Duration, me: DaemonId, input: Input) {
        let (host, process) = (&mut self.hosts[me.0 as usize], me.0 as usize);
        let Some(daemon) = &mut host.daemon else { return };
        let mut bytes = 0;
        match &input {
            Input::Frame(peer, _) if self.broken.contains(&(*peer, me)) => return,
            Input::Frame(_, frame) => {
                bytes = frame.capacity();
                self.outcome.frames += 1;
                self.outcome.frames_at_root += u64::from(me == DaemonId::ROOT);
            }
            // A host that has swept still shows that it lives, for as long as others have to find out.
            Input::Tick if self.unsettled == 0 => return,
            Input::Tick => self
                .agenda
                .add(now + Timing::new(self.model.host_timeout).interval, Event::At(me, Input::Tick)),
            _ => {}
        }
        let (deeds, grown, peak) = heap::measure(|| daemon.take(input, &self.spec, self.model));
        // A frame is on the heap of its sender until it is sent, and then on that of its receiver.
        host.heap += bytes as isize;
        let peak = (self.spec_bytes + host.heap + peak).max(0) as usize;
        let leaving = deeds.iter().map(|deed| match deed {
            Deed::Transmit(_, bytes) | Deed::Report(_, bytes) => bytes.capacity(),
            _ => 0,
        });
        host.heap += grown - (leaving.sum::<usize>() + deeds.capacity() * size_of::<Deed>()) as isize;
        self.outcome.peak_heap_bytes =
            self.outcome.peak_heap_bytes.max(if self.spec_bytes > 0 { peak } else { 0 });
        self.outcome.most_links = self.outcome.most_links.max(daemon.links());

        // A process with a backlog writes to each link once for many frames.
        let call = if self.machinery.is_idle(process, now) || deeds.len() > 1 {
            self.model.call_cost
        } else {
            Duration::ZERO
        };
        let mut now = self.spend(process, now, bytes);
        for deed in deeds {
            if let Deed::Transmit(_, bytes) | Deed::Report(_, bytes) = &deed {
                now = self.machinery.work(process, now, call + self.cost_of(bytes.len()));
            }
            self.carry_out(now, me, deed);
        }
    }

    fn carry_out(&mut self, now: Duration, me: DaemonId, deed: Deed) {
        match deed {
            Deed::Transmit(peer, frame) => {
                let arrival = self.machinery.send(me.0 as usize, now, frame.len());
                self.agenda.add(arrival, Event::At(peer, Input::Frame(me, frame)));
                self.maybe_break(now, me, peer);
            }
            Deed::Dial(peer) => _ = self.dial(now, me, peer),
            Deed::LogIn(child) => self.log_in(now, me, child),
            Deed::Report(from, body) => self.agenda.add(now, Event::Report(from, body)),
            Deed::Spawn => {
                let running = self.machinery.work_aside(now, self.model.rank_cost * self.model.ppn);
                self.agenda.add(running, Event::At(me, Input::RanksRun));
            }
            Deed::LeftFence(round) => {
                let fences = &mut self.outcome.fences;
                fences.resize(fences.len().max(round as usize + 1), 0.0);
                fences[round as usize] = fences[round as usize].max(now.as_secs_f64());
                self.agenda.add(now, Event::At(me, Input::RanksGoOn));
            }
            Deed::Alerted => self.alert(now, me),
            Deed::Swept => self.settle(now, me),
            Deed::Exit(peers) => {
                self.host(me).daemon = None;
                self.settle(now, me);
                peers.into_iter().for_each(|peer| {
                    self.agenda.add(now + self.model.latency, Event::At(peer, Input::Closed(me)))
                });
            }
        }
    }

    fn alert(&mut self, now: Duration, daemon: DaemonId) {
        if !std::mem::replace(&mut self.host(daemon).is_alerted, true) {
            self.last_alerted = self.last_alerted.max(now);
        }
    }

    fn settle(&mut self, now: Duration, daemon: DaemonId) {
        self.alert(now, daemon);
        if !std::mem::replace(&mut self.host(daemon).is_settled, true) {
            self.unsettled -= 1;
        }
        // The launcher ends a job that has failed, and with it the logins.
        self.host(daemon).waiting.clear();
    }

    fn log_in(&mut self, now: Duration, parent: DaemonId, child: DaemonId) {
        if self.host(parent).logins == self.model.logins {
            return self.host(parent).waiting.push_back(child);
        }
        self.host(parent).logins += 1;
        let done = self.machinery.work_aside(now, self.model.ssh_cost) + self.model.ssh;
        self.agenda.add(done, Event::LoggedIn(parent, child));
    }

    /// Returns when the link is up. The side that is dialled knows that first.
    fn dial(&mut self, now: Duration, from: DaemonId, to: DaemonId) -> Duration {
        let Model { handshake_cost, latency, .. } = *self.model;
        let answered = self.machinery.work(to.0 as usize, now, handshake_cost)
            + handshake_cost
            + latency * HANDSHAKE_TRIPS;
        if self.host(to).daemon.is_some() {
            for (daemon, peer) in BTreeSet::from([(to, from), (from, to)]) {
                self.agenda.add(answered, Event::At(daemon, Input::Linked(peer)));
            }
        }
        answered
    }

    fn maybe_break(&mut self, now: Duration, a: DaemonId, b: DaemonId) {
        if self.broken.len() < 2 * self.model.broken_links as usize
            && self.tree.parent(a.0.max(b.0)) != Some(a.0.min(b.0))
            && self.random.random_ratio(1, BREAK_ODDS)
        {
            self.first_fault.get_or_insert(now);
            for (daemon, peer) in [(a, b), (b, a)] {
                self.broken.insert((peer, daemon));
                self.agenda.add(now + self.model.latency, Event::At(daemon, Input::Closed(peer)));
            }
        }
    }
}
