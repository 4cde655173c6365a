//! The launcher and the daemon: they drive the state machines with real sockets, processes and time.
//!
//! `docs/architecture.md` follows a job through these modules.

mod checkpoint;
pub mod control;
mod daemon;
mod environment;
mod failure;
mod flow;
mod job;
mod keeper;
mod launcher;
mod link;
mod progress;
mod start;
mod wait;

pub use daemon::run as run_daemon;
pub use failure::{Failure, printable, ranks, status, warn};
pub use job::{Job, Plan, Presentation, Program, Survival};
pub use launcher::{Examination, Finding, Inspected, Inspection, Restart, examine, inspect, restart, run};
pub use start::{BUILD_ID_FLAG, DAEMON_FLAG, build_id};

/// Bytes that nobody can guess.
fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
