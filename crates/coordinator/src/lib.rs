//! Every decision about a job's life: start, snapshot, stop, move, recover, end.
//!
//! A [`Coordinator`] does no I/O and reads no clock. Its driver gives it each [`Input`] with the time, carries out the
//! [`Output`]s that it then has, and gives it [`Input::Tick`] at its deadline. The launcher is one driver and the
//! simulator another. The ranks' output, stdin and a snapshot's memory never pass through here.
//!
//! Inside, each sequence of steps is an `async fn`, so that it reads from top to bottom. There is no executor: an input
//! runs the one future up to its next wait for an input.
//!
//! | Module | Decides |
//! |---|---|
//! | `recovery` | whether another attempt follows, from which snapshot, and on which machines |
//! | `phases` | the steps of one attempt: start, restore, save, spawn, shut down |
//! | `attempt` | what to do about a report, signal or command that comes during any phase |
//! | `preview`, `doctor`, `benchmark` | the three commands that start daemons and no ranks |

mod attempt;
mod barrier;
mod benchmark;
mod control;
mod doctor;
mod hang_guard;
mod interface;
pub mod machines;
mod monitor;
mod phases;
mod port;
mod preview;
mod recovery;
mod regroup;
pub mod task;

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Instant;

use proto::{Error, Plan};

pub use benchmark::{Subject, Timing};
pub use control::{Shutdown, killed_by, stopped_by, timed_out};
pub use doctor::{Examination, Finding};
pub use interface::{CallId, Input, Output, StreamOrder};
pub use phases::READER_TIMEOUT;
pub use preview::Preview;
pub use recovery::Entry;

use control::Control;
use port::Port;

/// Takes one command, such as running a job, to its end.
pub struct Coordinator {
    port: Port,
    /// `None` once it has ended.
    work: Option<Pin<Box<dyn Future<Output = ()>>>>,
}

/// Has what a command found, once its [`Coordinator`] has ended.
pub struct Promise<T>(Rc<Cell<Option<Outcome<T>>>>);

impl<T> Promise<T> {
    /// Gives it, once.
    pub fn take(&self) -> Option<Outcome<T>> {
        self.0.take()
    }
}

/// How a coordinator has ended.
#[derive(Debug)]
pub struct Outcome<T> {
    /// What the command found, or why it failed.
    pub result: Result<T, Error>,
    /// Whether the user or a time limit wants the launcher gone, so that it waits for no slow reader.
    pub shutdown: Option<Shutdown>,
    /// When `--timeout` runs out, unless it has.
    pub timeout: Option<Instant>,
}

impl Coordinator {
    /// Runs a job to its end.
    pub fn run(now: Instant, plan: Plan, entry: Entry) -> (Self, Promise<()>) {
        Self::new(now, plan, async |control| recovery::run(control, entry).await)
    }

    /// Takes a restart as far as it goes without changing anything.
    pub fn preview(now: Instant, plan: Plan, entry: Entry) -> (Self, Promise<Preview>) {
        Self::new(now, plan, async |control| preview::run(control, entry).await)
    }

    /// Asks the hosts of a job without programs what they see.
    pub fn doctor(now: Instant, plan: Plan) -> (Self, Promise<Examination>) {
        Self::new(now, plan, doctor::run)
    }

    /// Has the hosts of a job without programs time each subject with so many bytes.
    pub fn benchmark(now: Instant, plan: Plan, cases: Vec<(Subject, usize)>) -> (Self, Promise<Vec<Timing>>) {
        Self::new(now, plan, async |control| benchmark::run(control, cases).await)
    }

    fn new<T: 'static>(
        now: Instant,
        plan: Plan,
        command: impl AsyncFnOnce(&mut Control) -> Result<T, Error> + 'static,
    ) -> (Self, Promise<T>) {
        let (port, outcome) = (Port::new(now), Rc::new(Cell::new(None)));
        let (mut control, promise) = (Control::new(port.clone(), plan), Promise(outcome.clone()));
        let work = async move {
            let result = command(&mut control).await;
            let late = control.take_late_inputs();
            let result = result.and_then(|found| late.map(|()| found));
            // Callers that still wait are left to the driver, which hangs up on them when the job has ended.
            control.port().close();
            outcome.set(Some(Outcome { result, shutdown: control.shutdown(), timeout: control.deadline() }));
        };
        let mut coordinator = Self { port, work: Some(Box::pin(work)) };
        coordinator.advance();
        (coordinator, promise)
    }

    /// Takes something that has happened. `now` never goes back.
    pub fn handle(&mut self, now: Instant, input: Input) {
        self.port.deliver(now, input);
        self.advance();
    }

    /// The next thing to do. Call this until it gives `None` after each input, and once at the start.
    pub fn poll(&mut self) -> Option<Output> {
        self.port.take_output()
    }

    /// When it wants an [`Input::Tick`].
    pub fn deadline(&self) -> Option<Instant> {
        self.port.deadline()
    }

    /// Whether it needs no more input.
    pub fn has_ended(&self) -> bool {
        self.work.is_none()
    }

    fn advance(&mut self) {
        self.work.take_if(|work| work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready());
    }
}
