//! What can be chosen when ranks first meet.

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crate::limits::DEFAULT_BACKLOG_BYTES;

/// The settings of a context, and of those made from it.
///
/// ```
/// use std::time::Duration;
/// use rankrun_collective::{Context, Options};
///
/// let options = Options { timeout: Duration::from_secs(600), base: 4, ..Options::default() };
/// let context = Context::new(0, 1, &store::Memory::default(), options)?;
/// assert_eq!(context.base(), 4);
/// # Ok::<(), rankrun_collective::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Options {
    /// How long a wait may last while nothing arrives. Time spent stopped or in a snapshot does not count.
    /// Default: 30 seconds.
    pub timeout: Duration,
    /// The interface (`eth0`) or address at which other hosts reach this rank. Default: `RANKRUN_DEVICE`, or
    /// else all of them, which peers try in turn. `eth0?` means all of them on a host that has no `eth0`.
    pub device: Option<String>,
    /// Whether two ranks connect only when they first talk. All ranks must agree. Default: no.
    pub lazy: bool,
    /// The size of [`Algorithm::Bcube`](crate::Algorithm::Bcube)'s groups. All ranks must agree. Default: 2.
    pub base: usize,
    /// Ranks of one host share memory only if this is equal. Setting it to the rank forces TCP. Default: 0.
    pub memory_domain: usize,
    /// The most bytes that are kept for receives that have not been posted. Default: 1 GiB.
    pub backlog: usize,
    /// Ends a wait early. Default: none.
    pub interrupt: Option<Interrupt>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(30),
            device: std::env::var("RANKRUN_DEVICE").ok().filter(|device| !device.is_empty()),
            lazy: false,
            base: 2,
            memory_domain: 0,
            backlog: DEFAULT_BACKLOG_BYTES,
            interrupt: None,
        }
    }
}

/// A hook that a waiting thread calls every 50 ms, with no lock held. The library's own threads never do.
#[derive(Clone)]
pub struct Interrupt(Arc<dyn Fn() -> bool + Send + Sync>);

impl Interrupt {
    /// When `is_wanted` returns true, the wait fails with [`Error::Interrupted`](crate::Error::Interrupted).
    pub fn new(is_wanted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(is_wanted))
    }

    /// A panic counts as a yes: unwinding would free buffers that the engine still points to.
    pub(crate) fn is_wanted(&self) -> bool {
        !IS_EXEMPT.get() && catch_unwind(AssertUnwindSafe(|| self.0())).unwrap_or(true)
    }

    pub(crate) fn exempt_this_thread() {
        IS_EXEMPT.set(true);
    }
}

thread_local! {
    static IS_EXEMPT: Cell<bool> = const { Cell::new(false) };
}

impl fmt::Debug for Interrupt {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Interrupt")
    }
}
