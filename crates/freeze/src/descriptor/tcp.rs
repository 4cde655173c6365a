//! TCP listeners, and connections with both ends on this host, with the bytes on their way.
//!
//! Without root a send queue cannot be read. So the receiver's buffer is enlarged until everything has moved
//! over, and is then peeked at: the job loses nothing, whatever becomes of the snapshot.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sys::trace::descriptor::{set_socket_option, socket_option, unacknowledged_bytes};

use super::census::Held;
use super::socket_options::{Options, family_of, new_socket};
use super::{Id, Opened, address_taken, await_readiness, readiness};
use crate::error::{Error, Result};

/// How long bytes get to cross the loopback interface, and a connection to be made over it.
const PATIENCE: Duration = Duration::from_secs(3);

// The kernel's states, as `TCP_INFO` gives them.
const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
const SYN_RECEIVED: u8 = 3;
const CLOSED: u8 = 7;
const CLOSE_WAIT: u8 = 8;
const LISTENING: u8 = 10;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Sockets {
    unconnected: Vec<Unconnected>,
    connections: Vec<Connection>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Unconnected {
    id: Id,
    /// Port 0 if it is not bound.
    address: SocketAddr,
    /// Only if it listens.
    backlog: Option<u32>,
    options: Options,
}

#[derive(Debug, Serialize, Deserialize)]
struct Connection {
    near: End,
    /// Absent if it has been closed.
    far: Option<End>,
}

#[derive(Debug, Serialize, Deserialize)]
struct End {
    id: Id,
    address: SocketAddr,
    unread: ByteBuf,
    writing_shut: bool,
    options: Options,
}

/// A socket of the stopped job.
struct Live<'a> {
    held: &'a Held,
    state: u8,
    local: SocketAddr,
    peer: Option<SocketAddr>,
}

impl Sockets {
    pub fn capture(held: &[&Held]) -> Result<Self> {
        let (mut sockets, mut connected) = (Self::default(), Vec::new());
        for &held in held {
            // When the job is killed its ports linger in TIME_WAIT for a minute, and can be bound during
            // that time only if the old socket allowed it as well as the new one.
            sockopt::set_socket_reuseaddr(held, true)?;
            let (state, waiting, backlog) = tcp_info(held)?;
            let local = net::getsockname(held)?.try_into()?;
            let never_connected = state == CLOSED && !readiness(held)?.contains(PollFlags::RDHUP);
            if matches!(state, SYN_SENT | SYN_RECEIVED) || state == LISTENING && waiting > 0 {
                let why = format!("a TCP connection of {} at {local} has not been accepted yet", held.holder);
                return Err(Error::not_now(why));
            } else if state == LISTENING || never_connected {
                let (backlog, options) =
                    ((state == LISTENING).then_some(backlog), Options::capture(held.as_fd())?);
                sockets.unconnected.push(Unconnected { id: held.id, address: local, backlog, options });
            } else {
                let peer = net::getpeername(held).ok().flatten().map(TryInto::try_into).transpose()?;
                connected.push(Live { held, state, local, peer });
            }
        }

        let by_route: HashMap<_, _> = connected.iter().filter_map(|end| Some((end.route()?, end))).collect();
        for near in &connected {
            match near.route().and_then(|(local, peer)| by_route.get(&(peer, local))) {
                Some(far) if far.held.id < near.held.id => {}
                Some(far) => {
                    near.take_delivery_from(far)?;
                    far.take_delivery_from(near)?;
                    sockets.connections.push(Connection { near: near.capture()?, far: Some(far.capture()?) });
                }
                None => {
                    near.require_peer_closed()?;
                    sockets.connections.push(Connection { near: near.capture()?, far: None });
                }
            }
        }
        Ok(sockets)
    }

    pub fn restore(&self, opened: &mut Opened) -> Result<()> {
        // Connections first: each needs a listener of its own for a moment, often on a real one's port.
        self.connections.iter().try_for_each(|connection| connection.restore(opened))?;
        for Unconnected { id, address, backlog, options } in &self.unconnected {
            let socket = new_socket(family_of(*address), SocketType::STREAM)?;
            let taken = |error| address_taken(format_args!("TCP {address}"), error);
            options.restore(socket.as_fd())?;
            if address.port() != 0 {
                net::bind(&socket, address).map_err(taken)?;
            }
            if let Some(backlog) = backlog {
                net::listen(&socket, *backlog as i32).map_err(taken)?;
            }
            opened.insert(*id, socket)?;
        }
        Ok(())
    }
}

