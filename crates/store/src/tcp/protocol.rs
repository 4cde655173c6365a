//! The requests on the wire: the part of the protocol of PyTorch's `TCPStore` that a store needs.
//!
//! A request is one byte of kind and then its fields. Numbers are in the host's byte order, as PyTorch has them.
//! Keys and values follow their length, of 8 bytes.
//!
//! | Request | Fields | Reply |
//! |---|---|---|
//! | `Hello` | a magic number of 4 bytes | none |
//! | `Ping` | 4 bytes | the same |
//! | `Set` | key, value | none |
//! | `Check` | 1 in 8 bytes, key | [`PRESENT`], or [`MISSING`] |
//! | `Get` | a key that is present | value |
//! | `Wait` | 1 in 8 bytes, key | [`PRESENT`], when it is |
//! | `Cancel` | | [`MISSING`], after the reply to `Wait` if that was on its way |

use crate::{MAX_KEY, MAX_VALUE};

pub(super) const PRESENT: u8 = 0;
pub(super) const MISSING: u8 = 1;

const MAGIC: u32 = 0x3C85_F7CE;

const HELLO: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const WAIT: u8 = 6;
const CANCEL: u8 = 12;
const PING: u8 = 13;

/// PyTorch puts this before every key.
const ROOT: &[u8] = b"/";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Request<'a> {
    Hello,
    Ping([u8; 4]),
    Set(&'a [u8], &'a [u8]),
    Check(&'a [u8]),
    Get(&'a [u8]),
    Wait(&'a [u8]),
    Cancel,
}

/// Why bytes are not a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ParseError {
    Incomplete,
    Malformed,
}

impl<'a> Request<'a> {
    pub fn encode(self, out: &mut Vec<u8>) {
        let mut keyed = |kind, count: &[u8], key| {
            out.push(kind);
            out.extend(count);
            put(out, &[ROOT, key].concat());
        };
        match self {
            Self::Hello => out.extend([HELLO].into_iter().chain(MAGIC.to_ne_bytes())),
            Self::Ping(mark) => out.extend([PING].into_iter().chain(mark)),
            Self::Set(key, value) => {
                keyed(SET, &[], key);
                put(out, value);
            }
            Self::Check(key) => keyed(CHECK, &1u64.to_ne_bytes(), key),
            Self::Get(key) => keyed(GET, &[], key),
            Self::Wait(key) => keyed(WAIT, &1u64.to_ne_bytes(), key),
            Self::Cancel => out.push(CANCEL),
        }
    }

    /// Takes a request from the front of `input`, which is left anywhere after a flaw.
    pub fn decode(input: &mut &'a [u8]) -> Result<Self, ParseError> {
        let key = |input: &mut &'a [u8]| {
            take(input, ROOT.len() + MAX_KEY)?.strip_prefix(ROOT).ok_or(ParseError::Malformed)
        };
        Ok(match array(input)? {
            [HELLO] if array(input)? == MAGIC.to_ne_bytes() => Self::Hello,
            [PING] => Self::Ping(array(input)?),
            [SET] => Self::Set(key(input)?, take(input, MAX_VALUE)?),
            [CHECK] if array(input)? == 1u64.to_ne_bytes() => Self::Check(key(input)?),
            [GET] => Self::Get(key(input)?),
            [WAIT] if array(input)? == 1u64.to_ne_bytes() => Self::Wait(key(input)?),
            [CANCEL] => Self::Cancel,
            _ => return Err(ParseError::Malformed),
        })
    }
}

/// Appends `bytes` after their length.
pub(super) fn put(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend((bytes.len() as u64).to_ne_bytes());
    out.extend_from_slice(bytes);
}

fn array<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], ParseError> {
    let (first, rest) = input.split_first_chunk().ok_or(ParseError::Incomplete)?;
    *input = rest;
    Ok(*first)
}

fn take<'a>(input: &mut &'a [u8], limit: usize) -> Result<&'a [u8], ParseError> {
    match u64::from_ne_bytes(array(input)?) {
        length if length > limit as u64 => Err(ParseError::Malformed),
        length => input.split_off(..length as usize).ok_or(ParseError::Incomplete),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_request_decodes_to_itself_and_its_beginnings_are_incomplete(key: Vec<u8>, value: Vec<u8>) {
            use Request::*;
            for request in [Hello, Ping(*b"ping"), Set(&key, &value), Check(&key), Get(&key), Wait(&key), Cancel] {
                let mut bytes = Vec::new();
                request.encode(&mut bytes);
                let mut rest = &bytes[..];
                prop_assert_eq!((Request::decode(&mut rest), rest), (Ok(request), &[][..]));
                for length in 0..bytes.len() {
                    prop_assert_eq!(Request::decode(&mut &bytes[..length]), Err(ParseError::Incomplete));
                }
            }
        }
    }

    #[test]
    fn a_length_over_the_limit_is_refused_before_its_bytes_come() {
        let bytes = [&[GET][..], &u64::MAX.to_ne_bytes()].concat();
        assert_eq!(Request::decode(&mut &bytes[..]), Err(ParseError::Malformed));
    }
}
