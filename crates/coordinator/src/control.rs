//! What the user wants of a job, through signals, commands and time limits. It outlasts each attempt.

mod caller;
mod queue;

use std::fmt::Display;
use std::rc::Rc;
use std::time::{Duration, Instant};

use plan::{Host, HostList, Rank};
use proto::control::{ControlRequest, JobState, Response, Way};
use proto::text::{period, typed};
use proto::{Error, Event, Kind, Limits, Order, Plan, Spec, Starter};
use wire::{Audience, DaemonId};

pub(crate) use self::caller::Caller;
pub(crate) use self::queue::{AfterCheckpoint, Checkpoint, CheckpointQueue};
use crate::interface::{Input, Output};
use crate::machines;
use crate::monitor::Monitor;
use crate::port::Port;

/// Slurm sends a signal to every node, and perhaps to the launcher. Copies within this time count as one.
const ECHO: Duration = Duration::from_secs(1);

/// How fast the user, or a time limit, wants the job over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shutdown {
    /// Ranks still get their grace period.
    Graceful,
    /// Nothing is waited for.
    Forced,
}

impl Shutdown {
    /// How fast a signal that stops the job does so, if the job `was_asked` to stop before.
    pub fn by(signal: i32, was_asked: bool, spec: &Spec) -> Self {
        // Only a person asks twice. `torchrun`'s workers get SIGQUIT, and time to handle it.
        match signal {
            libc::SIGQUIT if spec.job.elastic.is_none() => Self::Forced,
            libc::SIGINT | libc::SIGQUIT if was_asked => Self::Forced,
            _ => Self::Graceful,
        }
    }
}

/// What a command wants to know that only the hosts do.
#[derive(Clone, Copy)]
pub(crate) enum Question {
    Steps,
    Ranks,
    Stacks,
}

/// The last signal that was obeyed.
#[derive(Clone, Copy)]
struct LastSignal {
    number: i32,
    time: Instant,
    was_relayed: bool,
}

pub(crate) struct Control {
    port: Port,
    plan: Rc<Plan>,
    queue: CheckpointQueue,
    /// The spares that have not been used.
    spares: Vec<Host>,
    shutdown: Option<Shutdown>,
    /// When `--timeout` runs out, until it has.
    deadline: Option<Instant>,
    last_signal: Option<LastSignal>,
    /// The last signal that went to the ranks, though it would stop the job if the launcher got it.
    last_passed_on: Option<(i32, Instant)>,
    /// Whether the attempt that is starting goes on from a snapshot.
    is_resuming: bool,
    /// Why output was lost. It fails even a job that runs to its end before it can be stopped.
    output_failure: Option<Error>,
    /// What first asked for the job to end.
    interruption: Option<Error>,
    /// Whether the attempt has been ended only so that the next has other hosts.
    is_resizing: bool,
}

/// The failure that `signal` means, if it is one that stops the job.
pub fn stopped_by(signal: i32) -> Option<Error> {
    matches!(signal, libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGQUIT)
        .then(|| stopped(signal, sys::signal::name(signal)))
}

/// The failure that `request` means, if it is one that ends the job, and how fast.
pub fn killed_by(request: &ControlRequest) -> Option<(Error, Shutdown)> {
    let &ControlRequest::Kill(signal @ (libc::SIGTERM | libc::SIGINT | libc::SIGKILL)) = request else {
        return None;
    };
    let shutdown = if signal == libc::SIGKILL { Shutdown::Forced } else { Shutdown::Graceful };
    Some((stopped(signal, "`rankrun kill`"), shutdown))
}

fn stopped(signal: i32, by: impl Display) -> Error {
    Error::new(Kind::Signal(signal), format!("stopped by {by}"))
}

/// The failure of a job whose `--timeout` has run out.
pub fn timed_out(limits: &Limits) -> Error {
    let limit = period(limits.timeout.unwrap_or_default());
    Error::new(Kind::Timeout, format!("the job was ended after {limit}, as --timeout says"))
}

/// How `rankrun debug` gets to the machine of `rank`.
fn way(spec: &Spec, rank: Rank) -> Way {
    let (daemon, host) = (spec.daemon_of(rank), spec.machine(spec.job.placement.host_of(rank)));
    let slurm_job = spec.job.environment.iter().find(|(name, _)| name == "SLURM_JOB_ID");
    match (spec.step_node(daemon), slurm_job) {
        _ if spec.is_guest(daemon) || spec.attempt.starter == Starter::Agent && spec.is_remote(daemon) => {
            Way::Unknown
        }
        (Some(node), job) => {
            Way::Slurm(node, job.map(|(_, id)| id.display().to_string()).unwrap_or_default())
        }
        _ if spec.is_remote(daemon) => Way::Shell(spec.settings.ssh.clone(), machines::login(host)),
        _ => Way::Here,
    }
}