impl Live<'_> {
    /// Its own address and its peer's, the same whether it sees IPv4 as such or mapped into IPv6.
    fn route(&self) -> Option<(SocketAddr, SocketAddr)> {
        Some((canonical(self.local), canonical(self.peer?)))
    }

    fn require_peer_closed(&self) -> Result<()> {
        let Some(peer) =
            self.peer.filter(|_| !readiness(self.held).is_ok_and(|now| now.contains(PollFlags::RDHUP)))
        else {
            return Ok(());
        };
        Err(self.held.refused_as_outside(format_args!("a TCP connection to {}", canonical(peer))))
    }

    fn take_delivery_from(&self, sender: &Live) -> Result<()> {
        let undelivered = || unacknowledged_bytes(sender.held.as_fd());
        if undelivered()? == 0 {
            return Ok(());
        }
        let deadline = Instant::now() + PATIENCE;
        while undelivered()? > 0 {
            if Instant::now() > deadline {
                let (bytes, holder) = (undelivered()?, &self.held.holder);
                return Err(Error::not_now(format_args!(
                    "{holder} has no room for {bytes} bytes sent over TCP"
                )));
            }
            make_room(self.held.as_fd(), ioctl_fionread(self.held)? as usize + undelivered()?)?;
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    fn capture(&self) -> Result<End> {
        let mut unread = vec![0; ioctl_fionread(self.held)? as usize];
        if !unread.is_empty() {
            let (length, _) = net::recv(self.held, &mut unread[..], RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
            if length != unread.len() {
                return Err(Error::not_now(format_args!("{} has urgent TCP data to read", self.held.holder)));
            }
        }
        Ok(End {
            id: self.held.id,
            address: self.local,
            unread: unread.into(),
            writing_shut: !matches!(self.state, ESTABLISHED | CLOSE_WAIT),
            options: Options::capture(self.held.as_fd())?,
        })
    }
}

impl Connection {
    fn restore(&self, opened: &mut Opened) -> Result<()> {
        let near_address = self.near.address;
        let far_address = self.far.as_ref().map_or(on_loopback(near_address), |far| far.address);
        // Programs seldom look at a connection's addresses twice, so other ones are better than no restart.
        let (near, far) = connect_pair(near_address, far_address)
            .or_else(|_| connect_pair(on_loopback(near_address), on_loopback(far_address)))?;
        refill(&far, &near, &self.near.unread)?;
        if let Some(end) = &self.far {
            refill(&near, &far, &end.unread)?;
            end.finish(far, opened)?;
        }
        self.near.finish(near, opened)
    }
}

impl End {
    fn finish(&self, socket: OwnedFd, opened: &mut Opened) -> Result<()> {
        self.options.restore(socket.as_fd())?;
        if self.writing_shut {
            net::shutdown(&socket, Shutdown::Write)?;
        }
        opened.insert(self.id, socket)
    }
}

fn connect_pair(client_address: SocketAddr, server_address: SocketAddr) -> Result<(OwnedFd, OwnedFd)> {
    let bound = |address: SocketAddr| -> Result<(OwnedFd, SocketAddr)> {
        let socket = new_socket(family_of(address), SocketType::STREAM)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &address)?;
        let address = canonical(net::getsockname(&socket)?.try_into()?);
        Ok((socket, address))
    };
    let (listener, mut target) = bound(server_address)?;
    net::listen(&listener, 1)?;
    let (client, source) = bound(client_address)?;
    if let (SocketAddr::V6(_), IpAddr::V4(ip)) = (client_address, target.ip()) {
        target.set_ip(ip.to_ipv6_mapped().into());
    }
    sockopt::set_socket_timeout(&client, Timeout::Send, Some(PATIENCE))?;
    net::connect(&client, &target)?;
    sockopt::set_socket_timeout(&client, Timeout::Send, None)?;
    // Anyone may have connected in that moment, and must not be taken for the job's peer.
    while !await_readiness(&listener, PollFlags::IN, PATIENCE.as_secs() as i64)?.is_empty() {
        let (server, from) = net::acceptfrom_with(&listener, SocketFlags::CLOEXEC)?;
        if from.and_then(|from| from.try_into().ok()).map(canonical) == Some(source) {
            return Ok((client, server));
        }
    }
    Err(Errno::TIMEDOUT.into())
}

fn refill(sender: &OwnedFd, receiver: &OwnedFd, bytes: &[u8]) -> Result<()> {
    let (mut rest, mut deadline) = (bytes, Instant::now() + PATIENCE);
    while !rest.is_empty() {
        make_room(receiver.as_fd(), bytes.len())?;
        match net::send(sender, rest, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(sent) => (rest, deadline) = (&rest[sent..], Instant::now() + PATIENCE),
            Err(Errno::AGAIN) if Instant::now() < deadline => std::thread::sleep(Duration::from_micros(200)),
            Err(Errno::AGAIN) => {
                let why = format!("a TCP connection does not take back the {} bytes it held", bytes.len());
                return Err(Error::unfit(
                    why,
                    "raise the sysctl net.ipv4.tcp_rmem to what the first host had",
                ));
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Grows a receive buffer, and tells the sender. A high low-water mark does that up to `tcp_rmem`'s maximum,
/// far beyond what `SO_RCVBUF` may ask for, and without switching the kernel's tuning off.
fn make_room(receiver: BorrowedFd, bytes: usize) -> Result<()> {
    let set_mark = |mark: &[u8]| set_socket_option(receiver, libc::SOL_SOCKET, libc::SO_RCVLOWAT, mark);
    let before = socket_option(receiver, libc::SOL_SOCKET, libc::SO_RCVLOWAT)?;
    set_mark(&i32::try_from(2 * bytes).unwrap_or(i32::MAX).to_ne_bytes())?;
    set_mark(&before)?;
    // The first sends an acknowledgement that was being delayed, the second announces the wider window.
    sockopt::set_tcp_quickack(receiver, true)?;
    if ioctl_fionread(receiver)? > 0 {
        net::recv(receiver, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
    }
    Ok(())
}

/// The state and, for a listener, how many connections wait and how many may.
fn tcp_info(socket: &Held) -> Result<(u8, u32, u32)> {
    let info = socket_option(socket.as_fd(), libc::IPPROTO_TCP, libc::TCP_INFO)?;
    let word = |at: usize| Some(u32::from_ne_bytes(*info.get(at..)?.first_chunk()?));
    let fields = || Some((*info.first()?, word(24)?, word(28)?));
    fields().ok_or_else(|| Error::failed("the kernel does not tell its state"))
}

fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
        IpAddr::V6(_) => address,
    }
}

/// Any port of the loopback interface, in the same form as `address`.
fn on_loopback(address: SocketAddr) -> SocketAddr {
    let ip: IpAddr = match address.ip() {
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        ip if ip.to_canonical().is_ipv4() => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    };
    SocketAddr::new(ip, 0)
}
