//! A thread in a trapped call on a TCP socket, and the socket addresses in its memory.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{ipproto, sockopt};
use rustix::process::Pid;
use sys::descriptor::take_descriptor;
use sys::memory::{Address, Memory};
use sys::seccomp::{Call, Trap};
use sys::status::Status;

use crate::socket::real_address;

/// Every trapped call takes a socket, then perhaps an address and its length.
pub struct Caller {
    call: Call,
    /// Our duplicate: what is done to it is done to the rank's own socket, whose epoll entries stay good.
    socket: OwnedFd,
    memory: Memory,
}

impl Caller {
    /// `process` is the one that the thread belongs to, if that is known already.
    pub fn of(trap: &Trap, call: Call, process: Option<Pid>) -> Option<Self> {
        let thread = call.thread?;
        let take = |process| take_descriptor(process, call.arguments[0] as i32).ok();
        let socket = take(process.unwrap_or(thread)).or_else(|| match process {
            Some(_) => None,
            None => take(Status::of(thread).ok()?.process()?),
        })?;
        // Other families use the same number for protocols of their own.
        let is_tcp =
            sockopt::socket_protocol(&socket) == Ok(Some(ipproto::TCP)) && real_address(&socket).is_ok();
        (is_tcp && trap.is_waiting(&call)).then_some(Self { call, socket, memory: Memory(thread) })
    }

    pub fn call(&self) -> &Call {
        &self.call
    }

    pub fn blocks(&self) -> Result<bool, Errno> {
        Ok(!rustix::fs::fcntl_getfl(self)?.contains(OFlags::NONBLOCK))
    }

    /// The address that the thread passed, unless it cannot be read or is not of the socket's family.
    pub fn given_address(&self) -> Option<SocketAddr> {
        let [_, pointer, length, ..] = self.call.arguments;
        let mut bytes = [0; size_of::<libc::sockaddr_in6>()];
        let length = bytes.len().min(length as u32 as usize);
        self.memory.read(Address(pointer), &mut bytes[..length]).ok()?;
        decode(&bytes[..length])
            .filter(|given| real_address(self).is_ok_and(|own| own.is_ipv4() == given.is_ipv4()))
    }

    /// Returns an address to the thread, cut to the length of its buffer.
    pub fn give_address(&self, trap: &Trap, address: SocketAddr) -> Result<(), Errno> {
        let [_, pointer, length_pointer, ..] = self.call.arguments.map(Address);
        let (bytes, mut room) = (encode(address), [0; 4]);
        self.memory.read(length_pointer, &mut room).map_err(|_| Errno::FAULT)?;
        let room = usize::try_from(i32::from_ne_bytes(room)).map_err(|_| Errno::INVAL)?;
        if !trap.is_waiting(&self.call) {
            return Err(Errno::INTR);
        }
        self.memory.write(pointer, &bytes[..room.min(bytes.len())]).map_err(|_| Errno::FAULT)?;
        self.memory.write(length_pointer, &(bytes.len() as u32).to_ne_bytes()).map_err(|_| Errno::FAULT)
    }
}

impl AsFd for Caller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn decode(bytes: &[u8]) -> Option<SocketAddr> {
    let (family, rest) = bytes.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let (word, rest) = rest.split_first_chunk()?;
    let port = u16::from_be_bytes(*port);
    match u16::from_ne_bytes(*family).into() {
        libc::AF_INET if bytes.len() >= size_of::<libc::sockaddr_in>() => {
            Some((Ipv4Addr::from(*word), port).into())
        }
        libc::AF_INET6 => {
            Some(SocketAddrV6::new(Ipv6Addr::from(*rest.first_chunk::<16>()?), port, 0, 0).into())
        }
        _ => None,
    }
}

pub fn encode(address: SocketAddr) -> Vec<u8> {
    let start = |family: i32| [(family as u16).to_ne_bytes(), address.port().to_be_bytes()].concat();
    match address {
        SocketAddr::V4(v4) => [&start(libc::AF_INET)[..], &v4.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(v6) => {
            [&start(libc::AF_INET6)[..], &[0; 4], &v6.ip().octets(), &v6.scope_id().to_ne_bytes()].concat()
        }
    }
}
