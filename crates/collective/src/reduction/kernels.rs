//! The loops of the built-in operations, each compiled for several instruction sets.
//!
//! Every operation commutes to the bit. Hardware takes a NaN's payload from one operand, and the compiler is
//! free to swap them, so NaNs are replaced by a single one. Two ranks that combine the same arrays from
//! opposite sides, or on different CPUs, therefore agree.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Op;
use crate::array::DataType;

/// A loop that this CPU can run.
#[derive(Clone, Copy)]
pub struct Kernel(unsafe fn(&mut [u8], &[u8]));

impl Kernel {
    #[inline]
    pub fn run(self, mine: &mut [u8], theirs: &[u8]) {
        // SAFETY: `compiled` makes kernels only for instruction sets that it has detected.
        unsafe { self.0(mine, theirs) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    /// What every CPU of the architecture has: SSE2, or NEON.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Level {
    fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512dq") {
            return Self::Avx512;
        } else if is_x86_feature_detected!("avx2") {
            return Self::Avx2;
        }
        Self::Baseline
    }
}

/// An operation on one type.
trait Loop {
    fn run(mine: &mut [u8], theirs: &[u8]);
}

/// The best form of a loop that both the CPU and `ceiling` allow.
fn compiled<L: Loop>(ceiling: Option<Level>) -> Kernel {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn avx2<L: Loop>(mine: &mut [u8], theirs: &[u8]) {
        L::run(mine, theirs);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bw,avx512dq")]
    fn avx512<L: Loop>(mine: &mut [u8], theirs: &[u8]) {
        L::run(mine, theirs);
    }

    let best = Level::detect();
    match ceiling.map_or(best, |ceiling| ceiling.min(best)) {
        Level::Baseline => Kernel(L::run),
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => Kernel(avx2::<L>),
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => Kernel(avx512::<L>),
    }
}

#[inline(always)]
fn each<T: Pod>(mine: &mut [u8], theirs: &[u8], combine: impl Fn(T, T) -> T) {
    for (mine, theirs) in mine.chunks_exact_mut(size_of::<T>()).zip(theirs.chunks_exact(size_of::<T>())) {
        let result = combine(pod_read_unaligned(mine), pod_read_unaligned(theirs));
        mine.copy_from_slice(bytes_of(&result));
    }
}

/// `f32` has more than twice the digits of either 16-bit type, so rounding twice does no harm.
#[inline(always)]
fn each_bf16(mine: &mut [u8], theirs: &[u8], combine: impl Fn(f32, f32) -> f32) {
    each(mine, theirs, |a: bf16, b: bf16| bf16::from_f32(combine(a.to_f32(), b.to_f32())));
}

/// Converts in blocks, for which `half` uses the CPU's vector instructions.
#[inline(always)]
fn each_f16(mine: &mut [u8], theirs: &[u8], combine: impl Fn(f32, f32) -> f32) {
    const BLOCK: usize = 256;
    let (mut narrow, mut wide) = ([f16::ZERO; BLOCK], [[0.0; BLOCK]; 2]);
    for (mine, theirs) in mine.chunks_mut(2 * BLOCK).zip(theirs.chunks(2 * BLOCK)) {
        let narrow = &mut narrow[..mine.len() / 2];
        let [left, right] = wide.each_mut().map(|wide| &mut wide[..narrow.len()]);
        for (bytes, wide) in [(&*mine, &mut *left), (theirs, &mut *right)] {
            bytemuck::cast_slice_mut(narrow).copy_from_slice(bytes);
            narrow.convert_to_f32_slice(wide);
        }
        left.iter_mut().zip(right).for_each(|(a, b)| *a = combine(*a, *b));
        narrow.convert_from_f32_slice(left);
        mine.copy_from_slice(bytemuck::cast_slice(narrow));
    }
}

macro_rules! kernel {
    ($ceiling:ident, $each:ident, $combine:expr) => {{
        struct This;
        impl Loop for This {
            #[inline(always)]
            fn run(mine: &mut [u8], theirs: &[u8]) {
                $each(mine, theirs, $combine);
            }
        }
        Some(compiled::<This>($ceiling))
    }};
}

/// `$bits` is the unsigned type of the same size, whose loops serve wherever the sign makes no difference.
macro_rules! integer {
    ($op:ident, $ceiling:ident, $data_type:ident == $signed_name:ident, $signed:ty, $bits:ty) => {
        match $op {
            Op::Sum | Op::Average => kernel!($ceiling, each, <$bits>::wrapping_add),
            Op::Product => kernel!($ceiling, each, <$bits>::wrapping_mul),
            Op::Min if $data_type == DataType::$signed_name => kernel!($ceiling, each, <$signed>::min),
            Op::Max if $data_type == DataType::$signed_name => kernel!($ceiling, each, <$signed>::max),
            Op::Min => kernel!($ceiling, each, <$bits>::min),
            Op::Max => kernel!($ceiling, each, <$bits>::max),
            Op::BitAnd => kernel!($ceiling, each, |a: $bits, b| a & b),
            Op::BitOr => kernel!($ceiling, each, |a: $bits, b| a | b),
            Op::BitXor => kernel!($ceiling, each, |a: $bits, b| a ^ b),
            Op::Custom(_) => None,
        }
    };
}

/// Of equal operands, which differ at most in the sign of zero, `$tie` picks the bits.
macro_rules! extreme {
    ($float:ty, $wins:tt, $tie:tt) => {
        |a: $float, b: $float| match () {
            () if a $wins b => a,
            () if b $wins a => b,
            () if a == b => <$float>::from_bits(a.to_bits() $tie b.to_bits()),
            () => <$float>::NAN,
        }
    };
}

macro_rules! arithmetic {
    ($float:ty, $operator:tt) => {
        |a: $float, b: $float| {
            let result = a $operator b;
            // On the bits, since the compiler may take any NaN for any other.
            <$float>::from_bits(if result.is_nan() { <$float>::NAN.to_bits() } else { result.to_bits() })
        }
    };
}

macro_rules! float {
    ($op:ident, $ceiling:ident, $each:ident, $float:ty) => {
        match $op {
            Op::Sum | Op::Average => kernel!($ceiling, $each, arithmetic!($float, +)),
            Op::Product => kernel!($ceiling, $each, arithmetic!($float, *)),
            Op::Min => kernel!($ceiling, $each, extreme!($float, <, |)),
            Op::Max => kernel!($ceiling, $each, extreme!($float, >, &)),
            _ => None,
        }
    };
}

/// `None` for a bitwise operation on floats. An average's kernel adds, and [`divide`] finishes it.
pub fn select(op: &Op, data_type: DataType) -> Option<Kernel> {
    select_up_to(op, data_type, None)
}

fn select_up_to(op: &Op, data_type: DataType, ceiling: Option<Level>) -> Option<Kernel> {
    match data_type {
        DataType::I8 | DataType::U8 => integer!(op, ceiling, data_type == I8, i8, u8),
        DataType::I16 | DataType::U16 => integer!(op, ceiling, data_type == I16, i16, u16),
        DataType::I32 | DataType::U32 => integer!(op, ceiling, data_type == I32, i32, u32),
        DataType::I64 | DataType::U64 => integer!(op, ceiling, data_type == I64, i64, u64),
        DataType::F16 => float!(op, ceiling, each_f16, f32),
        DataType::Bf16 => float!(op, ceiling, each_bf16, f32),
        DataType::F32 => float!(op, ceiling, each, f32),
        DataType::F64 => float!(op, ceiling, each, f64),
    }
}

/// Turns sums into averages.
pub fn divide(sums: &mut [u8], data_type: DataType, ranks: usize) {
    fn map<T: Pod>(bytes: &mut [u8], function: impl Fn(T) -> T) {
        for element in bytes.chunks_exact_mut(size_of::<T>()) {
            let result = function(pod_read_unaligned(element));
            element.copy_from_slice(bytes_of(&result));
        }
    }

    match data_type {
        _ if ranks == 1 => {}
        DataType::I8 => map(sums, |sum: i8| (i32::from(sum) / ranks as i32) as i8),
        DataType::I16 => map(sums, |sum: i16| (i32::from(sum) / ranks as i32) as i16),
        DataType::I32 => map(sums, |sum: i32| sum / ranks as i32),
        DataType::I64 => map(sums, |sum: i64| sum / ranks as i64),
        DataType::U8 => map(sums, |sum: u8| (u32::from(sum) / ranks as u32) as u8),
        DataType::U16 => map(sums, |sum: u16| (u32::from(sum) / ranks as u32) as u16),
        DataType::U32 => map(sums, |sum: u32| sum / ranks as u32),
        DataType::U64 => map(sums, |sum: u64| sum / ranks as u64),
        DataType::F16 => map(sums, |sum: f16| f16::from_f32(sum.to_f32() / ranks as f32)),
        DataType::Bf16 => map(sums, |sum: bf16| bf16::from_f32(sum.to_f32() / ranks as f32)),
        DataType::F32 => map(sums, |sum: f32| sum / ranks as f32),
        DataType::F64 => map(sums, |sum: f64| sum / ranks as f64),
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[cfg(target_arch = "x86_64")]
    const LEVELS: &[Level] = &[Level::Baseline, Level::Avx2, Level::Avx512];
    #[cfg(not(target_arch = "x86_64"))]
    const LEVELS: &[Level] = &[Level::Baseline];

    #[test]
    fn every_instruction_set_gives_the_same_bits_from_either_side() {
        let mut random = SmallRng::seed_from_u64(1);
        // These bytes make many NaNs, infinities and zeros of both signs.
        let mut operand = || -> Vec<u8> {
            let mut byte = || *[0, 0, 0x80, 0x7f, 0xff, 0xff, random.random()].choose(&mut random).unwrap();
            (0..8 * 1001 + 1).map(|_| byte()).collect()
        };
        for (op, &data_type) in
            Op::BUILT_IN.iter().flat_map(|op| DataType::ALL.iter().map(move |it| (op, it)))
        {
            let (a, b) = (operand(), operand());
            let mut results = Vec::new();
            for kernel in LEVELS.iter().filter_map(|&level| select_up_to(op, data_type, Some(level))) {
                for (mut mine, theirs) in [(a.clone(), &b), (b.clone(), &a)] {
                    kernel.run(&mut mine[1..], &theirs[1..]);
                    results.push(mine.split_off(1));
                }
            }
            assert!(results.iter().all(|result| *result == results[0]), "{op} of {data_type}");
        }
    }

    #[test]
    fn extremes_keep_nans_and_tell_zeros_apart() {
        for (op, zero) in [(Op::Min, -0.0), (Op::Max, 0.0)] {
            let (mut mine, theirs) = ([0.0, -0.0, 1.0, -f32::NAN], [-0.0, 0.0, f32::NAN, 1.0]);
            let kernel = select(&op, DataType::F32).unwrap();
            kernel.run(bytemuck::cast_slice_mut(&mut mine), bytemuck::cast_slice(&theirs));
            assert_eq!(mine.map(f32::to_bits), [zero, zero, f32::NAN, f32::NAN].map(f32::to_bits));
        }
    }
}
