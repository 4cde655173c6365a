//! Refuses a process that has confined itself in ways that a restore would silently undo.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::Pid;
use sys::status::Status;

use crate::error::{Error, Result, SAVE_IT_YOURSELF};
use crate::stopped::StoppedProcess;

/// `model` has the namespaces and the user that the ranks were started with. A job that `is_filtered` may have one
/// seccomp filter more than `model`, which is ours.
pub fn require_none(process: &StoppedProcess, model: Pid, is_filtered: bool) -> Result<()> {
    let refuse = |what: &str| Err(Error::refused(process, what, SAVE_IT_YOURSELF));
    let inode =
        |pid: Pid, link: &str| fs::metadata(format!("/proc/{pid}/{link}")).map(|found| found.ino()).ok();
    for link in ["ns/user", "ns/pid", "ns/mnt", "ns/net", "ns/ipc", "root"] {
        if inode(process.pid(), link) != inode(model, link) {
            return refuse("it runs in a container or namespace of its own");
        }
    }
    if Status::of(process.pid())?.owner() != Status::of(model)?.owner() {
        return refuse("it has changed its user or group");
    }
    // A filter might also kill the process for a call that we make it run.
    let filters = |pid: Pid| -> Result<i32> {
        let status = Status::of(pid)?;
        // Strict mode has no filters, and allows nothing.
        let is_strict = status.number("Seccomp") == Some(1);
        Ok(if is_strict { -1 } else { status.number("Seccomp_filters").unwrap_or(0) })
    };
    let inherited = filters(model)?;
    for thread in process.threads() {
        if !(inherited..=inherited + i32::from(is_filtered)).contains(&filters(thread.tracee().id())?) {
            return refuse("it has installed a seccomp filter");
        }
    }
    Ok(())
}
