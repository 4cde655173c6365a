//! Drives the coordinator as the launcher does, in virtual time, and injects a scenario's faults.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use coordinator::task::{LocalReply, LocalTask, StoreReply, StoreTask};
use coordinator::{Coordinator, Entry, Input, Output, Promise, machines};
use plan::{HostId, HostList};
use proto::control::ControlRequest;
use proto::{Error, Event, Order, Plan, RequestId, Spec};
use snapshot::storage::Memory;
use wire::{DaemonId, Lane};

use super::callers::Callers;
use super::checks::{self, Checks};
use super::cluster::{Arrival, Cluster};
use super::injection::{self, Injections};
use super::lanes::Delays;
use super::record::{Record, Step, StepKind};
use super::scenario::{Fault, Scenario};
use super::store::Store;
use crate::agenda::Agenda;

/// How many of its last steps a run that fails prints.
const SHOWN_STEPS: usize = 25;
/// More turns than any modelled job needs. It ends a loop in which no time passes.
const MAX_TURNS: usize = 1_000_000;

/// Runs a job from its start to its end. Panics if a check fails.
pub fn run(scenario: &Scenario) -> Record {
    Driver::new(scenario, Memory::default(), false).run()
}

/// Runs a job from the newest snapshot that an `earlier` run has left, as `rankrun restart` does.
pub fn restart(scenario: &Scenario, earlier: &Record) -> Record {
    Driver::new(scenario, earlier.storage.clone(), true).run()
}

/// What is due on the launcher's own host.
enum Due {
    Store(RequestId, StoreTask),
    Local(RequestId, LocalTask),
    Input(Input),
    Fault(Fault),
}

struct Driver<'a> {
    scenario: &'a Scenario,
    coordinator: Coordinator,
    promise: Promise<()>,
    /// Stands for the virtual time 0.
    origin: Instant,
    now: Duration,
    agenda: Agenda<Due>,
    delays: Delays,
    /// The latest attempt's daemons, and whether they still run.
    cluster: Option<Cluster>,
    has_daemons: bool,
    /// The job before it has daemons.
    first_spec: Spec,
    store: Store,
    injections: Injections,
    callers: Callers,
    checks: Checks,
    record: Record,
}

/// Finds the launcher's own machine among the job's.
fn locate(spec: &mut Spec) {
    let home = spec.machines().iter().position(|machine| machine.name == spec.attempt.head);
    spec.attempt.home = home.map(|host| HostId(host as u32));
}

fn name(order: &Order) -> &'static str {
    match order {
        Order::Request(_, request) => request.name(),
        Order::Go(_) => "Go",
        Order::Hook(_) => "HookOrder",
        Order::Hurry => "Hurry",
        Order::Thaw => "Thaw",
        Order::Release => "Release",
        Order::Finish | Order::Kill | Order::KillSaved { .. } => "Kill",
        _ => "Other",
    }
}

impl<'a> Driver<'a> {
    fn new(scenario: &'a Scenario, storage: Memory, is_restart: bool) -> Self {
        let (store, mut plan, mut entry): (_, Plan, _) =
            (Store::open(&storage), scenario.plan(), Entry::default());
        if is_restart {
            let point =
                store.find_newest(None).ok().and_then(|newest| newest.point).expect("there is a snapshot");
            (plan.spec, entry.point) = (point.spec.clone(), Some(point));
        }
        locate(&mut plan.spec);
        let (origin, first_spec, mut agenda) = (Instant::now(), plan.spec.clone(), Agenda::new());
        let (coordinator, promise) = Coordinator::run(origin, plan, entry);
        injection::timed(scenario).for_each(|(time, fault)| agenda.add(time, Due::Fault(fault)));
        Self {
            now: Duration::ZERO,
            delays: Delays::new(scenario.seed),
            cluster: None,
            has_daemons: false,
            injections: Injections::new(scenario),
            callers: Callers::default(),
            checks: Checks::new(scenario.max_restarts),
            record: Record { storage, ..Record::default() },
            scenario,
            coordinator,
            promise,
            origin,
            agenda,
            first_spec,
            store,
        }
    }

    fn run(mut self) -> Record {
        if catch_unwind(AssertUnwindSafe(|| self.run_to_end())).is_err() {
            let last = self.record.steps.iter().enumerate().rev().take(SHOWN_STEPS).rev();
            let last = String::from_iter(last.map(|(index, step)| format!("\n{index}: {step:?}")));
            panic!("a check has failed with seed {:?} in {:?}{last}", self.scenario.seed, self.scenario);
        }
        Record { responses: self.callers.into_responses(), ..self.record }
    }

    fn run_to_end(&mut self) {
        self.carry_out_all();
        for _ in 0..MAX_TURNS {
            if let Some(outcome) = self.promise.take() {
                self.record.error = outcome.result.err();
                return self.checks.end(self.record.error.as_ref(), self.cluster.as_ref(), &self.store);
            }
            self.turn();
        }
        panic!("the job spins");
    }

    fn daemons(&mut self) -> Option<&mut Cluster> {
        self.cluster.as_mut().filter(|_| self.has_daemons)
    }

