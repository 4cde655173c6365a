//! Going back: the entries are undone, newest first, in a model of the files, and only the net effect is carried out.
//!
//! So all conflicts are known before anything is touched, and a file that changed a million times is written once.

mod content;
mod order;
mod plan;
mod replay;
mod rollback;
mod steps;
mod tree;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw};

pub use self::plan::Plan;
pub use self::rollback::Rollback;

/// The user's say in a rollback.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// Files and directories that stay as they are, by their real paths.
    #[serde(with = "As::<Vec<Raw>>")]
    pub exempt: Vec<PathBuf>,
    /// Whether a file goes back although others have changed it too.
    pub overwrites: bool,
}

/// One way in which a rollback changes the files.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Difference {
    /// Which file.
    #[serde(with = "As::<Raw>")]
    pub path: PathBuf,
    /// What happens to it.
    pub action: Action,
}

/// What a rollback does to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Action {
    /// The job made it, or gave it this name.
    Remove,
    /// The job removed or renamed it.
    Restore,
    /// The job changed or replaced it.
    Revert,
}

/// A file that cannot go back without the loss of what another has done.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Conflict {
    /// Where it is now.
    #[serde(with = "As::<Raw>")]
    pub path: PathBuf,
    /// What has happened to it.
    pub why: String,
}

impl Conflict {
    /// The reason for a file that is gone.
    pub const REMOVED: &str = "the job has changed it, and another program has removed or renamed it";
}
