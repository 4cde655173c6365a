//! What a context has under way: requests and transfers.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::prelude::*;

use crate::buffer::{Buffer, BufferMut};
use crate::errors;
use crate::waiting::{Detaching, detached, detached_plainly, period};

/// Collectives that were started in the background. They go on if this is dropped.
#[pyclass(frozen, module = "rankrun")]
pub struct Request {
    request: collective::Request<()>,
    outcome: Arc<OnceLock<Outcome>>,
}

/// An exception, or an error that is yet to become one: that takes the GIL, which a background thread goes without.
pub type Outcome = collective::Result<PyResult<Option<Py<PyAny>>>>;

impl Request {
    pub fn start(
        py: Python<'_>,
        context: &collective::Context,
        work: impl FnOnce(&collective::Context) -> Outcome + Send + 'static,
    ) -> PyResult<Self> {
        let outcome = Arc::new(OnceLock::new());
        let slot = outcome.clone();
        let work = move |context: &_| {
            let _ = slot.set(work(context));
            Ok(())
        };
        Ok(Self { request: detached(py, || context.start(work))?, outcome })
    }
}

#[pymethods]
impl Request {
    /// Whether the work has ended, well or not.
    fn test(&self) -> bool {
        self.request.test()
    }

    /// Waits for the work, and returns its result or raises its error. After a timeout it goes on.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Py<PyAny>>> {
        let limit = period(timeout)?.unwrap_or(Duration::MAX);
        match (detached(py, || self.request.wait_for(limit))?, self.outcome.get()) {
            (false, _) => Err(errors::timeout(format!("the request has not ended within {limit:?}"))),
            (true, Some(Ok(Ok(result)))) => Ok(result.as_ref().map(|result| result.clone_ref(py))),
            (true, Some(Ok(Err(raised)))) => Err(raised.clone_ref(py)),
            (true, Some(Err(error))) => Err(errors::Raise::raise(error.clone(), py, None)),
            (true, None) => {
                Err(pyo3::panic::PanicException::new_err("a bug in rankrun: the request panicked"))
            }
        }
    }
}

/// A send or receive that is under way. Dropping it cancels it.
#[pyclass(frozen, module = "rankrun")]
pub struct Transfer(pub Detaching<Direction>);

pub enum Direction {
    Out(collective::Transfer<Buffer>),
    In(collective::Transfer<BufferMut>),
}

macro_rules! either {
    ($direction:expr, $transfer:ident => $call:expr) => {
        match &*$direction {
            Direction::Out($transfer) => $call,
            Direction::In($transfer) => $call,
        }
    };
}

#[pymethods]
impl Transfer {
    /// Whether it has ended, well or not.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        detached_plainly(py, || either!(self.0, transfer => transfer.test()))
    }

    /// Waits for it, and returns the other rank and the message's length in bytes.
    ///
    /// The timeout is the context's unless one is given. After it, the transfer is still under way.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<(usize, usize)> {
        let limit = timeout.map(|_| period(timeout)).transpose()?.map(|limit| limit.unwrap_or(Duration::MAX));
        let wait = || either!(self.0, transfer => limit.map_or_else(|| transfer.wait(), |limit| transfer.wait_for(limit)));
        detached(py, wait).map(|delivery| (delivery.rank, delivery.bytes))
    }

    /// Stops it, from any thread, unless it has ended. No message is torn.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        detached_plainly(py, || either!(self.0, transfer => transfer.cancel()))
    }
}
