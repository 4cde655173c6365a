//! A store that one of its users serves over TCP, or that PyTorch does.

mod client;
mod proof;
mod protocol;
mod server;
mod table;

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use self::client::{Access, Connection};
use self::server::Server;
use crate::deadline::Deadline;
use crate::process_local::ProcessLocal;
use crate::{Error, Store, WaitLimit, limits};

/// Each thread that is in a call has a connection of its own. So many are kept for later calls.
const MAX_IDLE_CONNECTIONS: usize = 4;

/// Whether this process serves a [`Tcp`] store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serve {
    /// If it is on the store's host, and the first there to take the port.
    IfFirst,
    /// It does, or fails.
    Yes,
    /// Another does.
    No,
    /// Another does, which may be PyTorch's `TCPStore`. **That lets in whoever reaches its port.**
    PyTorch,
}

/// A store that one of its users serves, on a thread.
///
/// Dropping the store that serves waits while others are using it, for at most ten seconds. The thread then goes
/// on until the last of them has left, or the process ends.
///
/// The server and its clients prove to each other that they have the user's [`Secret`](crate::Secret). A server that
/// proves nothing, as PyTorch's does, has to be this user's process on this host, or be allowed by [`Serve::PyTorch`].
pub struct Tcp {
    host: String,
    address: SocketAddr,
    access: Access,
    idle: Mutex<Vec<ProcessLocal<Connection>>>,
    /// Last, so that this store's own connections are closed before it waits for the others.
    server: Option<Server>,
}

impl Tcp {
    /// Serves the store or connects to it, as soon as somebody serves it. A server may ask for port 0.
    ///
    /// A server listens on `host` alone if that is an address of this host, or `localhost`. Otherwise it listens
    /// on all addresses, since a host's name often means loopback to that host.
    pub fn open(host: &str, port: u16, serve: Serve, limit: WaitLimit) -> Result<Self, Error> {
        Self::open_within(host, port, serve, &Deadline::new(limit))
    }

    pub(crate) fn open_within(
        host: &str,
        port: u16,
        serve: Serve,
        deadline: &Deadline,
    ) -> Result<Self, Error> {
        Self::open_first(host, port, &[serve], deadline)
    }

    /// Opens the store in the first of these `ways` that works.
    pub(crate) fn open_first(
        host: &str,
        port: u16,
        ways: &[Serve],
        deadline: &Deadline,
    ) -> Result<Self, Error> {
        let mut problem = io::Error::from(ErrorKind::TimedOut);
        let attempt = || {
            let untried = Err(ErrorKind::InvalidInput.into());
            ways.iter().fold(untried, |so_far: io::Result<Self>, &way| {
                so_far.or_else(|_| Self::try_open(host, port, way))
            })
        };
        let opened = deadline.poll(|| match attempt() {
            Ok(store) => Ok(Some(store)),
            Err(error) if client::is_refusal(&error) => {
                Err(Error::Invalid(format!("cannot use the store at {}: {error}", name(host, port))))
            }
            Err(error) if ways == [Serve::Yes] => Err(Error::other(format!(
                "cannot serve the store at {}: {error}\n  help: choose another port",
                name(host, port)
            ))),
            Err(error) => {
                problem = error;
                Ok(None)
            }
        })?;
        opened.ok_or_else(|| {
            Error::Absent(format!(
                "found no store at {} within {:.1?}: {problem}\n  \
                 help: check that a rank has started on that host, and that no other program has the port",
                name(host, port),
                deadline.timeout()
            ))
        })
    }

    /// The server's port.
    pub fn port(&self) -> u16 {
        self.address.port()
    }

    /// Whether this store is the one that serves.
    pub fn is_server(&self) -> bool {
        self.server.is_some()
    }

    /// Gives up the port at once if this store serves, whoever is connected.
    pub(crate) fn close(mut self) {
        if let Some(server) = self.server.take() {
            server.stop();
        }
    }

