//! `rankrun.Context`.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{Any, Senders, given, operand, scaled};
use crate::buffer::{Buffer, BufferMut};
use crate::errors::invalid;
use crate::options::settings;
use crate::pending::{Direction, Request, Transfer};
use crate::stores::Store;
use crate::waiting::{Detaching, called_back, detached, detached_plainly, period};

/// A group of ranks, which meet at `store` and then talk through shared memory and TCP.
///
/// Arrays are contiguous buffers, such as NumPy's, or PyTorch's tensors, and are used where they lie. All ranks
/// make the same collective calls in the same order, each from one thread at a time. Once one has failed, the
/// context is broken on all ranks.
///
/// `timeout` bounds a wait while nothing arrives, to 30 seconds by default. `device` is the interface or address at
/// which other hosts reach this rank. With `lazy`, ranks connect when they first talk. `base` is the size of bcube's
/// groups. Ranks of one host share memory if their `memory_domain` is equal. `backlog` bounds the bytes kept for
/// receives to come.
///
/// >>> from array import array
/// >>> context = Context(0, 1, store=Store("memory:"), timeout=30.0)
/// >>> context.allreduce(data := array("d", [1.5, 2.5]))
/// >>> data
/// array('d', [1.5, 2.5])
#[pyclass(frozen, module = "rankrun")]
pub struct Context(Detaching<collective::Context>);

#[pymethods]
impl Context {
    #[new]
    #[pyo3(signature = (rank, size, store, **options))]
    fn new(rank: usize, size: usize, store: Any, options: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let (py, store, options) = (store.py(), Store::of(store)?, settings(options)?);
        detached(py, || collective::Context::new(rank, size, &store, options)).map(Self::of)
    }

    /// A context of all the job's ranks, under rankrun or any launcher that sets `RANK` and its like.
    ///
    /// The options are those of the class.
    ///
    /// >>> context = Context.from_env()
    #[staticmethod]
    #[pyo3(signature = (**options))]
    fn from_env(py: Python<'_>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let options = settings(options)?;
        detached(py, || collective::Context::from_env_with(options)).map(Self::of)
    }

    /// This rank, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    /// The size of bcube's groups.
    #[getter]
    fn base(&self) -> usize {
        self.0.base()
    }

    /// The number of hosts: of sets of ranks that share memory.
    #[getter]
    fn hosts(&self) -> usize {
        self.0.hosts()
    }

    /// The seconds that a wait may last while nothing arrives, or None.
    #[getter]
    fn timeout(&self) -> Option<f64> {
        (self.0.timeout() != Duration::MAX).then(|| self.0.timeout().as_secs_f64())
    }

    /// Whether `rank` is on this rank's host.
    fn is_local(&self, rank: usize) -> bool {
        self.0.is_local(rank)
    }

    /// Another handle to this context, with another timeout.
    fn with_timeout(&self, timeout: Option<f64>) -> PyResult<Self> {
        Ok(Self::of(self.0.with_timeout(period(timeout)?.unwrap_or(Duration::MAX))))
    }

    /// A new context of the same ranks. It is a collective.
    fn duplicate(&self, py: Python<'_>) -> PyResult<Self> {
        detached(py, || self.0.duplicate()).map(Self::of)
    }

    /// A new context of the ranks that give the same `color`, in the order of their `key`. It is a collective.
    ///
    /// A rank whose color is None gets None.
    ///
    /// >>> half = context.split(color=context.rank % 2)
    #[pyo3(signature = (color, key = None), text_signature = "($self, color, key=0)")]
    fn split(&self, py: Python<'_>, color: Any, key: Option<Any>) -> PyResult<Option<Self>> {
        let (color, key) = self.checked(py, || Ok((color.extract()?, given(key)?)))?;
        Ok(detached(py, || self.0.split(color, key))?.map(Self::of))
    }

