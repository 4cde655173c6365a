//! `rankrun.Job`.

use std::path::Path;
use std::sync::Once;
use std::sync::{Mutex, PoisonError};

use client::{CheckpointMode, HandlerId, HooksId};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyBytes;

use crate::buffer::{Buffer, Parts};
use crate::hooks::{Callback, Loss, Sequel, flush_stdout};
use crate::messages::{Message, Receiver, Sending};
use crate::values;
use crate::waiting::{detached, is_interrupted, period};

/// A process's part in a job, as one of its ranks or as a tool. Outside rankrun, a job has one rank.
///
/// Timeouts are in seconds. None waits for ever.
///
/// >>> job = Job.current()
/// >>> job.send((job.rank + 1) % job.size, 7, b"hello")
/// >>> job.recv(7, timeout=30).data
/// b'hello'
#[pyclass(frozen, module = "rankrun")]
pub struct Job(Attachment);

enum Attachment {
    Rank(&'static client::Job),
    Tool(client::Job),
}

/// This rank's job, with waits that signals can end.
pub fn current() -> client::Result<&'static client::Job> {
    static HOOKED: Once = Once::new();
    let hook = |job: &client::Job| {
        job.set_interrupt(is_interrupted);
        if job.checkpoint_mode() == Some(CheckpointMode::App) {
            // For a rank with nothing of its own to save. It is refused in a process that has no say.
            let _ = job.on_save(|_| {
                flush_stdout();
                Ok(())
            });
        }
    };
    client::Job::current().inspect(|job| HOOKED.call_once(|| hook(job)))
}

impl Job {
    pub fn inner(&self) -> &client::Job {
        match &self.0 {
            Attachment::Rank(job) => job,
            Attachment::Tool(job) => job,
        }
    }
}

#[pymethods]
impl Job {
    /// The job that this process is a rank of.
    #[staticmethod]
    fn current(py: Python<'_>) -> PyResult<&Py<Self>> {
        static CURRENT: PyOnceLock<Py<Job>> = PyOnceLock::new();
        CURRENT.get_or_try_init(py, || Py::new(py, Self(Attachment::Rank(detached(py, current)?))))
    }

    /// Attaches to a running job as a tool, by the `uri` of one of its ranks. Returns the job and that rank.
    ///
    /// The tool runs as the job's user, on one of its hosts or its launcher's. It leaves when the job is dropped.
    #[staticmethod]
    fn attach(py: Python<'_>, uri: &str) -> PyResult<(Self, u32)> {
        let (job, rank) = detached(py, || client::Job::attach(uri))?;
        job.set_interrupt(is_interrupted);
        Ok((Self(Attachment::Tool(job)), rank))
    }

    /// This process's rank, from 0. A tool has a number of 2**31 or more.
    #[getter]
    fn rank(&self) -> u32 {
        self.inner().rank()
    }

    /// How many ranks the job has.
    #[getter]
    fn size(&self) -> u32 {
        self.inner().size()
    }

    /// The job's id, as `rankrun ps` shows it.
    #[getter]
    fn id(&self) -> String {
        self.inner().id()
    }

    /// Whether rankrun started the job, so that it is not this program by itself.
    #[getter]
    fn is_launched(&self) -> bool {
        self.inner().is_launched()
    }

    /// The hosts that the job runs on now.
    #[getter]
    fn hosts(&self) -> Vec<String> {
        self.inner().hosts()
    }

    /// How often the job has been restarted, resumed, moved or recovered.
    #[getter]
    fn restarts(&self) -> u32 {
        self.inner().restarts()
    }