impl Control {
    pub fn new(port: Port, plan: Plan) -> Self {
        let (in_use, mut spares) =
            (std::cell::LazyCell::new(|| plan.spec.machines()), plan.policy.spares.clone());
        spares.retain(|spare| !machines::is_among(&in_use, spare));
        drop(in_use);
        Self {
            queue: CheckpointQueue::new(plan.policy.every),
            deadline: plan.limits.timeout.map(|timeout| port.now() + timeout),
            shutdown: None,
            last_signal: None,
            last_passed_on: None,
            is_resuming: false,
            output_failure: None,
            interruption: None,
            is_resizing: false,
            plan: Rc::new(plan),
            spares,
            port,
        }
    }

    pub fn port(&self) -> &Port {
        &self.port
    }

    pub fn plan(&self) -> &Rc<Plan> {
        &self.plan
    }

    pub fn queue(&self) -> &CheckpointQueue {
        &self.queue
    }

    pub fn queue_mut(&mut self) -> &mut CheckpointQueue {
        &mut self.queue
    }

    pub fn spares(&self) -> &[Host] {
        &self.spares
    }

    pub fn spares_mut(&mut self) -> &mut Vec<Host> {
        &mut self.spares
    }

    pub fn shutdown(&self) -> Option<Shutdown> {
        self.shutdown
    }

    pub fn shut_down(&mut self, shutdown: Shutdown) {
        self.shutdown = self.shutdown.max(Some(shutdown));
    }

