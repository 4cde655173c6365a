//! The TCP sockets of a stopped job: their states, and bringing the bytes on their way to rest.
//!
//! Without root a send queue cannot be read. So the receiver's buffer is enlarged until everything has moved
//! over, and is then peeked at: the job loses nothing, whatever becomes of the snapshot.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Instant;

use netvirt::Alias;
use netvirt::socket::Cookie;
use netvirt::socket::{canonical, real_address, real_peer};
use netvirt::{HostConnections, Route, UnpairedEnd};
use procfs::net::TcpState;
use rustix::event::PollFlags;
use rustix::io::ioctl_fionread;
use rustix::net::{self, RecvFlags, sockopt};
use sys::socket::{grow_receive_buffer, socket_option, unacknowledged_bytes};

use super::buffers::{INTERVAL, TIMEOUT, largest_send_queue};
use crate::descriptor::description::{Description, readiness};
use crate::error::{During, Error, Result};

/// The most closed sockets that a host reports. A connection to one beyond these is taken to lead outside.
const MAX_CLOSING: usize = 1 << 16;

// The kernel's states, as `TCP_INFO` gives them.
const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
const SYN_RECEIVED: u8 = 3;
const CLOSED: u8 = 7;
const CLOSE_WAIT: u8 = 8;
const LISTENING: u8 = 10;

pub struct LiveSocket<'a> {
    pub description: &'a Description,
    pub cookie: Cookie,
    pub alias: Alias,
    pub role: Role,
    /// The index of its peer, if that is on this host.
    pub far: Option<usize>,
    real: SocketAddr,
    route: Option<Route>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Unconnected,
    Listening {
        backlog: u32,
    },
    Connected {
        writing_shut: bool,
    },
    /// It has a connection that is half open or not yet accepted, or that has just failed to open.
    Opening,
}

/// Looks at each socket, and finds those that are each other's peers.
pub fn examine<'a>(
    description: &[&'a Description],
    aliases: &HashMap<Cookie, Alias>,
) -> Result<Vec<LiveSocket<'a>>> {
    let mut all = description
        .iter()
        .map(|description| LiveSocket::examine(description, aliases))
        .collect::<Result<Vec<_>>>()?;
    let by_route: HashMap<_, _> =
        all.iter().enumerate().filter_map(|(at, one)| Some((one.route?, at))).collect();
    for socket in &mut all {
        socket.far = socket.route.and_then(|(local, peer)| by_route.get(&(peer, local)).copied());
    }
    Ok(all)
}

/// Empties the send queues as far as the receivers allow, and lists what only other hosts can account for.
pub fn settle(all: &[LiveSocket]) -> Result<HostConnections> {
    // First of all, since other hosts wait for it. How much they have queued cannot be seen from here.
    let unpaired = || all.iter().filter(|socket| socket.far.is_none() && socket.route.is_some());
    let largest = largest_send_queue();
    for socket in unpaired() {
        let unread = ioctl_fionread(socket.description)? as usize;
        grow_receive_buffer(socket.description.as_fd(), if unread > 0 { unread + largest } else { 0 })?;
    }
    if let Some(opening) = all.iter().find(|socket| socket.role == Role::Opening) {
        return Err(opening.not_now("is still being opened"));
    }
    await_delivery(all)?;

    let is_listening = |socket: &&LiveSocket| matches!(socket.role, Role::Listening { .. });
    let interfaces = sys::interface::addresses().during("list the network interfaces")?;
    Ok(HostConnections {
        unpaired: unpaired()
            .filter_map(|socket| socket.as_unpaired_end().transpose())
            .collect::<Result<_>>()?,
        closing: Vec::new(),
        listening: all.iter().filter(is_listening).map(|socket| canonical(socket.real)).collect(),
        addresses: interfaces.into_iter().map(|interface| interface.ip).collect(),
    })
}

fn await_delivery(all: &[LiveSocket]) -> Result<()> {
    let mut sending: Vec<_> = all.iter().filter(|socket| socket.route.is_some()).collect();
    let (mut least, mut deadline) = (usize::MAX, Instant::now());
    loop {
        let mut total = 0;
        for sender in std::mem::take(&mut sending) {
            let bytes @ 1.. = sender.undelivered()? else { continue };
            if let Some(far) = sender.far.map(|far| all[far].description) {
                grow_receive_buffer(far.as_fd(), ioctl_fionread(far)? as usize + bytes)?;
            }
            total += bytes;
            sending.push(sender);
        }
        if total < least {
            (least, deadline) = (total, Instant::now() + TIMEOUT);
        }
        if total == 0 || Instant::now() > deadline {
            let stuck = sending.iter().find(|sender| sender.far.is_some());
            return stuck
                .map_or(Ok(()), |stuck| Err(stuck.not_now("holds more than the receiver has room for")));
        }
        std::thread::sleep(INTERVAL);
    }
}

