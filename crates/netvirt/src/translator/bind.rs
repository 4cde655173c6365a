//! The calls that give a socket its address or ask for it: `bind`, `listen`, `getsockname`, `getpeername`.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use rustix::io::Errno;
use sys::seccomp::{Answer, Trap};
use sys::socket::set_socket_option;

use super::Translator;
use super::caller::Caller;
use crate::aliases::{Alias, Claim};
use crate::socket::{canonical, real_address, real_peer};

impl Translator {
    pub(super) fn bind(&mut self, caller: &Caller) -> Result<Answer, Errno> {
        let could_be_ours = |given: &SocketAddr| {
            let ip = canonical(*given).ip();
            ip.is_unspecified() || ip.is_loopback() || self.network.own_addresses().ever_had(ip)
        };
        let Some(mut local) = caller.given_address().filter(could_be_ours) else {
            return Ok(Answer::Proceed);
        };
        if real_address(caller)?.port() != 0 {
            let own = self.aliases.of(caller.as_fd()).map(|alias| alias.local);
            let repeated = own.is_some_and(|own| own == local || SocketAddr::new(own.ip(), 0) == local);
            return Ok(if repeated { Answer::Done } else { Answer::Proceed });
        }

        // The kernel sees the real addresses only, so it misses some clashes and makes others up.
        let claims: Vec<_> = self.aliases.claims().values().copied().collect();
        let (rivals, others): (Vec<_>, Vec<&Claim>) =
            claims.iter().partition(|claim| overlap(claim.alias.local, local));
        if rivals.iter().any(|rival| rival.real.port() != local.port()) {
            return Err(Errno::ADDRINUSE);
        }
        // This option, which libfabric sets, would put the choice of a port off until `connect`. The alias needs one now.
        let _ = set_socket_option(
            caller.as_fd(),
            libc::IPPROTO_IP,
            libc::IP_BIND_ADDRESS_NO_PORT,
            &0i32.to_ne_bytes(),
        );
        match self.aliases.bind(caller.as_fd(), local, local.port()) {
            Err(Errno::ADDRINUSE)
                if rivals.is_empty() && others.iter().any(|other| other.real.port() == local.port()) =>
            {
                self.aliases.bind(caller.as_fd(), local, 0)?;
            }
            outcome => outcome?,
        }

        let (real_port, chosen) = (real_address(caller)?.port(), local.port() != 0);
        if !chosen {
            let is_free = |port: &u16| claims.iter().all(|claim| claim.alias.local.port() != *port);
            local.set_port((1..=real_port).rfind(is_free).ok_or(Errno::ADDRINUSE)?);
        }
        let alias = Alias { local, peer: None };
        // Every outgoing connection may come this way, and the kernel guards their ports.
        if chosen || local.port() != real_port {
            self.aliases.claim(caller.as_fd(), alias)?;
        } else {
            self.aliases.set(caller.as_fd(), alias)?;
        }
        Ok(Answer::Done)
    }

    pub(super) fn listen(&mut self, caller: &Caller) -> Result<Answer, Errno> {
        self.aliases.listen(caller.as_fd(), caller.call().arguments[1] as i32)?;
        Ok(Answer::Done)
    }

    pub(super) fn show_own_address(&self, trap: &Trap, caller: &Caller) -> Result<Answer, Errno> {
        let Some(alias) = self.aliases.of(caller.as_fd()) else { return Ok(Answer::Proceed) };
        caller.give_address(trap, alias.local).map(|()| Answer::Done)
    }

    pub(super) fn show_peer_address(&self, trap: &Trap, caller: &Caller) -> Result<Answer, Errno> {
        // Programs call this to learn whether they are connected, too.
        let peer = real_peer(caller).and_then(|_| self.aliases.of(caller.as_fd())?.peer);
        peer.map_or(Ok(Answer::Proceed), |peer| caller.give_address(trap, peer).map(|()| Answer::Done))
    }
}

fn overlap(one: SocketAddr, other: SocketAddr) -> bool {
    let (one, other) = (canonical(one), canonical(other));
    let either_is_wildcard = one.ip().is_unspecified() || other.ip().is_unspecified();
    one == other || either_is_wildcard && one.port() == other.port() && one.is_ipv4() == other.is_ipv4()
}
