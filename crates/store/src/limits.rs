//! The sizes that every store takes, so that a program that works with one works with all.

use crate::Error;

/// The most bytes in a key, with its prefixes.
pub const MAX_KEY: usize = 1 << 10;
/// The most bytes in a value.
pub const MAX_VALUE: usize = 4 << 20;

pub(crate) fn check(key: &str, value: &[u8]) -> Result<(), Error> {
    let problem = if key.len() > MAX_KEY {
        format!("a key of {} bytes is over the limit of {MAX_KEY}\n  help: use a shorter one", key.len())
    } else if value.len() > MAX_VALUE {
        format!(
            "the value for {key:?} has {} bytes, over the limit of {MAX_VALUE}\n  \
             help: a store is for meeting; send data through a context",
            value.len()
        )
    } else {
        return Ok(());
    };
    Err(Error::Invalid(problem))
}
