//! Finds a program on this host, or explains why it cannot be started.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use proto::text::reason;
use proto::{Error, Kind, Program};
use rustix::fs::Access;

use super::Environment;
use super::linkage::is_runnable;

/// Finds a program as a shell would, and then, like mpirun, in its working directory.
pub fn locate(program: &Program, variables: &Environment, may_ship: bool) -> Result<PathBuf, Error> {
    let named = Path::new(&program.path);
    let searched = !program.path.as_bytes().contains(&b'/');
    let path =
        variables.get(OsStr::new("PATH")).map_or(OsStr::new("/usr/local/bin:/usr/bin:/bin"), |path| path);
    let places = std::env::split_paths(path).filter(|_| searched).chain([PathBuf::new()]);
    let mut failure = io::Error::from_raw_os_error(libc::ENOENT);
    for candidate in places.map(|place| program.directory.join(place).join(named)) {
        match rustix::fs::access(&candidate, Access::EXEC_OK) {
            Ok(()) if candidate.is_file() && is_runnable(&candidate) => {
                return Ok(candidate.components().collect());
            }
            Ok(()) if candidate.is_file() => failure = rustix::io::Errno::NOEXEC.into(),
            Ok(()) if !searched => failure = rustix::io::Errno::ISDIR.into(),
            Err(error) if !searched || candidate.is_file() => failure = error.into(),
            _ => {}
        }
    }
    let error = cannot_start(program, &failure);
    if error.kind() != Kind::NotFound {
        return Err(error);
    }
    let looked =
        format!("looked {}in {}", if searched { "on PATH and " } else { "" }, program.directory.display());
    let help = if may_ship {
        "check the name, or copy the program there; `rankrun run` does that if it is given --ship"
    } else {
        "check the name"
    };
    Err(if named.is_relative() { error.detail(looked) } else { error }.help(help))
}

/// Explains the `error` with which `program` could not be run.
pub fn cannot_start(program: &Program, error: &io::Error) -> Error {
    let (kind, help) = match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENOTDIR) => (Kind::NotFound, ""),
        Some(libc::EACCES) => {
            (Kind::CannotRun, "make it executable with chmod +x, or name its interpreter first")
        }
        Some(libc::ENOEXEC) => (Kind::CannotRun, "it is damaged, or built for another kind of CPU"),
        Some(libc::EAGAIN) => (Kind::Launcher, "raise `ulimit -u`, or put fewer ranks on a host"),
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => (Kind::Launcher, "put fewer ranks on a host"),
        _ => (Kind::CannotRun, ""),
    };
    Error::failed(format!("cannot start {}", program.path.display()), reason(error), help).of_kind(kind)
}
