//! How much a server accepts. Nothing that a client sends makes it grow past these.

/// The bytes in one PMIx message, and so in one value.
pub const MAX_MESSAGE: usize = 64 << 20;
/// The bytes in a message from a client that has not yet said who it is.
pub const MAX_HANDSHAKE: usize = 4 << 10;
/// The bytes in one PMI-1 line or PMI-2 message.
pub const MAX_PMI_MESSAGE: usize = 64 << 10;
/// The bytes in a key; `PMIX_MAX_KEYLEN`.
pub const MAX_KEY: usize = 511;
/// How deeply PMIx values may nest.
pub const MAX_NESTING: u32 = 16;
/// The directives or queries in one PMIx request.
pub const MAX_DIRECTIVES: usize = 1024;
/// The fences and gets that one rank may be waiting for.
pub const MAX_PENDING: u32 = 4096;
/// The connections that one rank may have at once, as when its children start PMIx too.
pub const MAX_CLIENTS_PER_RANK: usize = 8;
/// The distinct sets of ranks that a host's ranks may fence over.
pub const MAX_FENCE_SETS: usize = 1 << 16;
/// The runs of consecutive ranks in all those sets together.
pub const MAX_FENCE_RUNS: usize = 1 << 24;
/// The paths that a host's ranks may register for clean-up.
pub const MAX_CLEANUPS: u32 = 1 << 16;
/// The bytes of keys and values that a host keeps, its own ranks' and others' together.
pub const MAX_STORE: usize = 1 << 30;
/// The bytes of data that a host adds to a fence. With more to tell, it leaves the others to fetch it.
pub const MAX_CONTRIBUTION: usize = 32 << 20;
/// The bytes of replies that may wait for [`Server::poll`](crate::Server::poll) when a request arrives.
pub const MAX_QUEUED: usize = 256 << 20;
/// The names that a job's ranks may have published.
pub const MAX_NAMES: usize = 1 << 16;
/// The bytes in those names and their values.
pub const MAX_NAME_BYTES: usize = 64 << 20;
/// The bytes in a PMI-1 request to spawn.
pub const MAX_SPAWN: usize = 1 << 20;
/// The most hosts that job data lists, with their ranks. Every client gets the list, and few want it.
pub const MAX_LISTED_HOSTS: u32 = 512;
/// Likewise, the most ranks.
pub const MAX_LISTED_RANKS: u32 = 1 << 15;
