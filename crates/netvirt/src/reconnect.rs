//! Makes the saved connections between hosts again, through their resolvers, with the bytes that they held.
//!
//! The host with the lower number dials. Only a peer can put bytes into a socket's receive queue, so each
//! side sends what it had not yet read, behind a length, and the other sends that back.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use sys::socket::grow_receive_buffer;

use crate::error::{Error, Result};
use crate::message::ResolverRequest;
use crate::network::JobNetwork;
use crate::pairing::Link;
use crate::socket::{dial, wait};

/// How long nothing at all may happen.
const TIMEOUT: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(100);
/// The most exchanges under way for one more connection to be dialled.
const MAX_DIALLING: usize = 64;
/// The most unread bytes that a peer may have us send back.
const MAX_ECHO: u64 = 1 << 30;
const PREFIX: usize = size_of::<u64>();

/// Makes the `links` again, each with the bytes that this end had not read. All hosts must do so at the same time.
///
/// Returns the sockets by their links' numbers. `waiting` is called several times a second meanwhile.
pub fn reconnect(
    links: Vec<(Link, &[u8])>,
    network: &mut JobNetwork,
    waiting: &mut dyn FnMut(),
) -> Result<HashMap<usize, OwnedFd>> {
    let (mut to_dial, awaited): (Vec<_>, Vec<_>) =
        links.into_iter().partition(|(link, _)| network.own_host() < link.host);
    let mut awaited: HashMap<_, _> = awaited.into_iter().map(|entry| (entry.0.number, entry)).collect();
    let (mut busy, mut done) = (Vec::<Exchange>::new(), HashMap::new());
    let mut deadline = Instant::now() + TIMEOUT;

    while let Some(missing) = busy
        .first()
        .map(|one| one.link)
        .or_else(|| to_dial.first().or(awaited.values().next()).map(|&(link, _)| link))
    {
        if Instant::now() > deadline {
            return Err(unreachable(missing, network, io::ErrorKind::TimedOut.into()));
        }
        while busy.len() < MAX_DIALLING
            && let Some((link, unread)) = to_dial.pop()
        {
            let request = network.key().seal_request(link.host, &ResolverRequest::Reconnect(link.number))?;
            let stream = dial(network.resolver_of(link.host)?)
                .map_err(|error| unreachable(link, network, error.into()))?;
            busy.push(Exchange::new(link, stream, &request, unread)?);
        }
        let mut watched: Vec<_> =
            network.listener().watched().chain(busy.iter().map(Exchange::watched)).collect();
        wait(&mut watched, Some(TICK));
        waiting();

        for (request, client) in network.listener_mut().take_requests() {
            if let ResolverRequest::Reconnect(number) = request
                && let Some((link, unread)) = awaited.remove(&number)
            {
                busy.push(Exchange::new(link, client.stream, &[], unread)?);
            }
        }
        for exchange in &mut busy {
            if exchange.advance().map_err(|error| unreachable(exchange.link, network, error))? {
                deadline = Instant::now() + TIMEOUT;
            }
        }
        done.extend(busy.extract_if(.., |one| one.is_over()).map(|one| (one.link.number, one.stream.into())));
    }
    Ok(done)
}

fn unreachable(link: Link, network: &JobNetwork, cause: io::Error) -> Error {
    match network.resolver_of(link.host) {
        Ok(resolver) => Error::Unreachable { host: link.host, resolver, cause },
        Err(unknown) => unknown,
    }
}

/// One connection while its unread bytes are sent to the peer and back.
struct Exchange {
    link: Link,
    stream: TcpStream,
    outgoing: Vec<u8>,
    sent: usize,
    /// The peer's length and bytes, as far as they have come.
    incoming: Vec<u8>,
    has_received_all: bool,
}

impl Exchange {
    fn new(link: Link, stream: TcpStream, request: &[u8], unread: &[u8]) -> Result<Self> {
        // Otherwise the echo would wait for the acknowledgement of the length.
        stream.set_nodelay(true)?;
        let outgoing = [request, &(unread.len() as u64).to_le_bytes(), unread].concat();
        grow_receive_buffer(stream.as_fd(), unread.len())?;
        Ok(Self { link, stream, outgoing, sent: 0, incoming: Vec::new(), has_received_all: false })
    }

    fn is_over(&self) -> bool {
        self.has_received_all && self.sent == self.outgoing.len()
    }

    fn watched(&self) -> PollFd<'_> {
        let mut wanted = PollFlags::empty();
        wanted.set(PollFlags::IN, !self.has_received_all);
        wanted.set(PollFlags::OUT, self.sent < self.outgoing.len());
        PollFd::new(&self.stream, wanted)
    }

    /// Returns whether any bytes moved.
    fn advance(&mut self) -> io::Result<bool> {
        let before = (self.sent, self.incoming.len(), self.has_received_all);
        for step in [Self::receive, Self::send] {
            match step(self) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => outcome?,
            }
        }
        if self.is_over() {
            self.stream.set_nodelay(false)?;
        }
        Ok(before != (self.sent, self.incoming.len(), self.has_received_all))
    }

    /// Reads no further than the peer's own bytes: the echo of ours follows them, and must stay queued for the rank.
    fn receive(&mut self) -> io::Result<()> {
        while !self.has_received_all {
            let announced = self.incoming.first_chunk().map_or(0, |length| u64::from_le_bytes(*length));
            if announced > MAX_ECHO {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let left = PREFIX as u64 + announced - self.incoming.len() as u64;
            if left == 0 {
                self.outgoing.extend(&std::mem::take(&mut self.incoming)[PREFIX..]);
                self.has_received_all = true;
            } else if (&self.stream).take(left).read_to_end(&mut self.incoming)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    fn send(&mut self) -> io::Result<()> {
        while self.sent < self.outgoing.len() {
            self.sent += self.stream.write(&self.outgoing[self.sent..])?;
        }
        Ok(())
    }
}