    fn spec(&self) -> &Spec {
        self.cluster.as_ref().map_or(&self.first_spec, Cluster::spec)
    }

    /// Goes on to the next thing that happens.
    fn turn(&mut self) {
        let deadline = self.coordinator.deadline().map(|deadline| deadline - self.origin);
        let times = [deadline, self.agenda.next_time(), self.daemons().and_then(|it| it.next_time())];
        let now = times
            .into_iter()
            .flatten()
            .min()
            .expect("the job waits for nothing, with no deadline")
            .max(self.now);
        self.now = now;
        self.checks.time(now);
        self.daemons().into_iter().for_each(|cluster| cluster.advance(now));

        if let Some((daemon, arrival)) = self.daemons().and_then(Cluster::pop) {
            self.arrive(daemon, arrival);
        } else if self.agenda.next_time() == Some(now)
            && let Some((_, due)) = self.agenda.pop()
        {
            match due {
                Due::Store(id, task) => self.perform_in_store(id, task),
                Due::Local(id, task) => self.perform_locally(id, task),
                Due::Input(input) => self.tell(input),
                Due::Fault(fault) => self.inject(fault, self.spec().hosts().last().copied()),
            }
        } else if deadline.is_some_and(|deadline| deadline <= now) {
            self.tell(Input::Tick);
        }
    }

    fn tell(&mut self, input: Input) {
        self.coordinator.handle(self.origin + self.now, input);
        self.carry_out_all();
    }

    fn soon(&mut self, due: Due) {
        self.agenda.add(self.now + self.delays.next(0), due);
    }

    fn carry_out_all(&mut self) {
        while let Some(output) = self.coordinator.poll() {
            match output {
                Output::Order(audience, order) => {
                    let cluster =
                        self.cluster.as_mut().filter(|_| self.has_daemons).expect("an order has daemons");
                    let snapshot = self.checks.order(&order, cluster);
                    self.record
                        .starts
                        .extend(snapshot.map(|seq| (seq, machines::list(&cluster.spec().machines()))));
                    let lane = order.message().lane;
                    for daemon in cluster.daemons().filter(|&daemon| audience.includes(daemon)) {
                        cluster.send(daemon, lane, Arrival::Order(order.clone()));
                    }
                }
                Output::Store(id, task) => self.soon(Due::Store(id, task)),
                Output::Local(id, task) => self.soon(Due::Local(id, task)),
                Output::Respond(id, response) => {
                    let spec = self.cluster.as_ref().map_or(&self.first_spec, Cluster::spec);
                    self.callers.respond(id, response, spec, &self.store);
                }
                Output::HangUp(id) => self.callers.hang_up(id),
                Output::Event(event) => self.note(event),
                Output::GiveUp(_) | Output::Streams(_) | Output::Suspend => {}
            }
        }
    }

    fn note(&mut self, event: Event) {
        if matches!(event, Event::Snapshot { .. } | Event::SnapshotFailed { .. }) {
            self.callers.note_snapshot();
        }
        if let (Event::SnapshotFailed { .. }, Some(cluster)) = (&event, self.daemons()) {
            cluster.daemons().for_each(|daemon| cluster.send(daemon, Lane::Bulk, Arrival::SnapshotOver));
        }
        self.record.events.push(event);
    }

    fn arrive(&mut self, daemon: DaemonId, arrival: Arrival) {
        let Some(cluster) = &self.cluster else { return };
        match arrival {
            Arrival::Report(report) => self.tell(Input::Report(daemon, report)),
            _ if cluster.is_gone(daemon) => {}
            Arrival::SnapshotOver => checks::after_failed_snapshot(cluster.state(daemon)),
            Arrival::Boot => {
                let fault = self.step("Boot", StepKind::Request(daemon));
                self.daemons().into_iter().for_each(|cluster| cluster.boot(daemon, fault));
            }
            // An order does not wait for a daemon that has yet to start.
            Arrival::Order(_) if !cluster.state(daemon).is_up => {}
            Arrival::Order(order) => {
                let is_request = matches!(order, Order::Request(..));
                let kind = if is_request { StepKind::Request(daemon) } else { StepKind::Order(daemon) };
                let fault = self.step(name(&order), kind);
                if let Some(cluster) = self.daemons() {
                    cluster.act(daemon, |host| host.obey(order, fault));
                }
            }
        }
    }

    fn perform_in_store(&mut self, id: RequestId, task: StoreTask) {
        let fault = self.step(task.name(), StepKind::Task);
        if fault == Some(Fault::StaleReply) {
            self.tell(Input::Stored(RequestId(id.0 - 1), Err(Error::launcher("stale"))));
        }
        if let (StoreTask::Commit(_), Some(cluster)) = (&task, &self.cluster) {
            checks::commit(cluster);
        }
        let reply = match fault {
            Some(Fault::Fails(kind)) => Err(Error::new(kind, "injected")),
            Some(Fault::WrongReply) => Ok(StoreReply::VerifyData(())),
            _ => self.store.perform(task).map_err(Error::from),
        };
        self.soon(Due::Input(Input::Stored(id, reply)));
    }

