//! What a command shows on stderr by itself: a warning, or a progress bar that stays hidden while work goes quickly.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use proto::Activity;
use proto::text::printable;

const DELAY: Duration = Duration::from_secs(1);

/// Says something, where there is no console to do it.
pub fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "rankrun: {}", printable(&message.to_string()));
}

/// Dropping it erases the bar.
pub(crate) struct Progress {
    activity: Activity,
    done: u64,
    total: u64,
    /// When the bar appears, if it ever may.
    due: Option<Instant>,
    bar: Option<ProgressBar>,
}

impl Progress {
    /// It shows only if stderr is a terminal.
    pub fn new(activity: Activity) -> Self {
        let due = io::stderr().is_terminal().then(|| Instant::now() + DELAY);
        Self { activity, done: 0, total: 0, due, bar: None }
    }

    /// When to call [`Self::draw`], even if no more is done.
    pub fn deadline(&self) -> Option<Instant> {
        self.due
    }

    pub fn show(&mut self, done: u64, total: u64) {
        (self.done, self.total) = (done, total);
        self.draw();
    }

    pub fn draw(&mut self) {
        if self.due.take_if(|due| *due <= Instant::now()).is_some() {
            let template = match self.activity {
                Activity::StartingHosts => "rankrun: starting hosts [{bar:30}] {pos}/{len}",
                Activity::Shipping => "rankrun: shipping [{bar:30}] {bytes}/{total_bytes}",
                Activity::Saving => "rankrun: saving [{bar:30}] {bytes}/{total_bytes}, {bytes_per_sec}",
                Activity::Restoring => "rankrun: restoring [{bar:30}] {bytes}/{total_bytes}, {bytes_per_sec}",
            };
            let style = ProgressStyle::with_template(template).ok();
            let bar = ProgressBar::new(self.total).with_position(self.done);
            // The rate must not count what was done before the bar appeared as done in no time.
            bar.reset_eta();
            self.bar = style.map(|style| bar.with_style(style.progress_chars("=> ")));
        }
        if let Some(bar) = &self.bar {
            bar.set_length(self.total);
            bar.set_position(self.done);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
