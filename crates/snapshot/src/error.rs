//! What can go wrong with a checkpoint directory, in words for the user.

use std::io;
use std::path::{Path, PathBuf};

/// Why a snapshot could not be written or read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("{} is damaged: {why}\n  help: `rankrun inspect --verify` on its directory shows which are good", path.display())]
    Damaged { path: PathBuf, why: String },

    #[error("{} was never completed\n  help: `rankrun inspect --verify` on its directory shows which are good", path.display())]
    Incomplete { path: PathBuf },

    #[error("{} does not exist\n  help: `rankrun inspect DIR` lists the snapshots in a directory", path.display())]
    Missing { path: PathBuf },

    #[error("{} is not a directory\n  help: give the job's directory, as --checkpoint-dir names it", path.display())]
    NoDirectory { path: PathBuf },

    #[error("{} has format version {version}, which is newer than this rankrun\n  help: upgrade rankrun", path.display())]
    TooNew { path: PathBuf, version: u32 },

    #[error("{0} is in use by another job, which is still running\n  help: end it with `rankrun kill {0}`, or use another directory", path.display())]
    Busy { path: PathBuf },

    #[error(
        "{} belongs to another user (uid {owner})\n  restoring a snapshot runs the code in it\n  \
         help: run as that user, or choose a directory of your own",
        path.display()
    )]
    Foreign { path: PathBuf, owner: u32 },

    #[error(
        "{0} can be written by other users\n  restoring a snapshot runs the code in it\n  \
         help: choose a directory that is not shared, or run `chmod go-w {0}`",
        path.display()
    )]
    Exposed { path: PathBuf },

    #[error(
        "{0} is shared by all users\n  restoring a snapshot runs the code in it\n  \
         help: use a subdirectory of your own, such as {0}/snapshots-{user}",
        path.display()
    )]
    Public { path: PathBuf, user: u32 },

    #[error("cannot {action} {}: {source}\n  help: {}", path.display(), advice(source))]
    Io { action: &'static str, path: PathBuf, source: io::Error },

    /// The caller's source or sink of a blob failed; the snapshot's own files are not at fault.
    #[error("cannot copy {blob}: {source}")]
    Copy { blob: String, source: io::Error },

    #[error("cannot encode the contents of {}: {why}", path.display())]
    Encode { path: PathBuf, why: String },
}

impl Error {
    /// Whether the fault lies in this one snapshot, so that an earlier one is worth trying.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. } | Self::Incomplete { .. })
    }

    pub(crate) fn damaged(path: &Path, why: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), why: why.to_string() }
    }
}

fn advice(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
            "make room there for one more snapshot than --keep says, so for two with --keep 1: \
             the oldest is removed only when a new one is complete"
        }
        _ => "check that the checkpoint directory is reachable and that you may write to it",
    }
}

/// Attaches the action and the path to an I/O error.
pub(crate) trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|source| Error::Io { action, path: path.to_owned(), source: source.into() })
    }
}
