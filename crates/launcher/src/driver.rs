//! The launcher's event loop: gives a coordinator all that happens, and does what it says.
//!
//! The ranks' output and stdin flow through here without the coordinator. One task of the coordinator's is done at a
//! time, and whenever that waits, it keeps the loop turning.

mod reporter;
mod summary;
mod tasks;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use coordinator::{CallId, Coordinator, Input, Outcome, Output, Promise, StreamOrder};
use link::wait::{self, Signals};
use parking_lot::Mutex;
use proto::control::{JobState, Response};
use proto::{Error, Event, Loss, Order, Plan, Report, RequestId, Spec, StartRequest};
use wire::{Audience, DaemonId, Identity};

use self::reporter::Reporter;
use self::summary::Summary;
use self::tasks::{Marking, Task};
use crate::console;
use crate::control::Call;
use crate::followers::{self, Followers};
use crate::frontend::{Arrival, Frontend};
use crate::root::Root;
use crate::stdin::Stdin;
use crate::store_tasks::Store;
use crate::walltime::Walltime;

/// How long the launcher waits for its orders to leave before it stops itself.
const SUSPEND_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Driver {
    coordinator: Coordinator,
    plan: Plan,
    state: JobState,
    frontend: Frontend,
    reporter: Reporter,
    summary: Option<Summary>,
    stdin: Stdin,
    walltime: Walltime,
    daemons: Option<Daemons>,
    /// The other hosts' launchers, in a job that they have joined.
    followers: Option<Followers>,
    /// Shared with the thread that does a task, which may outlast the launcher's wish to wait for it.
    store: Option<Arc<Mutex<Store>>>,
    /// The commands that wait for the coordinator's response, and how many have called.
    calls: (BTreeMap<CallId, Call>, u64),
    /// The tasks that the coordinator waits for. The first is being done.
    tasks: VecDeque<(RequestId, Option<Task>)>,
    marking: Marking,
    has_lost_output: bool,
    is_suspending: bool,
    /// Puts off the snapshots of the script whose step this is, until the ranks run.
    gate: Option<pool::Gate>,
}

/// One attempt's tree of daemons.
struct Daemons {
    root: Root,
    identity: Identity,
    spec: Rc<Spec>,
}

/// What a launcher has besides its plan.
#[derive(Default)]
pub(crate) struct Resources {
    pub store: Option<Store>,
    pub followers: Option<Followers>,
    /// How long the snapshot that the job goes on from took, if that is known.
    pub saving_time: Option<Duration>,
    /// Whether the launcher may change nothing in the checkpoint directory, and so keeps no output and no mailbox there.
    pub is_dry_run: bool,
}

/// Sees the command that `begin` starts to its end. A failure's message has been shown, if it is silent.
pub(crate) async fn drive<T>(
    signals: Signals,
    plan: Plan,
    Resources { store, followers, saving_time, is_dry_run }: Resources,
    begin: impl FnOnce(Instant, Plan) -> (Coordinator, Promise<T>),
) -> Result<T, Error> {
    let checkpoints = store.as_ref().map(Store::location).filter(|_| !is_dry_run);
    let frontend = Frontend::open(signals, &plan, checkpoints)?;
    let (coordinator, promise) = begin(Instant::now(), plan.clone());
    let stdin = Stdin::new(&plan);
    let mut driver = Driver {
        coordinator,
        state: JobState::Starting,
        frontend,
        reporter: Reporter::new(plan.spec.attempt.log_filter.is_some()),
        summary: plan.presentation.has_summary.then(Summary::new),
        marking: Marking::new(&stdin),
        stdin,
        walltime: Walltime::new(checkpoints.is_some(), plan.policy.margin, saving_time),
        daemons: None,
        followers,
        store: store.map(|store| Arc::new(Mutex::new(store))),
        calls: Default::default(),
        tasks: VecDeque::new(),
        has_lost_output: false,
        is_suspending: false,
        gate: None,
        plan,
    };
    driver.obey();
    let Outcome { result, shutdown, timeout } = loop {
        if let Some(outcome) = promise.take() {
            break outcome;
        } else if !driver.do_next_task().await {
            driver.turn(None).await;
        }
    };

    driver.gate = None;
    let Driver { mut frontend, followers, store, calls, reporter, summary, .. } = driver;
    let status = result.as_ref().map(drop).map_err(Error::clone);
    drop(reporter);
    summary.into_iter().for_each(|summary| frontend.set_last_words(summary.finish()));
    calls.0.into_values().for_each(|call| frontend.hold(call));
    if let Some(followers) = followers {
        followers.dismiss(&status).await;
    }
    frontend.close(Outcome { result: status, shutdown, timeout }, store).await.and(result)
}

