//! Which user holds the other end of a Unix socket or a loopback TCP connection.

use std::io::{self, BufRead, BufReader};
use std::net::{SocketAddr, SocketAddrV4, TcpStream};

use crate::sock_diag::{TcpSocket, tcp_socket};

/// The user who made the far end of `stream`, an IPv4 connection within this host. `None` if no process
/// holds that end any more: the kernel then reports root for it, whoever made it.
pub fn tcp_user(stream: &TcpStream) -> io::Result<Option<u32>> {
    let (SocketAddr::V4(near), SocketAddr::V4(far)) = (stream.local_addr()?, stream.peer_addr()?) else {
        return Ok(None);
    };
    // Some kernels and sandboxes have no socket diagnostics. The table works everywhere, but slowly.
    let found = tcp_socket(far, near).or_else(|_| by_table(far, near))?;
    Ok(found.filter(|socket| socket.inode != 0).map(|socket| socket.uid))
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

fn by_table(local: SocketAddrV4, remote: SocketAddrV4) -> io::Result<Option<TcpSocket>> {
    let written =
        |end: SocketAddrV4| format!("{:08X}:{:04X}", u32::from_ne_bytes(end.ip().octets()), end.port());
    let ends = [written(local), written(remote)];
    for line in BufReader::new(std::fs::File::open("/proc/net/tcp")?).lines() {
        let line = line?;
        if let [_, local, remote, _, _, _, _, uid, _, inode, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
            && [local, remote] == ends
        {
            return Ok(uid.parse().ok().zip(inode.parse().ok()).map(|(uid, inode)| TcpSocket { uid, inode }));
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
        assert_eq!(tcp_socket(far, near).unwrap(), by_table(far, near).unwrap());
        drop(client);
        assert_eq!(tcp_user(&server).unwrap(), None);
    }
}
