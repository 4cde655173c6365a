//! `connect`: finds where the listener really is, and connects the rank's own socket to it.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::Errno;
use sys::seccomp::{Answer, Trap};

use super::Supervisor;
use super::caller::Caller;
use crate::network::knock::{Arriving, Knock, Question, Sealed};
use crate::network::{
    Alias, canonical, dial, in_form_of, loopback_like, real_address, real_peer, wildcard_like,
};

/// How long a door gets to answer. The kernel gives a listener about as long.
const PATIENCE: Duration = Duration::from_secs(120);
/// How often one question may be put again, in case a crowded door has turned it away.
const MAX_RETRIES: u32 = 3;

/// A `connect` whose listener is being looked for.
pub struct Lookup {
    caller: Caller,
    question: Question,
    /// The hosts yet to be asked; the next one is last.
    untried: Vec<u32>,
    call: Option<DoorCall>,
    retries: u32,
    deadline: Instant,
}

struct DoorCall {
    knock: Sealed,
    sent: usize,
    reply: Arriving,
}

enum Search {
    Going,
    Found(SocketAddr),
    NoListener,
}

impl Supervisor {
    pub(super) fn connect(&mut self, trap: &Trap, caller: Caller) -> Result<Option<Answer>, Errno> {
        let Some(mut to) = caller.given_address().map(canonical) else { return Ok(Some(Answer::Proceed)) };
        if to.ip().is_unspecified() {
            to.set_ip(loopback_like(to));
        }
        let alias = self.aliases.of(caller.as_fd());
        if real_peer(&caller).is_some() {
            let repeated = alias.and_then(|alias| alias.peer).map(canonical) == Some(to);
            return Ok(Some(if repeated { Answer::Done } else { Answer::Proceed }));
        }
        let hosts = self.around.claimants(to.ip());
        if hosts.is_empty() {
            return self.leave_to_kernel(&caller).map(Some);
        }

        // The other side must know the real port before the connection arrives.
        let unbound = real_address(&caller)?;
        if unbound.port() == 0 {
            self.aliases.bind(caller.as_fd(), SocketAddr::new(wildcard_like(unbound), 0), 0)?;
        }
        let real = real_address(&caller)?;
        let mut from = canonical(alias.map_or(real, |alias| alias.local));
        if from.ip().is_unspecified() {
            from = SocketAddr::new(self.around.homes.source_for(to), from.port());
        }
        let untried = hosts.into_iter().rev().collect();
        let question = Question { from, to, real_port: real.port() };
        let deadline = Instant::now() + PATIENCE;
        self.pursue(trap, Lookup { caller, question, untried, call: None, retries: 0, deadline })
    }

    pub(super) fn serve_lookups(&mut self, trap: &Trap) {
        for lookup in std::mem::take(&mut self.lookups) {
            let call = lookup.caller.call;
            if let Some(answer) = self.pursue(trap, lookup).unwrap_or_else(|error| Some(Answer::Fail(error)))
            {
                trap.answer(&call, answer);
            }
        }
    }

    pub(super) fn answer_neighbours(&mut self) {
        for (knock, mut visitor) in self.around.porch.admit() {
            if let (Knock::Ask(question), Some(asker)) = (knock, real_peer(&visitor.stream)) {
                let port = self.find_listener(question, |_| canonical(asker).ip()).map(|real| real.port());
                // It fits any new socket's buffer, and an asker that hears nothing asks again.
                let _ = self
                    .around
                    .key
                    .seal(&visitor.message, &port)
                    .and_then(|reply| visitor.stream.write(&reply));
            }
        }
    }

    fn pursue(&mut self, trap: &Trap, mut lookup: Lookup) -> Result<Option<Answer>, Errno> {
        let search = self.search(&mut lookup);
        let Lookup { caller, question, .. } = &lookup;
        match search? {
            _ if !trap.is_waiting(&caller.call) => Ok(None),
            Search::Going if Instant::now() > lookup.deadline => Err(Errno::TIMEDOUT),
            Search::Going => {
                self.lookups.push(lookup);
                Ok(None)
            }
            Search::Found(real) => self.redirect(caller, question, real).map(Some),
            // Something outside the job may listen there.
            Search::NoListener if self.around.is_inhabited(question.to.ip()) => {
                self.leave_to_kernel(caller).map(Some)
            }
            // The machine may be dead, and a rank that waits for a peer to listen must not hang on that.
            Search::NoListener => Err(Errno::CONNREFUSED),
        }
    }

