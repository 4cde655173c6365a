//! What a server is told about its job.

use bytes::Bytes;
use plan::{HostId, Placement, Rank};
use serde::{Deserialize, Serialize};

/// A job, as one host sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    /// The job's name in PMIx and PMI: under 256 bytes, with no space or `;`. Open MPI takes its job id from it.
    pub namespace: String,
    /// Where every rank runs.
    pub placement: Placement,
    /// The host that this server serves.
    pub host: HostId,
    /// In the order of the placement's programs.
    pub programs: Vec<Program>,
    /// The worlds that ranks have spawned, whose programs follow the job's own.
    pub spawned: Vec<Spawned>,
    /// How many ranks it is worth having in all, by `MPI_UNIVERSE_SIZE`.
    pub universe: u32,
    /// An existing directory for the ranks' temporary files, which the server's owner removes.
    pub session_dir: String,
    /// Whether this host has more ranks than cores, so that they should yield when idle.
    pub oversubscribed: bool,
    /// By local rank; empty if ranks are unbound.
    pub bindings: Vec<Binding>,
}

/// One program of a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    /// Its name and arguments.
    pub argv: Vec<String>,
    /// Its working directory.
    pub wdir: String,
}

/// The CPUs that a rank is bound to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    /// As in `0-3,8`.
    pub cpuset: String,
    /// From [`plan::Topology::locality`].
    pub locality: String,
}

/// A world that was spawned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spawned {
    /// The index of its first program.
    pub first_program: usize,
    /// Who asked for it.
    pub parent: Rank,
    /// The PMI keys that it starts with.
    pub keys: Vec<(Bytes, Bytes)>,
}

/// A host's hardware, as hwloc describes it.
#[derive(Debug)]
pub(crate) struct Topology {
    pub xml: String,
    /// A file that holds `xml`.
    pub path: String,
}

impl Job {
    pub(crate) fn size(&self) -> u32 {
        self.placement.size()
    }

    pub(crate) fn host_name(&self) -> String {
        self.placement.host(self.host).name
    }
}
