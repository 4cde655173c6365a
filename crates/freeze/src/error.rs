//! Why a capture or a restore did not happen, sorted by what the caller should do about it.

use std::fmt::Display;
use std::io;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a capture or a restore did not happen. After a failed capture the job can be resumed, unharmed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the fields")]
pub enum Error {
    /// The job holds something that cannot be saved. Trying again will not help while it does.
    #[error("cannot save {holder}: {what}\n  help: {help}")]
    Refused { holder: String, what: String, help: &'static str },

    /// The job is in a passing state that cannot be saved. Resume it, and try again shortly.
    #[error("cannot save the job at this moment: {why}\n  help: try again shortly")]
    NotNow { why: String },

    /// A thread did not stop in time. Resume the job; the thread may stop at another try.
    #[error("cannot save the job: {why}\n  help: see whether a file system hangs")]
    Stuck { why: String },

    /// This host, or the files on it, cannot take the job. Nothing has been changed.
    #[error("cannot restart on this host: {why}\n  help: {help}")]
    Unfit { why: String, help: &'static str },

    /// A file that the job had open is gone or shorter. Nothing has been changed.
    #[error("cannot restart: {why}\n  help: put back the file that the job was using")]
    Outdated { why: String },

    /// The snapshot is damaged. An earlier one may be good.
    #[error(transparent)]
    Damaged(snapshot::Error),

    /// The snapshot could not be written or read.
    #[error(transparent)]
    Storage(snapshot::Error),

    /// Something that should have worked did not.
    #[error(
        "{what}\n  help: if no limit on memory, processes or open files explains this, report it as a bug"
    )]
    Failed { what: String },
}

/// The way out that fits most refusals.
pub(crate) const SAVE_IT_YOURSELF: &str = "do without it; a program that uses rankrun's library can close it in a hook, or save itself with \
     --checkpoint-mode app";

/// The way out for a connection to something that is not part of the job.
pub(crate) const CLOSE_IT: &str =
    "have the program close it between uses, or start what is at its other end as part of the job";

impl Error {
    pub(crate) fn refused(holder: impl Display, what: impl Display, help: &'static str) -> Self {
        Self::Refused { holder: holder.to_string(), what: what.to_string(), help }
    }

    pub(crate) fn not_now(why: impl Display) -> Self {
        Self::NotNow { why: why.to_string() }
    }

    pub(crate) fn unfit(why: impl Display, help: &'static str) -> Self {
        Self::Unfit { why: why.to_string(), help }
    }

    pub(crate) fn address_taken(address: impl Display, error: rustix::io::Errno) -> Self {
        let help = "stop whatever has that address now, or restart on a host where the job can have it";
        Self::unfit(format_args!("the job's address {address} cannot be had: {error}"), help)
    }

    pub(crate) fn failed(what: impl Display) -> Self {
        Self::Failed { what: what.to_string() }
    }
}

impl From<snapshot::Error> for Error {
    fn from(error: snapshot::Error) -> Self {
        match error {
            snapshot::Error::Copy { .. } => Self::failed(error),
            _ if error.is_damage() => Self::Damaged(error),
            _ => Self::Storage(error),
        }
    }
}

impl From<netvirt::Error> for Error {
    fn from(error: netvirt::Error) -> Self {
        match error {
            netvirt::Error::Unsettled { why } => Self::NotNow { why },
            netvirt::Error::Unreachable { .. } => Self::unfit(
                error,
                "see whether that host has failed; hosts must reach each other by TCP, on any port",
            ),
            netvirt::Error::Snapshot(error) => error.into(),
            _ => Self::failed(error),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::failed(error)
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(error: rustix::io::Errno) -> Self {
        Self::failed(error)
    }
}

impl From<procfs::ProcError> for Error {
    fn from(error: procfs::ProcError) -> Self {
        Self::failed(error)
    }
}

/// Says what was being done when something failed. The other kinds of error already say all they need to.
pub(crate) trait During<T> {
    fn during(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<Error>> During<T> for Result<T, E> {
    fn during(self, action: impl Display) -> Result<T> {
        self.map_err(|error| match error.into() {
            Error::Failed { what } => Error::failed(format_args!("cannot {action}: {what}")),
            other => other,
        })
    }
}

/// What to do about a device or kernel object, going by its name, that cannot be saved.
pub(crate) fn help_for(name: &str) -> &'static str {
    let mentions = |words: &[&str]| words.iter().any(|word| name.contains(word));
    if mentions(&["nvidia", "/dev/kfd", "/dev/dri"]) {
        "a GPU's state cannot be saved from outside; have the program save itself, with rankrun's library and --checkpoint-mode app"
    } else if mentions(&["infiniband", "/dev/hfi", "/dev/cxi", "/dev/xpmem", "/dev/knem"]) {
        "have the MPI library use only shared memory and TCP"
    } else if mentions(&["io_uring"]) {
        "turn io_uring off (in PyTorch, with USE_LIBUV=0)"
    } else {
        SAVE_IT_YOURSELF
    }
}
