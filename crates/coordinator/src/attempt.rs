//! One tree of daemons, from its start to its end, and all that goes on around it in any phase.
//!
//! A phase is a plain sequence of steps. Whenever it waits, it does so in [`Attempt::wait`], which serves reports,
//! signals and commands, and hands back only what the phase may be waiting for.

mod blame;
mod inquiries;
mod job_requests;
mod poll;
mod watchdog;

use std::rc::Rc;
use std::time::{Duration, Instant};

use plan::HostId;
use proto::{Ask, Error, Event, Go, Order, Plan, Report, Spec};
use snapshot::PartSummary;
use tracing::info;
use wire::{Audience, DaemonId, Epoch};

use self::inquiries::Inquiries;
pub(crate) use self::inquiries::USAGE_TIMEOUT;
pub(crate) use self::job_requests::Spawn;
use self::job_requests::{Asker, JobRequests};
use self::watchdog::Watchdog;
use crate::control::{AfterCheckpoint, Caller, Control, Shutdown};
use crate::interface::{Input, Output};
use crate::monitor::Monitor;
use crate::port::{self, Family, Port};
use crate::task::{RestorePoint, StartDaemons, StopDaemons};

/// Why a phase was broken off.
pub(crate) enum PhaseError {
    /// The job has failed or was stopped, and the monitor knows why.
    Ending,
    /// These hosts could not take a step. Never empty.
    Hosts(Vec<(DaemonId, Error)>),
    /// The launcher could not.
    Launcher(Error),
}

impl From<Error> for PhaseError {
    fn from(error: Error) -> Self {
        Self::Launcher(error)
    }
}

/// What the hosts have been asked to do with the ranks' libfabric layer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FabricState {
    Unused,
    Running,
    Draining,
    Closed,
}

pub(crate) struct Attempt<'a> {
    control: &'a mut Control,
    monitor: Monitor,
    job_requests: JobRequests,
    inquiries: Inquiries,
    watchdog: Watchdog,
    /// How many snapshots the daemons have been told of.
    checkpoints_begun: u64,
    /// The snapshot that the ranks have last passed or gone back to, and its parts.
    latest: Option<(u64, Vec<PartSummary>)>,
    last_cut: Option<Instant>,
    fabric: FabricState,
    secret: [u8; 32],
    /// What the daemons were told to start their ranks with, for those that are added later.
    go: Option<Go>,
}

impl<'a> Attempt<'a> {
    /// Starts the root daemon, which starts the others.
    pub async fn begin(control: &'a mut Control, spec: Spec, epoch: Epoch) -> Result<Self, Error> {
        let (port, spec) = (control.port().clone(), Rc::new(spec));
        let secret = port.perform(StartDaemons { spec: spec.clone(), epoch }).await?;
        let monitor = Monitor::new(port, control.plan().clone(), spec);
        Ok(Self {
            watchdog: Watchdog::new(control.plan().limits.hang_timeout),
            control,
            monitor,
            job_requests: JobRequests::default(),
            inquiries: Inquiries::default(),
            checkpoints_begun: 0,
            latest: None,
            last_cut: None,
            fabric: FabricState::Unused,
            secret,
            go: None,
        })
    }

    /// Ends the daemons. Returns why the attempt failed, if it did.
    pub async fn end(mut self) -> Result<(), Error> {
        self.inquiries.answer(&self.monitor, None);
        // This says nothing about the ranks, and must not make a job that has finished run again.
        if let Err(error) = self.port().perform(StopDaemons { timeout: self.shutdown_timeout() }).await {
            self.port().emit(Event::Warning(error));
        }
        info!("the daemons have ended");
        self.monitor.into_outcome()
    }

    /// How long hosts get to confirm the end of a job that is stopped.
    pub fn shutdown_timeout(&self) -> Duration {
        Duration::from_secs(if self.is_forced() { 1 } else { 3 })
    }

    pub fn port(&self) -> &Port {
        self.control.port()
    }

    pub fn now(&self) -> Instant {
        self.port().now()
    }

    pub fn plan(&self) -> Rc<Plan> {
        self.control.plan().clone()
    }

    pub fn spec(&self) -> Rc<Spec> {
        self.monitor.spec().clone()
    }

    pub fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    pub fn monitor_mut(&mut self) -> &mut Monitor {
        &mut self.monitor
    }

