//! A libfabric provider that can be saved, and a host's means to steer it. `docs/rdma.md` has the design.
//!
//! MPI sees only this *layer*, which passes its traffic to the real provider. For a snapshot, the layer brings the
//! traffic to rest and unloads that provider. Afterwards it loads one again, and MPI notices nothing.

mod control;
#[cfg(not(loadable))]
mod directory;
mod layer;

pub use control::{NAME, Status, VARIABLE};
#[cfg(not(loadable))]
pub use directory::Directory;
#[doc(hidden)]
pub use layer::fi_prov_ini;
