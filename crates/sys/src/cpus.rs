//! How many threads to work with.

use std::num::NonZero;
use std::sync::LazyLock;

/// More threads than this gain nothing from a host's memory bus.
const MAX_THREADS: usize = 32;

/// One for each CPU that this process could use when it first asked.
pub fn all() -> usize {
    static CPUS: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));
    CPUS.min(MAX_THREADS)
}

/// For work beside running ranks: the idle CPUs. Where there are none it is all, since ranks wait for their slowest.
pub fn for_short_work() -> usize {
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let runnable = load.split([' ', '/']).nth(3).and_then(|it| it.parse::<usize>().ok()).unwrap_or(1);
    // The caller is one of those.
    NonZero::new((all() + 1).saturating_sub(runnable)).map_or(all(), |idle| idle.get().min(all()))
}
