//! Keeps a job's TCP addresses true wherever it runs.
//!
//! Ranks keep their first addresses for life. After a restart their sockets have other ones, so each socket
//! has an [`Alias`]: what its holder believes. A supervisor on each host answers the few calls that show or
//! take an address, and asks at the other hosts' doors where their listeners really are. The sockets are
//! still the kernel's own, connected rank to rank, and no call that moves data is trapped.

pub mod aliases;
pub mod cut;
pub mod door;
pub mod homes;
pub mod knock;
pub mod rejoin;
pub mod supervisor;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

/// A socket's addresses as its holder knows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alias {
    pub local: SocketAddr,
    pub peer: Option<SocketAddr>,
}

/// A socket's own address, as the kernel has it.
pub fn real_address(socket: impl AsFd) -> Result<SocketAddr, Errno> {
    net::getsockname(socket)?.try_into()
}

/// Its peer's, if it has one.
pub fn real_peer(socket: impl AsFd) -> Option<SocketAddr> {
    net::getpeername(socket).ok()??.try_into().ok()
}

/// The same for IPv4 whether it is seen as such or mapped into IPv6.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
        IpAddr::V6(_) => address,
    }
}

/// `address` as it is written for a socket of the same family as `model`.
pub fn in_form_of(model: SocketAddr, address: SocketAddr) -> SocketAddr {
    match (model, canonical(address)) {
        (SocketAddr::V6(_), SocketAddr::V4(v4)) => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        (_, address) => address,
    }
}

pub fn wildcard_like(model: SocketAddr) -> IpAddr {
    if model.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

pub fn loopback_like(model: SocketAddr) -> IpAddr {
    if model.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

pub fn family_of(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

/// Starts a connection without waiting for it. A failure may show only when the stream is first used.
fn dial(address: SocketAddr) -> Result<std::net::TcpStream, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family_of(address), SocketType::STREAM, flags, None)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error),
    }
}

/// Waits for any of the descriptors. Callers try them all afterwards, so waking early does no harm.
fn wait(descriptors: &mut [PollFd], limit: Option<Duration>) {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    let _ = rustix::event::poll(descriptors, limit.as_ref());
}
