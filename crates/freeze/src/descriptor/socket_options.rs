//! The options that a program has set on a socket, found by comparing it with a new one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sys::socket::{set_socket_option, socket_option};

use crate::error::Result;

/// Buffer sizes are not here: for TCP the kernel tunes them, and setting one would stop that.
const KNOWN: [(i32, &[i32]); 4] = [
    (
        SOL_SOCKET,
        &[
            libc::SO_BROADCAST,
            libc::SO_KEEPALIVE,
            libc::SO_LINGER,
            libc::SO_OOBINLINE,
            libc::SO_PASSCRED,
            libc::SO_PRIORITY,
            libc::SO_RCVLOWAT,
            libc::SO_RCVTIMEO,
            libc::SO_REUSEADDR,
            libc::SO_REUSEPORT,
            libc::SO_SNDTIMEO,
        ],
    ),
    (IPPROTO_IP, &[libc::IP_TOS, libc::IP_TTL]),
    (IPPROTO_IPV6, &[libc::IPV6_V6ONLY, libc::IPV6_TCLASS]),
    (
        IPPROTO_TCP,
        &[
            libc::TCP_CORK,
            libc::TCP_KEEPCNT,
            libc::TCP_KEEPIDLE,
            libc::TCP_KEEPINTVL,
            libc::TCP_NODELAY,
            libc::TCP_SYNCNT,
            libc::TCP_USER_TIMEOUT,
        ],
    ),
];

/// Level, name and value.
#[derive(Debug, Serialize, Deserialize)]
pub struct Options(Vec<(i32, i32, ByteBuf)>);

impl Options {
    pub fn capture(socket: BorrowedFd) -> Result<Self> {
        let fresh = new_socket(sockopt::socket_domain(socket)?, sockopt::socket_type(socket)?)?;
        let changed = |(level, name)| {
            let value = socket_option(socket, level, name).ok()?;
            (value != socket_option(fresh.as_fd(), level, name).ok()?).then(|| (level, name, value.into()))
        };
        let known = KNOWN.iter().flat_map(|&(level, names)| names.iter().map(move |&name| (level, name)));
        Ok(Self(known.filter_map(changed).collect()))
    }

    pub fn restore(&self, socket: BorrowedFd) -> Result<()> {
        for (level, name, value) in &self.0 {
            match set_socket_option(socket, *level, *name, value) {
                // A connection may have come back over IPv4.
                Err(_) if *level == IPPROTO_IPV6 => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }
}

pub fn new_socket(family: AddressFamily, kind: SocketType) -> rustix::io::Result<OwnedFd> {
    socket_with(family, kind, SocketFlags::CLOEXEC, None)
}
