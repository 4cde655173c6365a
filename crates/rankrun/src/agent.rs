//! A script's agents, which fork the daemons of its steps.
//!
//! They are ranks of the script's job, and talk through its daemons as any ranks may. The first host's agent passes each
//! request on to the agent of the host that it is for. That one forks, so its end of the library, which has a thread, is in
//! a child. All end when the script does.

use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, exit};

use client::Job;
use pool::{DaemonRequest, Directory};
use proto::{Error, Kind};
use rustix::process::WaitOptions;

const SCRIPT: u32 = 0;
const FIRST_AGENT: u32 = 1;
const TAG: u32 = 0;

pub fn run() -> Result<(), Error> {
    let serve = || {
        let (directory, _) = Directory::current().ok_or(io::ErrorKind::NotFound)?;
        if std::env::var("RANKRUN_RANK") == Ok(FIRST_AGENT.to_string()) {
            return relay(directory);
        }
        let (requests, sender) = io::pipe()?;
        if sys::process::fork()?.is_none() {
            return receive(sender);
        }
        drop(sender);
        fork_daemons(requests)
    };
    serve().map_err(Error::cannot("serve the script's steps"))
}

fn relay(directory: &Directory) -> io::Result<()> {
    let (path, job) = (directory.agent(), Job::current().map_err(io::Error::other)?);
    let listener = UnixListener::bind(&path)?;
    std::thread::Builder::new().spawn(|| {
        // The script sends nothing, so this returns when it has ended.
        let _ = job.recv(TAG, SCRIPT, None);
        exit(0)
    })?;
    for caller in listener.incoming() {
        let mut bytes = Vec::new();
        // A step may be killed at any point.
        if caller?.take(DaemonRequest::MAX_BYTES).read_to_end(&mut bytes).is_ok()
            && let Some((agent, request)) = DaemonRequest::route(&bytes)
        {
            let _ = job.send(agent, TAG, request);
        }
    }
    Ok(())
}

fn receive(mut requests: PipeWriter) -> io::Result<()> {
    let job = Job::current().map_err(io::Error::other)?;
    while let Ok(message) = job.recv(TAG, FIRST_AGENT, None) {
        requests.write_all(&[&message.data.len().to_ne_bytes()[..], &message.data].concat())?;
    }
    Ok(())
}

fn fork_daemons(mut requests: PipeReader) -> io::Result<()> {
    let mut length = 0usize.to_ne_bytes();
    while requests.read_exact(&mut length).is_ok() {
        let mut request = vec![0; usize::from_ne_bytes(length)];
        requests.read_exact(&mut request)?;
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        match sys::process::fork() {
            Ok(Some(_)) => {}
            Ok(None) => {
                drop(requests);
                rustix::process::setsid()?;
                exit(daemon::run_for_script(DaemonRequest::accept(&request)?).into())
            }
            Err(error) => launcher::warn(Error::cannot("start a step's daemon")(error)),
        }
    }
    Ok(())
}

/// In a script, becomes the rankrun that its agents run and its snapshots hold, if this is another file.
pub fn become_the_scripts_own() {
    let Some((directory, _)) = Directory::current() else { return };
    if identity(link::start::SELF.as_ref()) != identity(&directory.program()) {
        let mut words = std::env::args_os();
        // If that fails, this one will do until rankrun is replaced.
        let _ = Command::new(directory.program()).arg0(words.next().unwrap_or_default()).args(words).exec();
    }
}

/// Becomes the batch system's own command of this `name`, without the variables that hold only within the script.
pub fn become_submitter(name: &str, words: &[OsString]) -> Error {
    let variables = environment::outside_jobs();
    let path = variables.get(OsStr::new("PATH")).cloned().unwrap_or_default();
    let is_other = |file: &PathBuf| file.is_file() && identity(file) != identity(link::start::SELF.as_ref());
    let Some(program) = std::env::split_paths(&path).map(|place| place.join(name)).find(is_other) else {
        return Error::new(Kind::NotFound, format!("{name} is not on the PATH"));
    };
    Error::cannot(format!("run {name}"))(Command::new(program).args(words).env_clear().envs(variables).exec())
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().map(|found| (found.dev(), found.ino())).ok()
}
