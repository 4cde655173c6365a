//! The launcher: the process that the user starts. It alone decides; daemons do and report.
//!
//! A [`Launcher`] is what faces the user. An [`Attempt`] is one tree of daemons, from their start to their end.

mod attempt;
mod console;
mod desk;
mod doctor;
mod ending;
mod input;
mod root;
mod roster;
mod stalls;
mod startup;
mod verdict;

use std::time::{Duration, Instant};

use wire::{Epoch, Readers};

pub use self::doctor::{Examination, Finding, examine};

use self::attempt::Attempt;
use self::console::Console;
use self::desk::Desk;
use self::input::Input;
use crate::failure::Failure;
use crate::job::{Plan, Presentation};

use crate::wait::{self, Signals};

/// How long a reader that has fallen behind can keep a launcher that was told to stop.
const READER_PATIENCE: Duration = Duration::from_millis(500);

/// Runs a job to its end, and shows its output. A failure's message has been shown too, unless the job never began.
pub fn run(plan: Plan) -> Result<(), Failure> {
    let run = async {
        let mut launcher = Launcher::new(&plan)?;
        let outcome = match Attempt::begin(&mut launcher, plan.spec, Epoch::default()) {
            Ok(attempt) => attempt.run().await,
            Err(failure) => Err(failure),
        };
        launcher.close(outcome).await
    };
    wait::block_on(run).map_err(Failure::cannot("start"))?
}

/// How much the user, or the time limit, wants the job over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Haste {
    None,
    /// Ranks still get their grace period.
    Asked,
    Insisted,
}

struct Launcher {
    presentation: Presentation,
    signals: Signals,
    console: Console,
    input: Input,
    desk: Desk,
    /// When `--timeout` runs out, until it has.
    timeout: Option<Instant>,
    haste: Haste,
}

impl Launcher {
    fn new(plan: &Plan) -> Result<Self, Failure> {
        let Plan { spec, presentation } = plan;
        let mut caught = vec![libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGTSTP, libc::SIGCONT];
        caught.extend([libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH]);
        caught.extend(Some(libc::SIGHUP).filter(|&hangup| !sys::signal::is_ignored(hangup)));
        // In the background, reading the terminal then fails instead of stopping this process.
        sys::signal::ignore(libc::SIGTTIN);
        sys::process::seal_inherited_descriptors().map_err(Failure::cannot("list the open files"))?;
        Ok(Self {
            signals: Signals::catch(&caught).map_err(Failure::cannot("catch signals"))?,
            console: Console::new(spec, presentation)?,
            input: Input::new(spec.settings.readers != Readers::Nobody),
            desk: Desk::open(spec).map_err(Failure::cannot("open the job's control socket"))?,
            timeout: presentation.timeout.map(|timeout| Instant::now() + timeout),
            presentation: presentation.clone(),
            haste: Haste::None,
        })
    }

    /// Writes the rest of the output, and then the failure's message.
    async fn close(mut self, mut outcome: Result<(), Failure>) -> Result<(), Failure> {
        self.console.release();
        outcome = outcome.and(self.flush().await);
        if let Err(failure) = &mut outcome
            && !failure.message.is_empty()
        {
            self.console.say(std::mem::take(&mut failure.message));
            let _ = self.flush().await;
        }
        outcome
    }

    async fn flush(&mut self) -> Result<(), Failure> {
        let mut outcome = Ok(());
        let mut patience = (self.haste > Haste::None).then(|| Instant::now() + READER_PATIENCE);
        while self.console.is_busy() {
            let failure = tokio::select! {
                event = self.console.next() => match event {
                    console::Event::Broken(failure) => failure,
                    _ => continue,
                },
                signal = self.signals.next() => match attempt::stopped_by(signal) {
                    Some(failure) => failure,
                    None => continue,
                },
                () = wait::until(self.timeout) => self.time_out(),
                () = wait::until(patience) => {
                    self.console.discard();
                    continue;
                }
            };
            self.haste = Haste::Insisted;
            patience.get_or_insert(Instant::now() + READER_PATIENCE);
            outcome = outcome.and(Err(failure));
        }
        outcome
    }

    fn time_out(&mut self) -> Failure {
        self.timeout = None;
        let limit = crate::failure::period(self.presentation.timeout.unwrap_or_default());
        Failure::new(crate::status::TIMEOUT, format!("the job was ended after {limit}, as --timeout says"))
    }
}
