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

// From the top down: `job` is the API, `hook_runner` runs the program's hooks, `connection` shares the socket between
// threads, and `state` is what the process knows of its job, with no I/O.
mod app_snapshot;
mod connection;
mod error;
mod hook_runner;
mod job;
mod loss;
mod message;
mod saved;
mod sequel;
mod standalone;
mod state;
mod threads;

pub use bytes::Bytes;
pub use error::{Error, HookError, Result};
pub use hub::limits::{MAX_KEY, MAX_PAYLOAD};
pub use job::{CheckpointMode, Job, Receiver, Sending, Stall};
pub use loss::{HandlerId, Loss};
pub use message::Message;
pub use sequel::{Restart, Sequel};
pub use state::HooksId;
