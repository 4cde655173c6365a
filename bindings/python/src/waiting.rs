//! Leaving the interpreter for a call, and coming back to it meanwhile for signals and callbacks.
//!
//! An exception cannot travel through the crates. So it is set aside for its thread, the crate fails in its own
//! words, and [`detached`] puts the two together.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::errors::{self, Raise};

/// How long Python's exit waits for callbacks that are running.
const EXIT_LIMIT: Duration = Duration::from_secs(5);

const EXITING: &str = "Python is exiting";

static CALLBACKS: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs `work` without the GIL.
#[inline]
pub fn detached<T: Send, E: Raise + Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, E> + Send,
) -> PyResult<T> {
    match (py.detach(work), RAISED.take()) {
        (Err(error), raised) => Err(error.raise(py, raised)),
        (Ok(_), Some(raised)) if is_exit(py, &raised) => Err(raised),
        (Ok(value), _) => Ok(value),
    }
}

/// Runs Python code from within a crate, on any thread. An exception comes back in words.
pub fn attached<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
    let outcome = Python::try_attach(|py| {
        // The code may call the package, which must not find this.
        let earlier = RAISED.take();
        let (outcome, raised) = match work(py) {
            Ok(value) => (Ok(value), None),
            Err(raised) => (Err(raised.to_string()), Some(raised)),
        };
        RAISED.set(match earlier {
            Some(exit) if is_exit(py, &exit) => Some(exit),
            earlier => raised.or(earlier),
        });
        outcome
    });
    outcome.unwrap_or_else(|| Err(EXITING.to_owned()))
}

/// Like [`attached`], for code that may run on a thread of the library's. An interpreter that exits ends such a
/// thread by unwinding it, which would abort the process. So none is let in by then.
pub fn called_back<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
    CALLBACKS.fetch_add(1, SeqCst);
    let outcome = if IS_EXITING.load(SeqCst) { Err(EXITING.to_owned()) } else { attached(work) };
    CALLBACKS.fetch_sub(1, SeqCst);
    outcome
}

pub fn close_at_exit(module: &Bound<'_, PyModule>) -> PyResult<()> {
    #[pyfunction]
    fn close(py: Python<'_>) {
        IS_EXITING.store(true, SeqCst);
        let start = Instant::now();
        while CALLBACKS.load(SeqCst) > 0 && start.elapsed() < EXIT_LIMIT {
            py.detach(|| std::thread::sleep(Duration::from_millis(1)));
        }
    }
    module.py().import("atexit")?.call_method1("register", (wrap_pyfunction!(close, module)?,)).map(drop)
}

/// A value whose drop may wait, for a lock or for other threads, and so happens without the GIL.
pub struct Detaching<T: Send>(Option<T>);

impl<T: Send> From<T> for Detaching<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Detaching<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl<T: Send> Drop for Detaching<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}

/// The interrupt hook of every wait: it runs the handlers of signals, and says whether one has raised.
pub fn is_interrupted() -> bool {
    attached(|py| py.check_signals()).is_err()
}

/// Whether an exception is meant to end the program, as `KeyboardInterrupt` is, and so must not be wrapped.
pub fn is_exit(py: Python<'_>, raised: &PyErr) -> bool {
    !raised.is_instance_of::<PyException>(py)
}

/// A timeout in seconds. `None` and infinity are for ever.
pub fn period(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds < 0.0 || seconds.is_nan() => Err(errors::invalid(format!(
            "{seconds} is not a timeout\n  help: give seconds, or None to wait for ever"
        ))),
        _ => Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())),
    }
}