    fn try_open(host: &str, port: u16, serve: Serve) -> io::Result<Self> {
        let access = Access::new(serve == Serve::PyTorch);
        let addresses = (host, port).to_socket_addrs().map(Vec::from_iter);
        // Only an address of this host can be bound.
        let own = addresses.iter().flatten().map(SocketAddr::ip).find(|&ip| UdpSocket::bind((ip, 0)).is_ok());
        let listener = match serve {
            Serve::Yes => Some(listen(host, own, port)?),
            Serve::IfFirst => own.and_then(|_| listen(host, own, port).ok()),
            Serve::No | Serve::PyTorch => None,
        };
        let (addresses, server) = match listener {
            Some(listener) => {
                let mut address = listener.local_addr()?;
                if address.ip().is_unspecified() {
                    address.set_ip(own.unwrap_or(Ipv4Addr::LOCALHOST.into()));
                }
                (vec![address], Some(Server::start(listener, Some(access.key()?))?))
            }
            None => (addresses?, None),
        };
        let mut problem = io::Error::other("the name has no address");
        for address in addresses {
            match Connection::open(address, &access) {
                Ok(first) => {
                    return Ok(Self {
                        host: host.to_owned(),
                        address,
                        access,
                        idle: Mutex::new(vec![ProcessLocal::new(first)]),
                        server,
                    });
                }
                Err(_) if client::is_refusal(&problem) => {}
                Err(error) => problem = error,
            }
        }
        Err(problem)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<ProcessLocal<Connection>>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ask<T>(&self, request: impl FnOnce(&mut Connection) -> io::Result<T>) -> Result<T, Error> {
        let kept = self.idle().pop().and_then(ProcessLocal::take);
        let asked = kept.map_or_else(|| Connection::open(self.address, &self.access), Ok).and_then(
            |mut connection| {
                let answer = request(&mut connection)?;
                let mut idle = self.idle();
                if idle.len() < MAX_IDLE_CONNECTIONS {
                    idle.push(ProcessLocal::new(connection));
                }
                Ok(answer)
            },
        );
        asked.map_err(|error| {
            Error::other(format!(
                "lost the store at {}: {error}\n  \
                 help: the process that serves it has to run until all have met, and holds at most {} MiB",
                name(&self.host, self.port()),
                table::MAX_BYTES >> 20
            ))
        })
    }
}

impl Store for Tcp {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        limits::check(key, value)?;
        self.ask(|connection| connection.set(key, value))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        limits::check(key, &[])?;
        self.ask(|connection| connection.get(key))
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, Error> {
        limits::check(key, &[])?;
        self.ask(|connection| connection.wait(key, timeout))?.ok_or_else(|| Error::timeout(key, timeout))
    }
}

/// The store that `torchrun`'s agent serves to PyTorch's workers. **It lets in whoever reaches its port**, as that does.
pub struct AgentStore {
    server: Option<Server>,
    has_told: Cell<bool>,
}

impl AgentStore {
    /// Serves an empty store on all of this host's addresses, until it is dropped.
    pub fn serve(port: u16) -> io::Result<Self> {
        let listener = listen("", None, port).map_err(|error| {
            io::Error::new(error.kind(), format!("port {port}, for PyTorch's store: {error}"))
        })?;
        Ok(Self { server: Some(Server::start(listener, None)?), has_told: Cell::new(false) })
    }

    /// Whether it has hung up on a client, for a request that it cannot serve. This is true only once.
    pub fn has_refused(&self) -> bool {
        self.server.as_ref().is_some_and(|server| server.refusals() > 0) && !self.has_told.replace(true)
    }
}

impl Drop for AgentStore {
    fn drop(&mut self) {
        self.server.take().into_iter().for_each(Server::stop);
    }
}

fn listen(host: &str, own: Option<IpAddr>, port: u16) -> io::Result<TcpListener> {
    let listener = match own {
        Some(ip) if host == "localhost" || host.parse::<IpAddr>().is_ok() => TcpListener::bind((ip, port)),
        _ => match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)) {
            Err(error) if error.kind() != ErrorKind::AddrInUse => {
                TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
            }
            both_families => both_families,
        },
    }?;
    // Every rank connects at once. The kernel cuts this down to what it allows.
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

fn name(host: &str, port: u16) -> String {
    if host.contains(':') { format!("tcp://[{host}]:{port}") } else { format!("tcp://{host}:{port}") }
}
