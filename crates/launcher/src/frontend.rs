//! What faces the user for as long as the launcher lives: signals, the console and the control socket.

use std::time::Instant;

use coordinator::{Outcome, READER_TIMEOUT, killed_by, stopped_by, timed_out};
use link::wait::{self, Signals};
use proto::control::{ControlRequest, JobState, Response};
use proto::{Error, Limits, Plan};

use crate::console::{self, Console};
use crate::control::{Call, Server};
use crate::location::Location;

pub(crate) struct Frontend {
    signals: Signals,
    console: Console,
    server: Server,
    limits: Limits,
    hosts: u32,
    /// What follows all output.
    last_words: Option<String>,
}

/// What has come from the user, or the reader of the output.
pub(crate) enum Arrival {
    Signal(i32),
    Call(Call),
    Console(console::Event),
}

/// Starts the log, and takes over this process's signals. Call it before there is another thread.
pub(crate) fn prepare_process(plan: &mut Plan) -> Result<Signals, Error> {
    plan.spec.attempt.log_filter = link::log::filter(plan.spec.settings.verbose)?;
    link::log::start(plan.spec.attempt.log_filter.as_deref());

    let mut caught = vec![libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGTSTP, libc::SIGCONT];
    caught.extend([libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH].into_iter().chain(plan.policy.signal));
    caught.extend(Some(libc::SIGHUP).filter(|&hangup| !sys::signal::is_ignored(hangup)));
    // In the background, reading the terminal then fails instead of stopping this process.
    sys::signal::ignore(libc::SIGTTIN);
    sys::process::seal_inherited_descriptors().map_err(Error::cannot("list the open files"))?;
    Signals::catch(&caught).map_err(Error::cannot("catch signals"))
}

impl Frontend {
    /// With `checkpoints`, the output goes back with the job, and requests may be left there.
    pub fn open(signals: Signals, plan: &Plan, checkpoints: Option<&Location>) -> Result<Self, Error> {
        let (console, server) = (
            Console::new(plan, checkpoints.map(Location::workspace))?,
            Server::open(&plan.spec.job, checkpoints.map(|it| &**it))?,
        );
        Ok(Self {
            signals,
            console,
            server,
            limits: plan.limits,
            last_words: None,
            hosts: plan.spec.job.placement.hosts().len(),
        })
    }

    pub fn console(&mut self) -> &mut Console {
        &mut self.console
    }

    pub fn set_last_words(&mut self, words: String) {
        self.last_words = Some(words);
    }

    /// Keeps a caller waiting until the job has ended.
    pub fn hold(&mut self, call: Call) {
        self.server.hold(call);
    }

    pub async fn next(&mut self) -> Arrival {
        tokio::select! {
            event = self.console.next() => Arrival::Console(event),
            signal = self.signals.next() => Arrival::Signal(signal),
            call = self.server.next() => Arrival::Call(call),
        }
    }

    /// Answers a call when no ranks are at hand, or gives the `refusal`. Returns a failure if the call ends the job.
    pub fn answer_without_ranks(&mut self, call: Call, state: JobState, refusal: Error) -> Option<Error> {
        if let Some((error, _)) = killed_by(call.request()) {
            self.server.hold(call);
            return Some(error);
        }
        match call.request() {
            ControlRequest::State => call.tell(Response::State(state, self.hosts)),
            _ => call.tell(Response::Refused(refusal)),
        }
        None
    }

    /// Writes the rest of the output, and then a failure's message. The failure that it returns has no message left.
    ///
    /// `lock` is dropped before any caller hears of the end, since that caller may restart the job at once.
    pub async fn close(mut self, outcome: Outcome<()>, lock: impl Sized) -> Result<(), Error> {
        let (mut is_hurried, mut timeout) = (outcome.shutdown.is_some(), outcome.timeout);
        self.console.release();
        let mut result = outcome.result.and(self.flush(&mut is_hurried, &mut timeout).await);
        self.last_words.take().into_iter().for_each(|words| self.console.say(words));
        if let Some(error) = result.as_mut().err().filter(|error| !error.is_silent()) {
            crate::events::note_failure(error);
            self.console.say(std::mem::replace(error, Error::new(error.kind(), "")));
        }
        let _ = self.flush(&mut is_hurried, &mut timeout).await;
        drop(lock);
        self.server.close().await;
        result
    }

    /// Waits for the output's readers: for ever, or briefly once the launcher `is_hurried`.
    async fn flush(&mut self, is_hurried: &mut bool, timeout: &mut Option<Instant>) -> Result<(), Error> {
        let (mut result, mut deadline) = (Ok(()), is_hurried.then(|| Instant::now() + READER_TIMEOUT));
        while self.console.is_busy() {
            let failure = tokio::select! {
                arrival = self.next() => match arrival {
                    Arrival::Console(console::Event::Broken(error)) => Some(error),
                    Arrival::Console(_) => None,
                    Arrival::Signal(signal) => stopped_by(signal),
                    Arrival::Call(call) => {
                        self.answer_without_ranks(call, JobState::Ending, Error::launcher("its ranks have ended"))
                    }
                },
                () = wait::until(*timeout) => timeout.take().map(|_| timed_out(&self.limits)),
                () = wait::until(deadline) => {
                    self.console.discard();
                    None
                }
            };
            if let Some(failure) = failure {
                *is_hurried = true;
                deadline.get_or_insert(Instant::now() + READER_TIMEOUT);
                result = result.and(Err(failure));
            }
        }
        result
    }
}
