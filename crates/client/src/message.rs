//! A message as the program receives it.

use bytes::Bytes;
use hub::limits::MAX_PAYLOAD;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// What one rank has sent another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// The sender's rank. A tool has a number of 2<sup>31</sup> or more, which a reply can be sent to.
    pub source: u32,
    /// Its tag.
    pub tag: u32,
    /// Its bytes.
    pub data: Bytes,
}

impl Message {
    /// The value that [`Job::send_value`](crate::Job::send_value) sent.
    pub fn value<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        rmp_serde::from_slice(&self.data).map_err(|why| {
            let (source, wanted) = (self.source, std::any::type_name::<T>());
            Error::Invalid(format!("the message from rank {source} does not hold a {wanted}: {why}"))
        })
    }
}

/// Returns `length`, if a message or a value may have so many bytes.
pub(crate) fn check_length(length: usize) -> Result<usize> {
    let limit = MAX_PAYLOAD >> 20;
    let why = || {
        Error::Invalid(format!(
            "{length} bytes are over the limit of {limit} MiB\n  help: cut them into pieces"
        ))
    };
    if length > MAX_PAYLOAD { Err(why()) } else { Ok(length) }
}
