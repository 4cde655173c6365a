//! The environment through which a rank finds its server.

use std::net::SocketAddr;

use plan::Rank;

use crate::service::Service;

pub(crate) fn variables(
    service: &Service,
    rank: Rank,
    pmix: SocketAddr,
    pmi_fd: i32,
) -> Vec<(String, String)> {
    let job = service.job();
    let (world, node_rank) = (job.world_of(rank), job.placement.local_rank(rank));
    let (size, local_rank, local_size) =
        (world.size(), job.local_rank(rank), service.ranks().local_in(&world).count());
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
