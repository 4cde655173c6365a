//! `connect`: finds where the listener really is, and connects the rank's own socket to it.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::Errno;
use sys::seccomp::{Answer, Trap};

use super::Translator;
use super::caller::Caller;
use crate::aliases::Alias;
use crate::message::{IncomingMessage, ListenerQuery, ResolverRequest, Sealed};
use crate::socket::{canonical, dial, in_form_of, loopback_like, real_address, real_peer, wildcard_like};

/// How long a resolver gets to answer. The kernel gives a listener about as long.
const TIMEOUT: Duration = Duration::from_secs(120);
/// How often one query may be put again, in case an overloaded resolver has closed the connection.
const MAX_RETRIES: u32 = 3;

/// A `connect` whose listener is being looked for.
pub struct Lookup {
    caller: Caller,
    query: ListenerQuery,
    /// The hosts yet to be asked; the next one is last.
    untried: Vec<u32>,
    exchange: Option<Exchange>,
    retries: u32,
    deadline: Instant,
}

/// A request to a resolver, and its reply as far as that has come.
struct Exchange {
    request: Sealed,
    sent: usize,
    reply: IncomingMessage,
}

enum Search {
    Going,
    Found(SocketAddr),
    NoListener,
}

impl Translator {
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
        let hosts = self.network.owners_of(to.ip());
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
            from = SocketAddr::new(self.network.own_addresses().source_for(to), from.port());
        }
        let untried = hosts.into_iter().rev().collect();
        let query = ListenerQuery { from, to, real_port: real.port() };
        let deadline = Instant::now() + TIMEOUT;
        self.advance_lookup(trap, Lookup { caller, query, untried, exchange: None, retries: 0, deadline })
    }

    pub(super) fn serve_lookups(&mut self, trap: &Trap) {
        for lookup in std::mem::take(&mut self.lookups) {
            let call = *lookup.caller.call();
            if let Some(answer) =
                self.advance_lookup(trap, lookup).unwrap_or_else(|error| Some(Answer::Fail(error)))
            {
                trap.answer(&call, answer);
            }
        }
    }

    pub(super) fn answer_other_hosts(&mut self) {
        for (request, mut client) in self.network.listener_mut().take_requests() {
            if let (ResolverRequest::FindListener(query), Some(asker)) = (request, real_peer(&client.stream))
            {
                let port = self.find_listener(query, |_| canonical(asker).ip()).map(|real| real.port());
                // The reply fits any new socket's buffer, and a host that gets none asks again.
                let _ = self
                    .network
                    .key()
                    .seal(&client.message, &port)
                    .and_then(|reply| client.stream.write(&reply));
            }
        }
    }

    fn advance_lookup(&mut self, trap: &Trap, mut lookup: Lookup) -> Result<Option<Answer>, Errno> {
        let search = self.search(&mut lookup);
        let Lookup { caller, query, .. } = &lookup;
        match search? {
            _ if !trap.is_waiting(caller.call()) => Ok(None),
            Search::Going if Instant::now() > lookup.deadline => Err(Errno::TIMEDOUT),
            Search::Going => {
                self.lookups.push(lookup);
                Ok(None)
            }
            Search::Found(real) => self.redirect(caller, query, real).map(Some),
            // Something outside the job may listen there.
            Search::NoListener if self.network.is_real_address(query.to.ip()) => {
                self.leave_to_kernel(caller).map(Some)
            }
            // The machine may be dead, and a rank that waits for a peer to listen must not hang on that.
            Search::NoListener => Err(Errno::CONNREFUSED),
        }
    }

    fn search(&mut self, lookup: &mut Lookup) -> Result<Search, Errno> {
        while let Some(&host) = lookup.untried.last() {
            let query = lookup.query;
            let found = if host == self.network.own_host() {
                self.find_listener(query, loopback_like)
            } else {
                let resolver = self.network.resolver_of(host).map_err(|_| Errno::HOSTUNREACH)?;
                match self.ask(host, resolver, query, &mut lookup.exchange) {
                    Ok(None) => return Ok(Search::Going),
                    Ok(Some(port)) => port.map(|port| SocketAddr::new(resolver.ip(), port)),
                    // That host's ranks have all ended.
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

    /// Starts or continues a request to a resolver, and leaves it in `slot` until it has the reply.
    fn ask(
        &self,
        host: u32,
        resolver: SocketAddr,
        query: ListenerQuery,
        slot: &mut Option<Exchange>,
    ) -> io::Result<Option<Option<u16>>> {
        let key = self.network.key();
        let mut call = match slot.take() {
            Some(call) => call,
            None => Exchange {
                request: key.seal_request(host, &ResolverRequest::FindListener(query))?,
                sent: 0,
                reply: IncomingMessage::new(dial(resolver)?),
            },
        };
        if call.sent < call.request.len() {
            match call.reply.stream.write(&call.request[call.sent..]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => call.sent += written?,
            }
        }
        if call.reply.advance()? {
            return key
                .open(&call.request, &call.reply.message)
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
        query: ListenerQuery,
        source: impl Fn(SocketAddr) -> IpAddr,
    ) -> Option<SocketAddr> {
        let ListenerQuery { from, to, real_port } = query;
        let listener = self.aliases.listener_at(to)?;
        let mut real = canonical(listener.real);
        if real.ip().is_unspecified() {
            real.set_ip(loopback_like(to));
        }
        let (local, peer) = (in_form_of(listener.real, to), Some(in_form_of(listener.real, from)));
        let alias = Alias { local, peer };
        self.acceptor.expect(SocketAddr::new(source(real), real_port), real.port(), alias);
        Some(real)
    }

    fn redirect(
        &mut self,
        caller: &Caller,
        query: &ListenerQuery,
        real: SocketAddr,
    ) -> Result<Answer, Errno> {
        let own = real_address(caller)?;
        let (local, peer) = (in_form_of(own, query.from), Some(in_form_of(own, query.to)));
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
        let call = self.exchange.as_ref()?;
        let wanted = if call.sent < call.request.len() { PollFlags::OUT } else { PollFlags::IN };
        Some(PollFd::new(&call.reply.stream, wanted))
    }
}
