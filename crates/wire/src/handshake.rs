//! The handshake that opens a link, and leaves a [`Cipher`] at each end.
//!
//! It is Noise's `NNpsk0` with the job's key. A greeting can be replayed, so an answered link counts
//! only once the caller's first record opens, which takes the caller's ephemeral key.

use std::fmt;

use serde::{Deserialize, Serialize};
use snow::{Builder, HandshakeState};

use crate::cipher::{Cipher, KEY_BYTES, TAG_BYTES};
use crate::frame::VERSION;
use crate::{DaemonId, Epoch, Error};

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

/// The length of a caller's greeting: its ephemeral key, then both daemons' ids, sealed.
pub const GREETING_BYTES: usize = KEY_BYTES + 8 + TAG_BYTES;
/// The length of the answer to it.
pub const ANSWER_BYTES: usize = KEY_BYTES + TAG_BYTES;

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
        let (callers, ours) = state.dangerously_get_raw_split();
        Ok((DaemonId(ids as u32), answer, Cipher::new(&ours, &callers)))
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
        let (ours, callees) = self.0.dangerously_get_raw_split();
        Ok(Cipher::new(&ours, &callees))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_are_the_transport_messages_of_noise() {
        let identity = |id| Identity { daemon: DaemonId(id), epoch: Epoch(0), key: JobKey([7; KEY_BYTES]) };
        let (greeting, Caller(mut caller)) = identity(2).call(DaemonId(1)).unwrap();
        let (_, answer, mut cipher) = identity(1).answer(&greeting).unwrap();
        caller.read_message(&answer, &mut []).unwrap();
        let (mut noise, mut buffer) = (caller.into_transport_mode().unwrap(), [0; 64]);
        for plain in [&b"first"[..], b"second"] {
            let mut record = Vec::new();
            cipher.seal(plain, &mut record).unwrap();
            let length = noise.read_message(&record[2..], &mut buffer).unwrap();
            assert_eq!(&buffer[..length], plain);

            noise.write_message(plain, &mut record[2..]).unwrap();
            let opened = cipher.open(&mut record).unwrap();
            assert_eq!(&record[..opened.plain], plain);
        }
    }
}
