//! What can go wrong with a checkpoint directory, in words for the user.

use std::io;
use std::path::{Path, PathBuf};

const RUNS_CODE: &str = "restoring a snapshot runs the code in it";

/// Why a snapshot could not be written or read. [`Error::help`] says what to do about it.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("{} is damaged: {why}", path.display())]
    Damaged { path: PathBuf, why: String },

    #[error("{} was never completed", path.display())]
    Incomplete { path: PathBuf },

    #[error("{} does not exist", path.display())]
    Missing { path: PathBuf },

    #[error("{} is not a directory", path.display())]
    NoDirectory { path: PathBuf },

    #[error("{} has format version {version}, which is newer than this rankrun", path.display())]
    TooNew { path: PathBuf, version: u32 },

    #[error("{} is in use by another job, which is still running", path.display())]
    Busy { path: PathBuf },

    #[error("another job has taken {} over, since this one gave no sign of life there", path.display())]
    LockLost { path: PathBuf },

    #[error("{} belongs to another user (uid {owner})\n{RUNS_CODE}", path.display())]
    Foreign { path: PathBuf, owner: u32 },

    #[error("{} can be written by other users\n{RUNS_CODE}", path.display())]
    Exposed { path: PathBuf },

    #[error("{} is shared by all users\n{RUNS_CODE}", path.display())]
    Public { path: PathBuf, user: u32 },

    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },

    /// An object store has failed.
    #[error("cannot {action} {}: {why}", path.display())]
    Store { action: &'static str, path: PathBuf, why: String, help: &'static str },

    /// The caller's source or sink of a blob failed; the snapshot's own files are not at fault.
    #[error("cannot copy {blob}: {source}")]
    Copy { blob: String, source: io::Error },

    #[error("the copy of the job's memory was given up, since the host was running out of memory")]
    Discarded,

    #[error("cannot encode the contents of {}: {why}", path.display())]
    Encode { path: PathBuf, why: String },
}

/// As it has to be typed into a shell.
fn typed(path: &Path) -> String {
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
}

impl Error {
    /// What the user can do about it; may be empty.
    pub fn help(&self) -> String {
        match self {
            Self::Damaged { .. } | Self::Incomplete { .. } => {
                "`rankrun inspect DIR --verify`, with the checkpoint directory, shows which are good".into()
            }
            Self::Missing { .. } => "`rankrun inspect DIR` lists the snapshots in a directory".into(),
            Self::NoDirectory { .. } => "give the job's directory, as --checkpoint-dir names it".into(),
            Self::TooNew { .. } => "upgrade rankrun".into(),
            Self::Busy { path } => {
                format!("end it with `rankrun kill {}`, or use another directory", typed(path))
            }
            Self::LockLost { .. } => "let that job go on".into(),
            Self::Foreign { .. } => "run as that user, or choose a directory of your own".into(),
            Self::Exposed { path } => {
                format!("choose a directory that is not shared, or run `chmod go-w {}`", typed(path))
            }
            Self::Public { path, user } => {
                format!("use a subdirectory of your own, such as {}/snapshots-{user}", path.display())
            }
            Self::Io { source, .. } => advice(source).into(),
            Self::Store { help, .. } => (*help).into(),
            Self::Copy { .. } | Self::Discarded | Self::Encode { .. } => String::new(),
        }
    }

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

/// Whether a directory could not be removed since a file in it is still open. NFS keeps such a file under a hidden name,
/// so pruning leaves the directory for next time.
pub fn is_held_open(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::ResourceBusy)
}
