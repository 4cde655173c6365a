//! What is said at a door: one message of a fixed length, which proves that its sender has the job's secret.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};

use rustix::event::{PollFd, PollFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const BODY: usize = 224;
const LENGTH: usize = BODY + blake3::OUT_LEN;
/// The most connections that may wait at a door without having knocked. One more turns the oldest away.
const MAX_SILENT: usize = 256;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Knock {
    /// This connection takes the place of the saved one with this number.
    Rejoin(usize),
    /// Answered with the listener's real port, if there is such a listener.
    Ask(Question),
}

/// Asks for a listener, and announces a connection to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    /// The two ends, as the ranks know them.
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
        Self(blake3::derive_key("rankrun doors, version 1", secret))
    }

    /// A knock is good at one host's door only.
    pub fn seal_knock(self, host: u32, knock: &Knock) -> io::Result<Sealed> {
        self.seal(&host.to_le_bytes(), knock)
    }

    /// The context of a reply is the knock that it answers.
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
pub struct Arriving {
    pub stream: TcpStream,
    pub message: Sealed,
    filled: usize,
}

impl Arriving {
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

/// The inside of a door. It never waits for a visitor, and says nothing to one who has not proved itself.
pub struct Porch {
    listener: TcpListener,
    host: u32,
    key: Key,
    silent: VecDeque<Arriving>,
}

impl Porch {
    pub fn new(listener: TcpListener, host: u32, key: Key) -> Self {
        Self { listener, host, key, silent: VecDeque::new() }
    }

    /// Turns away whoever has not knocked yet, and returns the one descriptor that is then left.
    pub fn clear(&mut self) -> RawFd {
        self.silent.clear();
        self.listener.as_raw_fd()
    }

    pub fn watched(&self) -> impl Iterator<Item = PollFd<'_>> {
        let silent = self.silent.iter().map(|visitor| PollFd::new(&visitor.stream, PollFlags::IN));
        silent.chain([PollFd::new(&self.listener, PollFlags::IN)])
    }

    /// Returns those who have knocked properly since the last call.
    pub fn admit(&mut self) -> Vec<(Knock, Arriving)> {
        let newcomers = self.listener.incoming().map_while(Result::ok).take(MAX_SILENT / 4);
        let newcomers = newcomers.filter(|stream| stream.set_nonblocking(true).is_ok()).map(Arriving::new);
        let mut admitted = Vec::new();
        for mut visitor in std::mem::take(&mut self.silent).into_iter().chain(newcomers) {
            match visitor.advance() {
                Ok(true) => {
                    let knock = self.key.open(&self.host.to_le_bytes(), &visitor.message);
                    admitted.extend(knock.map(|knock| (knock, visitor)));
                }
                Ok(false) => self.silent.push_back(visitor),
                Err(_) => {}
            }
        }
        self.silent.drain(..self.silent.len().saturating_sub(MAX_SILENT));
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn longest_knock_opens_only_with_its_secret_at_its_door() {
        let far = "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff]:65535".parse().unwrap();
        let knock = Knock::Ask(Question { from: far, to: far, real_port: 65535 });
        let sealed = Key::new(b"secret").seal_knock(1, &knock).unwrap();
        let open = |secret: &[u8], host: u32| Key::new(secret).open::<Knock>(&host.to_le_bytes(), &sealed);
        assert_eq!((open(b"secret", 1), open(b"secret", 2), open(b"guess", 1)), (Some(knock), None, None));
    }
}
