//! How a command ends badly: its exit status, and words that are safe to show.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use plan::RankSet;
use wire::{DaemonId, Problem, Spec};

/// The exit statuses that are rankrun's own.
pub mod status {
    /// A rank exited 0 while others waited for it.
    pub const DESERTED: u8 = 1;
    /// Wrong usage, or a bad hostfile.
    pub const USAGE: u8 = 2;
    /// The job was saved and stopped on purpose.
    pub const SAVED: u8 = 75;
    /// `--timeout` ran out.
    pub const TIMEOUT: u8 = 124;
    /// rankrun could not do its part.
    pub const LAUNCHER: u8 = 125;
    /// The program cannot be run.
    pub const CANNOT_RUN: u8 = 126;
    /// The program was not found.
    pub const NOT_FOUND: u8 = 127;

    /// The status that stands for death by `signal`.
    pub fn of_signal(signal: i32) -> u8 {
        128 | signal as u8
    }
}

/// An exit status and its reason.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The status.
    pub status: u8,
    /// What happened, then indented details. Empty where there is nothing to say.
    pub message: String,
}

impl Failure {
    /// A failure with any status.
    pub fn new(status: u8, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    /// The command line is wrong.
    pub fn usage(message: impl Display) -> Self {
        Self::new(status::USAGE, message)
    }

    /// rankrun could not do its part.
    pub fn launcher(message: impl Display) -> Self {
        Self::new(status::LAUNCHER, message)
    }

    /// For `map_err`: a system call failed while rankrun tried to do `what`.
    pub fn cannot<E: Into<io::Error>>(what: impl Display) -> impl FnOnce(E) -> Self {
        move |error| Self::launcher(format!("cannot {what}: {}", reason(&error.into())))
    }

    /// `problem`, as `daemons` all met it.
    pub(crate) fn at(spec: &Spec, daemons: &BTreeSet<DaemonId>, problem: &Problem) -> Self {
        let only = daemons.first().filter(|_| daemons.len() == 1);
        Self::of(
            problem,
            &place(spec, daemons),
            &only.map_or("HOST".into(), |&daemon| spec.host_name(daemon)),
        )
    }

    /// Each of some daemons' problems once, with all who met it.
    pub(crate) fn each<'a>(spec: &Spec, met: impl Iterator<Item = (DaemonId, &'a [Problem])>) -> Vec<Self> {
        let mut shared = BTreeMap::<&Problem, BTreeSet<DaemonId>>::new();
        for (daemon, problems) in met {
            problems.iter().for_each(|problem| _ = shared.entry(problem).or_default().insert(daemon));
        }
        shared.into_iter().map(|(problem, daemons)| Self::at(spec, &daemons, problem)).collect()
    }

    /// `problem`, as it happened at `place`. `host` is what its words call the host.
    pub(crate) fn of(problem: &Problem, place: &str, host: &str) -> Self {
        let why = problem.why.replace(crate::start::HOST, host);
        Self::new(problem.status, explained(&format!("{} on {place}: ", problem.what), &why, &problem.help))
    }
}

/// A message whose lines after the first are indented, and whose last gives `help`, if there is any.
pub(crate) fn explained(start: &str, details: &str, help: &str) -> String {
    let help = if help.is_empty() { String::new() } else { format!("\n  help: {help}") };
    format!("{start}{}{help}", details.replace('\n', "\n  "))
}

/// `node[3-4]`, cut short if the names are many and unlike.
pub(crate) fn hosts(spec: &Spec, daemons: &BTreeSet<DaemonId>) -> String {
    const COLUMNS: usize = 400;
    let names = plan::compress_hosts(daemons.iter().map(|&daemon| spec.host_name(daemon)));
    if names.len() <= COLUMNS { names } else { format!("{} hosts: {names:.COLUMNS$}…", daemons.len()) }
}

/// `node[3-4] (ranks 8-15)`.
pub(crate) fn place(spec: &Spec, daemons: &BTreeSet<DaemonId>) -> String {
    let sets = Vec::from_iter(daemons.iter().map(|&daemon| spec.ranks_of(daemon)));
    match RankSet::of_runs(sets.iter().flat_map(RankSet::runs)) {
        none if none.is_empty() => hosts(spec, daemons),
        some => format!("{} ({})", hosts(spec, daemons), ranks(&some)),
    }
}