    pub fn fabric(&self) -> FabricState {
        self.fabric
    }

    pub fn set_fabric(&mut self, state: FabricState) {
        self.fabric = state;
    }

    pub fn control(&self) -> &Control {
        self.control
    }

    pub fn control_mut(&mut self) -> &mut Control {
        self.control
    }

    /// Has the daemons start their ranks.
    pub fn go(&mut self, go: Go) {
        self.port().order(Audience::ALL, Order::Go(go.clone()));
        self.go = Some(Go { resumed_without: None, ..go });
    }

    /// Has `daemons`, which were added since, get ready to start ranks.
    pub fn repeat_go(&self, daemons: Audience) {
        if let Some(go) = &self.go {
            self.port().order(daemons, Order::Go(go.clone()));
        }
    }

    /// Signs the requests between restored hosts' resolvers.
    pub fn secret(&self) -> [u8; 32] {
        self.secret
    }

    /// Whether the attempt has to be ended.
    pub fn has_failed(&self) -> bool {
        self.monitor.cause().has_failed()
    }

    /// Whether there is nothing left to run or save.
    pub fn is_over(&self) -> bool {
        self.has_failed() || self.monitor.processes().have_all_ended()
    }

    pub fn is_forced(&self) -> bool {
        self.control.shutdown() == Some(Shutdown::Forced)
    }

    /// Ends the job with `error`, and with no recovery.
    pub fn interrupt(&mut self, error: Error) {
        self.control.interrupt(&mut self.monitor, error, Shutdown::Graceful);
    }

    /// Makes the error of a phase the attempt's.
    pub fn fail(&mut self, failure: PhaseError) {
        let cause = self.monitor.cause_mut();
        match failure {
            PhaseError::Ending => {}
            PhaseError::Hosts(errors) => {
                errors.into_iter().for_each(|(daemon, it)| cause.host_failed(daemon, it))
            }
            PhaseError::Launcher(error) => cause.interrupt(error),
        }
    }

    /// Whether the attempt has failed because it made no progress.
    pub fn is_hung(&self) -> bool {
        self.watchdog.has_found_hang()
    }

    /// Whether the ranks have been seen to make progress since the snapshot that they last passed, or their start.
    pub fn has_progressed(&self) -> bool {
        self.last_cut.is_some_and(|cut| self.watchdog.has_progressed_after(cut))
    }

    /// Notes the moment of that snapshot.
    pub fn note_cut(&mut self, moment: Instant) {
        self.last_cut = Some(moment);
        self.watchdog.note_cut(moment);
    }

    /// Whether ranks have spawned others, or used published names.
    pub fn is_dynamic(&self) -> bool {
        self.job_requests.is_dynamic()
    }

    pub fn take_spawn(&mut self) -> Option<Spawn> {
        self.job_requests.take_spawn()
    }

    /// Notes that the daemons are about to hear of another snapshot.
    pub fn count_checkpoint(&mut self) {
        self.checkpoints_begun += 1;
    }

    /// Notes that the ranks go on from `point`.
    pub fn pass(&mut self, point: &RestorePoint) {
        self.latest = Some((point.seq, point.parts.clone()));
    }

    /// The part that `host` has in the snapshot that the ranks have last passed, and that snapshot's number.
    pub fn latest_part(&self, host: HostId) -> Option<(u64, PartSummary)> {
        let (seq, parts) = self.latest.as_ref()?;
        Some((*seq, *parts.get(host.0 as usize)?))
    }

    /// Sends `order` to the daemons that have ranks.
    pub fn order_hosts(&self, order: Order) {
        let idle_root = self.monitor.spec().attempt.home.is_none().then_some(DaemonId::ROOT);
        self.port().order(Audience::AllBut(idle_root.into_iter().collect()), order);
    }

    /// Has the driver do `task`, and keeps the job served meanwhile. Only a forced shutdown gives up on it.
    pub async fn perform<F: Family, T: Ask<F, F::Reply>>(&mut self, task: T) -> Result<T::Reply, PhaseError> {
        if self.is_forced() {
            return Err(PhaseError::Ending);
        }
        let id = self.port().begin_task::<F>(task.into());
        while !self.is_forced() {
            if let Some(Ok(result)) = self.wait(None).await.map(|input| F::result(input, id)) {
                return Ok(port::unwrap::<T, _, _>(result?)?);
            }
        }
        self.port().send(Output::GiveUp(id));
        Err(PhaseError::Ending)
    }

