//! Python's callables as hooks and handlers, and what they are told.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;

use client::HookError;
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use crate::errors::invalid;
use crate::waiting::called_back;

/// A callable, checked when it is given and not at the first snapshot.
pub struct Callback(Py<PyAny>);

impl FromPyObject<'_, '_> for Callback {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if !object.is_callable() {
            return Err(invalid(format!(
                "a hook has to be callable, and a {} is not",
                object.get_type().name()?
            )));
        }
        Ok(Self(object.to_owned().unbind()))
    }
}

impl Callback {
    pub fn before(&self) -> Result<(), HookError> {
        self.hook(())
    }

    pub fn after(&self, sequel: &client::Sequel) -> Result<(), HookError> {
        self.hook((Sequel::of(sequel),))
    }

    pub fn save(&self, directory: &Path) -> Result<(), HookError> {
        self.hook((directory,))
    }

    /// Nobody is there to catch what a handler raises, so it is shown.
    pub fn handle(&self, loss: &client::Loss) {
        let _ = called_back(|py| {
            if let Err(raised) = self.0.call1(py, (Loss::of(loss.clone()),)) {
                raised.write_unraisable(py, Some(self.0.bind(py)));
            }
            Ok(())
        });
    }

    fn hook(&self, arguments: impl for<'py> PyCallArgs<'py>) -> Result<(), HookError> {
        called_back(|py| self.0.call1(py, arguments).map(drop))?;
        flush_stdout();
        Ok(())
    }
}

/// A job that stops is killed, with whatever it has printed and not written.
pub fn flush_stdout() {
    let _ = called_back(|py| {
        let _ = py.import("sys").and_then(|sys| sys.getattr("stdout")?.call_method0("flush"));
        Ok(())
    });
}

/// What has become of the job after a snapshot.
#[pyclass(frozen, get_all, module = "rankrun")]
pub struct Sequel {
    /// "continued", also after a snapshot that failed; "stopping", if this process is killed once its hooks
    /// return; or "restarted", from memory images.
    kind: &'static str,
    /// After a restart, the new host's name.
    host: Option<String>,
    /// After a restart, the variables that a new rank would get here. `os.environ` is as it was saved.
    environment: Option<HashMap<OsString, OsString>>,
}

impl Sequel {
    pub fn of(sequel: &client::Sequel) -> Self {
        let (kind, restart) = match sequel {
            client::Sequel::Continued => ("continued", None),
            client::Sequel::Stopping => ("stopping", None),
            client::Sequel::Restarted(restart) => ("restarted", Some(restart)),
        };
        let environment = restart.map(|restart| restart.environment.iter().cloned().collect());
        Self { kind, host: restart.map(|restart| restart.host.clone()), environment }
    }
}

#[pymethods]
impl Sequel {
    fn __repr__(&self) -> String {
        format!("<rankrun.Sequel {}>", self.kind)
    }
}

/// A rank that has failed, or the ranks of a host that is lost. `str` puts it in words.
#[pyclass(frozen, module = "rankrun")]
pub struct Loss {
    /// The ranks.
    #[pyo3(get)]
    ranks: Vec<u32>,
    /// Where they ran.
    #[pyo3(get)]
    host: String,
    /// Whether it is the host that is lost.
    #[pyo3(get)]
    is_host: bool,
    message: String,
}

impl Loss {
    pub fn of(loss: client::Loss) -> Self {
        Self { ranks: loss.ranks, host: loss.host, is_host: loss.is_host, message: loss.message }
    }
}

#[pymethods]
impl Loss {
    fn __str__(&self) -> &str {
        &self.message
    }

    fn __repr__(&self) -> String {
        format!("<rankrun.Loss: {}>", self.message)
    }
}
