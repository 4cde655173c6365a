//! The types of elements, and slices that know theirs at run time.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::error::{Error, Result, require};

/// A number that collectives can carry.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// Its name at run time.
    const DATA_TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! data_types {
    ($($variant:ident $element:ident $name:literal,)+) => {
        /// The type of an array's elements. It prints and parses as in NumPy: `float32`, `uint8`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($element), "`")] $variant,)+
        }

        impl DataType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            /// The bytes of one element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$element>(),)+
                }
            }

            const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }

        $(
            impl sealed::Sealed for $element {}
            impl Element for $element {
                const DATA_TYPE: DataType = DataType::$variant;
            }
        )+
    };
}

data_types! {
    I8 i8 "int8",
    I16 i16 "int16",
    I32 i32 "int32",
    I64 i64 "int64",
    U8 u8 "uint8",
    U16 u16 "uint16",
    U32 u32 "uint32",
    U64 u64 "uint64",
    F16 f16 "float16",
    Bf16 bf16 "bfloat16",
    F32 f32 "float32",
    F64 f64 "float64",
}

impl DataType {
    fn check(self, bytes: usize) -> Result<()> {
        require!(
            bytes.is_multiple_of(self.size()),
            "{bytes} bytes are not a whole number of {self} elements"
        );
        Ok(())
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromStr for DataType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|data_type| data_type.name() == name).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|data_type| data_type.name()).collect();
            Error::Invalid(format!("no type is called {name:.40}; there are {}", known.join(", ")))
        })
    }
}

/// What a collective reads. Slices, arrays and vectors of an [`Element`] convert to it.
#[derive(Clone, Copy, Debug)]
pub struct Array<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) data_type: DataType,
}

/// What a collective writes. Mutable slices, arrays and vectors of an [`Element`] convert to it.
///
/// ```
/// use rankrun_collective::{ArrayMut, Context, DataType, Op};
///
/// # let context = Context::alone()?;
/// let mut bytes = 1.5f32.to_ne_bytes();
/// context.allreduce(ArrayMut::from_bytes(&mut bytes, DataType::F32)?, Op::Max)?;
/// assert!(ArrayMut::from_bytes(&mut bytes, DataType::F64).is_err());
/// # Ok::<(), rankrun_collective::Error>(())
/// ```
#[derive(Debug)]
pub struct ArrayMut<'a> {
    pub(crate) bytes: &'a mut [u8],
    pub(crate) data_type: DataType,
}

impl<'a> Array<'a> {
    /// For a type that is known only at run time. The bytes need no alignment, but must be whole elements.
    pub fn from_bytes(bytes: &'a [u8], data_type: DataType) -> Result<Self> {
        data_type.check(bytes.len()).map(|()| Self { bytes, data_type })
    }

    pub(crate) fn count(&self) -> usize {
        self.bytes.len() / self.data_type.size()
    }
}

impl<'a> ArrayMut<'a> {
    /// For a type that is known only at run time. The bytes need no alignment, but must be whole elements.
    pub fn from_bytes(bytes: &'a mut [u8], data_type: DataType) -> Result<Self> {
        data_type.check(bytes.len()).map(|()| Self { bytes, data_type })
    }

    pub(crate) fn count(&self) -> usize {
        self.bytes.len() / self.data_type.size()
    }
}

macro_rules! conversions {
    ($([$($generics:tt)*] $container:ty,)+) => {$(
        impl<'a, T: Element, $($generics)*> From<&'a $container> for Array<'a> {
            fn from(elements: &'a $container) -> Self {
                Self { bytes: bytemuck::cast_slice(&elements[..]), data_type: T::DATA_TYPE }
            }
        }

        impl<'a, T: Element, $($generics)*> From<&'a mut $container> for ArrayMut<'a> {
            fn from(elements: &'a mut $container) -> Self {
                Self { bytes: bytemuck::cast_slice_mut(&mut elements[..]), data_type: T::DATA_TYPE }
            }
        }
    )+};
}

conversions! {
    [] [T],
    [] Vec<T>,
    [const N: usize] [T; N],
}
