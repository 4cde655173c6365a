//! The one error type of launcher, daemons and commands. It stays in parts until it is shown.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::text::{reason, typed};

/// What sort of thing went wrong. It settles the exit status, and whether another try may help.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    /// Wrong usage, or a bad hostfile.
    Usage,
    /// rankrun could not do its part.
    Launcher,
    /// Likewise, but the same step may work in a moment.
    NotNow,
    /// Likewise: a rank does not stop, and may do so later.
    Stuck,
    /// Likewise: a host has run short of memory while it wrote in the background.
    LowMemory,
    /// Likewise: the snapshot or its journal is damaged, and an earlier snapshot may work.
    Damaged,
    /// Likewise: a file that the snapshot needs is gone or shorter.
    Outdated,
    /// The program was not found.
    NotFound,
    /// The program cannot be run.
    CannotRun,
    /// A rank exited with status 0 while others waited for it.
    Unfinalized,
    /// `--timeout` ran out.
    Timeout,
    /// The job was saved and stopped on purpose.
    Saved,
    /// This signal ended a rank or the job.
    Signal(i32),
    /// A rank gave this status. With 0, the command has nothing to do.
    Exit(u8),
}

impl Kind {
    /// The exit status that it gives.
    pub fn status(self) -> u8 {
        match self {
            Self::Unfinalized => 1,
            Self::Usage => 2,
            Self::Saved => 75,
            Self::Timeout => 124,
            Self::Launcher
            | Self::NotNow
            | Self::Stuck
            | Self::LowMemory
            | Self::Damaged
            | Self::Outdated => 125,
            Self::CannotRun => 126,
            Self::NotFound => 127,
            Self::Signal(signal) => 128 | signal as u8,
            Self::Exit(status) => status,
        }
    }
}

/// Shown as `WHAT on PLACE: CAUSE`, then each detail and each help on an indented line.
///
/// Hosts leave the place out, so that equal errors of many hosts can share one message.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Error(Box<Parts>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Parts {
    kind: Kind,
    what: String,
    place: Option<String>,
    cause: Option<String>,
    details: Vec<String>,
    help: Vec<String>,
    /// What else went wrong at the same time.
    others: Vec<Error>,
}

impl Error {
    /// Stands for a host's name in a cause, until the launcher knows how many hosts share the error.
    pub const HOST: &str = "\u{1}";

    /// An error of any kind. An empty `what` gives a status and no message.
    pub fn new(kind: Kind, what: impl Display) -> Self {
        let (place, cause, details, help, others) = Default::default();
        Self(Box::new(Parts { kind, what: what.to_string(), place, cause, details, help, others }))
    }

    /// A [`Kind::Usage`].
    pub fn usage(what: impl Display) -> Self {
        Self::new(Kind::Usage, what)
    }

    /// A [`Kind::Launcher`].
    pub fn launcher(what: impl Display) -> Self {
        Self::new(Kind::Launcher, what)
    }

    /// A [`Kind::Launcher`] with its cause and its help, which may be empty.
    pub fn failed(what: impl Display, cause: impl Display, help: &str) -> Self {
        Self::launcher(what).because(cause).help(help)
    }

    /// For `map_err`: a system call failed while rankrun tried to do `action`.
    pub fn cannot<E: Into<io::Error>>(action: impl Display) -> impl FnOnce(E) -> Self {
        move |error| Self::launcher(format!("cannot {action}")).because(reason(&error.into()))
    }

    /// Changes the kind.
    pub fn of_kind(mut self, kind: Kind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Sets the cause.
    pub fn because(mut self, cause: impl Display) -> Self {
        self.0.cause = Some(cause.to_string());
        self
    }

    /// Adds a line below the first.
    pub fn detail(mut self, line: impl Display) -> Self {
        self.0.details.push(line.to_string());
        self
    }

    /// Adds something that the user can do, unless `help` is empty.
    pub fn help(mut self, help: impl Display) -> Self {
        self.0.help.extend(Some(help.to_string()).filter(|help| !help.is_empty()));
        self
    }

    /// Says where it happened. `host` takes the place of [`Self::HOST`].
    pub fn at(mut self, place: impl Display, host: &str) -> Self {
        self.0.place = Some(place.to_string());
        self.0.cause = self.0.cause.map(|cause| cause.replace(Self::HOST, host));
        self
    }

    /// Says on which one host it happened.
    pub fn on(self, host: &str) -> Self {
        self.at(host, host)
    }

    /// Makes what it says so far the cause of `what`.
    pub fn during(mut self, what: impl Display) -> Self {
        self.0.cause = Some(self.summary());
        (self.0.what, self.0.place) = (what.to_string(), None);
        self
    }

    /// Adds another error, which is shown as a message of its own.
    pub fn and(mut self, other: Self) -> Self {
        self.0.others.push(other);
        self
    }

    /// Its kind.
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// The exit status that it gives.
    pub fn status(&self) -> u8 {
        self.0.kind.status()
    }

    /// Why it happened, or nothing.
    pub fn cause(&self) -> &str {
        self.0.cause.as_deref().unwrap_or_default()
    }

    /// What it tells the user to do.
    pub fn helps(&self) -> &[String] {
        &self.0.help
    }

    /// Whether there is no message to show.
    pub fn is_silent(&self) -> bool {
        self.0.what.is_empty()
    }

    /// The first line alone.
    pub fn headline(&self) -> String {
        self.summary().lines().next().unwrap_or_default().trim_end_matches(':').to_owned()
    }

    fn summary(&self) -> String {
        let place = self.0.place.as_ref().map(|place| format!(" on {place}")).unwrap_or_default();
        let cause = self.0.cause.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default();
        format!("{}{place}{cause}", self.0.what)
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let help = self.0.help.iter().map(|help| format!("help: {help}"));
        let text = Vec::from_iter([self.summary()].into_iter().chain(self.0.details.clone()).chain(help));
        let lines = text.iter().flat_map(|part| part.split('\n')).map(|line| line.trim_start_matches(' '));
        out.write_str(&Vec::from_iter(lines).join("\n  "))?;
        self.0.others.iter().try_for_each(|other| write!(out, "\nrankrun: {other}"))
    }
}

impl std::error::Error for Error {}

impl From<plan::Error> for Error {
    fn from(error: plan::Error) -> Self {
        Self::usage(error.problem()).help(error.help())
    }
}

impl From<snapshot::Error> for Error {
    fn from(error: snapshot::Error) -> Self {
        let kind = match error {
            snapshot::Error::Discarded => Kind::LowMemory,
            _ if error.is_damage() => Kind::Damaged,
            _ => Kind::Launcher,
        };
        Self::new(kind, &error).help(error.help())
    }
}

/// The errors that more than one crate gives.
impl Error {
    /// A daemon did not come up.
    pub fn cannot_start_daemon(cause: impl Display) -> Self {
        Self::launcher("cannot start a daemon").because(cause)
    }

