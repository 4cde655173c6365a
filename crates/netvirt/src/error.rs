//! What can go wrong with a job's network at a snapshot or a restart.

use std::io;
use std::net::SocketAddr;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job's connections could not be paired or made again.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the fields")]
pub enum Error {
    /// A connection is opening, closing or overfull. Resume the job, and try again shortly.
    #[error("{why}")]
    Unsettled { why: String },

    /// Another host of the job did not take part in making a connection again.
    #[error("a connection with the job's host {host} (now at {resolver}) cannot be made again: {cause}")]
    Unreachable { host: u32, resolver: SocketAddr, cause: io::Error },

    /// The caller has left out one host's [`ResolverInfo`](crate::ResolverInfo).
    #[error("the resolver of host {0} is not known")]
    UnknownHost(u32),

    /// The kernel did not list this machine's addresses.
    #[error("cannot list the network interfaces: {0}")]
    Interfaces(io::Error),

    /// The host's record could not be written or read.
    #[error(transparent)]
    Snapshot(#[from] snapshot::Error),

    /// A call on a socket failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}
