//! Collectives.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use collective::Context;

use crate::arguments::{fill, given};
use crate::arrays::{Pair, collective, in_place, refuse, shares};
use crate::context::{rankrun_context, rankrun_request, start};
use crate::reductions::{
    algorithm_of, custom, data_type_of, op_of, rankrun_algorithm, rankrun_combine, rankrun_op, rankrun_type,
};
use crate::status::{Failure, call, rankrun_status};

/// Waits until every rank has called it.
///
/// This and the following are collectives: all ranks make the same calls in the same order. Counts are in elements,
/// and `counts` has one for each rank. An input may overlap its output, at the cost of a copy.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_barrier(context: Option<&rankrun_context>) -> rankrun_status {
    collective(context, |_| Ok(()), |context, ()| context.barrier())
}

/// Replaces `data` with the combination of all ranks'. Every rank gets the same bits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_allreduce(
    context: Option<&rankrun_context>,
    data: *mut c_void,
    count: usize,
    r#type: rankrun_type,
    op: rankrun_op,
) -> rankrun_status {
    // SAFETY: the contract.
    let arguments = |_: &_| Ok((unsafe { in_place(data, count, r#type) }?, op_of(op)?));
    collective(context, arguments, |context, (data, op)| context.allreduce(data, op))
}

/// The same, with a chosen algorithm.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_allreduce_with(
    context: Option<&rankrun_context>,
    data: *mut c_void,
    count: usize,
    r#type: rankrun_type,
    op: rankrun_op,
    algorithm: rankrun_algorithm,
) -> rankrun_status {
    // SAFETY: the contract.
    let arguments =
        |_: &_| Ok((unsafe { in_place(data, count, r#type) }?, op_of(op)?, algorithm_of(algorithm)?));
    collective(context, arguments, |context, (data, op, algorithm)| {
        context.allreduce_with(data, op, algorithm)
    })
}

/// The same, with the program's own operation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_allreduce_custom(
    context: Option<&rankrun_context>,
    data: *mut c_void,
    count: usize,
    r#type: rankrun_type,
    combine: rankrun_combine,
    user: *mut c_void,
) -> rankrun_status {
    let arguments = |_: &_| {
        // SAFETY: the contract.
        Ok((unsafe { in_place(data, count, r#type) }?, custom(data_type_of(r#type)?, combine, user)?))
    };
    collective(context, arguments, |context, (data, op)| context.allreduce(data, op))
}

/// Starts an allreduce in the background. `data` is the library's until the request has ended. For the other
/// collectives, see rankrun_context_start().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_start_allreduce(
    context: Option<&rankrun_context>,
    data: *mut c_void,
    count: usize,
    r#type: rankrun_type,
    op: rankrun_op,
    request: Option<&mut MaybeUninit<Box<rankrun_request>>>,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract, which here holds until the request has ended.
        let arguments = unsafe { in_place(data, count, r#type) }.and_then(|data| Ok((data, op_of(op)?)));
        let work = move |context: &Context| {
            let (data, op) = arguments.inspect_err(|_| refuse(context))?;
            context.allreduce(data, op).map_err(Failure::from)
        };
        fill(request, "request", || start(given(context, "context")?, work))
    })
}

/// Replaces the root's `data` with the combination of all ranks'. The others' stays as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_reduce(
    context: Option<&rankrun_context>,
    data: *mut c_void,
    count: usize,
    r#type: rankrun_type,
    op: rankrun_op,
    root: u32,
) -> rankrun_status {
    // SAFETY: the contract.
    let arguments = |_: &_| Ok((unsafe { in_place(data, count, r#type) }?, op_of(op)?));
    collective(context, arguments, |context, (data, op)| context.reduce(data, op, root as usize))
}

/// Combines all ranks' `input`, and gives each rank its share of the result, of `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_reduce_scatter(
    context: Option<&rankrun_context>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: rankrun_type,
    op: rankrun_op,
) -> rankrun_status {
    let arguments = |context: &_| {
        // SAFETY: the contract.
        Ok((unsafe { Pair::new((input, all(context, count)), (output, count), r#type) }?, op_of(op)?))
    };
    collective(context, arguments, |context, (pair, op)| {
        pair.lend(|input, output| context.reduce_scatter(input, output, op))
    })
}

/// The same, with `counts[rank]` elements in each share.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_reduce_scatterv(
    context: Option<&rankrun_context>,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    r#type: rankrun_type,
    op: rankrun_op,
) -> rankrun_status {
    // SAFETY: the contract.
    let arguments = |context: &Context| unsafe {
        let (counts, total) = shares(context, counts)?;
        Ok((Pair::new((input, total), (output, counts[context.rank()]), r#type)?, counts, op_of(op)?))
    };
    collective(context, arguments, |context, (pair, counts, op)| {
        pair.lend(|input, output| context.reduce_scatterv(input, output, counts, op))
    })
}

/// Copies the root's `data` to every other rank's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_broadcast(
    context: Option<&rankrun_context>,
    data: *mut c_void,
    count: usize,
    r#type: rankrun_type,
    root: u32,
) -> rankrun_status {
    // SAFETY: the contract.
    let arguments = |_: &_| unsafe { in_place(data, count, r#type) };
    collective(context, arguments, |context, data| context.broadcast(data, root as usize))
}

/// Fills `output` with all ranks' `input`, of `count` elements each, in their order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_allgather(
    context: Option<&rankrun_context>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: rankrun_type,
) -> rankrun_status {
    // SAFETY: the contract.
    let arguments = |context: &_| unsafe { Pair::new((input, count), (output, all(context, count)), r#type) };
    collective(context, arguments, |context, pair| {
        pair.lend(|input, output| context.allgather(input, output))
    })
}

/// The same, with `counts[rank]` elements from each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_allgatherv(
    context: Option<&rankrun_context>,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    r#type: rankrun_type,
) -> rankrun_status {
    // SAFETY: the contract.
    let arguments = |context: &Context| unsafe {
        let (counts, total) = shares(context, counts)?;
        Ok((Pair::new((input, counts[context.rank()]), (output, total), r#type)?, counts))
    };
    collective(context, arguments, |context, (pair, counts)| {
        pair.lend(|input, output| context.allgatherv(input, output, counts))
    })
}

/// Fills the root's `output` with all ranks' `input`, of `count` elements each. The others' `output` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_gather(
    context: Option<&rankrun_context>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: rankrun_type,
    root: u32,
) -> rankrun_status {
    // SAFETY: the contract.
    let arguments =
        |context: &_| unsafe { Pair::new((input, count), (output, at_root(context, count, root)), r#type) };
    collective(context, arguments, |context, pair| {
        pair.lend(|input, output| context.gather(input, output, root as usize))
    })
}

/// Gives each rank its share of the root's `input`, of `count` elements. The others' `input` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_scatter(
    context: Option<&rankrun_context>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: rankrun_type,
    root: u32,
) -> rankrun_status {
    // SAFETY: the contract.
    let arguments =
        |context: &_| unsafe { Pair::new((input, at_root(context, count, root)), (output, count), r#type) };
    collective(context, arguments, |context, pair| {
        pair.lend(|input, output| context.scatter(input, output, root as usize))
    })
}

/// Sends each rank its share of `input`, of `count` elements, and fills `output` with theirs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_alltoall(
    context: Option<&rankrun_context>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: rankrun_type,
) -> rankrun_status {
    // SAFETY: the contract.
    let arguments = |context: &_| unsafe {
        Pair::new((input, all(context, count)), (output, all(context, count)), r#type)
    };
    collective(context, arguments, |context, pair| pair.lend(|input, output| context.alltoall(input, output)))
}

/// The same, with `input_counts[rank]` elements to each rank and `output_counts[rank]` from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_alltoallv(
    context: Option<&rankrun_context>,
    input: *const c_void,
    input_counts: *const usize,
    output: *mut c_void,
    output_counts: *const usize,
    r#type: rankrun_type,
) -> rankrun_status {
    // SAFETY: the contract.
    let arguments = |context: &_| unsafe {
        let (sent, received) = (shares(context, input_counts)?, shares(context, output_counts)?);
        Ok((Pair::new((input, sent.1), (output, received.1), r#type)?, sent.0, received.0))
    };
    collective(context, arguments, |context, (pair, sent, received)| {
        pair.lend(|input, output| context.alltoallv(input, sent, output, received))
    })
}

/// A count that overflows is refused later, as larger than memory.
fn all(context: &Context, count: usize) -> usize {
    count.saturating_mul(context.size())
}

fn at_root(context: &Context, count: usize, root: u32) -> usize {
    if context.rank() == root as usize { all(context, count) } else { 0 }
}