impl Driver {
    /// Waits for one thing to happen, or for `deadline`, and deals with it.
    async fn turn(&mut self, deadline: Option<Instant>) {
        if std::mem::take(&mut self.is_suspending) {
            return self.suspend().await;
        }
        let is_feeding =
            self.state == JobState::Running || self.state == JobState::Saving && self.stdin.is_reading();
        tokio::select! {
            Some(arrival) = async { Some(self.daemons.as_mut()?.root.next().await) } => self.receive(arrival),
            arrival = self.frontend.next() => self.serve(arrival),
            piece = self.stdin.next(), if is_feeding => self.feed(piece),
            Some(input) = async { Some(self.followers.as_mut()?.next().await) } => self.tell(input),
            input = self.walltime.next(), if self.state == JobState::Running => self.tell(input),
            () = wait::until(self.coordinator.deadline()) => self.tell(Input::Tick),
            () = wait::until(self.reporter.deadline()) => self.reporter.draw(),
            () = wait::until(deadline) => {}
        }
    }

    fn tell(&mut self, input: Input) {
        self.coordinator.handle(Instant::now(), input);
        self.obey();
    }

    fn obey(&mut self) {
        self.reporter.show_own_log(self.frontend.console());
        while let Some(output) = self.coordinator.poll() {
            match output {
                Output::Order(audience, order) => self.order(audience, &order),
                Output::Store(id, task) => self.tasks.push_back((id, Some(Task::Store(task)))),
                Output::Local(id, task) => self.tasks.push_back((id, Some(Task::Local(task)))),
                Output::GiveUp(id) => self.tasks.retain(|(task, _)| *task != id),
                Output::Streams(order) => self.change_streams(order),
                Output::Respond(id, response) => self.respond(id, response),
                Output::HangUp(id) => drop(self.calls.0.remove(&id)),
                Output::Event(event) => self.note(event),
                Output::Suspend => self.is_suspending = true,
            }
        }
    }

    fn order(&self, audience: Audience, order: &Order) {
        self.daemons.iter().for_each(|daemons| daemons.root.send(audience.clone(), order.message()));
    }

    fn respond(&self, id: CallId, response: Response) {
        self.calls.0.get(&id).into_iter().for_each(|call| call.tell(response.clone()));
    }

    fn note(&mut self, event: Event) {
        match event {
            Event::StateChanged(state) => {
                self.state = state;
                self.gate.take_if(|_| state != JobState::Starting);
            }
            Event::Snapshot { cost, .. } => self.walltime.note_snapshot(cost.duration),
            Event::SnapshotFailed { .. } => self.walltime.try_again(),
            _ => {}
        }
        crate::events::note(&event);
        self.summary.iter_mut().for_each(|summary| summary.note(&event));
        self.reporter.show(self.frontend.console(), event);
    }

    fn change_streams(&mut self, order: StreamOrder) {
        let console = self.frontend.console();
        match order {
            StreamOrder::FeedInput(readers) => self.stdin.begin(readers.into_iter()),
            StreamOrder::DropReader(daemon) => self.stdin.taken(daemon, None),
            StreamOrder::Grow(spec) => {
                console.grow(&spec);
                self.daemons.iter_mut().for_each(|daemons| daemons.spec = spec.clone());
            }
            StreamOrder::ResumeOutput => console.carry_on(),
            StreamOrder::DropHeldOutput => console.drop_held(),
            StreamOrder::DropLaggingOutput if console.is_busy() => console.discard(),
            StreamOrder::DropLaggingOutput => {}
        }
    }

