//! Which user holds the other end of a loopback TCP connection.

use std::io::{self, BufRead, BufReader};
use std::net::{SocketAddr, SocketAddrV4, TcpStream};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

/// The user who made the far end of `stream`, an IPv4 connection within this host. `None` if no process
/// holds that end any more: the kernel then reports root for it, whoever made it.
pub fn tcp_user(stream: &TcpStream) -> io::Result<Option<u32>> {
    let (SocketAddr::V4(near), SocketAddr::V4(far)) = (stream.local_addr()?, stream.peer_addr()?) else {
        return Ok(None);
    };
    // Some kernels and sandboxes have no socket diagnostics. The table works everywhere, but slowly.
    let found = by_diagnostics(far, near).or_else(|_| by_table(far, near))?;
    Ok(found.filter(|socket| socket.inode != 0).map(|socket| socket.uid))
}

#[derive(Debug, PartialEq)]
struct Socket {
    uid: u32,
    inode: u32,
}

/// The user who made the far end of a Unix socket, and the process, unless that is in another pid namespace.
pub fn unix_user(socket: impl std::os::fd::AsFd) -> io::Result<(u32, Option<rustix::process::Pid>)> {
    let (mut peer, mut length) =
        (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    let fd = std::os::fd::AsRawFd::as_raw_fd(&socket.as_fd());
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `peer`. Rustix's wrapper has no room
    // for a pid of 0.
    crate::checked(unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length)
    })?;
    Ok((peer.uid, rustix::process::Pid::from_raw(peer.pid)))
}

/// Asks for one socket, with `inet_diag_req_v2` of sock_diag(7).
fn by_diagnostics(local: SocketAddrV4, remote: SocketAddrV4) -> io::Result<Option<Socket>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const HEADER: usize = 16;
    let mut request = [0; HEADER + 56];
    let length = request.len() as u32;
    request[0..4].copy_from_slice(&length.to_ne_bytes());
    request[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    let body = &mut request[HEADER..];
    body[0..2].copy_from_slice(&[libc::AF_INET as u8, libc::IPPROTO_TCP as u8]);
    body[4..8].fill(0xff); // in any state
    body[8..10].copy_from_slice(&local.port().to_be_bytes());
    body[10..12].copy_from_slice(&remote.port().to_be_bytes());
    body[12..16].copy_from_slice(&local.ip().octets());
    body[28..32].copy_from_slice(&remote.ip().octets());
    body[48..56].fill(0xff); // with any cookie

    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    rustix::net::send(&socket, &request, SendFlags::empty())?;
    let mut reply = [0; HEADER + 72];
    let (length, _) = rustix::net::recv(&socket, &mut reply, RecvFlags::DONTWAIT)?;
    if length < reply.len() || reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return Err(io::ErrorKind::NotFound.into());
    }
    let body = &reply[HEADER..];
    let word = |at: usize| u32::from_ne_bytes([body[at], body[at + 1], body[at + 2], body[at + 3]]);
    // Where the connection is gone, the kernel offers a listener on the same port instead.
    Ok((body[6..8] == remote.port().to_be_bytes()).then(|| Socket { uid: word(64), inode: word(68) }))
}

fn by_table(local: SocketAddrV4, remote: SocketAddrV4) -> io::Result<Option<Socket>> {
    let written =
        |end: SocketAddrV4| format!("{:08X}:{:04X}", u32::from_ne_bytes(end.ip().octets()), end.port());
    let ends = [written(local), written(remote)];
    for line in BufReader::new(std::fs::File::open("/proc/net/tcp")?).lines() {
        let line = line?;
        if let [_, local, remote, _, _, _, _, uid, _, inode, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
            && [local, remote] == ends
        {
            return Ok(uid.parse().ok().zip(inode.parse().ok()).map(|(uid, inode)| Socket { uid, inode }));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn the_far_end_has_a_user_only_while_it_is_held() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (server, SocketAddr::V4(far)) = listener.accept().unwrap() else { unreachable!() };
        let SocketAddr::V4(near) = server.local_addr().unwrap() else { unreachable!() };
        let me = rustix::process::geteuid().as_raw();
        assert_eq!(tcp_user(&server).unwrap(), Some(me));
        assert_eq!(by_table(far, near).unwrap().map(|socket| socket.uid), Some(me));
        drop(client);
        assert_eq!(tcp_user(&server).unwrap(), None);
    }
}
