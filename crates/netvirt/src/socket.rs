//! Socket addresses of either family, and the few socket calls that several modules make.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// The kernel's number for a socket, which it never gives to another.
pub type Cookie = u64;

/// A socket's own address, as the kernel has it.
pub fn real_address(socket: impl AsFd) -> Result<SocketAddr, Errno> {
    net::getsockname(socket)?.try_into()
}

/// Its peer's address as the kernel has it, if it is connected.
pub fn real_peer(socket: impl AsFd) -> Option<SocketAddr> {
    net::getpeername(socket).ok()??.try_into().ok()
}

/// Turns an IPv4 address that is mapped into IPv6 back into plain IPv4, so that addresses can be compared.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
        IpAddr::V6(_) => address,
    }
}

/// `address` as it is written for a socket of the same family as `model`.
pub(crate) fn in_form_of(model: SocketAddr, address: SocketAddr) -> SocketAddr {
    match (model, canonical(address)) {
        (SocketAddr::V6(_), SocketAddr::V4(v4)) => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        (_, address) => address,
    }
}

/// The wildcard address of the same family as `model`.
pub fn wildcard_like(model: SocketAddr) -> IpAddr {
    if model.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

pub(crate) fn loopback_like(model: SocketAddr) -> IpAddr {
    if model.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

/// The family that a socket needs for this address.
pub fn family_of(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

/// Starts a connection without waiting for it. A failure may show only when the stream is first used.
pub(crate) fn dial(address: SocketAddr) -> Result<std::net::TcpStream, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family_of(address), SocketType::STREAM, flags, None)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error),
    }
}

/// Waits for any of the descriptors. Callers try them all afterwards, so waking early does no harm.
pub(crate) fn wait(descriptors: &mut [PollFd], limit: Option<Duration>) {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    let _ = rustix::event::poll(descriptors, limit.as_ref());
}
