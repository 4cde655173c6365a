//! The log behind `-v` and `RANKRUN_LOG`. Each process queues its lines, and passes them on towards the launcher.

use std::io;

use parking_lot::Mutex;
use proto::Error;
use tokio::sync::Notify;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

/// Takes a level, or a list such as `info,rankrun_daemon=debug`.
const VARIABLE: &str = "RANKRUN_LOG";
/// What the filter may name.
const CRATES: [&str; 3] = ["rankrun", "rankrun_coordinator", "rankrun_daemon"];
/// While this many lines wait, further ones are dropped.
const MAX_LINES: usize = 1 << 16;

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
static ADDED: Notify = Notify::const_new();

/// What the user wants logged, if anything.
pub fn filter(is_verbose: bool) -> Result<Option<String>, Error> {
    let Some(given) = std::env::var_os(VARIABLE).filter(|given| !given.is_empty()) else {
        return Ok(is_verbose.then(|| "info".into()));
    };
    let given = given.display().to_string();
    // A lone word that is no level would be taken for a module, and nothing would be logged.
    let is_ours = |targets: Targets| {
        targets.iter().all(|(module, _)| CRATES.iter().any(|it| module.split("::").next() == Some(it)))
    };
    if !given.parse().is_ok_and(is_ours) {
        let help = "set it to info or debug, or to a list such as info,rankrun_daemon=debug";
        return Err(Error::usage(format!("{VARIABLE} cannot be {given:.80}")).help(help));
    }
    Ok(Some(if is_verbose { format!("info,{given}") } else { given }))
}

/// Starts this process's log, unless it has one. Without a filter, logging costs nothing.
pub fn start(filter: Option<&str>) {
    let Some(targets) = filter.and_then(|filter| filter.parse::<Targets>().ok()) else { return };
    let lines = tracing_subscriber::fmt::layer().without_time().with_level(false).with_target(false);
    let subscriber = tracing_subscriber::registry().with(lines.with_writer(|| Queue)).with(targets);
    let _ = tracing::subscriber::set_global_default(subscriber);
}

/// The lines that wait.
pub fn take() -> Vec<String> {
    std::mem::take(&mut LINES.lock())
}

/// Waits until [`take`] may have a line.
pub async fn ready() {
    ADDED.notified().await;
}

/// Gets each line in one write.
struct Queue;

impl io::Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut lines = LINES.lock();
        if lines.len() < MAX_LINES {
            lines.push(String::from_utf8_lossy(line).trim().to_owned());
            ADDED.notify_one();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
