//! Reads an object by ranges.

use std::sync::Arc;

use snapshot::Error;
use snapshot::storage::Object;

use crate::client::{Client, MAX_ANSWER};
use crate::failure::Failure;

/// So much of its end comes with the first request. That is all of a small object, and the index of most parts.
const TAIL: usize = 256 << 10;

pub(crate) struct Remote {
    client: Arc<Client>,
    key: String,
    length: u64,
    tail: Vec<u8>,
}

impl Remote {
    pub fn open(client: &Arc<Client>, key: &str) -> Result<Option<Self>, Failure> {
        let (length, tail) = match client.get(key, &[("range", &format!("bytes=-{TAIL}"))]) {
            Ok(None) => return Ok(None),
            Ok(Some(answer)) => {
                let length =
                    answer.header("content-range").and_then(|it| it.rsplit_once('/')?.1.parse().ok());
                (length.unwrap_or(answer.body.len() as u64), answer.body)
            }
            // An empty object has no range.
            Err(failure) if failure.has_status(416) => Default::default(),
            Err(failure) => return Err(failure),
        };
        if tail.len() as u64 != length.min(TAIL as u64) {
            return Err(Failure::Unexpected("does not send the range that it is asked for"));
        }
        Ok(Some(Self { client: client.clone(), key: key.into(), length, tail }))
    }

    pub fn ends_with(&self, bytes: &[u8]) -> bool {
        self.tail.ends_with(bytes)
    }

    fn fetch(&self, offset: u64, into: &mut [u8]) -> Result<(), Error> {
        let range = format!("bytes={offset}-{}", offset + into.len() as u64 - 1);
        match self
            .client
            .get(&self.key, &[("range", &range)])
            .map_err(self.client.failed("read", &self.key))?
        {
            Some(answer) if answer.body.len() == into.len() => {
                into.copy_from_slice(&answer.body);
                Ok(())
            }
            _ => Err(self.damaged("it was removed or replaced while it was read")),
        }
    }

    fn damaged(&self, why: &str) -> Error {
        Error::Damaged { path: self.client.name(&self.key), why: why.into() }
    }
}

impl Object for Remote {
    fn length(&self) -> u64 {
        self.length
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<(), Error> {
        if offset.saturating_add(into.len() as u64) > self.length {
            return Err(self.damaged("it is cut short"));
        } else if let Some(start) = offset.checked_sub(self.length - self.tail.len() as u64) {
            into.copy_from_slice(&self.tail[start as usize..][..into.len()]);
            return Ok(());
        }
        (offset..)
            .step_by(MAX_ANSWER)
            .zip(into.chunks_mut(MAX_ANSWER))
            .try_for_each(|(at, it)| self.fetch(at, it))
    }
}

impl std::fmt::Debug for Remote {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.client.name(&self.key).fmt(out)
    }
}
