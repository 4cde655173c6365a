//! The launcher and the daemon: they drive the state machines with real sockets, processes and time.
//!
//! `docs/architecture.md` follows a job through these modules.

pub mod control;
mod daemon;
mod environment;
mod failure;
mod flow;
mod job;
mod keeper;
mod launcher;
mod link;
mod signals;
mod start;

pub use daemon::run as run_daemon;
pub use failure::{Failure, printable, ranks, status};
pub use job::{Job, Plan, Presentation, Program};
pub use launcher::{Examination, Finding, examine, run};
pub use start::{BUILD_ID_FLAG, DAEMON_FLAG, build_id};

/// Runs `future` on this thread. One thread for each process leaves the cores to the ranks.
fn block_on<T>(future: impl Future<Output = T>) -> std::io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, future);
    // A thread may be waiting for stdin.
    runtime.shutdown_background();
    Ok(outcome)
}

/// Waits for `deadline`, or for ever if there is none.
async fn until(deadline: Option<std::time::Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

/// Waits up to `limit` for a child to exit, and leaves it to be reaped.
async fn wait_for_exit(child: rustix::process::Pid, limit: std::time::Duration) {
    let exit = rustix::process::pidfd_open(child, rustix::process::PidfdFlags::empty());
    if let Some(exit) = exit.ok().and_then(|exit| tokio::io::unix::AsyncFd::new(exit).ok()) {
        let _ = tokio::time::timeout(limit, exit.readable()).await;
    }
}

/// Bytes that nobody can guess.
fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
