//! How a client and a server show each other that they have the user's secret, before any request.
//!
//! 1. The client sends PyTorch's `Hello` and a `Ping` of [`MARK`]. PyTorch's server echoes that, and asks no more.
//! 2. rankrun's server sends [`CHALLENGE`] and a nonce instead.
//! 3. The client sends a nonce and its proof.
//! 4. The server sends its own proof, or [`REFUSAL`].
//!
//! A proof is a keyed hash of its sender's role, both nonces and the server's port. With the port in it, another user
//! who is dialled at one port of a host cannot pass the exchange on to a store at another.

use blake3::Hash;

use crate::{Error, Secret};

pub(super) const MARK: [u8; 4] = *b"rank";
pub(super) const CHALLENGE: [u8; 4] = *b"who?";
pub(super) const REFUSAL: [u8; 32] = [0; 32];

pub(super) type Nonce = [u8; 32];

#[derive(Clone, Copy)]
pub(super) enum Role {
    Client = 0,
    Server = 1,
}

#[derive(Clone, Copy)]
pub(super) struct Key([u8; 32]);

impl Key {
    /// The key of the first secret that is found: one that the user names, the launcher's, or the one in the home directory.
    pub fn find() -> Result<Self, Error> {
        let text = match (Secret::named(None)?, std::env::var(Secret::STORE_KEY_VARIABLE)) {
            (Some(secret), _) => secret.store_key(),
            (None, Ok(given)) => given,
            (None, Err(_)) => Secret::find(None)?.store_key(),
        };
        Hash::from_hex(text).map(|key| Self(key.into())).map_err(|_| {
            Error::Invalid(format!(
                "{} is not as rankrun set it\n  help: unset it",
                Secret::STORE_KEY_VARIABLE
            ))
        })
    }

    /// Comparing the result takes constant time.
    pub fn proof(&self, role: Role, port: u16, servers: &Nonce, clients: &Nonce) -> Hash {
        blake3::keyed_hash(&self.0, &[&[role as u8][..], &port.to_le_bytes(), servers, clients].concat())
    }
}
