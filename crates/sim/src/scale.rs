//! Times a job on a modelled cluster, at sizes that no test bed has.
//!
//! Real are the placement, the coordinator, the router, the fences, the watch on liveness, and every frame, which is
//! encoded and decoded. Modelled are time (see [`Model`]), and the few lines of the daemon and the launcher that
//! connect those. The job is that of an MPI program which does nothing: start, two fences, exit.

mod daemon;
mod heap;
mod launcher;
mod machinery;
mod model;
mod world;

pub use heap::Counting;
pub use model::{Model, Outcome};
pub use world::simulate;
