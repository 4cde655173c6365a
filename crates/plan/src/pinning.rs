//! Binds ranks as another launcher would, or as a rankfile says. [`Binding`](crate::Binding) has rankrun's own rules.
//!
//! The names in these types are part of the snapshot format.

mod hydra;
mod intel;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::hydra::HydraBinding;
pub use self::intel::IntelPinning;
use crate::cpuset::CpuSet;
use crate::error::Error;
use crate::host::Host;
use crate::open_mpi::Policy;
use crate::rank::Rank;
use crate::rankfile::Slots;
use crate::topology::Topology;

/// Rules that each host applies to its own topology, so that nobody has to know that before the start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pinning {
    /// Those of Open MPI.
    OpenMpi(Policy),
    /// Those of Hydra and of Cray's PALS.
    Hydra {
        /// For the hosts that have none of their own.
        all: HydraBinding,
        /// By a host's name, in lower case.
        hosts: BTreeMap<String, HydraBinding>,
    },
    /// Those of Intel MPI.
    Intel(IntelPinning),
    /// The CPUs of each rank of the job.
    Ranks(Vec<Slots>),
}

impl Pinning {
    /// The CPUs of each of `ranks`, which are given with their programs. Empty if all are unbound.
    pub fn assign(
        &self,
        topology: &Topology,
        host: &Host,
        ranks: &[(Rank, usize)],
    ) -> Result<Vec<CpuSet>, Error> {
        match self {
            Self::OpenMpi(policy) => {
                let programs = Vec::from_iter(ranks.chunk_by(|a, b| a.1 == b.1).map(<[_]>::len));
                policy.bind(topology, host.slots, &programs)
            }
            Self::Hydra { all, hosts } => {
                hosts.get(&host.name.to_ascii_lowercase()).unwrap_or(all).assign(topology, ranks.len())
            }
            Self::Intel(pinning) => pinning.assign(topology, ranks.len()),
            Self::Ranks(slots) => {
                let cpus = |&(rank, _): &(Rank, usize)| {
                    let slots = slots.get(rank.0 as usize).unwrap_or(&Slots::Unbound);
                    slots.cpus(topology).map_err(|error| error.at(format!("rank {rank}")))
                };
                ranks.iter().map(cpus).collect()
            }
        }
    }
}
