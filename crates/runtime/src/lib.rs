//! The launcher and the daemon: they drive the state machines with real sockets, processes and time.
//!
//! `docs/architecture.md` follows a job through these modules.

mod batch;
mod checkpoint;
mod command;
pub mod control;
mod daemon;
mod dynamic;
mod environment;
mod failure;
mod flow;
mod job;
mod keeper;
mod launcher;
mod link;
mod progress;
mod relocation;
#[cfg(test)]
mod sample;
mod start;
mod wait;

pub use batch::{allocation, read_input};
pub use daemon::run as run_daemon;
pub use environment::{gpus, libraries};
pub use failure::{Failure, printable, ranks, status, warn};
pub use job::{Job, Logs, Plan, Presentation, Program, Survival, default_name, this_host};
pub use journal::Action;
pub use launcher::{
    Examination, Finding, Inspected, Inspection, Join, Place, Preview, Restart, Subject, Timing, examine,
    inspect, join, preview_restart, restart, run, time,
};
pub use start::{BUILD_ID_FLAG, DAEMON_FLAG, build_id};
pub use wait::pass_on_interruption;

/// Bytes that nobody can guess.
fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

/// Such bytes in hexadecimal.
fn random_name<const N: usize>() -> std::io::Result<String> {
    random::<N>().map(hex::encode)
}
