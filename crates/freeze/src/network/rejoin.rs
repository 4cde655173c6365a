//! Makes the saved connections between hosts again, door to door, with the bytes that they held.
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

use super::cut::Link;
use super::door::Neighbourhood;
use super::knock::Knock;
use super::{dial, wait};
use crate::error::{Error, Result};

/// How long nothing at all may happen.
const PATIENCE: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(100);
/// The most exchanges under way for one more connection to be dialled.
const MAX_DIALLING: usize = 64;
/// The most unread bytes that a peer may have us send back.
const MAX_ECHO: u64 = 1 << 30;
const PREFIX: usize = size_of::<u64>();

/// Returns the sockets by their links' numbers. `waiting` is called several times a second meanwhile.
pub fn rejoin(
    links: Vec<(Link, &[u8])>,
    around: &mut Neighbourhood,
    waiting: &mut dyn FnMut(),
) -> Result<HashMap<usize, OwnedFd>> {
    let (mut to_dial, awaited): (Vec<_>, Vec<_>) =
        links.into_iter().partition(|(link, _)| around.own < link.host);
    let mut awaited: HashMap<_, _> = awaited.into_iter().map(|entry| (entry.0.number, entry)).collect();
    let (mut busy, mut done) = (Vec::<Exchange>::new(), HashMap::new());
    let mut deadline = Instant::now() + PATIENCE;

    while let Some(missing) = busy
        .first()
        .map(|one| one.link)
        .or_else(|| to_dial.first().or(awaited.values().next()).map(|&(link, _)| link))
    {
        if Instant::now() > deadline {
            return Err(cut_off(missing, around, &io::ErrorKind::TimedOut.into()));
        }
        while busy.len() < MAX_DIALLING
            && let Some((link, unread)) = to_dial.pop()
        {
            let knock = around.key.seal_knock(link.host, &Knock::Rejoin(link.number))?;
            let stream =
                dial(around.door_of(link.host)?).map_err(|error| cut_off(link, around, &error.into()))?;
            busy.push(Exchange::new(link, stream, &knock, unread)?);
        }
        let mut watched: Vec<_> = around.porch.watched().chain(busy.iter().map(Exchange::watched)).collect();
        wait(&mut watched, Some(TICK));
        waiting();

        for (knock, visitor) in around.porch.admit() {
            if let Knock::Rejoin(number) = knock
                && let Some((link, unread)) = awaited.remove(&number)
            {
                busy.push(Exchange::new(link, visitor.stream, &[], unread)?);
            }
        }
        for exchange in &mut busy {
            if exchange.advance().map_err(|error| cut_off(exchange.link, around, &error))? {
                deadline = Instant::now() + PATIENCE;
            }
        }
        done.extend(busy.extract_if(.., |one| one.is_over()).map(|one| (one.link.number, one.stream.into())));
    }
    Ok(done)
}

fn cut_off(link: Link, around: &Neighbourhood, error: &io::Error) -> Error {
    let door = around.door_of(link.host).map_or("unknown".into(), |door| door.to_string());
    let why = format!(
        "a connection with the job's host {} (now at {door}) cannot be made again: {error}",
        link.host
    );
    Error::unfit(why, "see whether that host has failed; hosts must reach each other by TCP, on any port")
}

struct Exchange {
    link: Link,
    stream: TcpStream,
    outgoing: Vec<u8>,
    sent: usize,
    /// The peer's length and bytes, as far as they have come.
    incoming: Vec<u8>,
    heard_all: bool,
}

impl Exchange {
    fn new(link: Link, stream: TcpStream, knock: &[u8], unread: &[u8]) -> Result<Self> {
        // Otherwise the echo would wait for the acknowledgement of the length.
        stream.set_nodelay(true)?;
        let outgoing = [knock, &(unread.len() as u64).to_le_bytes(), unread].concat();
        grow_receive_buffer(stream.as_fd(), unread.len())?;
        Ok(Self { link, stream, outgoing, sent: 0, incoming: Vec::new(), heard_all: false })
    }

    fn is_over(&self) -> bool {
        self.heard_all && self.sent == self.outgoing.len()
    }

    fn watched(&self) -> PollFd<'_> {
        let mut wanted = PollFlags::empty();
        wanted.set(PollFlags::IN, !self.heard_all);
        wanted.set(PollFlags::OUT, self.sent < self.outgoing.len());
        PollFd::new(&self.stream, wanted)
    }

    /// Returns whether any bytes moved.
    fn advance(&mut self) -> io::Result<bool> {
        let before = (self.sent, self.incoming.len(), self.heard_all);
        for step in [Self::hear, Self::speak] {
            match step(self) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => outcome?,
            }
        }
        if self.is_over() {
            self.stream.set_nodelay(false)?;
        }
        Ok(before != (self.sent, self.incoming.len(), self.heard_all))
    }

    /// Reads no further than the peer's own bytes: what follows them is ours, and stays for the rank.
    fn hear(&mut self) -> io::Result<()> {
        while !self.heard_all {
            let announced = self.incoming.first_chunk().map_or(0, |length| u64::from_le_bytes(*length));
            if announced > MAX_ECHO {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let left = PREFIX as u64 + announced - self.incoming.len() as u64;
            if left == 0 {
                self.outgoing.extend(&std::mem::take(&mut self.incoming)[PREFIX..]);
                self.heard_all = true;
            } else if (&self.stream).take(left).read_to_end(&mut self.incoming)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    fn speak(&mut self) -> io::Result<()> {
        while self.sent < self.outgoing.len() {
            self.sent += self.stream.write(&self.outgoing[self.sent..])?;
        }
        Ok(())
    }
}
