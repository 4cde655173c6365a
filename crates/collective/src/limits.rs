//! The bounds on sizes, counts and queues.

/// The most ranks in a context.
pub const MAX_RANKS: usize = 1 << 14;

/// The most sends and receives that may be under way at once, over a context and all that were made from it.
pub const MAX_TRANSFERS: usize = 1 << 16;

/// The most [`Request`](crate::Request)s that may be unfinished in one context.
pub const MAX_REQUESTS: usize = 1 << 16;

/// The most messages that are kept for receives that have not been posted. Further ones wait at their senders.
pub const MAX_BACKLOG_MESSAGES: usize = 1 << 16;

/// The default for [`Options::backlog`](crate::Options::backlog), which bounds those messages' bytes.
pub const DEFAULT_BACKLOG_BYTES: usize = 1 << 30;

/// How far the pieces of collectives may exceed that. They may also be as many messages again.
pub const BACKLOG_RESERVE_BYTES: usize = 16 << 20;

/// The most addresses at which a rank listens.
pub const MAX_ADDRESSES: usize = 16;

/// The most connections, beyond one for each rank, that may have yet to prove themselves. The oldest make way.
pub const MAX_STRANGERS: usize = 64;

/// The most ranks that one error names.
pub const MAX_BLAMED: usize = 32;
