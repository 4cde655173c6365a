//! The types of elements, the operations on them, and the algorithms of allreduce, by number.
//!
//! They are constants and not enums, since C can pass any number, and Rust's enums can hold only their own.

#![allow(missing_docs, reason = "the names say it")]

use std::ffi::{c_int, c_void};

use collective::{Algorithm, DataType, Op};

use crate::arguments::User;
use crate::status::{Failure, Outcome};

/// The type of an array's elements: RANKRUN_INT8 to RANKRUN_FLOAT64.
pub type rankrun_type = c_int;
pub const RANKRUN_INT8: rankrun_type = 1;
pub const RANKRUN_INT16: rankrun_type = 2;
pub const RANKRUN_INT32: rankrun_type = 3;
pub const RANKRUN_INT64: rankrun_type = 4;
pub const RANKRUN_UINT8: rankrun_type = 5;
pub const RANKRUN_UINT16: rankrun_type = 6;
pub const RANKRUN_UINT32: rankrun_type = 7;
pub const RANKRUN_UINT64: rankrun_type = 8;
pub const RANKRUN_FLOAT16: rankrun_type = 9;
pub const RANKRUN_BFLOAT16: rankrun_type = 10;
pub const RANKRUN_FLOAT32: rankrun_type = 11;
pub const RANKRUN_FLOAT64: rankrun_type = 12;

/// How elements are combined: RANKRUN_SUM to RANKRUN_XOR. Integers wrap. The last three are bitwise.
pub type rankrun_op = c_int;
pub const RANKRUN_SUM: rankrun_op = 101;
pub const RANKRUN_PRODUCT: rankrun_op = 102;
pub const RANKRUN_MIN: rankrun_op = 103;
pub const RANKRUN_MAX: rankrun_op = 104;
pub const RANKRUN_AVERAGE: rankrun_op = 105;
pub const RANKRUN_AND: rankrun_op = 106;
pub const RANKRUN_OR: rankrun_op = 107;
pub const RANKRUN_XOR: rankrun_op = 108;

/// A way to do an allreduce: RANKRUN_AUTO to RANKRUN_TWO_LEVEL.
pub type rankrun_algorithm = c_int;
pub const RANKRUN_AUTO: rankrun_algorithm = 201;
pub const RANKRUN_RECURSIVE_DOUBLING: rankrun_algorithm = 202;
pub const RANKRUN_RING: rankrun_algorithm = 203;
pub const RANKRUN_HALVING_DOUBLING: rankrun_algorithm = 204;
pub const RANKRUN_BCUBE: rankrun_algorithm = 205;
pub const RANKRUN_TWO_LEVEL: rankrun_algorithm = 206;

/// A program's own operation, which leaves its result in `left`. It must be associative, but need not commute. It gets
/// runs of `count` elements from anywhere in the arrays, on any thread that waits, and must not call the library.
pub type rankrun_combine =
    Option<extern "C" fn(left: *mut c_void, right: *const c_void, count: usize, user: *mut c_void)>;

#[inline]
pub(crate) fn data_type_of(number: rankrun_type) -> Outcome<DataType> {
    Ok(match number {
        RANKRUN_INT8 => DataType::I8,
        RANKRUN_INT16 => DataType::I16,
        RANKRUN_INT32 => DataType::I32,
        RANKRUN_INT64 => DataType::I64,
        RANKRUN_UINT8 => DataType::U8,
        RANKRUN_UINT16 => DataType::U16,
        RANKRUN_UINT32 => DataType::U32,
        RANKRUN_UINT64 => DataType::U64,
        RANKRUN_FLOAT16 => DataType::F16,
        RANKRUN_BFLOAT16 => DataType::Bf16,
        RANKRUN_FLOAT32 => DataType::F32,
        RANKRUN_FLOAT64 => DataType::F64,
        _ => return Err(unknown(number, "rankrun_type")),
    })
}

#[inline]
pub(crate) fn op_of(number: rankrun_op) -> Outcome<Op> {
    Ok(match number {
        RANKRUN_SUM => Op::Sum,
        RANKRUN_PRODUCT => Op::Product,
        RANKRUN_MIN => Op::Min,
        RANKRUN_MAX => Op::Max,
        RANKRUN_AVERAGE => Op::Average,
        RANKRUN_AND => Op::BitAnd,
        RANKRUN_OR => Op::BitOr,
        RANKRUN_XOR => Op::BitXor,
        _ => return Err(unknown(number, "rankrun_op")),
    })
}

pub(crate) fn algorithm_of(number: rankrun_algorithm) -> Outcome<Algorithm> {
    Ok(match number {
        RANKRUN_AUTO => Algorithm::Auto,
        RANKRUN_RECURSIVE_DOUBLING => Algorithm::RecursiveDoubling,
        RANKRUN_RING => Algorithm::Ring,
        RANKRUN_HALVING_DOUBLING => Algorithm::HalvingDoubling,
        RANKRUN_BCUBE => Algorithm::Bcube,
        RANKRUN_TWO_LEVEL => Algorithm::TwoLevel,
        _ => return Err(unknown(number, "rankrun_algorithm")),
    })
}

pub(crate) fn custom(data_type: DataType, combine: rankrun_combine, user: *mut c_void) -> Outcome<Op> {
    let (combine, user) = (crate::arguments::given(combine, "combine")?, User::new(user));
    Ok(Op::custom_bytes(data_type, move |left, right| {
        combine(left.as_mut_ptr().cast(), right.as_ptr().cast(), left.len() / data_type.size(), user.get());
    }))
}

#[cold]
fn unknown(number: c_int, kind: &str) -> Failure {
    Failure::invalid(format!("{number} is not a {kind}\n  help: check the order of the arguments"))
}
