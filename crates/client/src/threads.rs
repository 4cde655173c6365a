//! The library's threads, and running the program's code on them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Error, HookError, Result};

/// The most characters of a hook's error that are passed on.
const MAX_ERROR_CHARS: usize = 1000;

/// How many threads of [`spawn_service`] are running.
static SERVICES: AtomicUsize = AtomicUsize::new(0);

/// Starts a thread that gets no signals.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    sys::signal::spawn_with_signals_blocked(name, work).map(drop).map_err(Error::detached("start a thread"))
}

/// Starts a thread that only reacts to the hub, and so does not count for [`is_programs_only_thread`].
pub(crate) fn spawn_service(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    struct Counted;
    impl Drop for Counted {
        fn drop(&mut self) {
            SERVICES.fetch_sub(1, Ordering::SeqCst);
        }
    }
    spawn(name, || {
        SERVICES.fetch_add(1, Ordering::SeqCst);
        let _counted = Counted;
        work();
    })
}

/// Whether the process has no thread but the caller's and the library's. False if that cannot be found out.
pub(crate) fn is_programs_only_thread() -> bool {
    let before = SERVICES.load(Ordering::SeqCst);
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let threads = status.lines().find_map(|line| line.strip_prefix("Threads:")?.trim().parse().ok());
    // A service that starts or ends during the read must not hide a thread of the program's.
    threads == Some(1 + before.min(SERVICES.load(Ordering::SeqCst)))
}

/// Runs the program's code, and returns the text of its error or its panic.
pub(crate) fn catch(
    hook: impl FnOnce() -> std::result::Result<(), HookError>,
) -> std::result::Result<(), String> {
    let outcome = catch_unwind(AssertUnwindSafe(hook)).unwrap_or_else(|_| Err("it panicked".into()));
    outcome.map_err(|error| error.to_string().chars().take(MAX_ERROR_CHARS).collect())
}
