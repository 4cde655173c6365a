//! Reads the MessagePack that `rmp-serde` writes, with little code for each type.
//!
//! That crate's reader is compiled whole for each type, and for each struct's names of fields. For rankrun's messages
//! and records, that would be a quarter of all the code that is generated. Here the bytes become tokens in code that
//! exists once, and each type gets code only for the tokens that it can be made of.

mod deserializer;
mod token;

use std::fmt::Display;

use serde::Deserialize;

/// Why bytes do not hold a value of the type that was asked for.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(Box<str>);

impl serde::de::Error for Error {
    #[cold]
    #[inline(never)]
    fn custom<T: Display>(why: T) -> Self {
        Self(why.to_string().into())
    }
}

/// Reads the value at the start of `bytes`. Its structs may be written with the names of their fields, or without.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Error> {
    T::deserialize(&mut token::Reader::new(bytes))
}
