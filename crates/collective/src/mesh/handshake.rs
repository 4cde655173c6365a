//! How the two ends of a new connection prove that they belong to the context.
//!
//! | From | Bytes |
//! |---|---|
//! | listener | a nonce |
//! | dialer | its rank, a nonce, and a keyed hash of both ranks and both nonces |
//! | listener | whether it takes the link, and a keyed hash of all that; on a Unix socket, with the memfd |
//!
//! The listener decides, since two ranks may dial each other at once, and one may dial several addresses.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};

use super::Nonce;
use crate::engine::PeerId;
use crate::transport::{Link, Memory, Tcp};

const CHALLENGE: usize = size_of::<Nonce>();
const RESPONSE: usize = size_of::<PeerId>() + size_of::<Nonce>() + blake3::OUT_LEN;
const VERDICT: usize = 1 + blake3::OUT_LEN;

/// The first byte of what is hashed, so that no proof can stand for another. The last two are sent as well.
const DIALS: u8 = 0;
const TAKES: u8 = 1;
const DECLINES: u8 = 2;

#[derive(Clone, Copy)]
pub struct Credentials {
    pub rank: PeerId,
    pub secret: Nonce,
}

pub struct Handshake {
    pub socket: OwnedFd,
    is_local: bool,
    /// The dialer's and the listener's rank, as far as they are known.
    ranks: [PeerId; 2],
    nonces: [Nonce; 2],
    /// The length of the message that is due, which also says which that is.
    due: usize,
    received: Vec<u8>,
    memory: Option<OwnedFd>,
}

pub enum Progress {
    Waiting,
    /// The dialer is this rank, and awaits [`Handshake::take`] or [`Handshake::decline`].
    Proved(PeerId),
    /// The listener has taken the link, which [`Handshake::into_link`] gives.
    Taken,
    Declined,
}

impl Handshake {
    fn new(socket: OwnedFd, is_local: bool, ranks: [PeerId; 2], due: usize) -> io::Result<Self> {
        let mut nonce = Nonce::default();
        getrandom::fill(&mut nonce)?;
        Ok(Self { socket, is_local, ranks, nonces: [nonce; 2], due, received: Vec::new(), memory: None })
    }

    pub fn dial(socket: OwnedFd, is_local: bool, me: &Credentials, peer: PeerId) -> io::Result<Self> {
        Self::new(socket, is_local, [me.rank, peer], CHALLENGE)
    }

    pub fn greet(socket: OwnedFd, is_local: bool, me: &Credentials) -> io::Result<Self> {
        let handshake = Self::new(socket, is_local, [me.rank; 2], RESPONSE)?;
        handshake.say(&[&handshake.nonces[1]])?;
        Ok(handshake)
    }

    /// Reads what has come, and not a byte of the messages that follow.
    pub fn advance(&mut self, me: &Credentials) -> io::Result<Progress> {
        let (mut buffer, mut descriptors) = ([0; RESPONSE], Vec::new());
        match sys::passing::receive(
            &self.socket,
            &mut buffer[self.received.len()..self.due],
            &mut descriptors,
        ) {
            Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection")),
            Ok(length) => self.received.extend_from_slice(&buffer[self.received.len()..][..length]),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error),
        }
        self.memory = descriptors.pop().filter(|_| self.due == VERDICT).or(self.memory.take());
        if self.received.len() < self.due {
            return Ok(Progress::Waiting);
        }
        let message = std::mem::take(&mut self.received);
        match self.due {
            CHALLENGE => {
                self.nonces[1].copy_from_slice(&message);
                self.say(&[&me.rank.to_le_bytes(), &self.nonces[0], self.proof(me, DIALS).as_bytes()])?;
                self.due = VERDICT;
                Ok(Progress::Waiting)
            }
            RESPONSE => {
                let (rank, rest) = message.split_at(size_of::<PeerId>());
                let (nonce, proof) = rest.split_at(size_of::<Nonce>());
                self.ranks[0] = PeerId::from_le(bytemuck::pod_read_unaligned(rank));
                self.nonces[0].copy_from_slice(nonce);
                self.verify(me, DIALS, proof).map(|()| Progress::Proved(self.ranks[0]))
            }
            _ if message[0] == TAKES => self.verify(me, TAKES, &message[1..]).map(|()| Progress::Taken),
            _ => self.verify(me, DECLINES, &message[1..]).map(|()| Progress::Declined),
        }
    }

    pub fn take(mut self, me: &Credentials) -> io::Result<Link> {
        self.memory = self.is_local.then(Memory::allocate).transpose()?;
        self.say(&[&[TAKES], self.proof(me, TAKES).as_bytes()])?;
        self.into_link()
    }

    pub fn decline(self, me: &Credentials) {
        let _ = self.say(&[&[DECLINES], self.proof(me, DECLINES).as_bytes()]);
    }

    pub fn into_link(self) -> io::Result<Link> {
        if !self.is_local {
            return Tcp::new(self.socket).map(Link::Tcp);
        }
        let memory = self.memory.ok_or_else(|| io::Error::other("it sent no shared memory"))?;
        Memory::new(self.socket, memory.as_fd(), self.due == RESPONSE).map(Link::Memory)
    }

    fn proof(&self, me: &Credentials, purpose: u8) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&me.secret);
        hasher.update(&[purpose]).update(self.ranks.map(PeerId::to_le_bytes).as_flattened());
        hasher.update(self.nonces.as_flattened()).finalize()
    }

    /// Hashes compare in constant time.
    fn verify(&self, me: &Credentials, purpose: u8, proof: &[u8]) -> io::Result<()> {
        match self.proof(me, purpose) == *proof {
            true => Ok(()),
            false => Err(io::Error::new(ErrorKind::PermissionDenied, "something else answered there")),
        }
    }

    /// A new connection always has room for these few bytes.
    fn say(&self, parts: &[&[u8]]) -> io::Result<()> {
        let (bytes, descriptors) = (parts.concat(), Vec::from_iter(self.memory.as_ref().map(AsFd::as_fd)));
        match sys::passing::send(&self.socket, &bytes, &descriptors)? == bytes.len() {
            true => Ok(()),
            false => Err(ErrorKind::WriteZero.into()),
        }
    }
}
