//! The undo journal: takes a job's files back to a snapshot.
//!
//! The time from one snapshot to the next is an *interval*, and the job's start counts as snapshot 0. On each host a
//! [`Recorder`] hears of every change before it happens, and notes what it would destroy. The notes of all hosts go
//! into the interval's one [`Log`], whose order is therefore true without any clock. To go back, [`Usage`] gives each
//! file system to one host, whose [`Plan`] works out the net effect without touching a file, and [`Rollback`] carries that out.
//!
//! `docs/file-rollback.md` has the method and the limits, and `docs/snapshot-format.md` the bytes.

mod directory;
mod entry;
mod error;
mod frame;
mod history;
mod log;
mod recorder;
mod sharing;
mod undo;
mod volume;

pub use directory::{Chain, Journal};
pub use entry::Batch;
pub use error::Error;
pub use history::Share;
pub use log::Log;
pub use recorder::{Changes, Interval, LocalNames, Open, Recorder, Rename, Sink, Target, Write};
pub use sharing::{Sighting, Usage};
pub use undo::{Action, Conflict, Difference, Options, Plan, Rollback};
pub use volume::is_on_disk;