impl From<plan::Error> for Failure {
    fn from(error: plan::Error) -> Self {
        Self::usage(error)
    }
}

impl From<snapshot::Error> for Failure {
    fn from(error: snapshot::Error) -> Self {
        Self::launcher(explained("", &error.to_string(), &error.help()))
    }
}

/// Takes apart a message that may end with a line of help. It says nothing of `what` failed.
pub(crate) fn from_message(message: &str) -> Problem {
    let (why, help) = message.split_once("\n  help: ").unwrap_or((message, ""));
    problem("", why.replace("\n  ", "\n"), help)
}

/// A problem that means rankrun could not do its part.
pub(crate) fn problem(what: impl Display, why: impl Display, help: &str) -> Problem {
    Problem { status: status::LAUNCHER, what: what.to_string(), why: why.to_string(), help: help.to_owned() }
}

/// A system error as a clause: `no such file or directory`.
pub(crate) fn reason(error: &io::Error) -> String {
    let mut text = error.to_string();
    if error.raw_os_error().is_some() {
        text.truncate(text.find(" (os error").unwrap_or(text.len()));
        text.get_mut(..1).map(str::make_ascii_lowercase);
    }
    text
}

/// `text` with every control character but newline and tab spelt out, so that a terminal obeys none.
pub fn printable(text: &str) -> String {
    let obeyed = |c: char| {
        c.is_control() && !matches!(c, '\n' | '\t')
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars().map(|c| if obeyed(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Says something on stderr, where there is no launcher to do it.
pub fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "rankrun: {}", printable(&message.to_string()));
}

/// The last few lines of another program's output, each on a new line behind a bar.
pub(crate) fn quoted(output: &[u8]) -> String {
    const LINES: usize = 8;
    const COLUMNS: usize = 300;
    let text = String::from_utf8_lossy(output);
    let lines: Vec<_> = text.split(['\n', '\r']).filter(|line| !line.trim().is_empty()).collect();
    // The daemon has kept only so much, and a traceback is worth all of it.
    let traceback = lines.iter().rposition(|line| line.contains("Traceback (most recent call last)"));
    let shown = &lines[traceback.unwrap_or(usize::MAX).min(lines.len().saturating_sub(LINES))..];
    shown.iter().map(|line| format!("\n| {line:.COLUMNS$}")).collect()
}

/// `rank 3` or `ranks 0-3,7`, cut short if there are many runs.
pub fn ranks(set: &RankSet) -> String {
    const RUNS: usize = 16;
    let shown = RankSet::of_runs(set.runs().take(RUNS));
    match (set.len(), set.len() - shown.len()) {
        (1, _) => format!("rank {set}"),
        (_, 0) => format!("ranks {set}"),
        (_, more) => format!("ranks {shown} and {more} more"),
    }
}

/// `word`, as it has to be typed into a shell.
pub(crate) fn typed(word: impl AsRef<OsStr>) -> String {
    shlex::try_quote(&word.as_ref().to_string_lossy()).unwrap_or_default().into_owned()
}

/// A duration as an option would take it.
pub(crate) fn period(duration: Duration) -> String {
    match duration.as_millis() {
        millis @ ..1000 => format!("{millis}ms"),
        millis if millis % 3_600_000 == 0 => format!("{}h", millis / 3_600_000),
        millis if millis % 60_000 == 0 && millis > 60_000 => format!("{}m", millis / 60_000),
        millis => format!("{}s", (millis / 100) as f64 / 10.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_obeys_nothing_in_a_message() {
        assert_eq!(printable("a\x1b[2Jb\r\u{9b}\n\té"), "a\\u{1b}[2Jb\\r\\u{9b}\n\té");
    }

    #[test]
    fn periods_read_like_options() {
        let shown =
            [500, 1500, 60_000, 600_000, 7_200_000].map(|millis| period(Duration::from_millis(millis)));
        assert_eq!(shown, ["500ms", "1.5s", "60s", "10m", "2h"]);
    }
}
