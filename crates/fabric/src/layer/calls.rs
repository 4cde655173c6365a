//! What MPI calls: libfabric's tables of functions, as thin shells around the layer's own types.

mod data;
mod handle;
mod objects;

pub use objects::open_fabric;
