//! The aliases of one host's sockets, and where its listeners really are.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::epoll;
use rustix::io::Errno;
use rustix::net::{self, sockopt};
use serde::{Deserialize, Serialize};

use crate::socket::{Cookie, canonical, real_address, wildcard_like};

/// Each table has an entry for at most twice as many sockets as were once open together, or this many.
const SMALL_TABLE: usize = 1024;

/// A socket's virtual addresses: those that its holder is shown. Part of the snapshot format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alias {
    /// Its own address.
    pub local: SocketAddr,
    /// Its peer's address, if it is connected.
    pub peer: Option<SocketAddr>,
}

/// The aliases of the open TCP sockets of one restarted host.
pub struct Aliases {
    sockets: WhileOpen<Alias>,
    /// Apart from the rest, since it is searched at every `connect`.
    claims: WhileOpen<Claim>,
    /// Whether other hosts come by IPv4, which IPv6 sockets must then be able to speak.
    dual_stack: bool,
}

/// A socket that listens, or has a port and may be about to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub alias: Alias,
    pub real: SocketAddr,
    pub listening: bool,
}

impl Aliases {
    /// `dual_stack` says that other hosts connect to this one by IPv4.
    pub fn new(dual_stack: bool) -> Result<Self, Errno> {
        Ok(Self { sockets: WhileOpen::new()?, claims: WhileOpen::new()?, dual_stack })
    }

    pub(crate) fn descriptors(&self) -> [RawFd; 2] {
        [self.sockets.epoll_set.as_raw_fd(), self.claims.epoll_set.as_raw_fd()]
    }

    pub(crate) fn all(&self) -> &HashMap<Cookie, Alias> {
        &self.sockets.entries
    }

    pub(crate) fn of(&self, socket: BorrowedFd) -> Option<Alias> {
        self.sockets.entries.get(&sockopt::socket_cookie(socket).ok()?).copied()
    }

    /// Gives a socket an alias, for as long as the socket is open.
    pub fn set(&mut self, socket: BorrowedFd, alias: Alias) -> Result<(), Errno> {
        self.sockets.insert(socket, alias)
    }

    pub(crate) fn forget(&mut self, socket: BorrowedFd) -> Result<(), Errno> {
        self.sockets.entries.remove(&sockopt::socket_cookie(socket)?);
        Ok(())
    }

    /// Binds a socket to the real `port`, or to any port if that is 0. The machine may not have the IP address of
    /// `virtual_address`, so every address but loopback becomes the wildcard.
    pub fn bind(&self, socket: BorrowedFd, virtual_address: SocketAddr, port: u16) -> Result<(), Errno> {
        if canonical(virtual_address).ip().is_loopback() {
            return net::bind(socket, &SocketAddr::new(virtual_address.ip(), port));
        }
        if self.dual_stack && virtual_address.is_ipv6() {
            sockopt::set_ipv6_v6only(socket, false)?;
        }
        net::bind(socket, &SocketAddr::new(wildcard_like(virtual_address), port))
    }

    /// Like [`set`](Self::set), and keeps other sockets from binding to the same virtual port.
    pub fn claim(&mut self, socket: BorrowedFd, alias: Alias) -> Result<(), Errno> {
        self.set(socket, alias)?;
        let (real, listening) = (real_address(socket)?, sockopt::socket_acceptconn(socket)?);
        self.claims.insert(socket, Claim { alias, real, listening })
    }

    /// Makes a socket listen, and claims its virtual address.
    pub fn listen(&mut self, socket: BorrowedFd, backlog: i32) -> Result<(), Errno> {
        net::listen(socket, backlog)?;
        self.claim(socket, self.of(socket).unwrap_or(Alias { local: real_address(socket)?, peer: None }))
    }

    pub(crate) fn listener(&self, cookie: Cookie) -> Option<Claim> {
        self.claims.entries.get(&cookie).copied().filter(|claim| claim.listening)
    }

    /// The claims whose sockets are still open.
    pub(crate) fn claims(&mut self) -> &HashMap<Cookie, Claim> {
        self.claims.sweep();
        &self.claims.entries
    }

    /// The listener that the kernel would choose for `wanted`, if the virtual addresses were real.
    pub(crate) fn listener_at(&mut self, wanted: SocketAddr) -> Option<Claim> {
        let closeness = |listener: &Claim| {
            let own = canonical(listener.alias.local);
            match (own.ip().is_unspecified(), own.is_ipv4(), wanted.is_ipv4()) {
                _ if !listener.listening || own.port() != wanted.port() => None,
                (false, ..) => (own.ip() == wanted.ip()).then_some(2),
                (true, true, false) => None,
                (true, own, wanted) => Some(u8::from(own == wanted)),
            }
        };
        let candidates =
            self.claims().values().filter_map(|listener| Some((closeness(listener)?, *listener)));
        candidates.max_by_key(|&(closeness, _)| closeness).map(|(_, listener)| listener)
    }
}

/// A table that forgets sockets once they are closed. Trapping `close` would slow ranks down, and holding a
/// socket would keep it open. But an epoll set holds its members weakly, and lists those that are left.
struct WhileOpen<T> {
    entries: HashMap<Cookie, T>,
    epoll_set: OwnedFd,
    sweep_at: usize,
}

impl<T> WhileOpen<T> {
    fn new() -> Result<Self, Errno> {
        let epoll_set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { entries: HashMap::new(), epoll_set, sweep_at: SMALL_TABLE })
    }

    fn insert(&mut self, socket: BorrowedFd, value: T) -> Result<(), Errno> {
        if self.entries.len() >= self.sweep_at {
            self.sweep();
        }
        let cookie = sockopt::socket_cookie(socket)?;
        match epoll::add(
            &self.epoll_set,
            socket,
            epoll::EventData::new_u64(cookie),
            epoll::EventFlags::ONESHOT,
        ) {
            Ok(()) | Err(Errno::EXIST) => self.entries.insert(cookie, value),
            Err(error) => return Err(error),
        };
        Ok(())
    }

    fn sweep(&mut self) {
        if let Ok(members) = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.epoll_set.as_raw_fd())) {
            let cookie = |rest: &str| u64::from_str_radix(rest.split_whitespace().next()?, 16).ok();
            let open: HashSet<_> = members.split("data:").skip(1).filter_map(cookie).collect();
            self.entries.retain(|cookie, _| open.contains(cookie));
        }
        self.sweep_at = SMALL_TABLE.max(2 * self.entries.len());
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn exact_listener_is_chosen_before_a_wildcard_and_a_closed_one_never() {
        let mut aliases = Aliases::new(false).unwrap();
        let [wildcard, exact] = ["[::]:7000", "10.1.1.1:7000"].map(|virtual_address| {
            let socket = TcpListener::bind("127.0.0.1:0").unwrap();
            aliases
                .set(socket.as_fd(), Alias { local: virtual_address.parse().unwrap(), peer: None })
                .unwrap();
            aliases.listen(socket.as_fd(), 1).unwrap();
            socket
        });
        let mut find = |wanted: &str| aliases.listener_at(wanted.parse().unwrap()).map(|found| found.real);
        assert_eq!(find("10.1.1.1:7000"), exact.local_addr().ok());
        assert_eq!(find("10.1.1.1:7001"), None);
        drop(exact);
        assert_eq!(find("10.1.1.1:7000"), wildcard.local_addr().ok());
    }
}
