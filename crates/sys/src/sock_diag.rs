//! Asks the kernel about one socket, with sock_diag(7).

use std::io;
use std::net::SocketAddrV4;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const ANY_STATE: [u8; 4] = [0xff; 4];
const ANY_COOKIE: [u8; 8] = [0xff; 8];

/// The state of a Unix socket that no socket option shows.
#[derive(Debug, Default)]
pub struct UnixSocket {
    /// The peer's inode, which is 0 if the peer is closed or has not been accepted yet.
    pub peer: Option<u64>,
    /// For a listener, how many connections wait to be accepted.
    pub waiting: u32,
    /// For a listener, how many connections may wait.
    pub backlog: u32,
    /// Whether it has been shut down for reading.
    pub reading_shut: bool,
    /// Whether it has been shut down for writing.
    pub writing_shut: bool,
}

/// Who made a TCP socket.
#[derive(Debug, PartialEq)]
pub(crate) struct TcpSocket {
    pub uid: u32,
    /// 0 if no process holds the socket.
    pub inode: u32,
}

/// Describes the Unix socket with this inode. Needs the kernel module `unix_diag`.
pub fn unix_socket(inode: u64) -> io::Result<UnixSocket> {
    const SHOW_PEER_AND_QUEUES: u32 = 0x04 | 0x10;
    let reply = query(&[
        &[libc::AF_UNIX as u8, 0, 0, 0],
        &ANY_STATE,
        &(inode as u32).to_ne_bytes(),
        &SHOW_PEER_AND_QUEUES.to_ne_bytes(),
        &ANY_COOKIE,
    ])?;
    parse_unix(&reply).ok_or_else(malformed)
}

/// Reads the attributes that follow a `unix_diag_msg`.
fn parse_unix(reply: &[u8]) -> Option<UnixSocket> {
    const MESSAGE: usize = 16;
    const PEER: u16 = 2;
    const QUEUES: u16 = 4;
    const SHUTDOWN: u16 = 6;
    let (mut socket, mut at) = (UnixSocket::default(), MESSAGE);
    while let Some(length @ 4..) = half(reply, at) {
        match half(reply, at + 2)? {
            PEER => socket.peer = Some(word(reply, at + 4)?.into()),
            QUEUES => (socket.waiting, socket.backlog) = (word(reply, at + 4)?, word(reply, at + 8)?),
            SHUTDOWN => {
                let bits = reply.get(at + 4)?;
                (socket.reading_shut, socket.writing_shut) = (bits & 1 != 0, bits & 2 != 0);
            }
            _ => {}
        }
        at += usize::from(length).next_multiple_of(4);
    }
    Some(socket)
}

/// Describes the TCP socket with these two addresses.
pub(crate) fn tcp_socket(local: SocketAddrV4, remote: SocketAddrV4) -> io::Result<Option<TcpSocket>> {
    let (padding, any_interface) = ([0; 12], [0; 4]);
    let reply = query(&[
        &[libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &ANY_STATE,
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &local.ip().octets(),
        &padding,
        &remote.ip().octets(),
        &padding,
        &any_interface,
        &ANY_COOKIE,
    ])?;
    // The reply is an `inet_diag_msg`.
    let (uid, inode) = word(&reply, 64).zip(word(&reply, 68)).ok_or_else(malformed)?;
    // Where the connection is gone, the kernel offers a listener on the same port instead.
    Ok((reply[6..8] == remote.port().to_be_bytes()).then_some(TcpSocket { uid, inode }))
}

/// Sends a request that consists of these `fields`, and returns the reply without its netlink header.
fn query(fields: &[&[u8]]) -> io::Result<Vec<u8>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const HEADER: usize = 16;
    let body = fields.concat();
    let request = [
        &((HEADER + body.len()) as u32).to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &body,
    ];
    let protocol = Some(netlink::SOCK_DIAG);
    let link = net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    net::send(&link, &request.concat(), SendFlags::empty())?;
    let mut reply = [0; 512];
    // The kernel has queued its reply by the time that `send` returns.
    let (length, _) = net::recv(&link, &mut reply, RecvFlags::DONTWAIT)?;
    let body = reply.get(HEADER..length).ok_or_else(malformed)?;
    if half(&reply, 4) == Some(SOCK_DIAG_BY_FAMILY) {
        return Ok(body.to_vec());
    }
    Err(word(body, 0).map_or_else(malformed, |error| io::Error::from_raw_os_error(-(error as i32))))
}

fn half(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn malformed() -> io::Error {
    io::ErrorKind::InvalidData.into()
}
