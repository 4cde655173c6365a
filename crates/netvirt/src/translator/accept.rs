//! `accept`: takes the connection from the rank's own listener, and returns the peer's virtual address.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;
use rustix::net::{SocketFlags, acceptfrom_with, sockopt};
use sys::seccomp::{Answer, Trap};

use super::Translator;
use super::caller::Caller;
use crate::aliases::{Alias, Aliases, Claim};
use crate::socket::{Cookie, canonical, real_address, wait};

/// An announced connection is forgotten after between one and two times this many later ones.
const MAX_EXPECTED: usize = 1 << 15;
/// The most connections that one turn of the loop rejects at one listener.
const MAX_REJECTED: usize = 64;

#[derive(Default)]
pub struct Acceptor {
    /// By real source address and real listening port; the newer first.
    expected: [HashMap<(SocketAddr, u16), Alias>; 2],
    /// At most one for each thread of the job.
    waiting: Vec<Accept>,
    /// Connections whose `accept` was interrupted, kept for the next `accept` on that listener. At most one for
    /// each thread.
    undelivered: Vec<(Cookie, OwnedFd, SocketAddr)>,
}

struct Accept {
    caller: Caller,
    cookie: Cookie,
    listener: Claim,
    flags: SocketFlags,
    deadline: Option<Instant>,
}

impl Acceptor {
    pub fn expect(&mut self, source: SocketAddr, port: u16, alias: Alias) {
        if self.expected[0].len() == MAX_EXPECTED {
            self.expected[1] = std::mem::take(&mut self.expected[0]);
        }
        self.expected[0].insert((source, port), alias);
    }

    pub fn watched(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.waiting.iter().map(|accept| PollFd::new(&accept.caller, PollFlags::IN))
    }

    /// Called with the ranks stopped, so no `accept` is waiting any more.
    pub fn holds_connection(&mut self, aliases: &mut Aliases) -> bool {
        self.waiting.clear();
        let open = aliases.claims();
        self.undelivered.retain(|(listener, ..)| open.contains_key(listener));
        !self.undelivered.is_empty()
    }
}

impl Translator {
    pub(super) fn accept(
        &mut self,
        trap: &Trap,
        caller: Caller,
        flags: u32,
    ) -> Result<Option<Answer>, Errno> {
        let (cookie, flags) = (sockopt::socket_cookie(&caller)?, SocketFlags::from_bits_retain(flags));
        let Some(listener) = self.aliases.listener(cookie) else { return Ok(Some(Answer::Proceed)) };
        if !(SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).contains(flags) {
            return Err(Errno::INVAL);
        }
        let limit = match caller.blocks()? {
            true => sockopt::socket_timeout(&caller, sockopt::Timeout::Recv)?,
            false => Some(Duration::ZERO),
        };
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        self.try_accept(trap, Accept { caller, cookie, listener, flags, deadline }).map(|()| None)
    }

    pub(super) fn serve_accepts(&mut self, trap: &Trap) {
        for accept in std::mem::take(&mut self.acceptor.waiting) {
            let call = *accept.caller.call();
            if trap.is_waiting(&call)
                && let Err(error) = self.try_accept(trap, accept)
            {
                trap.answer(&call, Answer::Fail(error));
            }
        }
    }

    /// Answers the call with a connection, or keeps it waiting.
    fn try_accept(&mut self, trap: &Trap, accept: Accept) -> Result<(), Errno> {
        let Some((socket, peer)) = self.next_connection(&accept)? else {
            if accept.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(Errno::AGAIN);
            }
            self.acceptor.waiting.push(accept);
            return Ok(());
        };
        let Accept { caller, flags, .. } = accept;
        let deliver = || {
            fcntl_setfl(
                &socket,
                if flags.contains(SocketFlags::NONBLOCK) { OFlags::NONBLOCK } else { OFlags::empty() },
            )?;
            if caller.call().arguments[1] != 0 {
                caller.give_address(trap, peer)?;
            }
            trap.answer_with(caller.call(), socket.as_fd(), flags.contains(SocketFlags::CLOEXEC))
        };
        deliver().inspect_err(|_| self.acceptor.undelivered.push((accept.cookie, socket, peer)))
    }

    fn next_connection(&mut self, accept: &Accept) -> Result<Option<(OwnedFd, SocketAddr)>, Errno> {
        let Acceptor { expected, undelivered, .. } = &mut self.acceptor;
        if let Some((_, socket, peer)) = undelivered.extract_if(.., |(at, ..)| *at == accept.cookie).next() {
            return Ok(Some((socket, peer)));
        }
        for _ in 0..MAX_REJECTED {
            // The listener may be a blocking one, but nobody else takes connections from it.
            let mut listener = [PollFd::new(&accept.caller, PollFlags::IN)];
            wait(&mut listener, Some(Duration::ZERO));
            if listener[0].revents().is_empty() {
                break;
            }
            let (socket, source) = acceptfrom_with(&accept.caller, SocketFlags::CLOEXEC)?;
            let source = source.ok_or(Errno::CONNABORTED)?.try_into()?;
            let key = (canonical(source), accept.listener.real.port());
            if let Some(alias) = expected.iter_mut().find_map(|expected| expected.remove(&key)) {
                self.aliases.set(socket.as_fd(), alias)?;
                return Ok(Some((socket, alias.peer.unwrap_or(source))));
            }
            // The listener is really bound to the wildcard. Reject a client that its virtual address would not admit.
            let virtual_address = canonical(accept.listener.alias.local).ip();
            if virtual_address.is_unspecified() || virtual_address == canonical(real_address(&socket)?).ip() {
                return Ok(Some((socket, source)));
            }
        }
        Ok(None)
    }
}
