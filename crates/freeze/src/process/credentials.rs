//! Gives the threads of a process one set of credentials, as they had.
//!
//! The kernel refuses a thread's writes to an RDMA device unless the thread that opened it has the very same set; an equal
//! one will not do. A thread gets a set of its own when it drops the namespace's capabilities, and shares only its
//! creator's. But a creator that has dropped them cannot ask for an id. So each thread is replaced: the old one, which has
//! the capability, makes its id the next to be given out and exits, and the leader creates the new one.

use std::path::Path;

use super::Thread;
use crate::error::{Error, Result};
use crate::remote::{Remote, THREAD_FLAGS};
use crate::tree::RestoredTree;

const LAST_PID: &str = "/proc/sys/kernel/ns_last_pid";

/// `remotes` are the new threads, of which the leader is first. Returns false if they keep a set each.
pub fn share(threads: &[Thread], remotes: &mut [Remote], tree: &mut RestoredTree) -> Result<bool> {
    let (Some((first, others)), Some((leader, remotes))) = (threads.split_first(), remotes.split_first_mut())
    else {
        return Ok(true);
    };
    if others.iter().any(|thread| !thread.has_capabilities_of(first)) {
        return Ok(false);
    } else if others.is_empty() || first.has_capabilities_in(leader)? {
        return Ok(true);
    }
    let arguments = [libc::AT_FDCWD as u64, leader.stage_path(Path::new(LAST_PID))?, libc::O_WRONLY as u64];
    // Containers have that file read-only.
    let Ok(file) = leader.call(libc::SYS_openat, &arguments) else { return Ok(false) };
    first.restore_capabilities(leader)?;
    for (thread, remote) in others.iter().zip(remotes) {
        let last = (thread.id - 1).to_string();
        remote
            .call(libc::SYS_pwrite64, &[file, remote.stage_at(0, last.as_bytes())?, last.len() as u64, 0])?;
        remote.prepare(libc::SYS_exit, &[0])?;
        remote.tracee().resume(0)?;
        tree.reap(remote.tracee())?;
        *remote = tree.spawn_next(leader, THREAD_FLAGS)?;
        if remote.call(libc::SYS_gettid, &[])? != thread.id as u64 {
            return Err(Error::failed(format_args!("the kernel skipped the thread id {}", thread.id)));
        }
    }
    leader.call(libc::SYS_close, &[file])?;
    Ok(true)
}
