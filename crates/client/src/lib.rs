//! Lets a program take part in its job: facts, a store, messages, news of lost ranks, and checkpoint hooks.
//!
//! Everything starts from [`Job::current`]. It works beside MPI in one process, from any thread. Outside rankrun
//! the program is a job of one rank.
//!
//! ```
//! # use rankrun_client as client;
//! let job = client::Job::current()?;
//! let next = (job.rank() + 1) % job.size();
//! job.send(next, 7, b"hello")?;
//! let message = job.recv(7, None, None)?;
//! assert_eq!(&message.data[..], b"hello");
//! # Ok::<(), client::Error>(())
//! ```
//!
//! A timeout of `None` waits for ever. Time that the job spends frozen or stopped does not count against one.

mod alone;
mod attendance;
mod error;
mod hooks;
mod inbox;
mod job;
mod line;
mod losses;
mod messages;
mod outbox;
mod state;
mod stowage;
mod values;

pub use bytes::Bytes;
pub use error::{Error, HookError, Result};
pub use hooks::{HooksId, Restart, Sequel, Stall};
pub use hub::limits::{MAX_KEY, MAX_PAYLOAD};
pub use job::{CheckpointMode, Job};
pub use losses::{HandlerId, Loss};
pub use messages::{Message, Receiver, Sending};
