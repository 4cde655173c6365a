//! A job's key-value store, and the PMIx, PMI-1 and PMI-2 front ends to it.
//!
//! One [`Server`] serves the ranks of one host. It owns no socket and reads no clock: bytes and events
//! go in through its methods, and what must be done comes out of [`Server::poll`]. All of it, half-read
//! messages included, can be [saved](Server::save) and [restored](Server::restore).
//!
//! There are three layers. `server` has the connections, and hands each one's bytes to a front end: `pmix`, `pmi1`
//! or `pmi2`. A front end parses requests and packs replies. `service` carries the requests out, and knows no protocol.

mod client;
mod environment;
mod error;
mod exchange;
mod fields;
mod job;
mod job_request;
pub mod limits;
mod mapping;
mod names;
mod output;
mod pmi1;
mod pmi2;
mod pmix;
pub mod saved;
mod server;
mod service;
mod store;
mod world;

pub use client::{ClientId, Stage};
pub use error::{FetchError, Refusal};
pub use job::{Binding, Job, Program, Spawned};
pub use job_request::{App, Event, JobReply, JobRequest};
pub use names::Names;
pub use output::Output;
pub use server::Server;
