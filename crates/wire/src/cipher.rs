//! The records of a link: Noise's transport messages, each after its length.
//!
//! snow would open them only into a second buffer. So they go through ring, in place, with the keys that snow has made.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

use crate::Error;

pub(crate) const KEY_BYTES: usize = 32;
pub(crate) const TAG_BYTES: usize = 16;
const LENGTH_BYTES: usize = 2;

/// What sealing adds to a record: its length and its tag.
pub const SEAL_BYTES: usize = LENGTH_BYTES + TAG_BYTES;
/// The most plain bytes in one record.
pub const MAX_RECORD: usize = u16::MAX as usize - TAG_BYTES;

/// Seals one link's outgoing records and opens its incoming ones. A record that was changed, dropped,
/// repeated or moved does not open.
pub struct Cipher {
    outgoing: Direction,
    incoming: Direction,
}

/// What [`Cipher::open`] has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Opened {
    /// How many bytes the records took.
    pub sealed: usize,
    /// How many they held.
    pub plain: usize,
}

struct Direction {
    key: Box<LessSafeKey>,
    records: u64,
}

impl Direction {
    fn new(key: &[u8; KEY_BYTES]) -> Self {
        let key = UnboundKey::new(&AES_256_GCM, key).expect("AES-256 takes a key of 32 bytes");
        Self { key: Box::new(LessSafeKey::new(key)), records: 0 }
    }

    /// The number of the next record, which is given out once.
    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = [0; 12];
        nonce[4..].copy_from_slice(&self.records.to_be_bytes());
        self.records += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

impl Cipher {
    pub(crate) fn new(outgoing: &[u8; KEY_BYTES], incoming: &[u8; KEY_BYTES]) -> Self {
        Self { outgoing: Direction::new(outgoing), incoming: Direction::new(incoming) }
    }

    /// Appends one record that holds `plain`, which is at most [`MAX_RECORD`] bytes.
    pub fn seal(&mut self, plain: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
        let oversized = || Error::Oversized(plain.len() as u64);
        out.extend(u16::try_from(plain.len() + TAG_BYTES).map_err(|_| oversized())?.to_le_bytes());
        let (start, nonce) = (out.len(), self.outgoing.next_nonce());
        out.extend_from_slice(plain);
        let tag = self.outgoing.key.seal_in_place_separate_tag(nonce, Aad::empty(), &mut out[start..]);
        out.extend_from_slice(tag.map_err(|_| oversized())?.as_ref());
        Ok(())
    }

    /// Opens the whole records at the start of `bytes`, and leaves what they held there, joined. What follows the
    /// records stays where it is.
    pub fn open(&mut self, bytes: &mut [u8]) -> Result<Opened, Error> {
        let Opened { mut sealed, mut plain } = Opened::default();
        while let Some(length) = bytes[sealed..].first_chunk()
            && let (start, length) = (sealed + LENGTH_BYTES, usize::from(u16::from_le_bytes(*length)))
            && let Some(room) = bytes.get_mut(plain..start + length)
        {
            let nonce = self.incoming.next_nonce();
            let opened = self.incoming.key.open_within(nonce, Aad::empty(), room, start - plain..);
            (sealed, plain) = (start + length, plain + opened.map_err(|_| Error::Stranger)?.len());
        }
        Ok(Opened { sealed, plain })
    }
}
