//! Splits bytes into tokens.

use rmp::Marker;
use serde::de::{Error as _, Expected, Unexpected};

use crate::Error;

/// Arrays and maps that may lie one inside the other. Each takes stack.
const MAX_DEPTH: usize = 128;

/// A whole value, or the start of an array or a map with its length.
#[derive(Clone, Copy)]
pub enum Token<'a> {
    Nil,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    Float(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    Array(usize),
    Map(usize),
}

impl Token<'_> {
    #[cold]
    pub fn is_not(self, expected: &dyn Expected) -> Error {
        let found = match self {
            Self::Nil => Unexpected::Unit,
            Self::Bool(value) => Unexpected::Bool(value),
            Self::Unsigned(value) => Unexpected::Unsigned(value),
            Self::Signed(value) => Unexpected::Signed(value),
            Self::Float(value) => Unexpected::Float(value),
            Self::Text(value) => Unexpected::Str(value),
            Self::Bytes(value) => Unexpected::Bytes(value),
            Self::Array(_) => Unexpected::Seq,
            Self::Map(_) => Unexpected::Map,
        };
        Error::invalid_type(found, expected)
    }
}

pub struct Reader<'a> {
    rest: &'a [u8],
    /// What is left of a string of bytes that is being read as an array of numbers.
    spelled: &'a [u8],
    depth: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, spelled: &[], depth: 0 }
    }

    #[inline(never)]
    pub fn next(&mut self) -> Result<Token<'a>, Error> {
        if let Some(&byte) = self.spelled.split_off_first() {
            return Ok(Token::Unsigned(byte.into()));
        }
        Ok(match Marker::from_u8(self.take(1)?[0]) {
            Marker::Null => Token::Nil,
            Marker::False => Token::Bool(false),
            Marker::True => Token::Bool(true),
            Marker::FixPos(value) => Token::Unsigned(value.into()),
            Marker::U8 => Token::Unsigned(self.number(1)?),
            Marker::U16 => Token::Unsigned(self.number(2)?),
            Marker::U32 => Token::Unsigned(self.number(4)?),
            Marker::U64 => Token::Unsigned(self.number(8)?),
            Marker::FixNeg(value) => Token::Signed(value.into()),
            Marker::I8 => Token::Signed((self.number(1)? as i8).into()),
            Marker::I16 => Token::Signed((self.number(2)? as i16).into()),
            Marker::I32 => Token::Signed((self.number(4)? as i32).into()),
            Marker::I64 => Token::Signed(self.number(8)? as i64),
            Marker::F32 => Token::Float(f32::from_bits(self.number(4)? as u32).into()),
            Marker::F64 => Token::Float(f64::from_bits(self.number(8)?)),
            Marker::FixStr(length) => text(self.take(length.into())?),
            Marker::Str8 => text(self.counted(1)?),
            Marker::Str16 => text(self.counted(2)?),
            Marker::Str32 => text(self.counted(4)?),
            Marker::Bin8 => Token::Bytes(self.counted(1)?),
            Marker::Bin16 => Token::Bytes(self.counted(2)?),
            Marker::Bin32 => Token::Bytes(self.counted(4)?),
            Marker::FixArray(length) => Token::Array(length.into()),
            Marker::Array16 => Token::Array(self.length(2)?),
            Marker::Array32 => Token::Array(self.length(4)?),
            Marker::FixMap(length) => Token::Map(length.into()),
            Marker::Map16 => Token::Map(self.length(2)?),
            Marker::Map32 => Token::Map(self.length(4)?),
            other => return Err(Error::custom(format_args!("unknown marker {:#x}", other.to_u8()))),
        })
    }

    /// Takes the next token if it is `marker` alone.
    pub fn skip(&mut self, marker: Marker) -> bool {
        let is_next = self.spelled.is_empty() && self.rest.first() == Some(&marker.to_u8());
        self.rest = &self.rest[usize::from(is_next)..];
        is_next
    }

    pub fn name(&mut self) -> Result<&'a str, Error> {
        match self.next()? {
            Token::Text(name) => Ok(name),
            other => Err(other.is_not(&"a name")),
        }
    }

    /// Goes into the array that `token` starts, and returns its length.
    pub fn enter_array(&mut self, token: Token<'a>, expected: &dyn Expected) -> Result<usize, Error> {
        match token {
            Token::Array(length) => self.enter(length),
            Token::Bytes(bytes) => {
                self.spelled = bytes;
                self.enter(bytes.len())
            }
            other => Err(other.is_not(expected)),
        }
    }

    pub fn enter(&mut self, length: usize) -> Result<usize, Error> {
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(Error::custom("it is nested too deeply")) } else { Ok(length) }
    }

    pub fn leave(&mut self, unread: usize) -> Result<(), Error> {
        self.depth -= 1;
        if unread > 0 {
            Err(Error::custom(format_args!("it has {unread} more than expected")))
        } else {
            Ok(())
        }
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Error> {
        self.rest.split_off(..length).ok_or_else(ends_early)
    }

    fn number(&mut self, width: usize) -> Result<u64, Error> {
        Ok(self.take(width)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Each element takes a byte at least, so a length cannot ask for more memory than the input justifies.
    fn length(&mut self, width: usize) -> Result<usize, Error> {
        let length = self.number(width)? as usize;
        if length > self.rest.len() { Err(ends_early()) } else { Ok(length) }
    }

    fn counted(&mut self, width: usize) -> Result<&'a [u8], Error> {
        let length = self.length(width)?;
        self.take(length)
    }
}

fn text(bytes: &[u8]) -> Token<'_> {
    str::from_utf8(bytes).map_or(Token::Bytes(bytes), Token::Text)
}

fn ends_early() -> Error {
    Error::custom("it ends early")
}
