//! The keeper's part in a job script, and in the steps of one.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use environment::Environment;
use plan::Rank;
use pool::Directory;
use proto::text::reason;
use proto::{Error, Spec};

/// Whether this daemon serves a step of a script that has snapshots.
pub(crate) fn is_in_saved_script() -> bool {
    Directory::current().is_some_and(|(_, pool)| pool.is_saved)
}

/// The directory of the libfabric layer that such a script's keeper steers, if the script has one.
pub(super) fn layer_of_script() -> Option<PathBuf> {
    std::env::var_os(fabric::VARIABLE).filter(|_| is_in_saved_script()).map(Into::into)
}

pub(super) fn create_pool(spec: &Spec, session: &Path) -> Result<Directory, Error> {
    let directory = Directory::within(session);
    let failed = |error| {
        Error::failed(
            "cannot prepare for the script's steps",
            reason(&error),
            "set TMPDIR to a directory with room",
        )
    };
    directory.create(spec).map_err(failed).map(|()| directory)
}

/// What the script, or an agent, gets besides the `inherited` variables. `path` is its program.
pub(super) fn variables(
    directory: &Directory,
    rank: Rank,
    path: &Path,
    inherited: &Environment,
) -> Vec<(&'static str, OsString)> {
    let mut variables = vec![(pool::VARIABLE, directory.path().into())];
    if rank == Rank(0) {
        let is_bash = path.file_name() == Some(OsStr::new("bash"))
            || environment::interpreter(path).is_some_and(|line| line.contains("bash"));
        variables.extend(directory.variables(is_bash, |name| inherited.get(name)));
    }
    variables
}

/// Keeps new steps waiting, and fails if this moment is no good for one that runs.
pub(super) fn require_open_gate(directory: &Directory) -> Result<(), freeze::Error> {
    directory.set_hold(true);
    if directory.is_gate_open() {
        return Ok(());
    }
    Err(freeze::Error::NotNow {
        why: "a step is starting, is in the middle of MPI_Init, or is ending".into(),
    })
}