    /// Takes what has come from the root daemon.
    fn receive(&mut self, arrival: link::Arrival) {
        let why = match arrival {
            link::Arrival::Frame(frame) => match wire::decode(&frame.message.body) {
                Ok(report) => return self.hear(frame.sender, report, frame.message.payload),
                Err(error) => error.to_string(),
            },
            link::Arrival::Closed(why) => why,
        };
        let report = match self.daemons.as_mut().and_then(|daemons| daemons.root.last_words()) {
            Some(error) => Report::Unreachable(DaemonId::ROOT, error),
            None => Report::Lost(DaemonId::ROOT, Loss::Link(why)),
        };
        self.tell(Input::Report(DaemonId::ROOT, report));
    }

    fn hear(&mut self, from: DaemonId, report: Report, payload: Bytes) {
        let (Some(Daemons { spec, identity, .. }), console) = (&self.daemons, self.frontend.console()) else {
            return;
        };
        match report {
            Report::Output(stream) => {
                self.marking.note_output();
                console.push(spec, from, stream, payload);
            }
            Report::Closed(streams) => {
                streams.into_iter().for_each(|it| console.push(spec, from, it, Bytes::new()))
            }
            Report::InputTaken(taken) => self.stdin.taken(from, taken),
            Report::Log(line) => {
                self.reporter.show_log(console, format_args!("{}: {line}", spec.host_name(from)))
            }
            Report::StartByFollower(StartRequest { daemon, parent }) if from == DaemonId::ROOT => {
                let identity = Identity { daemon, ..identity.clone() };
                if !self.followers.as_ref().is_some_and(|followers| followers.assign(identity, parent, spec))
                {
                    self.tell(followers::gone(daemon));
                }
            }
            report => self.tell(Input::Report(from, report)),
        }
    }

    fn serve(&mut self, arrival: Arrival) {
        let is_starting = self.state == JobState::Starting;
        match arrival {
            Arrival::Signal(signal) => match self.new_size(signal).filter(|_| !is_starting) {
                Some((rows, columns)) => self.order(Audience::ALL, &Order::Resize(rows, columns)),
                None => self.tell(Input::Signal(signal)),
            },
            Arrival::Call(call) => {
                let (id, request) = (CallId(self.calls.1), call.request().clone());
                self.calls.0.insert(id, call);
                self.calls.1 += 1;
                self.tell(Input::Control(id, request));
            }
            Arrival::Console(console::Event::Broken(error)) => {
                self.has_lost_output = true;
                self.tell(Input::OutputFailed(error));
            }
            // Until the ranks run, the rest is about an earlier attempt's output.
            Arrival::Console(_) if is_starting => {}
            Arrival::Console(console::Event::Written) => {}
            Arrival::Console(console::Event::Credit(daemon, credit)) => {
                self.order(daemon.into(), &Order::Credit(credit))
            }
            Arrival::Console(console::Event::Awaited(stream)) => {
                let daemon = self.daemons.as_ref().map(|daemons| daemons.spec.daemon_of(stream.0));
                daemon.into_iter().for_each(|daemon| self.order(daemon.into(), &Order::Continue(stream)));
            }
        }
    }

    /// The terminal's size, if `signal` says that it has changed.
    fn new_size(&self, signal: i32) -> Option<(u16, u16)> {
        let size = || sys::terminal::size(io::stdout()).or_else(|| sys::terminal::size(io::stderr()));
        (signal == libc::SIGWINCH && self.plan.policy.signal != Some(signal)).then(size)?
    }

    fn feed(&mut self, piece: Option<Bytes>) {
        match self.stdin.take_news() {
            Some(Ok(message)) => self.frontend.console().say(message),
            Some(Err(error)) => self.tell(Input::InputFailed(error)),
            None => {}
        }
        if let Some((piece, daemons)) = piece.zip(self.daemons.as_ref()) {
            daemons.root.send(self.stdin.readers().collect(), Order::Input.message().carrying(piece));
        }
    }

    async fn suspend(&mut self) {
        if let Some(daemons) = &self.daemons {
            let _ = tokio::time::timeout(SUSPEND_TIMEOUT, daemons.root.flush()).await;
        }
        let _ = sys::signal::send(rustix::process::getpid(), libc::SIGSTOP);
        self.tell(Input::Resumed);
    }
}