/// The connections of this machine that no process holds any more, and that are not over yet. The kernel goes through
/// all its buckets for this, which takes milliseconds.
pub fn closing_connections() -> Vec<Route> {
    use TcpState::{Closing, FinWait1, FinWait2, LastAck};
    let table = [procfs::net::tcp, procfs::net::tcp6].into_iter().flat_map(|read| read().unwrap_or_default());
    let orphans =
        table.filter(|one| one.inode == 0 && matches!(one.state, FinWait1 | FinWait2 | Closing | LastAck));
    orphans
        .map(|one| (canonical(one.local_address), canonical(one.remote_address)))
        .take(MAX_CLOSING)
        .collect()
}

impl<'a> LiveSocket<'a> {
    fn examine(description: &'a Description, aliases: &HashMap<Cookie, Alias>) -> Result<Self> {
        let TcpInfo { state, waiting, backlog, acknowledged } = TcpInfo::of(description)?;
        let (cookie, real, peer, ready) = (
            sockopt::socket_cookie(description)?,
            real_address(description)?,
            real_peer(description),
            readiness(description)?,
        );
        let role = match state {
            SYN_SENT | SYN_RECEIVED => Role::Opening,
            LISTENING if waiting > 0 => Role::Opening,
            LISTENING => Role::Listening { backlog },
            // The error of a failed `connect` cannot be put back, and its caller is about to ask for it.
            CLOSED if ready.contains(PollFlags::ERR) && acknowledged == 0 && description.belongs_to_job() => {
                Role::Opening
            }
            CLOSED if !ready.contains(PollFlags::RDHUP) => Role::Unconnected,
            _ => Role::Connected { writing_shut: !matches!(state, ESTABLISHED | CLOSE_WAIT) },
        };
        let alias = aliases.get(&cookie).copied().unwrap_or(Alias { local: real, peer });
        let route = peer.map(|peer| (canonical(real), canonical(peer)));
        Ok(Self { description, cookie, alias, role, far: None, real, route })
    }

    /// Copies its receive queue without consuming it.
    pub fn unread(&self) -> Result<Vec<u8>> {
        let mut unread = vec![0; ioctl_fionread(self.description)? as usize];
        let peek = |into: &mut [u8]| net::recv(self.description, into, RecvFlags::PEEK | RecvFlags::DONTWAIT);
        if readiness(self.description)?.contains(PollFlags::PRI)
            || !unread.is_empty() && peek(&mut unread)?.0 < unread.len()
        {
            return Err(self.not_now("has urgent data to be read"));
        }
        Ok(unread)
    }

    pub fn peer_has_closed(&self) -> Result<bool> {
        Ok(readiness(self.description)?.contains(PollFlags::RDHUP))
    }

    pub fn not_now(&self, what: &str) -> Error {
        let (holder, address) = (self.description.holder(), canonical(self.alias.local));
        Error::not_now(format_args!("a TCP connection of {holder} at {address} {what}"))
    }

    fn undelivered(&self) -> Result<usize> {
        // A reset throws the queue away, but not its count.
        Ok(match unacknowledged_bytes(self.description.as_fd())? {
            bytes if bytes > 0 && TcpInfo::of(self.description)?.state != CLOSED => bytes,
            _ => 0,
        })
    }

    fn as_unpaired_end(&self) -> Result<Option<UnpairedEnd>> {
        let Some(route) = self.route else { return Ok(None) };
        Ok(Some(UnpairedEnd {
            cookie: self.cookie,
            route,
            holder: self.description.holder().to_owned(),
            virtual_peer: self.alias.peer.map_or(route.1, canonical),
            peer_has_closed: self.peer_has_closed()?,
            undelivered: self.undelivered()?,
        }))
    }
}

/// Some fields of the kernel's `tcp_info`.
struct TcpInfo {
    state: u8,
    /// For a listener: how many connections wait, and how many may.
    waiting: u32,
    backlog: u32,
    /// How many bytes the peer has acknowledged. The SYN of a `connect` counts as one.
    acknowledged: u64,
}

impl TcpInfo {
    fn of(socket: &Description) -> Result<Self> {
        let info = socket_option(socket.as_fd(), libc::IPPROTO_TCP, libc::TCP_INFO)?;
        let word = |at: usize| Some(u32::from_ne_bytes(*info.get(at..)?.first_chunk()?));
        let fields = || {
            let acknowledged = u64::from_ne_bytes(*info.get(120..)?.first_chunk()?);
            Some(Self { state: *info.first()?, waiting: word(24)?, backlog: word(28)?, acknowledged })
        };
        fields().ok_or_else(|| Error::failed("the kernel does not tell its state"))
    }
}
