//! How much a hub and its clients accept.

/// The bytes in one message or value.
pub const MAX_PAYLOAD: usize = 64 << 20;
/// The bytes in the description of a request or notice.
pub const MAX_HEAD: usize = 64 << 20;
/// The bytes in a key.
pub const MAX_KEY: usize = 1024;
/// The bytes of keys and values that a host keeps, its own ranks' and copies together.
pub const MAX_VALUES: usize = 1 << 30;
/// The bytes of values that a host adds to a fence. With more, it leaves the others to fetch them.
pub const MAX_CONTRIBUTION: usize = 32 << 20;
/// The gets and pings that may wait at a host.
pub const MAX_WAITING: usize = 1 << 20;
/// The distinct sets of ranks that a host's ranks may fence over.
pub const MAX_FENCE_SETS: usize = 1 << 16;
/// The fences that may be open on a host.
pub const MAX_OPEN_FENCES: usize = 1024;
/// The processes of one rank that may be attached at once.
pub const MAX_PROCESSES: usize = 8;
/// The tools that may be attached on one host at once.
pub const MAX_TOOLS: usize = 64;
/// A sender waits while one receiver has this much of its messages unread.
pub const WINDOW: u64 = 1 << 20;
/// The same while ranks are on their way to a safe point, since a rank that has arrived reads nothing.
pub const GATHERING_WINDOW: u64 = 64 << 20;

/// What a message with a payload of `length` counts against a window.
pub fn cost(length: usize) -> u64 {
    length as u64 + 128
}
