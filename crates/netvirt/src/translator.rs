//! Answers a restarted job's trapped calls about addresses, and the other hosts' requests for its listeners.
//!
//! Nothing here blocks. A signal or a snapshot can interrupt a trapped call at any point, after which the call comes
//! again, so every handler can be repeated.

mod accept;
mod bind;
mod caller;
mod connect;
mod interfaces;

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::time::Duration;

use rustix::event::PollFd;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use sys::seccomp::{Answer, Call, Rule, Test, Trap};

use self::accept::Acceptor;
use self::caller::Caller;
use self::connect::Lookup;
use crate::aliases::{Alias, Aliases};
use crate::error::Result;
use crate::network::JobNetwork;
use crate::socket::Cookie;
use crate::virtual_addresses::VirtualAddresses;

/// How often calls that are kept waiting are checked for having timed out or been interrupted.
const TICK: Duration = Duration::from_millis(250);

/// Translates between one host's virtual and real addresses. It must run in the ranks' pid namespace.
///
/// Its owner polls [`watched`](Self::watched) and the trap. After each poll it calls [`serve`](Self::serve), and then
/// [`handle`](Self::handle) if a call has come.
pub struct Translator {
    network: JobNetwork,
    aliases: Aliases,
    /// At most one for each thread of the job.
    lookups: Vec<Lookup>,
    acceptor: Acceptor,
}

/// What a snapshot needs from a [`Translator`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Translations {
    /// A socket that is not here has its real addresses.
    pub aliases: HashMap<Cookie, Alias>,
    /// The host's IP addresses.
    pub addresses: VirtualAddresses,
    /// Whether the translator has accepted a connection that no rank has been given yet.
    pub holds_connection: bool,
}

impl Translations {
    /// Those of ranks that were never restarted, and so have no translator.
    pub fn identity() -> Result<Self> {
        let addresses = VirtualAddresses::of_this_machine()?;
        Ok(Self { aliases: HashMap::new(), addresses, holds_connection: false })
    }
}

impl Translator {
    /// `aliases` are those of the sockets that have been restored.
    pub fn new(network: JobNetwork, aliases: Aliases) -> Self {
        Self { network, aliases, lookups: Vec::new(), acceptor: Acceptor::default() }
    }

    /// The calls that the ranks' seccomp filter must trap.
    pub fn rules() -> Vec<Rule> {
        let calls = [
            libc::SYS_bind,
            libc::SYS_listen,
            libc::SYS_connect,
            libc::SYS_accept,
            libc::SYS_accept4,
            libc::SYS_getsockname,
            libc::SYS_getpeername,
        ];
        let requests =
            interfaces::REQUESTS.map(|request| Rule::trap(libc::SYS_ioctl, &[Test::Is(1, request)]));
        calls.into_iter().map(|call| Rule::trap(call, &[])).chain(requests).collect()
    }

    /// Every descriptor that a new translator owns, for a process that is about to close all others.
    pub fn descriptors(&mut self) -> Vec<RawFd> {
        [self.network.listener_mut().close_pending()].into_iter().chain(self.aliases.descriptors()).collect()
    }

    /// What to poll for, and for how long at most.
    pub fn watched(&self) -> (Vec<PollFd<'_>>, Option<Duration>) {
        let mut watched =
            Vec::from_iter(self.lookups.iter().filter_map(Lookup::watched).chain(self.acceptor.watched()));
        let timeout = (!watched.is_empty()).then_some(TICK);
        watched.extend(self.network.listener().watched());
        (watched, timeout)
    }

    /// Answers the other hosts, and those waiting calls that can now be answered.
    pub fn serve(&mut self, trap: &Trap) {
        self.serve_accepts(trap);
        self.answer_other_hosts();
        self.serve_lookups(trap);
    }

    /// Answers a trapped call, now or in a later [`serve`](Self::serve). `process` is that of the calling thread;
    /// without it, the process is looked up in `/proc`.
    pub fn handle(&mut self, trap: &Trap, call: Call, process: Option<Pid>) {
        let outcome = if call.number == libc::SYS_ioctl {
            Ok(Some(self.show_interfaces(trap, &call)))
        } else {
            match (call.number, Caller::of(trap, call, process)) {
                (libc::SYS_bind, Some(caller)) => self.bind(&caller).map(Some),
                (libc::SYS_listen, Some(caller)) => self.listen(&caller).map(Some),
                (libc::SYS_connect, Some(caller)) => self.connect(trap, caller),
                (libc::SYS_accept, Some(caller)) => self.accept(trap, caller, 0),
                (libc::SYS_accept4, Some(caller)) => self.accept(trap, caller, call.arguments[3] as u32),
                (libc::SYS_getsockname, Some(caller)) => self.show_own_address(trap, &caller).map(Some),
                (libc::SYS_getpeername, Some(caller)) => self.show_peer_address(trap, &caller).map(Some),
                // The call is not on a TCP socket.
                _ => Ok(Some(Answer::Proceed)),
            }
        };
        if let Some(answer) = outcome.unwrap_or_else(|error| Some(Answer::Fail(error))) {
            trap.answer(&call, answer);
        }
    }

    /// Call this with the ranks stopped. The translator then touches none of their sockets until they run again.
    pub fn translations(&mut self) -> Translations {
        Translations {
            holds_connection: self.acceptor.holds_connection(&mut self.aliases),
            aliases: self.aliases.all().clone(),
            addresses: self.network.own_addresses().clone(),
        }
    }
}
