//! Host lists, hostfiles and topology in; the placement of every rank out.
//!
//! The launcher turns a [`Request`] into a [`Placement`], which says which host runs each rank. Each
//! daemon then applies the job's [`Binding`] to its own [`Topology`], which says which CPUs a rank gets.

mod allocation;
mod binding;
mod cpuset;
mod error;
mod host;
mod hostfile;
mod hwloc;
mod pattern;
mod placement;
mod rank;
mod request;
mod saved;
mod set;
mod sysfs;
mod table;
mod text;
mod topology;

pub use allocation::{Allocation, is_slurm_step, slurm_variable};
pub use binding::{BindTo, Binding, assign_gpus};
pub use cpuset::CpuSet;
pub use error::Error;
pub use host::{Host, HostList};
pub use hostfile::MAX_HOSTFILE_BYTES;
pub use pattern::compress_hosts;
pub use placement::Placement;
pub use rank::{HostId, HostSet, MAX_HOSTS, MAX_RANKS, Rank, RankSet};
pub use request::{MapBy, ProgramRequest, Request};
pub use set::{Numbered, Set};
pub use table::HostTable;
pub use text::{normalize_text, require_decoded};
pub use topology::Topology;
