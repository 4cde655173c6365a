//! The requests on the wire: the protocol of PyTorch's `TCPStore`.
//!
//! A request is one byte of kind and then its fields. Numbers are in the host's byte order, as PyTorch has them, and
//! of 8 bytes. Keys and values follow their length, and lists their count.
//!
//! | Request | Fields | Reply |
//! |---|---|---|
//! | `Hello` | a magic number of 4 bytes | none |
//! | `Ping` | 4 bytes | the same |
//! | `Set`, `Append`, `Push` | key, value | none |
//! | `SetMany` | a list of keys, each with its value | none |
//! | `Swap` | key, the expected value, a new one | the value that it has now, or else the expected one |
//! | `Add` | key, number | the sum, which is kept in decimal |
//! | `Check` | a list of keys | [`PRESENT`], or [`MISSING`] |
//! | `Get`, `GetMany` | a key that is present, or a list of them | each value |
//! | `Wait` | a list of keys | [`PRESENT`], when all are |
//! | `Barrier` | key, number | [`PRESENT`], when so many have come |
//! | `Cancel` | | [`MISSING`], after the reply to `Wait` if that was on its way |
//! | `Delete`, `Length` | key | 1 or 0; the length of its queue |
//! | `Pop` | key | the length of its queue, and then its first value if it has one |
//! | `Count`, `List` | | the number of keys; the list of them |

/// PyTorch's own limits, which are above those of this crate's stores.
const MAX_KEY: usize = 8 << 10;
const MAX_VALUE: usize = 8 << 20;
const MAX_LIST: usize = 128 << 10;

pub(super) const PRESENT: u8 = 0;
pub(super) const MISSING: u8 = 1;

const MAGIC: u32 = 0x3C85_F7CE;

const HELLO: u8 = 0;
const SET: u8 = 1;
const SWAP: u8 = 2;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;
const WAIT: u8 = 6;
const COUNT: u8 = 7;
const DELETE: u8 = 8;
const APPEND: u8 = 9;
const GET_MANY: u8 = 10;
const SET_MANY: u8 = 11;
const CANCEL: u8 = 12;
const PING: u8 = 13;
const PUSH: u8 = 14;
const POP: u8 = 15;
const LENGTH: u8 = 16;
const LIST: u8 = 17;
const BARRIER: u8 = 18;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Request<'a> {
    Hello,
    Ping([u8; 4]),
    Set(&'a [u8], &'a [u8]),
    Check(Vec<&'a [u8]>),
    Get(&'a [u8]),
    Wait(Vec<&'a [u8]>),
    Cancel,
    /// What only PyTorch's clients send.
    Torch(TorchRequest<'a>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum TorchRequest<'a> {
    Swap { key: &'a [u8], expected: &'a [u8], value: &'a [u8] },
    Add(&'a [u8], i64),
    Append(&'a [u8], &'a [u8]),
    Delete(&'a [u8]),
    GetMany(Vec<&'a [u8]>),
    SetMany(Vec<(&'a [u8], &'a [u8])>),
    Barrier(&'a [u8], i64),
    Push(&'a [u8], &'a [u8]),
    Pop(&'a [u8]),
    Length(&'a [u8]),
    Count,
    List,
}

/// Why bytes are not a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ParseError {
    Incomplete,
    Malformed,
}

impl<'a> Request<'a> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Hello => out.extend([HELLO].into_iter().chain(MAGIC.to_ne_bytes())),
            Self::Ping(mark) => out.extend([PING].iter().chain(mark)),
            Self::Set(key, value) => {
                out.push(SET);
                put(out, key);
                put(out, value);
            }
            Self::Get(key) => {
                out.push(GET);
                put(out, key);
            }
            Self::Check(keys) | Self::Wait(keys) => {
                out.push(if matches!(self, Self::Check(_)) { CHECK } else { WAIT });
                put_number(out, keys.len());
                keys.iter().for_each(|key| put(out, key));
            }
            Self::Cancel => out.push(CANCEL),
            Self::Torch(_) => unreachable!("this crate's client sends none"),
        }
    }

    /// Takes a request from the front of `input`, which is left anywhere after a flaw.
    pub fn decode(input: &mut &'a [u8]) -> Result<Self, ParseError> {
        use TorchRequest::*;
        let number = |input: &mut &[u8]| array(input).map(i64::from_ne_bytes);
        Ok(Self::Torch(match array(input)? {
            [HELLO] if array(input)? == MAGIC.to_ne_bytes() => return Ok(Self::Hello),
            [PING] => return Ok(Self::Ping(array(input)?)),
            [SET] => return Ok(Self::Set(key(input)?, value(input)?)),
            [CHECK] => return Ok(Self::Check(list(input, key)?)),
            [GET] => return Ok(Self::Get(key(input)?)),
            [WAIT] => return Ok(Self::Wait(list(input, key)?)),
            [CANCEL] => return Ok(Self::Cancel),
            [SWAP] => Swap { key: key(input)?, expected: value(input)?, value: value(input)? },
            [ADD] => Add(key(input)?, number(input)?),
            [APPEND] => Append(key(input)?, value(input)?),
            [DELETE] => Delete(key(input)?),
            [GET_MANY] => GetMany(list(input, key)?),
            [SET_MANY] => SetMany(list(input, |input| Ok((key(input)?, value(input)?)))?),
            [BARRIER] => Barrier(key(input)?, number(input)?),
            [PUSH] => Push(key(input)?, value(input)?),
            [POP] => Pop(key(input)?),
            [LENGTH] => Length(key(input)?),
            [COUNT] => Count,
            [LIST] => List,
            _ => return Err(ParseError::Malformed),
        }))
    }
}

pub(super) fn put_number(out: &mut Vec<u8>, number: usize) {
    out.extend((number as u64).to_ne_bytes());
}

/// Appends `bytes` after their length.
pub(super) fn put(out: &mut Vec<u8>, bytes: &[u8]) {
    put_number(out, bytes.len());
    out.extend_from_slice(bytes);
}

fn array<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], ParseError> {
    let (first, rest) = input.split_first_chunk().ok_or(ParseError::Incomplete)?;
    *input = rest;
    Ok(*first)
}

fn count(input: &mut &[u8], limit: usize) -> Result<usize, ParseError> {
    let count = usize::try_from(u64::from_ne_bytes(array(input)?));
    count.ok().filter(|&count| count <= limit).ok_or(ParseError::Malformed)
}

fn take<'a>(input: &mut &'a [u8], limit: usize) -> Result<&'a [u8], ParseError> {
    let length = count(input, limit)?;
    input.split_off(..length).ok_or(ParseError::Incomplete)
}

fn key<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], ParseError> {
    take(input, MAX_KEY)
}

fn value<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], ParseError> {
    take(input, MAX_VALUE)
}

fn list<'a, T>(
    input: &mut &'a [u8],
    item: impl Fn(&mut &'a [u8]) -> Result<T, ParseError>,
) -> Result<Vec<T>, ParseError> {
    (0..count(input, MAX_LIST)?).map(|_| item(input)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_request_decodes_to_itself_and_its_beginnings_are_incomplete(key: Vec<u8>, value: Vec<u8>) {
            use Request::*;
            for request in [Hello, Ping(*b"ping"), Set(&key, &value), Check(vec![&key]), Get(&key), Wait(vec![&key, &value]), Cancel] {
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
