//! The arrays of a collective, from pointers and counts.

use std::borrow::Cow;
use std::ffi::c_void;

use collective::{Array, ArrayMut, Context, DataType};

use crate::arguments::{given, slice, slice_mut};
use crate::context::rankrun_context;
use crate::reductions::{data_type_of, rankrun_type};
use crate::status::{Outcome, call, rankrun_status};

/// Runs a collective. If this rank cannot make sense of its arguments, it tells the others, who would wait for it.
#[inline]
pub(crate) fn collective<A>(
    context: Option<&rankrun_context>,
    arguments: impl FnOnce(&Context) -> Outcome<A>,
    run: impl FnOnce(&Context, A) -> collective::Result<()>,
) -> rankrun_status {
    call(|| {
        let context = &given(context, "context")?.0;
        // An earlier request may still be writing an input that is about to be copied.
        context.drain()?;
        Ok(run(context, arguments(context).inspect_err(|_| refuse(context))?)?)
    })
}

#[cold]
pub(crate) fn refuse(context: &Context) {
    context.refuse(collective::Error::Invalid(String::new()));
}

/// # Safety
/// That of [`slice_mut`].
#[inline]
pub(crate) unsafe fn in_place<'a>(
    data: *mut c_void,
    count: usize,
    r#type: rankrun_type,
) -> Outcome<ArrayMut<'a>> {
    let data_type = data_type_of(r#type)?;
    // SAFETY: the caller's promise.
    let bytes = unsafe { slice_mut(data.cast(), count.saturating_mul(data_type.size()), "data") }?;
    Ok(ArrayMut::from_bytes(bytes, data_type)?)
}

/// What a collective reads, and what it writes.
pub(crate) struct Pair<'a> {
    /// A copy, if the two overlap.
    input: Cow<'a, [u8]>,
    output: &'a mut [u8],
    data_type: DataType,
}

impl Pair<'_> {
    /// # Safety
    /// Each pointer is null, or has its count of elements. Nobody else touches the output, or changes the input.
    pub unsafe fn new(
        input: (*const c_void, usize),
        output: (*mut c_void, usize),
        r#type: rankrun_type,
    ) -> Outcome<Self> {
        let data_type = data_type_of(r#type)?;
        let [read, written] = [input.1, output.1].map(|count| count.saturating_mul(data_type.size()));
        let (from, to) = (input.0.addr(), output.0.addr());
        // SAFETY: the caller's promise. Where the output overlaps this slice, the slice is gone before that is made.
        let mut input = Cow::Borrowed(unsafe { slice(input.0.cast::<u8>(), read, "input") }?);
        if from < to.saturating_add(written) && to < from.saturating_add(read) {
            input.to_mut();
        }
        // SAFETY: the same.
        Ok(Self { input, output: unsafe { slice_mut(output.0.cast(), written, "output") }?, data_type })
    }

    pub fn lend(self, run: impl FnOnce(Array, ArrayMut) -> collective::Result<()>) -> collective::Result<()> {
        run(
            Array::from_bytes(&self.input, self.data_type)?,
            ArrayMut::from_bytes(self.output, self.data_type)?,
        )
    }
}

/// A count for each rank, and their sum.
///
/// # Safety
/// `counts` is null, or has an element for each rank, which nobody changes during `'a`.
pub(crate) unsafe fn shares<'a>(context: &Context, counts: *const usize) -> Outcome<(&'a [usize], usize)> {
    // SAFETY: the caller's promise.
    let counts = unsafe { slice(counts, context.size(), "counts") }?;
    Ok((counts, counts.iter().fold(0, |sum, &count| count.saturating_add(sum))))
}