    fn search(&mut self, lookup: &mut Lookup) -> Result<Search, Errno> {
        while let Some(&host) = lookup.untried.last() {
            let question = lookup.question;
            let found = if host == self.around.own {
                self.find_listener(question, loopback_like)
            } else {
                let door = self.around.door_of(host).map_err(|_| Errno::HOSTUNREACH)?;
                match self.ask(host, door, question, &mut lookup.call) {
                    Ok(None) => return Ok(Search::Going),
                    Ok(Some(port)) => port.map(|port| SocketAddr::new(door.ip(), port)),
                    // Its ranks have all ended.
                    Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => None,
                    Err(_) if lookup.retries < MAX_RETRIES => {
                        lookup.retries += 1;
                        continue;
                    }
                    Err(_) => return Err(Errno::HOSTUNREACH),
                }
            };
            match found {
                Some(real) => return Ok(Search::Found(real)),
                None => lookup.untried.pop(),
            };
        }
        Ok(Search::NoListener)
    }

    /// Starts or continues a call at a door, and leaves it in `slot` until it has the reply.
    fn ask(
        &self,
        host: u32,
        door: SocketAddr,
        question: Question,
        slot: &mut Option<DoorCall>,
    ) -> io::Result<Option<Option<u16>>> {
        let key = self.around.key;
        let mut call = match slot.take() {
            Some(call) => call,
            None => DoorCall {
                knock: key.seal_knock(host, &Knock::Ask(question))?,
                sent: 0,
                reply: Arriving::new(dial(door)?),
            },
        };
        if call.sent < call.knock.len() {
            match call.reply.stream.write(&call.knock[call.sent..]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => call.sent += written?,
            }
        }
        if call.reply.advance()? {
            return key
                .open(&call.knock, &call.reply.message)
                .map(Some)
                .ok_or(io::ErrorKind::InvalidData.into());
        }
        *slot = Some(call);
        Ok(None)
    }

    /// Returns where this host reaches the listener, and tells `accept` whom to expect there. `source` gives
    /// the real IP address that a connection to that place will come from.
    fn find_listener(
        &mut self,
        question: Question,
        source: impl Fn(SocketAddr) -> IpAddr,
    ) -> Option<SocketAddr> {
        let Question { from, to, real_port } = question;
        let listener = self.aliases.listener_at(to)?;
        let mut real = canonical(listener.real);
        if real.ip().is_unspecified() {
            real.set_ip(loopback_like(to));
        }
        let (local, peer) = (in_form_of(listener.real, to), Some(in_form_of(listener.real, from)));
        let alias = Alias { local, peer };
        self.reception.expect(SocketAddr::new(source(real), real_port), real.port(), alias);
        Some(real)
    }

    fn redirect(&mut self, caller: &Caller, question: &Question, real: SocketAddr) -> Result<Answer, Errno> {
        let own = real_address(caller)?;
        let (local, peer) = (in_form_of(own, question.from), Some(in_form_of(own, question.to)));
        self.aliases.set(caller.as_fd(), Alias { local, peer })?;
        let flags = fcntl_getfl(caller)?;
        fcntl_setfl(caller, flags | OFlags::NONBLOCK)?;
        let outcome = rustix::net::connect(caller, &in_form_of(own, real));
        fcntl_setfl(caller, flags)?;
        match outcome {
            Ok(()) => Ok(Answer::Done),
            // On a socket that is connecting, the kernel ignores the address and waits for the outcome.
            Err(Errno::INPROGRESS | Errno::ALREADY) if caller.blocks()? => Ok(Answer::Proceed),
            Err(Errno::ALREADY) => Err(Errno::INPROGRESS),
            Err(error) => Err(error),
        }
    }

    /// A connection to the outside goes by its real addresses.
    fn leave_to_kernel(&mut self, caller: &Caller) -> Result<Answer, Errno> {
        self.aliases.forget(caller.as_fd())?;
        Ok(Answer::Proceed)
    }
}

impl Lookup {
    pub fn watched(&self) -> Option<PollFd<'_>> {
        let call = self.call.as_ref()?;
        let wanted = if call.sent < call.knock.len() { PollFlags::OUT } else { PollFlags::IN };
        Some(PollFd::new(&call.reply.stream, wanted))
    }
}
