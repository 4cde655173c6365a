//! The arguments of a context's calls, as the crate takes them.

use collective::Source;
use pyo3::prelude::*;

use crate::buffer::BufferMut;
use crate::elements::Elements;
use crate::reductions::op_for;

pub type Any<'a, 'py> = &'a Bound<'py, PyAny>;

/// A number, which is 0 unless it is given.
pub fn given<'py, T: FromPyObjectOwned<'py> + Default>(number: Option<Any<'_, 'py>>) -> PyResult<T> {
    number.map_or(Ok(T::default()), |number| number.extract().map_err(Into::into))
}

#[inline]
pub fn operand(array: Any, op: Option<Any>) -> PyResult<(BufferMut, collective::Op)> {
    let array = BufferMut::of(array)?;
    op_for(op, array.elements()).map(|op| (array, op))
}

/// Counts of a buffer's elements, as counts of the type that carries them.
pub fn scaled(counts: Option<Any>, elements: Elements) -> PyResult<Option<Vec<usize>>> {
    let scale = |count: usize| count.saturating_mul(elements.carrier().1);
    counts.map(|counts| Ok(counts.extract::<Vec<_>>()?.into_iter().map(scale).collect())).transpose()
}

#[derive(FromPyObject)]
pub enum Senders {
    One(usize),
    AnyOf(Vec<usize>),
}

impl Senders {
    pub fn source(senders: &Option<Self>) -> Source<'_> {
        match senders {
            None => Source::Any,
            Some(Self::One(rank)) => Source::Rank(*rank),
            Some(Self::AnyOf(ranks)) => Source::AnyOf(ranks),
        }
    }
}
