//! How a step's root daemon has an agent fork another daemon.

use std::io;

use proto::Bootstrap;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The argument that makes rankrun an agent.
pub const AGENT_FLAG: &str = "--agent";

/// What a script sets with `ulimit` for its steps, and `srun` would pass on.
const LIMITS: [Resource; 7] = [
    Resource::Stack,
    Resource::Core,
    Resource::Memlock,
    Resource::As,
    Resource::Data,
    Resource::Nofile,
    Resource::Nproc,
];

/// This process's, for [`AttemptSpec::soft_limits`](proto::AttemptSpec::soft_limits).
pub fn soft_limits() -> Vec<Option<u64>> {
    LIMITS.map(|resource| getrlimit(resource).current).into()
}

/// Goes to the first host's agent, and from there to that of its host as a message between ranks.
#[derive(Debug)]
pub struct DaemonRequest;

impl DaemonRequest {
    /// The most bytes that one has.
    pub const MAX_BYTES: u64 = 64 << 20;

    /// The bytes of a request for a daemon on the pool's `host`.
    pub fn encode(host: u32, bootstrap: &Bootstrap) -> Vec<u8> {
        [&host.to_le_bytes()[..], &wire::encode(bootstrap)].concat()
    }

    /// The rank of the agent that such `bytes` are for, and what it is to be sent.
    pub fn route(bytes: &[u8]) -> Option<(u32, &[u8])> {
        let (host, rest) = bytes.split_first_chunk()?;
        Some((u32::from_le_bytes(*host).checked_add(1)?, rest))
    }

    /// Gives this process the step's limits, as far as it may, and returns the bootstrap.
    pub fn accept(bytes: &[u8]) -> io::Result<Bootstrap> {
        let bootstrap: Bootstrap = wire::decode(bytes).map_err(io::Error::other)?;
        for (resource, &wanted) in LIMITS.into_iter().zip(&bootstrap.spec.attempt.soft_limits) {
            let maximum = getrlimit(resource).maximum;
            setrlimit(resource, Rlimit { current: wanted.into_iter().chain(maximum).min(), maximum })?;
        }
        Ok(bootstrap)
    }
}
