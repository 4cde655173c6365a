//! Turns the crates' errors into the classes of `rankrun.errors`.

use std::fmt::Display;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

/// A `rankrun.InvalidError`.
pub fn invalid(message: impl Display) -> PyErr {
    error("InvalidError", message, &[])
}

/// A `rankrun.TimeoutError`.
pub fn timeout(message: impl Display) -> PyErr {
    error("TimeoutError", message, &[])
}

fn error(class: &str, message: impl Display, ranks: &[usize]) -> PyErr {
    Python::attach(|py| {
        let error = py.import("rankrun.errors")?.call_method1(class, (message.to_string(),))?;
        error.setattr("ranks", PyTuple::new(py, ranks)?)?;
        Ok(PyErr::from_value(error))
    })
    .unwrap_or_else(std::convert::identity)
}

/// Whether an exception is meant to end the program, as `KeyboardInterrupt` is, and so must not be wrapped.
pub fn is_exit(py: Python<'_>, raised: &PyErr) -> bool {
    !raised.is_instance_of::<PyException>(py)
}

/// An error of one of the crates.
pub trait Raise: Display + Sized {
    /// The name of its class, and the ranks that it is about.
    fn classify(&self) -> (&'static str, Vec<usize>);

    /// The exception to raise. `cause` is what Python code raised during the call.
    fn raise(self, py: Python<'_>, cause: Option<PyErr>) -> PyErr {
        let (class, ranks) = self.classify();
        match cause {
            Some(cause) if class == INTERRUPTED || is_exit(py, &cause) => cause,
            cause => {
                let error = error(if class == INTERRUPTED { "AbortedError" } else { class }, self, &ranks);
                error.set_cause(py, cause);
                error
            }
        }
    }
}

/// In place of a class: a signal's handler has raised something.
const INTERRUPTED: &str = "";

impl Raise for store::Error {
    fn classify(&self) -> (&'static str, Vec<usize>) {
        let class = match self {
            _ if self.is_timeout() => "TimeoutError",
            Self::Invalid(_) => "InvalidError",
            Self::Interrupted => INTERRUPTED,
            _ => "StoreError",
        };
        (class, vec![])
    }
}

impl Raise for collective::Error {
    fn classify(&self) -> (&'static str, Vec<usize>) {
        let class = match self {
            Self::Invalid(_) => "InvalidError",
            Self::Timeout { .. } => "TimeoutError",
            Self::Lost { .. } => "LostError",
            Self::Disagreement { .. } | Self::TooLong { .. } => "MismatchError",
            Self::Aborted { .. } => "AbortedError",
            Self::Cancelled => "CancelledError",
            Self::Interrupted => INTERRUPTED,
            Self::Store(_) => "StoreError",
            _ => "Error",
        };
        (class, self.ranks().to_vec())
    }
}

impl Raise for client::Error {
    fn classify(&self) -> (&'static str, Vec<usize>) {
        let class = match self {
            Self::Dead { rank, .. } => return ("LostError", vec![*rank as usize]),
            Self::Invalid(_) => "InvalidError",
            Self::Timeout { .. } => "TimeoutError",
            Self::Cancelled => "CancelledError",
            Self::Interrupted => INTERRUPTED,
            Self::Hook(_) => "HookError",
            _ => "Error",
        };
        (class, vec![])
    }
}
