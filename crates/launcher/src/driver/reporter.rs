//! Shows a job's events and its log to the user.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::time::Instant;

use proto::Event;
use proto::request::MAX_OUTSIDE;

use crate::console::Console;
use crate::stderr::Progress;

pub(super) struct Reporter {
    /// When the launcher started, if there is a log.
    log_began: Option<Instant>,
    progress: Option<Progress>,
    /// The connections to the outside that the user has been told of.
    outside: BTreeSet<String>,
}

impl Reporter {
    pub fn new(has_log: bool) -> Self {
        Self { log_began: has_log.then(Instant::now), progress: None, outside: BTreeSet::new() }
    }

    pub fn show(&mut self, console: &mut Console, event: Event) {
        match &event {
            // A bar and the log would overwrite each other.
            &Event::Progress { activity, done, total } if self.log_began.is_none() => {
                self.progress.get_or_insert_with(|| Progress::new(activity)).show(done, total);
            }
            Event::ProgressEnded => self.progress = None,
            Event::GracePeriod(_) if !io::stderr().is_terminal() => {}
            Event::OutsideConnection(it)
                if self.outside.len() == MAX_OUTSIDE || !self.outside.insert(it.clone()) => {}
            _ => event.message().into_iter().for_each(|message| console.say(message)),
        }
    }

    pub fn show_own_log(&self, console: &mut Console) {
        if self.log_began.is_some() {
            link::log::take().into_iter().for_each(|line| self.show_log(console, line));
        }
    }

    pub fn show_log(&self, console: &mut Console, line: impl Display) {
        self.log_began
            .inspect(|began| console.say(format_args!("[{:7.3}s] {line}", began.elapsed().as_secs_f64())));
    }

    /// When to call [`Self::draw`].
    pub fn deadline(&self) -> Option<Instant> {
        self.progress.as_ref()?.deadline()
    }

    pub fn draw(&mut self) {
        self.progress.iter_mut().for_each(Progress::draw);
    }
}