    fn perform_locally(&mut self, id: RequestId, task: LocalTask) {
        let fault = self.step(task.name(), StepKind::Task);
        if fault == Some(Fault::StaleReply) {
            self.tell(Input::Done(RequestId(id.0 - 1), Err(Error::launcher("stale"))));
        }
        self.has_daemons &= !matches!(task, LocalTask::StopDaemons(_));
        let reply = match (task, fault) {
            (_, Some(Fault::Fails(kind))) => Err(Error::new(kind, "injected")),
            (_, Some(Fault::WrongReply)) => Ok(LocalReply::ReadProgram(Default::default())),
            (LocalTask::ReadHostfile(_), _) => unreachable!("no simulated rank spawns"),
            (LocalTask::Locate(mut task), _) => {
                locate(&mut task.spec);
                Ok(LocalReply::Locate(task.spec))
            }
            (LocalTask::Regroup(_), _) => unreachable!("no host joins a simulated job"),
            (LocalTask::StartDaemons(start), _) => {
                assert!(!self.has_daemons, "two trees of daemons run at once");
                let dead = self.cluster.as_ref().map_or(BTreeSet::new(), |last| last.dead_machines().clone());
                self.cluster =
                    Some(Cluster::start(self.now, start.spec, self.scenario, &self.record.storage, dead));
                self.has_daemons = true;
                // The driver answers before it reads the root's first report.
                return self.tell(Input::Done(id, Ok(LocalReply::StartDaemons([0; 32]))));
            }
            (LocalTask::StopDaemons(_), _) => Ok(LocalReply::StopDaemons(())),
            (LocalTask::MarkInput(_), _) => Ok(LocalReply::MarkInput(())),
            (LocalTask::MarkOutput(_), _) => Ok(LocalReply::MarkOutput(true)),
            (LocalTask::RewindInput(_), _) => Ok(LocalReply::RewindInput(())),
            (LocalTask::RewindOutput(_), _) => Ok(LocalReply::RewindOutput(())),
            (other, _) => unreachable!("the modelled job needs no {}", other.name()),
        };
        self.soon(Due::Input(Input::Done(id, reply)));
    }

    /// Notes a step, and injects the faults that precede it. Returns the fault that changes its reply.
    fn step(&mut self, name: &'static str, kind: StepKind) -> Option<Fault> {
        let (daemon, machine) = match kind {
            StepKind::Request(daemon) | StepKind::Order(daemon) => {
                (Some(daemon), self.spec().host_name(daemon))
            }
            StepKind::Task => (None, String::new()),
        };
        let (before, in_reply) = self.injections.at(&self.record.steps, name, machine);
        self.record.steps.push(Step { time: self.now, name, kind });
        before.into_iter().for_each(|fault| self.inject(fault, daemon));
        in_reply
    }

    fn inject(&mut self, fault: Fault, daemon: Option<DaemonId>) {
        let spec = self.spec();
        let some_host = HostId(self.record.steps.len() as u32 % spec.job.placement.hosts().len());
        let daemon = daemon.unwrap_or(spec.daemon_on(some_host));
        let (machine, now) = (spec.host_name(daemon), self.now);
        if matches!(fault, Fault::Kill(_) | Fault::Signal(libc::SIGINT | libc::SIGQUIT)) {
            self.checks.note_interruption(now);
        }
        match (fault, self.daemons()) {
            (Fault::HostLost, Some(cluster)) => cluster.lose(daemon),
            (Fault::HostSilent, Some(cluster)) => cluster.silence(daemon),
            (Fault::HostPaused, Some(cluster)) => cluster.pause(daemon),
            (Fault::RankDies, Some(cluster)) => cluster.act(daemon, |host| host.kill(1, libc::SIGSEGV)),
            (Fault::RanksFinish, Some(cluster)) => cluster.act(daemon, |host| host.skip_work()),
            (Fault::PartDamaged, _) => self.store.damage().expect("memory does not fail"),
            (Fault::Signal(signal), _) => self.tell(Input::Signal(signal)),
            (Fault::OutputFails, _) => {
                if !self.coordinator.has_ended() {
                    self.checks.note_lost_output();
                }
                self.tell(Input::OutputFailed(Error::launcher("cannot write the output")));
            }
            (Fault::Kill(signal), _) => self.call(ControlRequest::Kill(signal)),
            (Fault::Checkpoint, _) => self.call(ControlRequest::Checkpoint { stop: false }),
            (Fault::CheckpointAndStop, _) => self.call(ControlRequest::Checkpoint { stop: true }),
            (Fault::Migrate, _) => {
                self.call(ControlRequest::Migrate { off: HostList::single(&machine), onto: None })
            }
            (Fault::Stacks, _) => self.call(ControlRequest::Stacks),
            _ => {}
        }
    }

    fn call(&mut self, request: ControlRequest) {
        let id = self.callers.call(request.clone());
        self.tell(Input::Control(id, request));
    }
}
