//! `rankrun.Store`, and Python's own objects as stores.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use store::{Error, Prefixed, Url, WaitLimit};

use crate::buffer::Buffer;
use crate::waiting::{Detaching, attached, detached, is_interrupted, period};

/// How long a wait goes without a look at signals.
const SLICE: Duration = Duration::from_millis(100);

/// A place where processes leave small values for each other.
///
/// `url` is `file:///DIRECTORY`, `tcp://HOST:PORT`, `redis://HOST`, `memory:` or `rankrun:`. A server
/// that is late gets `timeout` seconds. Keys have up to 1 KiB, and values up to 4 MiB.
///
/// >>> store = Store("memory:")
/// >>> store.prefixed("run-17").set("port", b"4000")
/// >>> store.wait("run-17/port", timeout=30), store.get("port")
/// (b'4000', None)
#[pyclass(frozen, module = "rankrun")]
pub struct Store(Detaching<Arc<dyn store::Store>>);

#[pymethods]
impl Store {
    #[new]
    #[pyo3(signature = (url, timeout = 300.0))]
    fn new(py: Python<'_>, url: &str, timeout: Option<f64>) -> PyResult<Self> {
        let timeout = period(timeout)?;
        let open = || match url.parse()? {
            Url::Launcher => Ok(crate::job::current()?.store()),
            url => url.open(wait_limit(timeout)),
        };
        Ok(Self(detached(py, open)?.into()))
    }

    /// Meets the job's other ranks, and returns this one's rank, their number and an empty store.
    ///
    /// Every rank calls this. It works under any launcher that sets `RANK` and its like.
    ///
    /// >>> rank, size, store = Store.from_env()
    #[staticmethod]
    #[pyo3(signature = (timeout = 300.0))]
    pub fn from_env(py: Python<'_>, timeout: Option<f64>) -> PyResult<(u32, u32, Self)> {
        let timeout = period(timeout)?;
        let meeting =
            detached(py, || store::from_env_with(wait_limit(timeout), |name| std::env::var(name).ok()))?;
        Ok((meeting.rank, meeting.size, Self(meeting.store.into())))
    }

    /// The keys that begin with `prefix` and a slash, as a store of their own.
    fn prefixed(&self, prefix: &str) -> Self {
        let part: Arc<dyn store::Store> = Arc::new(Prefixed::new(self.0.clone(), prefix));
        Self(part.into())
    }

    /// Gives `key` this value, in place of any that it had.
    fn set(&self, py: Python<'_>, key: &str, value: Buffer) -> PyResult<()> {
        let value = value.bytes();
        detached(py, || self.0.set(key, value))
    }

    /// The value of `key`, or None.
    fn get(&self, py: Python<'_>, key: &str) -> PyResult<Option<Vec<u8>>> {
        detached(py, || self.0.get(key))
    }

    /// The value of `key`, as soon as it has one.
    #[pyo3(signature = (key, timeout = None))]
    fn wait(&self, py: Python<'_>, key: &str, timeout: Option<f64>) -> PyResult<Vec<u8>> {
        let (timeout, start) = (period(timeout)?.unwrap_or(Duration::MAX), Instant::now());
        detached(py, || {
            loop {
                match self.0.wait(key, timeout.saturating_sub(start.elapsed()).min(SLICE)) {
                    Err(Error::Timeout { key, .. }) if start.elapsed() >= timeout => {
                        return Err(Error::Timeout { key, timeout });
                    }
                    Err(Error::Timeout { .. }) if is_interrupted() => return Err(Error::Interrupted),
                    Err(Error::Timeout { .. }) => {}
                    outcome => return outcome,
                }
            }
        })
    }
}

impl Store {
    /// One of these, one of PyTorch's, or any object with the same `set`, `get` and `wait`.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Arc<dyn store::Store>> {
        match object.cast::<Self>() {
            Ok(own) => Ok(own.get().0.clone()),
            // PyTorch's stores have these names too, but their `get` waits.
            Err(_) if object.hasattr("compare_set")? => {
                let adapter = object.py().import("rankrun.torch")?.call_method1("TorchStore", (object,))?;
                Ok(Arc::new(Foreign(adapter.unbind())))
            }
            Err(_) => Ok(Arc::new(Foreign(object.clone().unbind()))),
        }
    }
}

fn wait_limit(timeout: Option<Duration>) -> WaitLimit<'static> {
    WaitLimit { timeout: timeout.unwrap_or(Duration::MAX), is_interrupted: &is_interrupted }
}

struct Foreign(Py<PyAny>);

impl store::Store for Foreign {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        attached(|py| self.0.call_method1(py, "set", (key, value)).map(drop)).map_err(Error::other)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        attached(|py| bytes(self.0.bind(py).call_method1("get", (key,))?)).map_err(Error::other)
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, Error> {
        let value = attached(|py| match self.0.bind(py).call_method1("wait", (key, timeout.as_secs_f64())) {
            Err(raised) if raised.is_instance_of::<PyTimeoutError>(py) => Ok(None),
            value => bytes(value?),
        });
        value.map_err(Error::other)?.ok_or_else(|| Error::timeout(key, timeout))
    }
}

fn bytes(value: Bound<'_, PyAny>) -> PyResult<Option<Vec<u8>>> {
    Ok(value.extract::<Option<PyBackedBytes>>()?.map(|bytes| bytes.to_vec()))
}
