//! Recognises a stdin that is the same pipeline again, and skips what the job has had of it.

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

/// How many of its first bytes a pipeline is recognised by.
pub(super) const HEAD_BYTES: usize = 4096;

/// What the job has had of one stdin. Part of the snapshot format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    /// The first [`HEAD_BYTES`].
    head: Bytes,
    pub length: u64,
    /// BLAKE3 of all of it.
    hash: Bytes,
}

/// A [`Fingerprint`] in the making.
#[derive(Clone, Default)]
pub(super) struct Digest {
    head: Vec<u8>,
    hasher: blake3::Hasher,
}

/// Takes a new stdin for as long as it may be the one of a fingerprint.
pub(super) struct Skip {
    wanted: Fingerprint,
    seen: Digest,
}

pub(super) enum Finding {
    /// It is the same so far.
    Undecided(Box<Skip>),
    /// It began with all that the job has had, of which this is the digest. These bytes came after that.
    Same(Box<Digest>, Bytes),
    /// It began otherwise, with these bytes.
    Other(Bytes),
    /// It began the same, but then differed or ended. What was skipped is gone.
    Changed,
}

impl Digest {
    pub fn add(&mut self, bytes: &[u8]) {
        self.head.extend_from_slice(&bytes[..bytes.len().min(HEAD_BYTES - self.head.len())]);
        self.hasher.update(bytes);
    }

    pub fn fingerprint(&self) -> Option<Fingerprint> {
        let (length, hash) = (self.hasher.count(), self.hasher.finalize().as_bytes().to_vec().into());
        (length > 0).then(|| Fingerprint { head: self.head.clone().into(), length, hash })
    }
}

impl Skip {
    pub fn new(wanted: Fingerprint) -> Box<Self> {
        Box::new(Self { wanted, seen: Digest::default() })
    }

    /// Takes the next piece. An empty one is the last.
    pub fn take(mut self: Box<Self>, mut piece: Bytes) -> Finding {
        let due = self.wanted.head.get(self.seen.head.len()..).unwrap_or_default();
        let differs = piece.is_empty() || due.iter().zip(&piece).any(|(a, b)| a != b);
        if differs && !due.is_empty() {
            return Finding::Other([&self.seen.head[..], &piece].concat().into());
        } else if differs {
            return Finding::Changed;
        }
        let skipped = (self.wanted.length - self.seen.hasher.count()).min(piece.len() as u64) as usize;
        self.seen.add(&piece[..skipped]);
        piece.advance(skipped);
        if self.seen.hasher.count() < self.wanted.length {
            Finding::Undecided(self)
        } else if self.seen.hasher.finalize() == self.wanted.hash[..] {
            Finding::Same(self.seen.into(), piece)
        } else {
            Finding::Changed
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is passed on of `pieces` after a job has `had` some bytes, or `None` if they are refused.
    fn passed_on<'a>(had: &[u8], pieces: impl IntoIterator<Item = &'a [u8]>) -> Option<Vec<u8>> {
        let mut digest = Digest::default();
        digest.add(had);
        let (mut skip, mut pieces) = (Skip::new(digest.fingerprint().unwrap()), pieces.into_iter());
        loop {
            match skip.take(Bytes::copy_from_slice(pieces.next().unwrap_or_default())) {
                Finding::Undecided(next) => skip = next,
                Finding::Same(_, rest) | Finding::Other(rest) => {
                    return Some(rest.into_iter().chain(pieces.flatten().copied()).collect());
                }
                Finding::Changed => return None,
            }
        }
    }

    #[test]
    fn the_same_bytes_are_skipped_however_they_are_cut() {
        let whole = Vec::from_iter((0..20_000u32).map(|number| (number % 251) as u8));
        for had in [1, HEAD_BYTES - 1, HEAD_BYTES, HEAD_BYTES + 1, whole.len()] {
            for size in [1, 1000, HEAD_BYTES, whole.len()] {
                assert_eq!(passed_on(&whole[..had], whole.chunks(size)).unwrap(), whole[had..]);
            }
        }
    }

    #[test]
    fn a_stdin_that_begins_otherwise_loses_nothing() {
        assert_eq!(passed_on(b"one\ntwo\n", b"one\nten\n".chunks(1)).unwrap(), b"one\nten\n");
        assert_eq!(passed_on(b"one\ntwo\n", b"one\n".chunks(3)).unwrap(), b"one\n");
        assert_eq!(passed_on(b"one\n", []).unwrap(), b"");
    }

    #[test]
    fn a_stdin_that_differs_or_ends_behind_its_head_is_refused() {
        let had = vec![b'a'; 3 * HEAD_BYTES];
        assert_eq!(passed_on(&had, [&had[1..], b"b"]), None);
        assert_eq!(passed_on(&had, [&had[1..]]), None);
    }
}
