//! A progress bar that stays hidden while work goes quickly.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

const DELAY: Duration = Duration::from_secs(1);

/// Dropping it erases the bar.
pub(crate) struct Progress {
    what: &'static str,
    pub total: u64,
    in_bytes: bool,
    /// When the bar appears, if it ever may.
    due: Option<Instant>,
    bar: Option<ProgressBar>,
}

impl Progress {
    /// It shows only if `is_wanted`, and stderr is a terminal.
    pub fn new(what: &'static str, total: u64, in_bytes: bool, is_wanted: bool) -> Self {
        Self {
            what,
            total,
            in_bytes,
            due: (is_wanted && std::io::stderr().is_terminal()).then(|| Instant::now() + DELAY),
            bar: None,
        }
    }

    /// Shows how much is done. Returns when to call again even if no more is.
    pub fn show(&mut self, done: u64) -> Option<Instant> {
        if self.due.take_if(|due| *due <= Instant::now()).is_some() {
            let count = if self.in_bytes { "{bytes}/{total_bytes}" } else { "{pos}/{len}" };
            let style = ProgressStyle::with_template(&format!("rankrun: {} [{{bar:30}}] {count}", self.what));
            self.bar =
                style.ok().map(|style| ProgressBar::new(self.total).with_style(style.progress_chars("=> ")));
        }
        if let Some(bar) = &self.bar {
            bar.set_length(self.total);
            bar.set_position(done);
        }
        self.due
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
