//! The launcher: the process that the user starts. It alone decides; daemons do and report.
//!
//! A [`Launcher`] is what faces the user. An `Attempt` is one tree of daemons, from their start to their end. A
//! `Career` makes one attempt after another, for a job that is moved or recovered.

mod archive;
mod attempt;
mod career;
mod console;
mod copies;
mod course;
mod curfew;
mod desk;
mod doctor;
mod ending;
mod entry;
mod headway;
mod input;
mod inspection;
mod join;
mod losses;
mod machines;
mod pipeline;
mod preview;
mod questions;
mod rankless;
mod recording;
mod rehearsal;
mod reports;
mod requests;
mod restoring;
mod rollback;
mod root;
mod roster;
mod saving;
mod scripts;
mod spawning;
mod stacks;
mod stalls;
mod startup;
mod steps;
mod streams;
mod transfer;
mod trials;
mod verdict;
mod wishes;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use plan::Host;

pub use self::doctor::{Examination, Finding, examine};
pub use self::entry::{Restart, preview_restart, restart, run};
pub use self::inspection::{Inspected, Inspection, inspect};
pub use self::join::{Join, Place, join};
pub use self::preview::Preview;
pub use self::trials::{Subject, Timing, time};

use self::archive::Archive;
use self::console::Console;
use self::curfew::Curfew;
use self::desk::Desk;
use self::headway::Headway;
use self::input::Input;
use self::join::Followers;
pub use self::scripts::Script;
use self::wishes::Wishes;
use crate::control::JobState;
use crate::failure::Failure;
use crate::job::Plan;
use crate::wait::{self, Signals};

/// How long a reader that has fallen behind can keep a launcher that was told to stop.
const READER_PATIENCE: Duration = Duration::from_millis(500);

/// How much the user, or the time limit, wants the job over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Haste {
    None,
    /// Ranks still get their grace period.
    Asked,
    Insisted,
}

struct Launcher {
    plan: Plan,
    signals: Signals,
    console: Console,
    input: Input,
    desk: Desk,
    archive: Option<Archive>,
    wishes: Wishes,
    curfew: Curfew,
    /// The other hosts' launchers, in a job that they have joined.
    followers: Option<Followers>,
    /// The spares that have not been used.
    spares: Vec<Host>,
    restarts: u32,
    /// When `--timeout` runs out, until it has.
    timeout: Option<Instant>,
    haste: Haste,
    last_signal: Option<requests::LastSignal>,
    /// Whether the job is going back because something failed.
    is_recovering: bool,
    /// Whether a snapshot may be used although the files cannot be taken back to it exactly.
    is_forced: bool,
    /// The last interval of the journal that lacks a change.
    unrecorded: Option<u64>,
    headway: Headway,
    /// The connections to the outside that the user has been told of.
    outside: BTreeSet<String>,
}

/// Takes over this process's signals. Call it before there is another thread.
fn catch_signals(Plan { survival, .. }: &Plan) -> Result<Signals, Failure> {
    let mut caught = vec![libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGTSTP, libc::SIGCONT];
    caught.extend([libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH].into_iter().chain(survival.signal));
    caught.extend(Some(libc::SIGHUP).filter(|&hangup| !sys::signal::is_ignored(hangup)));
    // In the background, reading the terminal then fails instead of stopping this process.
    sys::signal::ignore(libc::SIGTTIN);
    sys::process::seal_inherited_descriptors().map_err(Failure::cannot("list the open files"))?;
    Signals::catch(&caught).map_err(Failure::cannot("catch signals"))
}

impl Launcher {
    fn new(signals: Signals, plan: Plan, archive: Option<Archive>) -> Result<Self, Failure> {
        let Plan { spec, presentation, survival } = &plan;
        let (in_use, mut spares) = (machines::present(spec), survival.spares.clone());
        spares.retain(|spare| !in_use.iter().any(|machine| machines::is_same(machine, spare)));
        Ok(Self {
            signals,
            curfew: Curfew::new(archive.is_some(), survival.margin),
            followers: None,
            console: Console::new(&plan, archive.as_ref().map(Archive::path))?,
            input: Input::new(&plan),
            desk: Desk::open(spec, archive.as_ref().map(Archive::path))?,
            timeout: presentation.timeout.map(|timeout| Instant::now() + timeout),
            wishes: Wishes::new(survival.every),
            restarts: 0,
            haste: Haste::None,
            last_signal: None,
            is_recovering: false,
            is_forced: false,
            unrecorded: None,
            headway: Headway::default(),
            outside: BTreeSet::new(),
            plan,
            archive,
            spares,
        })
    }

    /// Writes the rest of the output, and then the failure's message.
    async fn close(mut self, mut outcome: Result<(), Failure>) -> Result<(), Failure> {
        if let Some(followers) = self.followers.take() {
            followers.dismiss(&outcome).await;
        }
        self.console.release();
        outcome = outcome.and(self.flush().await);
        if let Err(failure) = &mut outcome
            && !failure.message.is_empty()
        {
            self.console.say(std::mem::take(&mut failure.message));
            let _ = self.flush().await;
        }
        // Whoever waits for the job's end may restart it at once.
        drop((self.archive, self.wishes));
        self.desk.close().await;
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
                signal = self.signals.next() => match requests::stopped_by(signal) {
                    Some(failure) => failure,
                    None => continue,
                },
                call = self.desk.next() => match self.answer_without_ranks(call, JobState::Ending, "its ranks have ended") {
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

    fn has_timed_out(&self) -> bool {
        self.timeout.is_none() && self.plan.presentation.timeout.is_some()
    }

    fn time_out(&mut self) -> Failure {
        self.timeout = None;
        let limit = crate::failure::period(self.plan.presentation.timeout.unwrap_or_default());
        Failure::new(crate::status::TIMEOUT, format!("the job was ended after {limit}, as --timeout says"))
    }
}
