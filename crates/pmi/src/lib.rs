//! A job's key-value store, and the PMIx, PMI-1 and PMI-2 front ends to it.
//!
//! One [`Server`] serves the ranks of one host. It owns no socket and reads no clock: bytes and events
//! go in through its methods, and what must be done comes out of [`Server::poll`]. All of it, half-read
//! messages included, is one value that serde can save and load.

mod exchange;
mod fence;
mod get;
mod job;
mod keyspace;
pub mod limits;
mod mapping;
mod names;
mod output;
mod pmi1;
mod pmi2;
mod pmix;
mod question;
mod server;
mod store;
mod world;

pub use get::FetchError;
pub use job::{Binding, Job, Program};
pub use names::Names;
pub use output::{ClientId, Output};
pub use question::{Answer, App, Event, Question};
pub use server::{Refusal, Server, Stage};
pub use world::Spawned;
