//! Reads PMIx's `v3` encoding in place.
//!
//! A message is a series of items, each a count followed by that many fields. Numbers are big-endian.
//! Types whose width depends on the platform, such as `size_t`, begin with the code of a fixed one.

use super::code::kind;
use crate::error::Refusal;
use crate::limits::{MAX_DIRECTIVES, MAX_KEY, MAX_NESTING};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    Malformed(&'static str),
    Refused(Refusal),
}

pub type Result<T> = std::result::Result<T, Error>;

/// A directive that came with a request.
pub struct Info<'a> {
    pub key: &'a [u8],
    /// Its type code and payload.
    pub value: &'a [u8],
}

impl<'a> Info<'a> {
    /// A flag with no value at all counts as set.
    pub fn is_set(&self) -> bool {
        let mut value = Unpacker(self.value);
        value.kind() == Ok(kind::UNDEFINED) || self.number().is_some_and(|number| number != 0)
    }

    pub fn is_flag(&self) -> bool {
        Unpacker(self.value).kind() == Ok(kind::BOOL)
    }

    pub fn number(&self) -> Option<u64> {
        let mut value = Unpacker(self.value);
        value.kind().and_then(|kind| value.number(kind)).ok()
    }

    pub fn text(&self) -> Option<&'a str> {
        let mut value = Unpacker(self.value);
        value.kind().ok().filter(|&kind| kind == kind::STRING)?;
        str::from_utf8(value.string().ok()?).ok()
    }
}

/// The bytes of a field of this type, if that is fixed.
fn width(kind: u16) -> Option<usize> {
    use kind::*;
    Some(match kind {
        BOOL | BYTE | INT8 | UINT8 | PERSISTENCE | POINTER | SCOPE | RANGE | COMMAND | PROC_STATE
        | ALLOCATION => 1,
        INT16 | UINT16 | TYPE | CHANNEL => 2,
        INT32 | UINT32 | STATUS | DIRECTIVES | RANK => 4,
        INT64 | UINT64 | TIME => 8,
        TIMEVAL => 16,
        _ => return None,
    })
}

/// What is left of a message.
pub struct Unpacker<'a>(pub &'a [u8]);

impl<'a> Unpacker<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or(Error::Malformed("a PMIx message ends too soon"))
    }

    fn unsigned(&mut self, width: usize) -> Result<u64> {
        Ok(self.take(width)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.unsigned(1)? as u8)
    }

    pub fn word(&mut self) -> Result<u32> {
        Ok(self.unsigned(4)? as u32)
    }

    fn kind(&mut self) -> Result<u16> {
        Ok(self.unsigned(2)? as u16)
    }

    /// Reads a type code where `kind` leaves the width open, and returns the width.
    fn integer_width(&mut self, kind: u16) -> Result<usize> {
        let is_open = matches!(kind, kind::SIZE | kind::PID | kind::INT | kind::UINT);
        let fixed = if is_open { self.kind()? } else { kind };
        width(fixed).filter(|&width| width <= 8).ok_or(Error::Malformed("a PMIx number has no numeric type"))
    }

    pub fn number(&mut self, kind: u16) -> Result<u64> {
        let width = self.integer_width(kind)?;
        self.unsigned(width)
    }

    /// A count of bytes or fields. Each takes at least a byte, so a greater one is a lie.
    pub fn size(&mut self) -> Result<usize> {
        let size = usize::try_from(self.number(kind::SIZE)?).ok().filter(|&size| size <= self.0.len());
        size.ok_or(Error::Malformed("a PMIx size is beyond the end of its message"))
    }

    /// Without its NUL. A null string reads as empty.
    pub fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.word()?;
        match self.take(length as usize)? {
            [text @ .., 0] | text @ [] => Ok(text),
            _ => Err(Error::Malformed("a PMIx string does not end in NUL")),
        }
    }

    pub fn key(&mut self) -> Result<&'a [u8]> {
        Some(self.string()?).filter(|key| key.len() <= MAX_KEY).ok_or(Error::Refused(Refusal::Invalid))
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.size()?;
        self.take(length)
    }

    /// Enters an item that has one field.
    pub fn item(&mut self) -> Result<&mut Self> {
        self.item_of(1)
    }

    fn item_of(&mut self, count: usize) -> Result<&mut Self> {
        if self.word()? as usize != count {
            return Err(Error::Malformed("a PMIx item has the wrong count"));
        }
        Ok(self)
    }

    /// An item with the length of a list, then one with its fields unless it is empty.
    pub fn list<T>(&mut self, limit: usize, field: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let count = self.item()?.size()?;
        if count > limit {
            return Err(Error::Refused(Refusal::Exhausted));
        }
        if count > 0 {
            self.item_of(count)?;
        }
        (0..count).map(|_| field(self)).collect()
    }

    pub fn infos(&mut self) -> Result<Vec<Info<'a>>> {
        self.list(MAX_DIRECTIVES, Self::info)
    }

    pub fn info(&mut self) -> Result<Info<'a>> {
        let key = self.key()?;
        let _flags = self.word()?;
        Ok(Info { key, value: self.value()? })
    }

    /// A value with its type code, checked for form but left packed.
    pub fn value(&mut self) -> Result<&'a [u8]> {
        let start = self.0;
        self.skip(kind::VALUE, 1, 0)?;
        Ok(&start[..start.len() - self.0.len()])
    }

    fn skip(&mut self, kind: u16, count: usize, depth: u32) -> Result<()> {
        use kind::*;
        if depth > MAX_NESTING {
            return Err(Error::Refused(Refusal::Exhausted));
        }
        let width = match kind {
            UNDEFINED => Some(0),
            _ if count == 0 => Some(0),
            // An array of these names its width once.
            SIZE | PID | INT | UINT => Some(self.integer_width(kind)?),
            _ => width(kind),
        };
        if let Some(width) = width {
            return self.take(count.saturating_mul(width)).map(drop);
        }
        for _ in 0..count {
            let parts: &[u16] = match kind {
                STRING | FLOAT | DOUBLE => self.string().map(|_| &[])?,
                BYTES | COMPRESSED_STRING => self.bytes().map(|_| &[])?,
                VALUE => &[self.kind()?],
                ARRAY => {
                    let (element, count) = (self.kind()?, self.size()?);
                    self.skip(element, count, depth + 1).map(|()| &[])?
                }
                PROC => &[STRING, RANK],
                INFO => &[STRING, DIRECTIVES, VALUE],
                PROC_INFO => &[PROC, STRING, STRING, PID, PROC_STATE],
                VARIABLE => &[STRING, STRING, BYTE],
                _ => return Err(Error::Refused(Refusal::Unsupported)),
            };
            parts.iter().try_for_each(|&part| self.skip(part, 1, depth + 1))?;
        }
        Ok(())
    }
}