    /// Breaks the context, from any thread. Its waits and later calls raise `AbortedError` on every rank.
    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        detached_plainly(py, || self.0.abort())
    }

    /// Waits until every rank has called it.
    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.barrier())
    }

    /// Replaces `array` with the combination of all ranks'. Every rank gets the same bits.
    ///
    /// `op` is "sum", "product", "min", "max", "average", "and", "or" or "xor". Or it is an associative
    /// `op(left, right)` that leaves its result in `left`; those are memoryviews of any part of the arrays.
    /// It cannot call this package.
    /// `algorithm` is "recursive-doubling", "ring", "halving-doubling", "bcube" or "two-level".
    #[pyo3(signature = (array, op = None, algorithm = None), text_signature = "($self, array, op='sum', algorithm='auto')")]
    fn allreduce(&self, array: Any, op: Option<Any>, algorithm: Option<Any>) -> PyResult<()> {
        let py = array.py();
        let ((mut array, op), algorithm) = self.checked(py, || {
            let name = algorithm.map_or(Ok("auto"), |name| name.extract())?;
            Ok((operand(array, op)?, name.parse().map_err(invalid)?))
        })?;
        detached(py, || self.0.allreduce_with(array.array()?, op, algorithm))
    }

    /// Replaces the root's `array` with the combination of all ranks'. The others' stays as it is.
    #[pyo3(signature = (array, root = None, op = None), text_signature = "($self, array, root=0, op='sum')")]
    fn reduce(&self, array: Any, root: Option<Any>, op: Option<Any>) -> PyResult<()> {
        let py = array.py();
        let root: usize = self.checked(py, || given(root))?;
        let (mut array, op) = self.checked(py, || operand(array, op))?;
        detached(py, || self.0.reduce(array.array()?, op, root))
    }

    /// Combines all ranks' `input`, and fills `output` with this rank's share: an equal one, or `counts[rank]`.
    #[pyo3(signature = (input, output, op = None, counts = None), text_signature = "($self, input, output, op='sum', counts=None)")]
    fn reduce_scatter(&self, input: Any, output: Any, op: Option<Any>, counts: Option<Any>) -> PyResult<()> {
        let py = input.py();
        let (input, (mut output, op)) =
            self.checked(py, || Ok((Buffer::of(input)?, operand(output, op)?)))?;
        let counts = self.checked(py, || scaled(counts, input.elements))?;
        detached(py, || {
            BufferMut::fill(&self.0, Some(&input), Some(&mut output), |input, output| match &counts {
                Some(counts) => self.0.reduce_scatterv(input, output, counts, op),
                None => self.0.reduce_scatter(input, output, op),
            })
        })
    }

    /// Copies the root's `array`, which may be read-only, to every other rank's.
    #[pyo3(signature = (array, root = None), text_signature = "($self, array, root=0)")]
    fn broadcast(&self, array: Any, root: Option<Any>) -> PyResult<()> {
        let py = array.py();
        let root: usize = self.checked(py, || given(root))?;
        let mut array = self.checked(py, || {
            if root == self.rank() { BufferMut::or_copy(array) } else { BufferMut::of(array) }
        })?;
        detached(py, || self.0.broadcast(array.array()?, root))
    }

    /// Fills `output` with all ranks' `input`, which are equally long or have `counts[rank]` elements.
    ///
    /// >>> context.allgather(b"ab", everyones := bytearray(2 * context.size))
    #[pyo3(signature = (input, output, counts = None))]
    fn allgather(&self, input: Any, output: Any, counts: Option<Any>) -> PyResult<()> {
        let py = input.py();
        let (input, mut output) = self.checked(py, || Ok((Buffer::of(input)?, BufferMut::of(output)?)))?;
        let counts = self.checked(py, || scaled(counts, input.elements))?;
        detached(py, || {
            BufferMut::fill(&self.0, Some(&input), Some(&mut output), |input, output| match &counts {
                Some(counts) => self.0.allgatherv(input, output, counts),
                None => self.0.allgather(input, output),
            })
        })
    }

    /// Fills the root's `output` with all ranks' `input`. The others' `output` may be None.
    #[pyo3(signature = (input, output, root = None), text_signature = "($self, input, output, root=0)")]
    fn gather(&self, input: Any, output: Option<Any>, root: Option<Any>) -> PyResult<()> {
        let py = input.py();
        let root: usize = self.checked(py, || given(root))?;
        let (input, mut output) =
            self.checked(py, || Ok((Buffer::of(input)?, output.map(BufferMut::of).transpose()?)))?;
        detached(py, || {
            BufferMut::fill(&self.0, Some(&input), output.as_mut(), |input, output| {
                self.0.gather(input, output, root)
            })
        })
    }

    /// Fills `output` with this rank's share of the root's `input`. The others' `input` may be None.
    #[pyo3(signature = (input, output, root = None), text_signature = "($self, input, output, root=0)")]
    fn scatter(&self, input: Option<Any>, output: Any, root: Option<Any>) -> PyResult<()> {
        let py = output.py();
        let root: usize = self.checked(py, || given(root))?;
        let (input, mut output) =
            self.checked(py, || Ok((input.map(Buffer::of).transpose()?, BufferMut::of(output)?)))?;
        detached(py, || {
            BufferMut::fill(&self.0, input.as_ref(), Some(&mut output), |input, output| {
                self.0.scatter(input, output, root)
            })
        })
    }

    /// Sends each rank its share of `input`, and fills `output` with theirs. Shares are equal, or as counted.
    #[pyo3(signature = (input, output, input_counts = None, output_counts = None))]
    fn alltoall(
        &self,
        input: Any,
        output: Any,
        input_counts: Option<Any>,
        output_counts: Option<Any>,
    ) -> PyResult<()> {
        let py = input.py();
        let (input, mut output) =
            self.checked(py, || match input_counts.is_some() == output_counts.is_some() {
                true => Ok((Buffer::of(input)?, BufferMut::of(output)?)),
                false => Err(invalid("give both input_counts and output_counts, or neither")),
            })?;
        let counts = self.checked(py, || {
            Ok(scaled(input_counts, input.elements)?.zip(scaled(output_counts, input.elements)?))
        })?;
        detached(py, || {
            BufferMut::fill(&self.0, Some(&input), Some(&mut output), |input, output| match &counts {
                Some((sent, received)) => self.0.alltoallv(input, sent, output, received),
                None => self.0.alltoall(input, output),
            })
        })
    }

    /// Runs `work(context)` on a thread of the library's. It must use the handle that it is given.
    ///
    /// Its collectives take their place in the context's order now, before any that are called later.
    ///
    /// >>> request = context.start(lambda context: context.broadcast(data))
    /// >>> request.wait()
    fn start(&self, py: Python<'_>, work: Py<PyAny>) -> PyResult<Request> {
        Request::start(py, &self.0, move |context| {
            let outcome = called_back(|py| Ok(work.call1(py, (Self::of(context.clone()),)).map(Some)));
            outcome.map_err(collective::Error::System)
        })
    }

    /// Starts an allreduce in the background, where it needs no GIL. Leave `array` alone until it has ended.
    #[pyo3(signature = (array, op = None), text_signature = "($self, array, op='sum')")]
    fn start_allreduce(&self, array: Any, op: Option<Any>) -> PyResult<Request> {
        let py = array.py();
        let (mut array, op) = self.checked(py, || operand(array, op))?;
        Request::start(py, &self.0, move |context| context.allreduce(array.array()?, op).map(|()| Ok(None)))
    }

    /// Sends the bytes of `array` to another rank, and returns once it may be reused.
    ///
    /// Messages of one sender and tag arrive in order. They are independent of collectives.
    #[pyo3(signature = (array, rank, tag = 0))]
    fn send(&self, py: Python<'_>, array: Buffer, rank: usize, tag: u64) -> PyResult<()> {
        detached(py, || self.0.send(array.bytes(), rank, tag))
    }

    /// Receives into `array`, from a rank, any of a list, or any at all. Returns the sender and the length in bytes.
    #[pyo3(signature = (array, source = None, tag = 0))]
    fn recv(
        &self,
        py: Python<'_>,
        mut array: BufferMut,
        source: Option<Senders>,
        tag: u64,
    ) -> PyResult<(usize, usize)> {
        let delivery = detached(py, || self.0.recv(array.as_mut(), Senders::source(&source), tag))?;
        Ok((delivery.rank, delivery.bytes))
    }

    /// Starts a send, which advances without the caller. Leave `array` alone until it has ended.
    #[pyo3(signature = (array, rank, tag = 0))]
    fn start_send(&self, py: Python<'_>, array: Buffer, rank: usize, tag: u64) -> PyResult<Transfer> {
        Ok(Transfer(Direction::Out(detached(py, || self.0.start_send(array, rank, tag))?).into()))
    }

    /// Starts a receive, which advances without the caller. Leave `array` alone until it has ended.
    #[pyo3(signature = (array, source = None, tag = 0))]
    fn start_recv(
        &self,
        py: Python<'_>,
        array: BufferMut,
        source: Option<Senders>,
        tag: u64,
    ) -> PyResult<Transfer> {
        Ok(Transfer(
            Direction::In(detached(py, || self.0.start_recv(array, Senders::source(&source), tag))?).into(),
        ))
    }

    /// Takes this rank's turn in a collective that it cannot make.
    fn _refuse(&self, py: Python<'_>) -> PyResult<()> {
        detached_plainly(py, || drop(self.0.refuse(collective::Error::Invalid(String::new()))))
    }

    fn __repr__(&self) -> String {
        format!("<rankrun.Context, rank {} of {}>", self.rank(), self.size())
    }
}

impl Context {
    fn of(context: collective::Context) -> Self {
        Self(context.into())
    }

    /// If this rank cannot make sense of a collective's arguments, it tells the others, who would wait for it.
    /// So PyO3 must convert none of them: the others would take this rank's next call for this one.
    #[inline]
    fn checked<T>(&self, py: Python<'_>, arguments: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        arguments().or_else(|error| {
            self._refuse(py)?;
            Err(error)
        })
    }
}