    /// "image" or "app"; None without `--checkpoint-dir`.
    #[getter]
    fn checkpoint_mode(&self) -> Option<&'static str> {
        self.inner().checkpoint_mode().map(|mode| if mode == CheckpointMode::App { "app" } else { "image" })
    }

    /// The host that a rank runs on now.
    fn host_of(&self, py: Python<'_>, rank: u32) -> PyResult<String> {
        detached(py, || self.inner().host_of(rank))
    }

    /// The contact URI of a rank, by default this one, for `attach`. It holds no secret.
    #[pyo3(signature = (rank = None))]
    fn uri(&self, py: Python<'_>, rank: Option<u32>) -> PyResult<String> {
        detached(py, || self.inner().uri(rank.unwrap_or(self.rank())))
    }

    /// Gives a key of this rank's a value. It stays until the job ends, also once this rank has.
    ///
    /// >>> job.put("port", b"4000")
    /// >>> job.fence()
    /// >>> job.get(0, "port"), job.try_get(0, "colour")
    /// (b'4000', None)
    fn put(&self, py: Python<'_>, key: &str, value: Buffer) -> PyResult<()> {
        let value = value.bytes();
        detached(py, || self.inner().put(key, value))
    }

    /// Waits until all of `ranks`, by default the job's, have called this with the same ranks.
    ///
    /// With `collect`, their values are brought to every member's host at once. Without, each `get` fetches its own.
    #[pyo3(signature = (ranks = None, *, collect = true, timeout = None))]
    fn fence(
        &self,
        py: Python<'_>,
        ranks: Option<Vec<u32>>,
        collect: bool,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let timeout = period(timeout)?;
        detached(py, || self.inner().fence(ranks.as_deref(), collect, timeout))
    }

    /// The value of a key of `rank`, as soon as it has one. It is no older than the last fence with that rank.
    #[pyo3(signature = (rank, key, timeout = None))]
    fn get<'py>(
        &self,
        py: Python<'py>,
        rank: u32,
        key: &str,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let timeout = period(timeout)?;
        Ok(PyBytes::new(py, &detached(py, || self.inner().get(rank, key, timeout))?))
    }

    /// The same, or None if it has no value yet.
    fn try_get<'py>(&self, py: Python<'py>, rank: u32, key: &str) -> PyResult<Option<Bound<'py, PyBytes>>> {
        Ok(detached(py, || self.inner().try_get(rank, key))?.map(|value| PyBytes::new(py, &value)))
    }

    /// Sends a buffer, or a list of them as one message, of up to 64 MiB. If it fails, nothing was sent.
    ///
    /// It waits only while the receiver has 1 MiB of this rank's messages unread. Messages from one rank to
    /// another arrive in order.
    #[pyo3(signature = (rank, tag, data, timeout = None))]
    fn send(&self, py: Python<'_>, rank: u32, tag: u32, data: Parts, timeout: Option<f64>) -> PyResult<()> {
        let (parts, timeout) = (data.slices(), period(timeout)?);
        detached(py, || self.inner().send_parts(rank, tag, &parts, timeout))
    }

    /// Sends None, bool, int, float, str, bytes, and lists, tuples and dicts of those, as MessagePack.
    ///
    /// >>> job.send_value(job.rank, 2, {"step": 17, "loss": [0.5, None]})
    /// >>> job.recv(2).value
    /// {'step': 17, 'loss': [0.5, None]}
    #[pyo3(signature = (rank, tag, value, timeout = None))]
    fn send_value(
        &self,
        rank: u32,
        tag: u32,
        value: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let (data, timeout) = (values::encode(value)?, period(timeout)?);
        detached(value.py(), || self.inner().send_parts(rank, tag, &[&data], timeout))
    }

    /// Sends a copy of `data` without waiting for the receiver, unless 64 MiB of such messages wait already.
    fn start_send(&self, py: Python<'_>, rank: u32, tag: u32, data: Parts) -> PyResult<Sending> {
        let parts = data.slices();
        detached(py, || self.inner().start_send(rank, tag, &parts)).map(Sending)
    }

    /// Sends to every other rank that lives. They receive it as any other message.
    fn broadcast(&self, py: Python<'_>, tag: u32, data: Buffer) -> PyResult<()> {
        let data = data.bytes();
        detached(py, || self.inner().broadcast(tag, data))
    }

    /// The oldest message with this tag, from `source` or by default from any rank.
    ///
    /// What a rank sent before it ended is still received; after that comes a `LostError`. A receive from any
    /// rank raises that once for each lost rank and tag, and every time once no sender is left.
    #[pyo3(signature = (tag, *, source = None, timeout = None))]
    fn recv(&self, py: Python<'_>, tag: u32, source: Option<u32>, timeout: Option<f64>) -> PyResult<Message> {
        let timeout = period(timeout)?;
        detached(py, || self.inner().recv(tag, source, timeout)).map(|message| Message::of(py, message))
    }

    /// Posts a receive for one message. Receives are served in the order in which they were posted.
    #[pyo3(signature = (tag, *, source = None))]
    fn start_recv(&self, py: Python<'_>, tag: u32, source: Option<u32>) -> PyResult<Receiver> {
        detached(py, || self.inner().start_recv(tag, source)).map(Receiver)
    }

    /// Posts a receive that persists: it claims every such message until it is cancelled.
    ///
    /// >>> receiver = job.listen(4)
    /// >>> job.start_send(job.rank, 4, [b"head", b"body"]).wait()
    /// >>> receiver.wait().data, receiver.test()
    /// (b'headbody', None)
    #[pyo3(signature = (tag, *, source = None))]
    fn listen(&self, py: Python<'_>, tag: u32, source: Option<u32>) -> PyResult<Receiver> {
        detached(py, || self.inner().listen(tag, source)).map(Receiver)
    }

    /// The seconds of a round trip to a rank's library, which answers whatever its program is doing.
    #[pyo3(signature = (rank, timeout = None))]
    fn ping(&self, py: Python<'_>, rank: u32, timeout: Option<f64>) -> PyResult<f64> {
        let timeout = period(timeout)?;
        Ok(detached(py, || self.inner().ping(rank, timeout))?.as_secs_f64())
    }

    /// Has `handler(loss)` called once for each `Loss`, those before this call too. Returns an id.
    ///
    /// Handlers run on a thread of the library's. Only a job with `--keep-going` outlives a loss.
    ///
    /// >>> job.remove_handler(job.on_loss(print))
    /// True
    fn on_loss(&self, py: Python<'_>, handler: Callback) -> PyResult<u64> {
        Ok(detached(py, || self.inner().on_loss(move |loss| handler.handle(loss)))?.0)
    }

    /// Removes a handler, and says whether it was there.
    fn remove_handler(&self, id: u64) -> bool {
        self.inner().remove_handler(HandlerId(id))
    }

    /// The losses so far, oldest first.
    #[getter]
    fn losses(&self) -> Vec<Loss> {
        self.inner().losses().into_iter().map(Loss::of).collect()
    }

    /// Puts a layer on top of the chain of hooks, and returns its id.
    ///
    /// `before()` runs before a snapshot, from the top layer down; `after(sequel)` runs after it, from the bottom
    /// up. If `before` raises, the snapshot fails and the job runs on. Hooks run in `safe_point`.
    ///
    /// >>> job.remove_hooks(job.add_hooks(before=lambda: print("closing"), after=print))
    /// True
    #[pyo3(signature = (before = None, after = None))]
    fn add_hooks(&self, py: Python<'_>, before: Option<Callback>, after: Option<Callback>) -> PyResult<u64> {
        let before = move || before.as_ref().map_or(Ok(()), Callback::before);
        let after = move |sequel: &_| after.as_ref().map_or(Ok(()), |after| after.after(sequel));
        Ok(detached(py, || self.inner().add_hooks(before, after))?.0)
    }

    /// Takes a layer out of the chain, and says whether it was there.
    fn remove_hooks(&self, id: u64) -> bool {
        self.inner().remove_hooks(HooksId(id))
    }

    /// Has `save(directory)` write this rank's state under `--checkpoint-mode app`. It can be a decorator.
    ///
    /// >>> step = int((job.restored_from / "step").read_text()) if job.restored_from else 0
    /// >>> @job.on_save
    /// ... def save(directory):
    /// ...     (directory / "step").write_text(str(step))
    /// >>> while step < 100:
    /// ...     step += 1
    /// ...     job.safe_point()
    fn on_save<'py>(&self, save: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let callback: Callback = save.extract()?;
        detached(save.py(), || self.inner().on_save(move |directory| callback.save(directory)))?;
        Ok(save)
    }

    /// Like `on_save`, but all ranks write to one directory, and each finds all of it in `restored_from`. The job may
    /// then be restarted with another number of ranks.
    ///
    /// >>> @job.on_save_shared
    /// ... def save(directory):
    /// ...     (directory / f"shard-{job.rank}").write_text("weights")
    fn on_save_shared<'py>(&self, save: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let callback: Callback = save.extract()?;
        detached(save.py(), || self.inner().on_save_shared(move |directory| callback.save(directory)))?;
        Ok(save)
    }

    /// The directory with what this rank saved, if the job was started from such a snapshot. Otherwise None.
    #[getter]
    fn restored_from(&self) -> Option<&Path> {
        self.inner().restored_from()
    }

    /// Lets a snapshot happen here. Returns its `Sequel` if hooks were run, and otherwise None.
    ///
    /// All ranks stop at the same safe point, counted by calls. Under `--checkpoint-mode app`, no message of MPI's
    /// or of a context may be in flight here. It does not return in a job that stops.
    fn safe_point(&self, py: Python<'_>) -> PyResult<Option<Sequel>> {
        Ok(detached(py, || self.inner().safe_point())?.as_ref().map(Sequel::of))
    }

    /// Has the hooks run on a thread of the library's, at any moment outside a `stall`. Add them first.
    fn run_hooks_on_thread(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.inner().run_hooks_on_thread())
    }

    /// A critical section, during which no snapshot is taken.
    ///
    /// >>> with job.stall():
    /// ...     pass  # Nothing that is opened and closed here is ever in a snapshot.
    fn stall(this: Py<Self>) -> Stall {
        Stall::of(this)
    }

    /// Turns snapshots of the whole job off, or on again. While any rank has them off, a request fails at once.
    fn allow_snapshots(&self, py: Python<'_>, allowed: bool) -> PyResult<()> {
        detached(py, || self.inner().allow_snapshots(allowed))
    }

    /// Asks for a snapshot. It is taken at this rank's next safe point, unless others are past that one.
    fn request_snapshot(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.inner().request_snapshot())
    }

    fn __repr__(&self) -> String {
        format!("<rankrun.Job {}, rank {} of {}>", self.id(), self.rank(), self.size())
    }
}

/// A critical section, for `with`.
#[pyclass(frozen, module = "rankrun")]
pub struct Stall {
    job: Py<Job>,
    sections: Mutex<Vec<client::Stall>>,
}

impl Stall {
    fn of(job: Py<Job>) -> Self {
        Self { job, sections: Mutex::default() }
    }
}

#[pymethods]
impl Stall {
    fn __enter__(&self, py: Python<'_>) -> PyResult<()> {
        let section = detached(py, || self.job.get().inner().stall())?;
        self.sections.lock().unwrap_or_else(PoisonError::into_inner).push(section);
        Ok(())
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) {
        let section = self.sections.lock().unwrap_or_else(PoisonError::into_inner).pop();
        py.detach(|| drop(section));
    }
}
