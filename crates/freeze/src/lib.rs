//! Captures and rebuilds one host's processes, from outside, with ptrace and without root.
//!
//! To save, with a barrier across the job's hosts after each step: [`Frozen::stop`]; [`Frozen::settle`];
//! [`netvirt::pair`] on what all hosts returned, and again with their [`closing_connections`] if any
//! seems to lead outside; [`Frozen::capture`]; [`Frozen::resume`] or [`Frozen::kill`].
//!
//! To restart, likewise: [`check()`] and [`netvirt::Resolver::new`]; [`restore()`]; [`Restored::release`].
//! [`probe()`] says beforehand whether a machine can do either.
//!
//! A *host* is one part of a snapshot: the ranks that once shared a machine, with one process as their
//! parent. Several may be restarted on one machine. A job on one host takes the same steps.
//!
//! The caller is the ranks' parent and a subreaper, has no other children and no other threads, and does not
//! ignore `SIGCHLD`. Each kind of kernel resource has one module, which defines its record in the image and
//! both captures and restores it. `docs/checkpoint-engine.md` has the method and the limits.

mod arch;
mod blobs;
mod capture;
mod check;
mod descriptor;
mod error;
mod files;
mod findings;
mod frozen;
mod host;
mod image;
mod init;
mod interrupted;
mod ipc;
mod memory;
mod namespace;
mod probe;
mod proc_links;
mod process;
mod remote;
mod restore;
mod shield;
mod stopped;
mod tree;
mod waits;

pub use capture::LocalFiles;
pub use check::check;
pub use descriptor::closing_connections;
pub use error::Error;
pub use files::hashes::hash_ahead;
pub use findings::Findings;
pub use frozen::Frozen;
pub use probe::probe;
pub use restore::{Restored, restore};
pub use rustix::process::Pid;
pub use shield::Shield;
pub use waits::Waits;
