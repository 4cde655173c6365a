//! Leaving the interpreter for a call, and coming back to it meanwhile for signals and callbacks.
//!
//! An exception cannot travel through the crates. So it is set aside for its thread, the crate fails in its own
//! words, and [`detached`] puts the two together.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::errors::{self, Raise, is_exit};

/// How long Python's exit waits for callbacks that are running.
const EXIT_LIMIT: Duration = Duration::from_secs(5);

const EXITING: &str = "Python is exiting";

static CALLBACKS: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
    static IS_COMBINING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` without the GIL.
#[inline]
pub fn detached<T: Send, E: Raise + Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, E> + Send,
) -> PyResult<T> {
    if IS_COMBINING.get() {
        return Err(errors::invalid(
            "a custom operation cannot call rankrun\n  help: make the call before or after the collective",
        ));
    }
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

/// Like [`called_back`], for a custom operation. That runs under its context's lock, and so do the garbage
/// collections and the handlers of signals that come during it. None of them may wait for that lock.
pub fn combining<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
    IS_COMBINING.set(true);
    let outcome = called_back(work);
    IS_COMBINING.set(false);
    outcome
}

/// [`detached`], for work that cannot fail.
pub fn detached_plainly<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    detached(py, || Ok::<_, collective::Error>(work()))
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
pub struct Detaching<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> From<T> for Detaching<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send + 'static> Deref for Detaching<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl<T: Send + 'static> Drop for Detaching<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        if IS_COMBINING.get() {
            // If no thread can be had, it is leaked.
            let value = ManuallyDrop::new(value);
            let _ = std::thread::Builder::new().spawn(|| drop(ManuallyDrop::into_inner(value)));
        } else {
            Python::try_attach(|py| py.detach(|| drop(value)));
        }
    }
}

/// The interrupt hook of every wait: it runs the handlers of signals, and says whether one has raised.
pub fn is_interrupted() -> bool {
    attached(|py| py.check_signals()).is_err()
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
