//! Messages between a job's ranks, and the sends and receives that are under way.

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::values;
use crate::waiting::{detached, period};

/// What one rank has sent another.
#[pyclass(frozen, get_all, module = "rankrun")]
pub struct Message {
    /// The sender's rank. A tool has a number of 2**31 or more, which a reply can be sent to.
    source: u32,
    /// Its tag.
    tag: u32,
    /// Its bytes.
    data: Py<PyBytes>,
}

impl Message {
    pub fn of(py: Python<'_>, message: client::Message) -> Self {
        Self { source: message.source, tag: message.tag, data: PyBytes::new(py, &message.data).unbind() }
    }
}

#[pymethods]
impl Message {
    /// The value that `Job.send_value` sent. Tuples come back as lists.
    #[getter]
    fn value<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        values::decode(py, self.data.as_bytes(py))
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let length = self.data.as_bytes(py).len();
        format!("<rankrun.Message of {length} bytes from rank {} with tag {}>", self.source, self.tag)
    }
}

/// A message that may still be waiting for its receiver to catch up.
///
/// Dropping this does not take it back, but a message that has not left when the program exits is lost.
#[pyclass(frozen, module = "rankrun")]
pub struct Sending(pub client::Sending);

#[pymethods]
impl Sending {
    /// Whether the message has left this process.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        detached(py, || self.0.test())
    }

    /// Waits until it has. After a timeout it is still to be sent.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let timeout = period(timeout)?;
        detached(py, || self.0.wait(timeout))
    }
}

/// A posted receive. Dropping it cancels it.
#[pyclass(frozen, module = "rankrun")]
pub struct Receiver(pub client::Receiver);

#[pymethods]
impl Receiver {
    /// Its next message, or None if that has not come.
    fn test(&self, py: Python<'_>) -> PyResult<Option<Message>> {
        Ok(detached(py, || self.0.test())?.map(|message| Message::of(py, message)))
    }

    /// Waits for its next message. After an error it is still posted.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Message> {
        let timeout = period(timeout)?;
        detached(py, || self.0.wait(timeout)).map(|message| Message::of(py, message))
    }

    /// Ends the receive, from any thread. A message that it had claimed is there for the next one.
    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.0.cancel());
    }
}
