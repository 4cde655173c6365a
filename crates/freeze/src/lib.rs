//! Captures and rebuilds one host's processes, from outside, with ptrace and without root.
//!
//! To save: [`Frozen::stop`], [`Frozen::capture`], then [`Frozen::resume`]. To restart: [`check`],
//! [`restore`], then [`Restored::release`]. [`probe`] says beforehand whether a host can do either.
//!
//! The caller is the ranks' parent and a subreaper, has no other children and no other threads, and does not
//! ignore `SIGCHLD`. Each kind of kernel resource has one module, which defines its record in the image and
//! both captures and restores it. `docs/checkpoint-engine.md` has the method and the limits.

mod address;
mod arch;
mod bulk;
mod capture;
mod check;
mod descriptor;
mod error;
mod files;
mod host;
mod image;
mod memory;
mod probe;
mod process;
mod remote;
mod restore;
mod stop;

pub use check::{Findings, check};
pub use error::Error;
pub use files::kept::Cut;
pub use probe::probe;
pub use restore::{Restored, restore};
pub use rustix::process::Pid;
pub use stop::Frozen;
