//! Requests to a resolver and their replies. Each has a fixed length, and proves that its sender has the job's secret.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const BODY: usize = 224;
const LENGTH: usize = BODY + blake3::OUT_LEN;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ResolverRequest {
    /// This connection takes the place of the saved one with this number.
    Reconnect(usize),
    /// Answered with the listener's real port, if there is such a listener.
    FindListener(ListenerQuery),
}

/// Asks for a listener, and announces a connection to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListenerQuery {
    /// The virtual addresses of the two ends.
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// The port that the connection will really come from.
    pub real_port: u16,
}

/// A padded MessagePack body, then a keyed BLAKE3 hash of it and of a context that is not sent.
pub type Sealed = [u8; LENGTH];

#[derive(Clone, Copy)]
pub struct Key([u8; blake3::KEY_LEN]);

impl Key {
    pub fn new(secret: &[u8]) -> Self {
        Self(blake3::derive_key("rankrun resolvers, version 1", secret))
    }

    /// A request is valid at one host's resolver only.
    pub fn seal_request(self, host: u32, request: &ResolverRequest) -> io::Result<Sealed> {
        self.seal(&host.to_le_bytes(), request)
    }

    /// The context of a reply is the request that it answers.
    pub fn seal(self, context: &[u8], message: &impl Serialize) -> io::Result<Sealed> {
        let mut sealed = [0; LENGTH];
        let (body, tag) = sealed.split_at_mut(BODY);
        rmp_serde::encode::write(&mut &mut *body, message).map_err(io::Error::other)?;
        tag.copy_from_slice(self.tag(context, body).as_bytes());
        Ok(sealed)
    }

    pub fn open<T: DeserializeOwned>(self, context: &[u8], sealed: &Sealed) -> Option<T> {
        let (body, tag) = sealed.split_at(BODY);
        // A hash compares in constant time.
        (self.tag(context, body) == *tag).then(|| rmp_serde::from_slice(body).ok())?
    }

    fn tag(self, context: &[u8], body: &[u8]) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.0).update(body).update(context).finalize()
    }
}

/// A non-blocking stream from which one message is being read, and not a byte more.
pub struct IncomingMessage {
    pub stream: TcpStream,
    pub message: Sealed,
    filled: usize,
}

impl IncomingMessage {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, message: [0; LENGTH], filled: 0 }
    }

    /// Returns whether the message is whole.
    pub fn advance(&mut self) -> io::Result<bool> {
        match self.stream.read(&mut self.message[self.filled..]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(length) => self.filled += length,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(self.filled == LENGTH)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn longest_request_opens_only_with_its_secret_at_its_host() {
        let far = "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff]:65535".parse().unwrap();
        let request = ResolverRequest::FindListener(ListenerQuery { from: far, to: far, real_port: 65535 });
        let sealed = Key::new(b"secret").seal_request(1, &request).unwrap();
        let open =
            |secret: &[u8], host: u32| Key::new(secret).open::<ResolverRequest>(&host.to_le_bytes(), &sealed);
        assert_eq!((open(b"secret", 1), open(b"secret", 2), open(b"guess", 1)), (Some(request), None, None));
    }
}
