//! What the elements of a buffer are, and what a collective takes them for.

use std::ffi::CStr;

use collective::DataType::{self, *};

/// The kind of a buffer's elements.
#[derive(Clone, Copy, Debug)]
pub enum Elements {
    Number(DataType),
    /// Bytes that are 0 or 1.
    Bool,
    /// Pairs of this type.
    Complex(DataType),
    /// Anything else, of this many bytes. It can be moved, but not combined.
    Opaque(usize),
}

impl Elements {
    /// By a format of the `struct` module. `None` for references to objects, which must not be overwritten.
    pub fn of_format(format: &CStr, size: usize) -> Option<Self> {
        let native = if cfg!(target_endian = "little") { b'<' } else { b'>' };
        let code = match format.to_bytes() {
            [order, code @ ..] if [b'@', b'=', native].contains(order) => code,
            code => code,
        };
        let sized = |types: [DataType; 4]| types.into_iter().find(|it| it.size() == size).map(Self::Number);
        let known = match code {
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => sized([I8, I16, I32, I64]),
            [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => sized([U8, U16, U32, U64]),
            b"e" => Some(Self::Number(F16)),
            b"f" => Some(Self::Number(F32)),
            b"d" => Some(Self::Number(F64)),
            b"?" => Some(Self::Bool),
            b"Zf" | b"F" => Some(Self::Complex(F32)),
            b"Zd" | b"D" => Some(Self::Complex(F64)),
            // The names of a record's fields stand between colons.
            _ if code.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O')) => {
                return None;
            }
            _ => None,
        };
        Some(known.unwrap_or(Self::Opaque(size)))
    }

    /// By a name of PyTorch's, such as `float32`.
    pub fn of_name(name: &str, size: usize) -> Self {
        match name {
            "bool" => Self::Bool,
            "complex32" => Self::Complex(F16),
            "complex64" => Self::Complex(F32),
            "complex128" => Self::Complex(F64),
            _ => name.parse().map_or(Self::Opaque(size), Self::Number),
        }
    }

    /// The type that stands in for them, and how many of it make one.
    #[inline]
    pub fn carrier(self) -> (DataType, usize) {
        match self {
            Self::Number(data_type) => (data_type, 1),
            Self::Bool => (U8, 1),
            Self::Complex(part) => (part, 2),
            Self::Opaque(size) => (U8, size),
        }
    }
}
