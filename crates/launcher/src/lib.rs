//! The process that the user starts. It has the job's stdin, output, signals and checkpoint directory, and does what
//! the [`coordinator`] decides.
//!
//! A [`Job`] becomes a plan. `entry` finds where that plan goes on from, and `driver` takes it to its end.

mod batch;
mod checkpoint_dir;
mod console;
pub mod control;
mod driver;
mod entry;
mod events;
mod followers;
mod frontend;
mod inspection;
mod job;
mod join;
mod join_protocol;
mod locate;
mod location;
mod probe;
mod root;
mod roster;
mod route;
mod saved;
mod scratch;
mod shared_files;
mod stderr;
mod stdin;
mod step;
mod store_tasks;
mod walltime;

pub use batch::{allocation, read_hostfile, read_input};
pub use coordinator::machines::login;
pub use coordinator::{Examination, Finding, Preview, Subject, Timing};
pub use entry::{Restart, preview_restart, restart, run};
pub use events::with_events;
pub use inspection::{Inspected, Inspection, inspect};
pub use job::{Job, Program, default_name, tuning};
pub use join::join;
pub use join_protocol::{Join, Place};
pub use journal::Action;
pub use locate::{own_host_test, this_host};
pub use location::is_location;
pub use probe::{examine, time};
pub use scratch::{Scratch, Speed};
pub use stderr::warn;
pub use step::Claim;

/// Bytes that nobody can guess.
fn random<const N: usize>() -> Result<[u8; N], proto::Error> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(proto::Error::cannot("get random bytes"))?;
    Ok(bytes)
}