    /// Keeps the job served until `deadline`, or until `is_done` says so.
    pub async fn wait_until(&mut self, deadline: Option<Instant>, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self) && deadline.is_none_or(|deadline| self.now() < deadline) {
            self.wait(deadline).await;
        }
    }

    /// Waits for one input, or `deadline`, and deals with it. Returns it if the present phase may be waiting for it.
    pub async fn wait(&mut self, deadline: Option<Instant>) -> Option<Input> {
        self.watchdog.advance(self.control.port(), &mut self.monitor);
        let own = [
            self.control.deadline(),
            self.job_requests.deadline(),
            self.inquiries.deadline(),
            self.watchdog.deadline(&self.monitor),
        ];
        let input = self.port().next(own.into_iter().chain([deadline]).flatten().min()).await;
        let rest = self.take(input);

        let port = self.control.port();
        self.inquiries.answer(&self.monitor, Some(port.now()));
        self.watchdog.advance(port, &mut self.monitor);
        if self.job_requests.deadline().is_some_and(|deadline| deadline <= port.now()) {
            self.job_requests.answer_lookups(port);
        }
        self.control.check_deadline(&mut self.monitor);
        rest
    }

    fn take(&mut self, input: Input) -> Option<Input> {
        let Self { control, monitor, .. } = self;
        match input {
            Input::Report(from, report) => return self.hear(from, report).map(|it| Input::Report(from, it)),
            Input::Control(id, request) => {
                let (caller, question) =
                    control.serve(monitor, Caller::new(control.port().clone(), id), request)?;
                self.inquiries.add(control.port(), monitor, caller, question);
            }
            Input::Signal(signal) => control.signal(monitor, signal),
            Input::FollowerSignal(daemon, signal) => control.follower_signal(monitor, daemon, signal),
            Input::FollowerTimedOut(daemon) => control.follower_timed_out(monitor, daemon),
            Input::HostLeaving(daemon, signal) => control.host_leaving(monitor, daemon, signal),
            Input::HostsCame => control.resize(monitor, Error::launcher("more hosts have joined the job")),
            Input::AllocationHalfOver => drop(control.queue_mut().add(AfterCheckpoint::Continue)),
            Input::AllocationEnding(left) => control.allocation_ending(left),
            Input::OutputFailed(error) => control.output_failed(monitor, error),
            Input::InputFailed(error) => self.interrupt(error),
            Input::Tick => {}
            Input::Stored(..) | Input::Done(..) | Input::Resumed => return Some(input),
        }
        None
    }

    fn hear(&mut self, from: DaemonId, report: Report) -> Option<Report> {
        let Self { control, monitor, .. } = self;
        match report {
            Report::Reply(id, reply, _) if self.inquiries.awaits(id) => {
                self.inquiries.add_reply(id, from, reply)
            }
            Report::Reply(id, reply, _) if self.watchdog.awaits(id) => self.watchdog.add_reply(from, reply),
            // What ranks write in a grace period would spoil the other job's files.
            Report::LockLost(error) => control.interrupt(monitor, error, Shutdown::Forced),
            Report::Warning(warning) => control.port().emit(Event::Warning(warning)),
            Report::Signalled(signal) => control.daemon_signal(monitor, from, signal),
            Report::JobRequest(number, rank, request) => {
                let rank = (rank, monitor.spec().job.placement.size());
                self.job_requests.serve(control.port(), Asker(from, number), rank, request);
            }
            // Ignore a request that was sent before the daemon saw the latest snapshot begin. That snapshot serves it.
            Report::CheckpointWanted(seen) => {
                if seen == self.checkpoints_begun && monitor.spec().is_savable() {
                    control.queue_mut().add(AfterCheckpoint::Continue);
                }
            }
            Report::Network(network) => {
                control.port().emit(network.map_or_else(Event::Warning, Event::Network))
            }
            Report::Unrecorded(interval, why) => {
                let now = control.port().now();
                let wait = control.queue_mut().note_unrecorded(interval, now);
                control.port().emit(Event::ChangeUnrecorded { why, wait });
            }
            report => return monitor.hear(from, report),
        }
        None
    }
}
