//! Takes the real coordinator through a job's life while things go wrong, and checks what it promises.
//!
//! Real are the coordinator, the messages, and the snapshots, which have tiny parts and are kept in memory. Modelled
//! are the daemons with their ranks, the links, the journal and the clock. No process is started. Ranks send each other
//! nothing, and have no output.
//!
//! A *step* is a daemon's start, its taking an order, or the driver's doing a task. A [`Scenario`] names the faults and
//! the steps that they precede. [`run`] panics, and prints the scenario and its last steps, unless all of this holds:
//!
//! - The job ends, and does so soon after SIGINT, SIGQUIT or `rankrun kill`.
//! - A committed snapshot has a whole part from each host, all of one try.
//! - Images are taken only while every host is frozen.
//! - A failed snapshot leaves no rank frozen, or in its hooks.
//! - No rank is released or started before every host is ready for that, and has kept its undoing of files.
//! - The ranks are started again no more often than the limit and the moves allow.
//! - Each command gets its last response, or is held to the end. What it is told is true.
//! - Status 0 means that every rank has finished, and status 75 that there is a snapshot to go on from.

mod callers;
mod checks;
mod cluster;
mod driver;
mod host;
mod injection;
mod lanes;
mod part;
mod record;
mod scenario;
mod store;

pub use driver::{restart, run};
pub use record::{Record, Step, StepKind};
pub use scenario::{Fault, Scenario, When};
