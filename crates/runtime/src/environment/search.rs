//! Finds a program on this host, or explains why it cannot be started.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use wire::{Problem, Program};

use super::Environment;
use super::linkage::is_runnable;
use crate::failure::{problem, reason, status};

/// Finds a program as a shell would, and then, like mpirun, in its working directory.
pub(crate) fn locate(program: &Program, variables: &Environment, may_ship: bool) -> Result<PathBuf, Problem> {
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
    let mut problem = cannot_start(program, &failure);
    if problem.status == status::NOT_FOUND {
        if named.is_relative() {
            problem.why += &format!(
                "\nlooked {}in {}",
                if searched { "on PATH and " } else { "" },
                program.directory.display()
            );
        }
        problem.help = if may_ship {
            "check the name, or add --ship to send the program with the job"
        } else {
            "check the name"
        }
        .into();
    }
    Err(problem)
}

pub(crate) fn cannot_start(program: &Program, error: &io::Error) -> Problem {
    let (status, help) = match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENOTDIR) => (status::NOT_FOUND, ""),
        Some(libc::EACCES) => {
            (status::CANNOT_RUN, "make it executable with chmod +x, or name its interpreter first")
        }
        Some(libc::ENOEXEC) => (status::CANNOT_RUN, "it is damaged, or built for another kind of CPU"),
        Some(libc::EAGAIN) => (status::LAUNCHER, "raise `ulimit -u`, or put fewer ranks on a host"),
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => (status::LAUNCHER, "put fewer ranks on a host"),
        _ => (status::CANNOT_RUN, ""),
    };
    Problem { status, ..problem(format!("cannot start {}", program.path.display()), reason(error), help) }
}
