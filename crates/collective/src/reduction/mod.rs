//! The operations that combine two arrays into one.

mod kernels;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::str::FromStr;
use std::sync::Arc;

pub(crate) use kernels::divide;

use crate::array::{DataType, Element};
use crate::error::{Error, Result, require};

/// How elements are combined. It parses from `sum`, `product`, `min`, `max`, `average`, `and`, `or` and `xor`.
///
/// Integers wrap. A NaN in any operand gives one and the same NaN, and -0 is less than +0.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Op {
    /// Addition.
    Sum,
    /// Multiplication.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The sum, divided by the number of ranks. Integers round towards zero.
    Average,
    /// Bitwise and, of integers.
    BitAnd,
    /// Bitwise or, of integers.
    BitOr,
    /// Bitwise exclusive or, of integers.
    BitXor,
    /// The caller's own: see [`Op::custom`].
    Custom(Custom),
}

type Combine = dyn Fn(&mut [u8], &[u8]) + Send + Sync;

/// A caller's own operation.
#[derive(Clone)]
pub struct Custom {
    data_type: DataType,
    combine: Arc<Combine>,
}

impl Op {
    /// By [`Self::code`].
    pub(crate) const NAMES: [&str; 9] =
        ["sum", "product", "min", "max", "average", "and", "or", "xor", "custom"];
    const BUILT_IN: [Self; 8] = [
        Self::Sum,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::Average,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
    ];

    /// An operation that must be associative, but need not commute: operands are always in the order of ranks.
    ///
    /// It may run on any thread that waits in this library, and must not call the library.
    ///
    /// ```
    /// use rankrun_collective::{Context, Op};
    ///
    /// # let context = Context::alone()?;
    /// let first_nonzero = Op::custom(|left: u32, right| if left != 0 { left } else { right });
    /// context.allreduce(&mut [0u32, 7], first_nonzero)?;
    /// # Ok::<(), rankrun_collective::Error>(())
    /// ```
    pub fn custom<T: Element>(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::custom_bytes(T::DATA_TYPE, move |left, right| {
            for (left, right) in bytemuck::cast_slice_mut(left).iter_mut().zip(bytemuck::cast_slice(right)) {
                *left = combine(*left, *right);
            }
        })
    }

    /// The same for a type that is known only at run time. `combine(left, right)` leaves its result in `left`.
    /// It is given equally long, aligned runs of whole elements, from anywhere in the arrays.
    pub fn custom_bytes(
        data_type: DataType,
        combine: impl Fn(&mut [u8], &[u8]) + Send + Sync + 'static,
    ) -> Self {
        Self::Custom(Custom { data_type, combine: Arc::new(combine) })
    }

    pub(crate) fn code(&self) -> u8 {
        match self {
            Self::Sum => 0,
            Self::Product => 1,
            Self::Min => 2,
            Self::Max => 3,
            Self::Average => 4,
            Self::BitAnd => 5,
            Self::BitOr => 6,
            Self::BitXor => 7,
            Self::Custom(_) => 8,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(Self::NAMES[usize::from(self.code())])
    }
}

impl FromStr for Op {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::BUILT_IN.into_iter().find(|op| Self::NAMES[usize::from(op.code())] == name).ok_or_else(|| {
            let known = Self::NAMES[..Self::BUILT_IN.len()].join(", ");
            Error::Invalid(format!("no reduction is called {name:.40}; there are {known}"))
        })
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Custom({})", self.data_type)
    }
}

/// The side on which an incoming operand stands: the left, if it sums up lower ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Left,
    Right,
}

impl Side {
    pub fn of(theirs: usize, mine: usize) -> Self {
        if theirs < mine { Self::Left } else { Self::Right }
    }
}

/// An operation, bound to a type and to this CPU.
#[derive(Clone)]
pub(crate) struct Reducer {
    /// The bytes of an element.
    pub width: usize,
    function: Function,
}

#[derive(Clone)]
enum Function {
    BuiltIn(kernels::Kernel),
    Custom(Arc<Combine>),
}

/// A custom operation panicked.
pub(crate) struct Panicked;

impl From<Panicked> for Error {
    fn from(_: Panicked) -> Self {
        Self::Invalid("the custom reduction panicked".into())
    }
}

impl Reducer {
    pub fn new(op: &Op, data_type: DataType) -> Result<Self> {
        let function = match op {
            Op::Custom(Custom { data_type: own, combine }) => {
                require!(
                    *own == data_type,
                    "the custom reduction is for {own}, but the array is of {data_type}"
                );
                Function::Custom(combine.clone())
            }
            _ => Function::BuiltIn(kernels::select(op, data_type).ok_or_else(|| {
                Error::Invalid(format!("`{op}` is for integers, but the array is of {data_type}"))
            })?),
        };
        Ok(Self { width: data_type.size(), function })
    }

    /// Whether the order of operands leaves every bit of the result alone.
    pub fn commutes(&self) -> bool {
        matches!(self.function, Function::BuiltIn(_))
    }

    /// Combines `theirs` into `mine`, which is as long.
    #[inline]
    pub fn combine(&self, mine: &mut [u8], theirs: &[u8], side: Side) -> Result<(), Panicked> {
        match &self.function {
            Function::BuiltIn(kernel) => {
                kernel.run(mine, theirs);
                Ok(())
            }
            Function::Custom(combine) => combine_aligned(&**combine, mine, theirs, side),
        }
    }
}

/// Gives a custom operation copies, so that it never sees shared or misaligned memory.
fn combine_aligned(combine: &Combine, mine: &mut [u8], theirs: &[u8], side: Side) -> Result<(), Panicked> {
    const RUN: usize = 32 << 10;
    let words = mine.len().min(RUN).div_ceil(8);
    let mut room = vec![0u64; 2 * words];
    let (left, right) = bytemuck::cast_slice_mut::<_, u8>(&mut room).split_at_mut(8 * words);
    for (mine, theirs) in mine.chunks_mut(RUN).zip(theirs.chunks(RUN)) {
        let (left, right) = (&mut left[..mine.len()], &mut right[..mine.len()]);
        let operands = if side == Side::Left { [theirs, mine] } else { [mine, theirs] };
        left.copy_from_slice(operands[0]);
        right.copy_from_slice(operands[1]);
        catch_unwind(AssertUnwindSafe(|| combine(left, right))).map_err(|_| Panicked)?;
        mine.copy_from_slice(left);
    }
    Ok(())
}
