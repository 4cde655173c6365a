//! Host lists, hostfiles and topology in; the placement of every rank out.
//!
//! The launcher turns a [`Request`] into a [`Placement`], which says which host runs each rank. Each
//! daemon then applies the job's [`Binding`] to its own [`Topology`], which says which CPUs a rank gets.
//! A job that imitates another launcher, or has a [`Rankfile`], has a [`Pinning`] in place of that binding.

mod allocation;
mod binding;
mod cpuset;
mod error;
mod host;
mod hostfile;
mod hwloc;
mod level;
pub mod open_mpi;
mod pattern;
mod pinning;
mod placement;
mod rank;
mod rankfile;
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
pub use host::{Host, HostList, Mentioned};
pub use hostfile::MAX_HOSTFILE_BYTES;
pub use level::{Level, Shape};
pub use pattern::compress_hosts;
pub use pinning::{HydraBinding, IntelPinning, Pinning};
pub use placement::Placement;
pub use rank::{HostId, HostSet, MAX_HOSTS, MAX_RANKS, Rank, RankSet};
pub use rankfile::{Rankfile, Slots};
pub use request::{MapBy, ProgramRequest, Request};
pub use set::{Numbered, Set};
pub use table::HostTable;
pub use text::{normalize_text, require_decoded};
pub use topology::Topology;
