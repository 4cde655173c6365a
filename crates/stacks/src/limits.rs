//! What bounds the time and the memory that a capture takes.

use std::time::Duration;

/// The most frames followed in one thread.
pub const MAX_FRAMES: usize = 256;
/// The most threads examined for one pid, its descendants' included.
pub const MAX_THREADS: usize = 1024;
/// The most bytes kept of a function's name.
pub const MAX_NAME: usize = 256;
/// How much of a stack is copied while its thread is stopped. Frames beyond that, which change least, are
/// read once it runs again.
pub const STACK_COPY: usize = 128 << 10;
/// The most bytes of unwind and symbol tables read in one capture. Later libraries go without.
pub const MAX_TABLES: u64 = 256 << 20;
/// How long a thread may take to stop.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(1);
/// How long one pid may take in all.
pub const TIMEOUT: Duration = Duration::from_secs(15);
/// How long a look at a host's ranks may take before they count as making progress.
pub const LOOK_TIMEOUT: Duration = Duration::from_secs(2);
/// Likewise, for finding out where they all stand.
pub const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(15);
