//! The call stacks of running processes, taken from outside, and whether those processes make progress.
//!
//! Each thread is stopped only while its registers and the top of its stack are copied. It is unwound
//! afterwards, from `.eh_frame`, so programs need neither frame pointers nor debugging information.
//!
//! The stop loses no signal and fails no system call. Two traces of it are beyond a tracer's control: a
//! call like `epoll_wait` starts its timeout afresh, and a blocked transfer that was partly done returns
//! its short count.

pub mod limits;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod sampler;
mod standstill;
mod watch;

use rustix::process::Pid;

pub use standstill::{Standstill, Wait};
pub use watch::Watch;

/// One thread's call stack. It holds no address, so equal stacks of different processes compare equal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Thread {
    /// The name of its process, as `ps` shows it.
    pub process: String,
    /// Function names, innermost first. A function without one is shown by its library's file name, once
    /// for any number of such frames in a row. A last frame of `...` stands for those that could not be
    /// followed. A Python frame is `function (file:line)`, and takes the place of the interpreter's own. A thread that could not be examined has only the reason, in angle brackets.
    pub frames: Vec<String>,
}

/// For each of `pids`, the stacks of all its threads and its descendants', or why there are none. Parents
/// come before their children, and a process's main thread before its others.
///
/// No status is consumed, so the caller can wait for its children as usual. It may get spare SIGCHLDs.
///
/// The work is done on threads, which are gone on return. The exception is one that is still stuck in the
/// kernel after [`limits::TIMEOUT`], as on a library whose file server is dead: it is left behind to end
/// by itself, and the remaining `pids` get an error.
pub fn capture(pids: &[Pid]) -> Vec<Result<Vec<Thread>, String>> {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    return sampler::run(pids);
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    vec![
        Err(format!("stacks can be read on x86_64 and aarch64, not on {}", std::env::consts::ARCH));
        pids.len()
    ]
}
