//! The launcher and the daemon: they drive the state machines with real sockets, processes and time.
//!
//! `docs/architecture.md` follows a job through these modules.

pub mod control;
mod daemon;
mod environment;
mod failure;
mod job;
mod keeper;
mod launcher;
mod link;
mod start;

pub use daemon::run as run_daemon;
pub use failure::{Failure, printable, status};
pub use job::{Job, Plan, Presentation, Program};
pub use launcher::{Examination, examine, run};
pub use start::{BUILD_ID_FLAG, DAEMON_FLAG, build_id};

/// Runs `future` on this thread. One thread for each process leaves the cores to the ranks.
fn block_on<T>(future: impl Future<Output = T>) -> std::io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(tokio::task::LocalSet::new().block_on(&runtime, future))
}

/// Waits for `deadline`, or for ever if there is none.
async fn until(deadline: Option<std::time::Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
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
