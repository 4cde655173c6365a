//! Every number that affects speed alone.
//!
//! All ranks must run with the same sizes, so a change to one also needs a new `mesh::VERSION`.

use std::time::Duration;

/// Cells in each direction of a shared-memory link. Each message takes at least one.
pub const RING_CELLS: usize = 128;
/// Room in each direction for what does not fit a cell. It must hold four pieces for [`MEMORY_PIECE`] to flow.
pub const RING_BYTES: usize = 256 << 10;
/// The most that one cell announces, so that the reader starts before the writer has finished.
pub const RING_CHUNK: usize = 32 << 10;
/// What is read from a socket at once, to be parsed or reduced.
pub const TCP_STAGE: usize = 256 << 10;
/// From this size, bytes that need only be copied go from a socket straight to their place.
pub const TCP_DIRECT: usize = 16 << 10;

/// The unit of pipelining among ranks of one host.
pub const MEMORY_PIECE: usize = 32 << 10;
/// The unit of pipelining where TCP is involved.
pub const NETWORK_PIECE: usize = 256 << 10;
/// The pieces that each rank of a ring has under way.
pub const RING_WINDOW: usize = 4;

/// Up to this size, an allreduce takes the fewest steps rather than the fewest bytes.
pub const DOUBLING_UP_TO: usize = 16 << 10;
/// The same for two ranks, which send equally many bytes either way, but do twice the arithmetic by doubling.
pub const PAIR_DOUBLING_UP_TO: usize = usize::MAX;
/// Up to this size, a power of two of ranks halves and doubles. Beyond, the ring's pieces stay in the cache.
pub const HALVING_UP_TO: usize = 1 << 20;
/// Any other number of ranks pays two more full transfers for halving, and so changes to the ring sooner.
pub const UNEVEN_HALVING_UP_TO: usize = 64 << 10;
/// From this size, every rank of a host takes a share of the traffic between hosts.
pub const LANES_FROM: usize = 64 << 10;
/// From this size of a rank's share, an allgather goes round a ring.
pub const ALLGATHER_RING_FROM: usize = 64 << 10;
/// From this many pieces for each rank, a broadcast goes down a chain rather than a tree.
pub const CHAIN_FROM_PIECES: usize = 2;
/// Up to this size of a rank's share, an all-to-all sends everything at once.
pub const ALLTOALL_AT_ONCE_UP_TO: usize = 8 << 10;

/// How often a wait looks at shared memory before it makes any system call. All of this is wasted while the
/// peer happens to share the core.
pub const SPINS: u32 = 48;
/// How long it then keeps looking, yielding the core in between, before it sleeps.
pub const YIELD_FOR: Duration = Duration::from_micros(500);
/// The same where ranks outnumber cores. They do not spin at all.
pub const CROWDED_YIELD_FOR: Duration = Duration::from_micros(100);
/// How often a wait looks at every link, polls the interrupt hook, and counts towards its timeout.
pub const SLICE: Duration = Duration::from_millis(50);

/// The head start that each of a peer's addresses has over the next.
pub const DIAL_STAGGER: Duration = Duration::from_millis(100);
