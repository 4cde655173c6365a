//! The handshake that opens a link, and the cipher that it leaves behind.
//!
//! It is Noise's `NNpsk0` with the job's key. A greeting can be replayed, so an answered link counts
//! only once the caller's first record opens, which takes the caller's ephemeral key.

use std::fmt;

use bytes::BytesMut;
use serde::{Deserialize, Serialize};
use snow::{Builder, HandshakeState, StatelessTransportState};

use crate::frame::VERSION;
use crate::{DaemonId, Epoch, Error};

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const KEY_BYTES: usize = 32;
const TAG_BYTES: usize = 16;

/// The length of a caller's greeting: its ephemeral key, then both daemons' ids, sealed.
pub const GREETING_BYTES: usize = KEY_BYTES + 8 + TAG_BYTES;
/// The length of the answer to it.
pub const ANSWER_BYTES: usize = KEY_BYTES + TAG_BYTES;
/// What sealing adds to a record: its length and its tag.
pub const SEAL_BYTES: usize = 2 + TAG_BYTES;
/// The most plain bytes in one record.
pub const MAX_RECORD: usize = u16::MAX as usize - TAG_BYTES;

/// The secret that a job's daemons share.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobKey(pub [u8; KEY_BYTES]);

impl fmt::Debug for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JobKey(..)")
    }
}

/// What a daemon proves of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// Which daemon it is.
    pub daemon: DaemonId,
    /// Of which attempt.
    pub epoch: Epoch,
    /// At which job.
    pub key: JobKey,
}

impl From<snow::Error> for Error {
    fn from(_: snow::Error) -> Self {
        Self::Stranger
    }
}

impl Identity {
    /// Starts a call to `callee`. Returns the greeting to send, and what waits for the answer.
    pub fn call(&self, callee: DaemonId) -> Result<([u8; GREETING_BYTES], Caller), Error> {
        let mut state = self.start(|builder| builder.build_initiator())?;
        let mut greeting = [0; GREETING_BYTES];
        state
            .write_message(&[self.daemon.0.to_le_bytes(), callee.0.to_le_bytes()].concat(), &mut greeting)?;
        Ok((greeting, Caller(state)))
    }

    /// Answers a greeting that was made with this job's key and meant for this daemon. Returns who calls,
    /// the answer to send, and the link's cipher.
    pub fn answer(
        &self,
        greeting: &[u8; GREETING_BYTES],
    ) -> Result<(DaemonId, [u8; ANSWER_BYTES], Cipher), Error> {
        let mut state = self.start(|builder| builder.build_responder())?;
        let mut ids = [0; 8];
        state.read_message(greeting, &mut ids)?;
        let ids = u64::from_le_bytes(ids);
        if DaemonId((ids >> 32) as u32) != self.daemon {
            return Err(Error::Stranger);
        }
        let mut answer = [0; ANSWER_BYTES];
        state.write_message(&[], &mut answer)?;
        Ok((DaemonId(ids as u32), answer, Cipher::new(state)?))
    }

    fn start(
        &self,
        build: fn(Builder<'_>) -> Result<HandshakeState, snow::Error>,
    ) -> Result<HandshakeState, Error> {
        let prologue = [&b"rankrun"[..], &VERSION.to_le_bytes(), &self.epoch.0.to_le_bytes()].concat();
        Ok(build(Builder::new(PATTERN.parse()?).prologue(&prologue)?.psk(0, &self.key.0)?)?)
    }
}

/// A call that waits for its answer.
pub struct Caller(HandshakeState);

impl Caller {
    /// Checks that the daemon that was called made `answer`.
    pub fn finish(mut self, answer: &[u8; ANSWER_BYTES]) -> Result<Cipher, Error> {
        self.0.read_message(answer, &mut [])?;
        Cipher::new(self.0)
    }
}

/// Seals one link's outgoing records and opens its incoming ones. A record that was changed, dropped,
/// repeated or moved does not open.
pub struct Cipher {
    keys: StatelessTransportState,
    sealed: u64,
    opened: u64,
}

impl Cipher {
    fn new(state: HandshakeState) -> Result<Self, Error> {
        Ok(Self { keys: state.into_stateless_transport_mode()?, sealed: 0, opened: 0 })
    }

    /// Appends one record that holds `plain`, which is at most [`MAX_RECORD`] bytes.
    pub fn seal(&mut self, plain: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
        let length =
            u16::try_from(plain.len() + TAG_BYTES).map_err(|_| Error::Oversized(plain.len() as u64))?;
        out.extend(length.to_le_bytes());
        let start = out.len();
        out.resize(start + usize::from(length), 0);
        self.keys.write_message(self.sealed, plain, &mut out[start..])?;
        self.sealed += 1;
        Ok(())
    }

    /// Opens the whole records at the start of `received` onto `plain`. Returns the bytes that they took.
    pub fn open(&mut self, received: &[u8], plain: &mut BytesMut) -> Result<usize, Error> {
        let mut rest = received;
        while let Some((length, after)) = rest.split_first_chunk()
            && let Some((record, after)) = after.split_at_checked(u16::from_le_bytes(*length).into())
        {
            // With room for the tag too, the cipher works in place instead of in a copy.
            let start = plain.len();
            plain.resize(start + record.len(), 0);
            let opened = self.keys.read_message(self.opened, record, &mut plain[start..]);
            plain.truncate(start + opened.as_ref().map_or(0, |length| *length));
            opened?;
            self.opened += 1;
            rest = after;
        }
        Ok(received.len() - rest.len())
    }
}
