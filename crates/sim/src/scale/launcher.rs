//! A simulated launcher: it drives the real coordinator, and notes when the job gets where.

use std::time::{Duration, Instant};

use coordinator::task::{LocalReply, LocalTask};
use coordinator::{Coordinator, Entry, Input, Output, Promise};
use plan::Host;
use proto::{Order, Plan, Report, Settings};
use wire::{Audience, Message};

use super::model::{Model, Outcome};
use crate::job;

/// A login's environment is about this large.
const ENVIRONMENT_BYTES: usize = 4 << 10;

pub(super) fn plan(model: &Model) -> Result<Plan, plan::Error> {
    let name = |host: u32| match model.odd_names {
        true => format!("worker-{:08x}.cluster", host.wrapping_mul(0x9e37_79b9)),
        false => format!("node{host:06}"),
    };
    let hosts = (0..model.hosts).map(|host| Host { name: name(host), user: None, slots: model.ppn });
    let settings = Settings { fanout: model.fanout, host_timeout: model.host_timeout, ..Settings::default() };
    let mut plan = job::plan(hosts, settings)?;
    plan.spec.job.environment = vec![("ALL".into(), "x".repeat(ENVIRONMENT_BYTES).into())];
    Ok(plan)
}

/// What the launcher does to the root daemon.
pub(super) enum Action {
    Start,
    Send(Audience, Message),
    Stop,
}

pub(super) struct Launcher {
    coordinator: Coordinator,
    promise: Promise<()>,
    /// Stands for the virtual time 0.
    origin: Instant,
    /// The hosts that have yet to report that their ranks run.
    unstarted: u32,
    has_failed: bool,
}

impl Launcher {
    pub fn new(plan: Plan) -> Self {
        let (origin, unstarted) = (Instant::now(), plan.spec.job.placement.hosts().len());
        let (coordinator, promise) = Coordinator::run(origin, plan, Entry::default());
        Self { coordinator, promise, origin, unstarted, has_failed: false }
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// When it wants an [`Input::Tick`].
    pub fn deadline(&self) -> Option<Duration> {
        self.coordinator.deadline().map(|deadline| deadline - self.origin)
    }

    pub fn take(&mut self, now: Duration, input: Input, outcome: &mut Outcome) -> Vec<Action> {
        if let Input::Report(_, Report::Started(_)) = input {
            self.unstarted -= 1;
            outcome.launched = (self.unstarted == 0).then_some(now.as_secs_f64());
        }
        self.coordinator.handle(self.origin + now, input);

        let mut actions = Vec::new();
        while let Some(output) = self.coordinator.poll() {
            match output {
                Output::Order(audience, order) => {
                    if let Order::Go(_) = order {
                        outcome.ready = Some(now.as_secs_f64());
                    }
                    actions.push(Action::Send(audience, order.message()));
                }
                Output::Local(id, task) => {
                    let reply = perform(task, &mut actions);
                    self.coordinator.handle(self.origin + now, Input::Done(id, Ok(reply)));
                }
                _ => {}
            }
        }
        match self.promise.take().map(|end| end.result) {
            Some(Ok(())) => outcome.ended = Some(now.as_secs_f64()),
            Some(Err(_)) => self.has_failed = true,
            None => {}
        }
        actions
    }
}

fn perform(task: LocalTask, actions: &mut Vec<Action>) -> LocalReply {
    match task {
        LocalTask::RewindInput(_) => LocalReply::RewindInput(()),
        LocalTask::StartDaemons(_) => {
            actions.push(Action::Start);
            LocalReply::StartDaemons([0; 32])
        }
        LocalTask::StopDaemons(_) => {
            actions.push(Action::Stop);
            LocalReply::StopDaemons(())
        }
        other => unreachable!("a job without snapshots needs no {}", other.name()),
    }
}