    /// A host of a job that is joined cannot take part in a snapshot.
    pub fn unshared_directory() -> Self {
        let help = "give every host the same --checkpoint-dir, on a file system that they share";
        Self::failed(
            "cannot use a snapshot",
            "the hosts of a job that is joined do not hand each other files",
            help,
        )
    }

    /// Every snapshot in `directory` has been passed over. `help` is the remedy for the newest, if it has any.
    pub fn no_good_snapshot(directory: &Path, help: Option<&String>) -> Self {
        let path = typed(directory);
        let help = help.cloned().unwrap_or(format!("`rankrun inspect {path} --verify` shows what is there"));
        Self::launcher(format!("{path} has no good snapshot")).help(help)
    }

    /// Adds to the failure of a restart how to try the `earlier` snapshot in `directory`, or that there is none.
    pub fn with_earlier_snapshot(self, directory: &Path, earlier: Option<u64>) -> Self {
        let Some(seq) = earlier else { return self.detail("there is no earlier snapshot to use instead") };
        let directory = typed(directory);
        self.help(format!("`rankrun restart {directory} --seq {seq} --dry-run` tells whether snapshot {seq} would do instead"))
    }

    /// The journal's `error`, as the reason why `what` failed.
    pub fn of_journal(what: &str, error: journal::Error) -> Self {
        match error {
            journal::Error::Incomplete { .. } => Self::new(Kind::Damaged, error),
            journal::Error::Store(error) => Self::failed(what, &error, &error.help()),
            journal::Error::Io { .. } => {
                let help = "check the permissions of that file and its directory, and that its disk has room";
                Self::failed(what, error, help)
            }
        }
    }

    /// The checkpoint engine's `error`, as the reason why `what` failed.
    pub fn of_engine(what: &str, error: impl Into<freeze::Error>) -> Self {
        match error.into() {
            freeze::Error::Refused { holder, what, help } => {
                Self::failed(format!("cannot save {holder}"), what, help)
            }
            freeze::Error::NotNow { why } => Self::failed(what, why, "try again later").of_kind(Kind::NotNow),
            freeze::Error::Stuck { why } => {
                let help = "see whether a file system hangs, or allow more with --checkpoint-timeout";
                Self::failed(what, why, help).of_kind(Kind::Stuck)
            }
            freeze::Error::Unfit { why, help } => Self::failed(what, why, help),
            freeze::Error::Outdated { why } => {
                Self::failed(what, why, "put back the file that the job was using").of_kind(Kind::Outdated)
            }
            freeze::Error::Damaged(error) => error.into(),
            freeze::Error::Storage(error) => Self::from(error).during(what),
            freeze::Error::Failed { what: why } => {
                let help = "if no limit on memory, processes or open files explains this, report it as a bug";
                Self::failed(what, why, help)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_are_shown_in_one_order_however_they_were_added() {
        let error = Error::launcher("cannot start").help("try again").detail("it has eth0");
        let error = error.because(format!("{} refused\n| no", Error::HOST)).on("node3");
        let shown = "cannot start on node3: node3 refused\n  | no\n  it has eth0\n  help: try again";
        assert_eq!(error.to_string(), shown);
        assert_eq!(error.headline(), "cannot start on node3: node3 refused");
        assert_eq!(error.during("no snapshot").to_string(), format!("no snapshot: {shown}"));
    }

    #[test]
    fn a_second_error_is_a_message_of_its_own_and_leaves_the_status_alone() {
        let error = Error::new(Kind::NotFound, "first").and(Error::usage("second").help("mend it"));
        assert_eq!((error.status(), &*error.to_string()), (127, "first\nrankrun: second\n  help: mend it"));
    }
}
