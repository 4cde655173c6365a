//! Collectives and tagged messages for programs that do not use MPI.
//!
//! Ranks meet once, at a [`Store`], and get a [`Context`]. They then talk through shared memory where they
//! share a host, and through TCP where they do not.
//!
//! ```
//! use std::sync::Arc;
//! use rankrun_collective::{Context, Error, Op, Options};
//!
//! // Threads stand in for processes here. Under a launcher, call `Context::from_env()` instead.
//! let store = Arc::new(store::Memory::default());
//! let ranks = [0, 1, 2].map(|rank| {
//!     let store = store.clone();
//!     std::thread::spawn(move || {
//!         let context = Context::new(rank, 3, &*store, Options::default())?;
//!         let mut data = [rank as f32, 1.0];
//!         context.allreduce(&mut data, Op::Sum)?;
//!         Ok::<_, Error>(data)
//!     })
//! });
//! for rank in ranks {
//!     assert_eq!(rank.join().unwrap()?, [3.0, 3.0]);
//! }
//! # Ok::<(), Error>(())
//! ```
//!
//! From the bottom up: `transport` moves bytes between two ranks, `mesh` makes transports, `engine` matches
//! messages with receives, `session` is one call's use of the engine, and `algorithm` says who sends what.

mod algorithm;
mod algorithm_kind;
mod array;
mod call;
mod collectives;
mod context;
mod engine;
mod environment;
mod error;
pub mod limits;
mod mesh;
mod options;
mod process;
mod reduction;
mod request;
mod session;
mod stopwatch;
mod topology;
mod transfer;
mod transport;
mod tuning;

pub use algorithm_kind::Algorithm;
pub use array::{Array, ArrayMut, DataType, Element};
pub use context::Context;
pub use environment::open_store;
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use options::{Interrupt, Options};
pub use reduction::{Custom, Op};
pub use request::Request;
pub use store::Store;
pub use transfer::{Delivery, Source, Transfer};
