//! How a step's root daemon has an agent fork another daemon.

use std::io;

use proto::Bootstrap;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

/// The argument that makes rankrun an agent.
pub const AGENT_FLAG: &str = "--agent";

/// What a script sets with `ulimit` for its steps, and `srun` would pass on.
const LIMITS: [Resource; 5] =
    [Resource::Stack, Resource::Core, Resource::Memlock, Resource::As, Resource::Data];

/// Goes to the first host's agent, and from there to that of its host as a message between ranks.
#[derive(Debug, Serialize, Deserialize)]
pub struct DaemonRequest {
    bootstrap: Bootstrap,
    soft_limits: [Option<u64>; LIMITS.len()],
}

impl DaemonRequest {
    /// The most bytes that one has.
    pub const MAX_BYTES: u64 = 64 << 20;

    /// The bytes of a request for a daemon on the pool's `host`, with this process's limits.
    pub fn encode(host: u32, bootstrap: Bootstrap) -> Vec<u8> {
        let request = Self { bootstrap, soft_limits: LIMITS.map(|resource| getrlimit(resource).current) };
        [&host.to_le_bytes()[..], &wire::encode(&request)].concat()
    }

    /// The rank of the agent that such `bytes` are for, and what it is to be sent.
    pub fn route(bytes: &[u8]) -> Option<(u32, &[u8])> {
        let (host, rest) = bytes.split_first_chunk()?;
        Some((u32::from_le_bytes(*host).checked_add(1)?, rest))
    }

    /// Gives this process the limits in a request, as far as it may, and returns the bootstrap.
    pub fn accept(bytes: &[u8]) -> io::Result<Bootstrap> {
        let Self { bootstrap, soft_limits } = wire::decode(bytes).map_err(io::Error::other)?;
        for (resource, wanted) in LIMITS.into_iter().zip(soft_limits) {
            let maximum = getrlimit(resource).maximum;
            setrlimit(resource, Rlimit { current: wanted.into_iter().chain(maximum).min(), maximum })?;
        }
        Ok(bootstrap)
    }
}
