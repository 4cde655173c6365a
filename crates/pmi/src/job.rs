//! What a server is told about its job, and the environment through which ranks find the server.

use std::net::SocketAddr;

use plan::{HostId, Placement, Rank};
use serde::{Deserialize, Serialize};

use crate::server::Server;

/// A job, as one host sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    pub spawned: Vec<crate::Spawned>,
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
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// Its name and arguments.
    pub argv: Vec<String>,
    /// Its working directory.
    pub wdir: String,
}

/// The CPUs that a rank is bound to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    /// As in `0-3,8`.
    pub cpuset: String,
    /// From [`plan::Topology::locality`].
    pub locality: String,
}

impl Job {
    pub(crate) fn size(&self) -> u32 {
        self.placement.size()
    }

    pub(crate) fn host_name(&self) -> String {
        self.placement.host(self.host).name
    }
}

impl Server {
    /// The variables that lead a local rank's MPI, whichever it is, to this server, and those that scripts read.
    ///
    /// Inherited `PMIX_SERVER_URI*` variables must be removed: a client takes the newest that it finds.
    pub fn environment(&self, rank: Rank, pmix: SocketAddr, pmi_fd: i32) -> Vec<(String, String)> {
        let job = &self.job;
        let (world, node_rank) = (job.world_of(rank), job.placement.local_rank(rank));
        let (size, local_rank, local_size) =
            (world.size(), self.local_rank(rank), self.local_in(&world).count());
        let rank = world.own(rank);
        let scheme = if pmix.is_ipv4() { "tcp4" } else { "tcp6" };
        let mut variables = vec![
            ("PMIX_NAMESPACE", world.namespace.clone()),
            ("PMIX_RANK", rank.to_string()),
            ("PMIX_HOSTNAME", job.host_name()),
            // The variable's number chooses the encoding, and 3 is the one that every client has.
            ("PMIX_SERVER_URI3", format!("rankrun.0;{scheme}://{pmix}")),
            // The release whose behaviour clients should expect of us.
            ("PMIX_VERSION", "4.2.2".into()),
            // The defaults for these depend on how the client was built.
            ("PMIX_GDS_MODULE", "hash".into()),
            ("PMIX_SECURITY_MODE", "native".into()),
            ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC".into()),
            // Without this Open MPI 4 silently runs each rank as a job of its own.
            ("OMPI_MCA_schizo", "ompi".into()),
            ("PMI_FD", pmi_fd.to_string()),
            ("PMI_RANK", rank.to_string()),
            ("PMI_SIZE", size.to_string()),
            // Without this MPICH 5 aborts on being offered both PMI and PMIx.
            ("MPIR_CVAR_PMI_VERSION", "1".into()),
            ("MPI_LOCALRANKID", local_rank.to_string()),
            ("MPI_LOCALNRANKS", local_size.to_string()),
            ("OMPI_COMM_WORLD_RANK", rank.to_string()),
            ("OMPI_COMM_WORLD_SIZE", size.to_string()),
            ("OMPI_COMM_WORLD_LOCAL_RANK", local_rank.to_string()),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", local_size.to_string()),
            ("OMPI_COMM_WORLD_NODE_RANK", node_rank.to_string()),
            ("OMPI_UNIVERSE_SIZE", job.universe.to_string()),
        ];
        if world.index > 0 {
            variables.push(("PMI_SPAWNED", "1".into()));
        }
        if job.oversubscribed {
            variables.push(("OMPI_MCA_mpi_oversubscribe", "1".into()));
        }
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
