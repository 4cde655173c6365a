//! Children that have died, and that their parents have not reaped yet.

use procfs::process::Process;
use rustix::process::{Resource, Rlimit, Signal, kill_process, prlimit};
use sys::trace::Stop;

use crate::error::Result;
use crate::remote::Remote;
use crate::stopped::StoppedProcess;
use crate::tree::RestoredTree;

/// The status that the parent of a dead process will get from `wait`.
pub fn wait_status(zombie: &StoppedProcess) -> Result<i32> {
    Ok(Process::new(zombie.pid().as_raw_pid())?.stat()?.exit_code.unwrap_or(0))
}

/// Makes a new process die with this status, and leaves it for its parent to reap.
pub fn die(process: &Remote, status: i32, tree: &mut RestoredTree) -> Result<()> {
    process.prepare(libc::SYS_exit_group, &[libc::WEXITSTATUS(status) as u64])?;
    process.tracee().set_signal_mask(0)?;
    if libc::WIFSIGNALED(status) {
        prlimit(Some(process.pid()), Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        kill_process(process.pid(), Signal::from_named_raw(libc::WTERMSIG(status)).unwrap_or(Signal::KILL))?;
    }
    let mut signal = 0;
    while process.tracee().resume(signal).is_ok() {
        match process.tracee().wait()? {
            Stop::Signal(arriving) => signal = arriving,
            _ => break,
        }
    }
    tree.reap(process.tracee())
}
