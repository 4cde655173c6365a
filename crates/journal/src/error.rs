//! What can go wrong with a journal or a rollback.

use std::io;
use std::path::{Path, PathBuf};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Why changes were not recorded or undone.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    /// The journal does not hold all that the job did, so the snapshots before that point are not exact.
    #[error("{} is {why}", path.display())]
    Incomplete { path: PathBuf, why: &'static str },

    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },

    #[error(transparent)]
    Store(#[from] snapshot::Error),
}

impl Error {
    pub(crate) fn damaged(path: &Path) -> Self {
        Self::Incomplete { path: path.to_owned(), why: "damaged" }
    }
}

/// Attaches the action and the path to an I/O error.
pub(crate) trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for std::result::Result<T, E> {
    fn at(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io { action, path: path.to_owned(), source: source.into() })
    }
}