    /// Whether nobody has asked for the job to end, so that another attempt may follow.
    pub fn may_go_on(&self) -> bool {
        self.shutdown.is_none() && !self.queue.is_stopping()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn has_timed_out(&self) -> bool {
        self.deadline.is_none() && self.plan.limits.timeout.is_some()
    }

    pub fn set_resuming(&mut self, is_resuming: bool) {
        self.is_resuming = is_resuming;
    }

    /// Ends the job with `error`, and with no recovery.
    pub fn interrupt(&mut self, monitor: &mut Monitor, error: Error, shutdown: Shutdown) {
        self.interruption.get_or_insert(error.clone());
        monitor.cause_mut().interrupt(error);
        self.shut_down(shutdown);
    }

    pub fn interruption(&self) -> Option<&Error> {
        self.interruption.as_ref()
    }

    /// What asks the ranks to end. `torchrun` passes on the signal that it got.
    pub fn ending_signal(&self) -> i32 {
        match self.interruption.as_ref().map(Error::kind) {
            Some(Kind::Signal(signal @ (libc::SIGINT | libc::SIGHUP | libc::SIGQUIT)))
                if self.plan.spec.job.elastic.is_some() =>
            {
                signal
            }
            _ => libc::SIGTERM,
        }
    }

    /// Ends the attempt so that the next has other hosts, after a snapshot if the job has them. A job that is ending
    /// anyway is left to end.
    pub fn resize(&mut self, monitor: &mut Monitor, why: Error) {
        let is_ending = monitor.state() == JobState::Ending || !monitor.processes().exited().is_empty();
        if is_ending || monitor.cause().has_failed() || !self.may_go_on() {
            return;
        }
        if monitor.spec().is_savable() && monitor.is_running() {
            self.queue.add(AfterCheckpoint::Resize);
        } else {
            self.is_resizing = true;
            monitor.cause_mut().interrupt(why);
        }
    }

    /// Whether the last attempt was ended by [`Self::resize`].
    pub fn take_resize(&mut self) -> bool {
        std::mem::take(&mut self.is_resizing)
    }

    pub fn host_leaving(&mut self, monitor: &mut Monitor, daemon: DaemonId, signal: i32) {
        let by = format!("{} on {}", sys::signal::name(signal), monitor.spec().host_name(daemon));
        self.resize(monitor, stopped(signal, by));
    }

    /// Takes what came while the last daemons were ending. Returns the first failure among it.
    pub fn take_late_inputs(&mut self) -> Result<(), Error> {
        let failure = self.port.take_kept().into_iter().find_map(|input| match input {
            Input::Signal(signal) if Some(signal) != self.plan.policy.signal => stopped_by(signal),
            Input::Control(_, request) => killed_by(&request).map(|(error, _)| error),
            Input::OutputFailed(error) => Some(error),
            _ => None,
        });
        let Some(failure) = self.output_failure.take().or(failure) else { return Ok(()) };
        self.shut_down(Shutdown::Graceful);
        Err(failure)
    }

    /// The job is saved if it can be: a `| tee log` dies of the very signal that asks for the last snapshot.
    pub fn output_failed(&mut self, monitor: &mut Monitor, error: Error) {
        self.output_failure.get_or_insert(error.clone());
        self.save_and_stop(monitor, error);
    }

    /// Ends the job with `error`, unless it can be saved and stopped.
    pub fn save_and_stop(&mut self, monitor: &mut Monitor, error: Error) {
        if monitor.spec().is_savable() && monitor.is_running() {
            self.queue.add(AfterCheckpoint::Stop).otherwise.get_or_insert(error);
        } else {
            self.interrupt(monitor, error, Shutdown::Graceful);
        }
    }

    /// Acts on `--timeout`, if it has run out.
    pub fn check_deadline(&mut self, monitor: &mut Monitor) {
        if self.deadline.take_if(|deadline| *deadline <= self.port.now()).is_some() {
            self.save_and_stop(monitor, timed_out(&self.plan.limits));
        }
    }

    pub fn allocation_ending(&mut self, left: Duration) {
        self.port.emit(Event::AllocationEnding(left));
        self.queue.add(AfterCheckpoint::Stop);
    }

    /// Takes a signal that the launcher got.
    pub fn signal(&mut self, monitor: &mut Monitor, signal: i32) {
        self.obey_once(monitor, signal, false);
    }

    /// Takes a signal that `daemon`, or its stand-in before Slurm, got.
    pub fn daemon_signal(&mut self, monitor: &mut Monitor, daemon: DaemonId, signal: i32) {
        match signal {
            libc::SIGTERM => {
                let by = format!("a SIGTERM to the daemon on {}", monitor.spec().host_name(daemon));
                self.terminate(monitor, signal, by);
            }
            // Sent to the launcher these stop the job, but `sbatch --signal=INT` is meant for the program.
            libc::SIGHUP | libc::SIGINT | libc::SIGQUIT
                if !self.plan.policy.saves_and_stops(signal) && Some(signal) != self.plan.policy.signal =>
            {
                let now = self.port.now();
                if self.last_passed_on.is_none_or(|(last, time)| last != signal || now - time >= ECHO) {
                    self.last_passed_on = Some((signal, now));
                    self.pass_on(monitor, signal);
                }
            }
            _ => self.obey_once(monitor, signal, true),
        }
    }

    /// Takes a signal that the rankrun got which has joined the job for `daemon`.
    pub fn follower_signal(&mut self, monitor: &mut Monitor, daemon: DaemonId, signal: i32) {
        let by = format!("{} on {}", sys::signal::name(signal), monitor.spec().host_name(daemon));
        if self.plan.policy.saves_and_stops(signal) {
            self.terminate(monitor, signal, by);
        } else if stopped_by(signal).is_some() && Some(signal) != self.plan.policy.signal {
            self.interrupt(monitor, stopped(signal, by), Shutdown::Graceful);
        } else if monitor.spec().is_savable() {
            self.queue.add(AfterCheckpoint::Continue);
        }
    }

    pub fn follower_timed_out(&mut self, monitor: &mut Monitor, daemon: DaemonId) {
        if self.plan.limits.timeout.is_some() {
            self.deadline = None;
            self.save_and_stop(monitor, timed_out(&self.plan.limits));
        } else {
            let by = format!("--timeout on {}", monitor.spec().host_name(daemon));
            self.terminate(monitor, libc::SIGTERM, by);
        }
    }

    fn obey_once(&mut self, monitor: &mut Monitor, number: i32, was_relayed: bool) {
        let time = self.port.now();
        let is_echo = |last: LastSignal| {
            last.number == number && (last.was_relayed || was_relayed) && time - last.time < ECHO
        };
        if !self.last_signal.is_some_and(is_echo) {
            self.last_signal = Some(LastSignal { number, time, was_relayed });
            self.obey(monitor, number);
        }
    }

    fn obey(&mut self, monitor: &mut Monitor, signal: i32) {
        if self.plan.policy.saves_and_stops(signal) {
            self.terminate(monitor, signal, sys::signal::name(signal));
        } else if Some(signal) == self.plan.policy.signal {
            self.queue.add(AfterCheckpoint::Continue);
        } else if let Some(error) = stopped_by(signal) {
            self.interrupt(monitor, error, Shutdown::by(signal, self.shutdown.is_some(), &self.plan.spec));
        } else {
            self.pass_on(monitor, signal);
            if signal == libc::SIGTSTP {
                self.port.send(Output::Suspend);
            }
        }
    }

    fn pass_on(&self, monitor: &Monitor, signal: i32) {
        if monitor.state() != JobState::Starting {
            self.port.order(Audience::ALL, Order::Signal(signal));
        }
    }

    fn terminate(&mut self, monitor: &mut Monitor, signal: i32, by: impl Display) {
        let error = stopped(signal, by);
        if monitor.state() == JobState::Starting && self.is_resuming {
            let what = format!("{error} before the job had resumed; its snapshot stands");
            self.interrupt(monitor, Error::new(Kind::Saved, what), Shutdown::Graceful);
        } else {
            self.save_and_stop(monitor, error);
        }
    }

    /// Serves a command. Gives the caller back if the hosts have to be asked.
    pub fn serve(
        &mut self,
        monitor: &mut Monitor,
        caller: Caller,
        request: ControlRequest,
    ) -> Option<(Caller, Question)> {
        let spec = monitor.spec().clone();
        if let Some((error, shutdown)) = killed_by(&request) {
            self.interrupt(monitor, error, shutdown);
            caller.hold();
            return None;
        }
        match request {
            ControlRequest::State => {
                caller.tell(Response::State(
                    monitor.state(),
                    machines::distinct(&spec.machines()).len() as u32,
                ));
            }
            ControlRequest::Ranks => return Some((caller, Question::Ranks)),
            ControlRequest::Steps if spec.job.is_script => return Some((caller, Question::Steps)),
            ControlRequest::Steps => caller.tell(Response::Done),
            ControlRequest::Way(rank) if rank < spec.job.placement.size() => {
                caller.tell(Response::Way(way(&spec, Rank(rank))))
            }
            ControlRequest::Way(rank) => caller.refuse(Error::usage(format!(
                "it has no rank {rank}; its last is {}",
                spec.job.placement.size() - 1
            ))),
            ControlRequest::Settings => {
                caller.tell(Response::Settings(self.plan.spec.settings.clone().into()))
            }
            ControlRequest::Checkpoint { .. } | ControlRequest::Migrate { .. } if !spec.is_savable() => {
                caller.refuse(
                    Error::launcher("checkpoints are not enabled for it")
                        .help("start the job with --checkpoint-dir DIR"),
                )
            }
            ControlRequest::Checkpoint { stop } => {
                self.queue
                    .add_for(caller, if stop { AfterCheckpoint::Stop } else { AfterCheckpoint::Continue });
            }
            _ if monitor.state() == JobState::Starting => {
                caller.refuse(Error::launcher("its ranks have not started yet"));
            }
            ControlRequest::Migrate { off, onto } => match self.plan_move(monitor, &off, onto.as_ref()) {
                Ok(machines) => self.queue.add_for(caller, AfterCheckpoint::Move(machines)),
                Err(why) => caller.refuse(why),
            },
            ControlRequest::Kill(signal) => {
                self.port.order(Audience::ALL, Order::Signal(signal));
                caller.tell(Response::Done);
            }
            ControlRequest::Stacks => return Some((caller, Question::Stacks)),
        }
        None
    }

    /// The machine of each host after a move, or why there can be none.
    fn plan_move(
        &self,
        monitor: &Monitor,
        off: &HostList,
        onto: Option<&HostList>,
    ) -> Result<Vec<Host>, Error> {
        let (spec, refusal) = (monitor.spec(), |why: &str, help: &str| Error::launcher(why).help(help));
        let present = spec.machines();
        let mut targets = onto.map_or(&self.spares[..], HostList::hosts).to_vec();
        targets.retain(|target| onto.is_some() || !machines::is_among(&present, target));
        if let Some(stranger) = off.hosts().iter().find(|machine| !machines::is_among(&present, machine)) {
            let detail = format!("it runs on {:.400}", machines::list(&present));
            Err(Error::launcher(format!("it has no ranks on {}", stranger.name)).detail(detail))
        } else if let Some(both) = targets.iter().find(|target| machines::is_among(off.hosts(), target)) {
            Err(Error::launcher(format!("{} is named by both --off and --onto", both.name)))
        } else if spec.attempt.starter == Starter::Join {
            let help = format!(
                "stop it with `rankrun checkpoint {} --term`, and join again with --resume",
                spec.job.id
            );
            Err(refusal("its hosts have joined it by themselves", &help))
        } else if self.queue.is_moving() {
            Err(refusal("it is being moved already", "try again when that is done"))
        } else if !monitor.can_restore() {
            let why = "a current host cannot restore snapshots, so a failed migration would lose the job";
            let hosts = typed(machines::list(&present));
            Err(refusal(why, &format!("`rankrun doctor -H {hosts}` says why it cannot")))
        } else {
            let moved = machines::evacuate(spec, off.hosts(), &mut targets);
            moved.ok_or_else(|| refusal("that would leave it no host", "name another with --onto"))
        }
    }
}
