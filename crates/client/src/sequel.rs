//! What hooks are told after a snapshot.

use std::ffi::OsString;

/// What has become of the job after a snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sequel {
    /// It goes on. That is so after a snapshot that failed, too.
    Continued,
    /// It is saved, and this process is killed once its hooks return. A job that moves stops on the old hosts.
    Stopping,
    /// It was restored from memory images.
    Restarted(Restart),
}

/// Where a restored rank finds itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restart {
    /// The host's name.
    pub host: String,
    /// The variables that the job and this host would give a new rank. The process's own are as they were saved.
    pub environment: Vec<(OsString, OsString)>,
}
