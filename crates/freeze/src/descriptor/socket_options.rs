//! The options that a program has set on a socket, found by comparing it with a new one.

use std::collections::btree_map::{BTreeMap, Entry};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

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
type Value = (i32, i32, ByteBuf);

#[derive(Debug, Serialize, Deserialize)]
pub struct Options(Vec<Value>);

fn read(socket: BorrowedFd, level: i32, name: i32) -> Option<Value> {
    Some((level, name, socket_option(socket, level, name).ok()?.into()))
}

impl Options {
    pub fn capture(socket: BorrowedFd) -> Result<Self> {
        static DEFAULTS: Mutex<BTreeMap<(u16, u32), Vec<Value>>> = Mutex::new(BTreeMap::new());
        let (family, kind) = (sockopt::socket_domain(socket)?, sockopt::socket_type(socket)?);
        let mut defaults = DEFAULTS.lock().unwrap_or_else(PoisonError::into_inner);
        let defaults = match defaults.entry((family.as_raw(), kind.as_raw())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(entry) => {
                let known =
                    KNOWN.iter().flat_map(|&(level, names)| names.iter().map(move |&name| (level, name)));
                let fresh = new_socket(family, kind)?;
                entry.insert(known.filter_map(|(level, name)| read(fresh.as_fd(), level, name)).collect())
            }
        };
        let changed = |default: &Value| read(socket, default.0, default.1).filter(|value| value != default);
        Ok(Self(defaults.iter().filter_map(changed).collect()))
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
