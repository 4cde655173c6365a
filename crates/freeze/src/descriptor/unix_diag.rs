//! Asks the kernel what only `sock_diag` tells about a Unix socket, above all who its peer is.

use std::io;

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

const BY_FAMILY: u16 = 20;
const SHOW_PEER_AND_QUEUES: u32 = 0x04 | 0x10;
const PEER: u16 = 2;
const QUEUES: u16 = 4;
const SHUTDOWN: u16 = 6;
const HEADER: usize = 16;

#[derive(Debug, Default)]
pub struct Report {
    /// The peer's inode, which is 0 if the peer is closed or has not been accepted yet.
    pub peer: Option<u64>,
    /// For a listener, how many connections wait to be accepted.
    pub waiting: u32,
    /// For a listener, how many may.
    pub backlog: u32,
    pub reading_shut: bool,
    pub writing_shut: bool,
}

pub fn ask(inode: u64) -> io::Result<Report> {
    let link =
        socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG))?;
    let (any_state, no_cookie) = ([0xff; 4], [0xff; 8]);
    let request = [
        &40u32.to_ne_bytes()[..],
        &BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[libc::AF_UNIX as u8, 0, 0, 0],
        &any_state,
        &(inode as u32).to_ne_bytes(),
        &SHOW_PEER_AND_QUEUES.to_ne_bytes(),
        &no_cookie,
    ];
    send(&link, &request.concat(), SendFlags::empty())?;
    let mut reply = [0; 512];
    let (length, _) = recv(&link, &mut reply, RecvFlags::empty())?;
    parse(&reply[..length]).unwrap_or_else(|| Err(io::ErrorKind::InvalidData.into()))
}

fn parse(reply: &[u8]) -> Option<io::Result<Report>> {
    let half = |at: usize| Some(u16::from_ne_bytes(*reply.get(at..)?.first_chunk()?));
    let word = |at: usize| Some(u32::from_ne_bytes(*reply.get(at..)?.first_chunk()?));
    if half(4)? != BY_FAMILY {
        return Some(Err(io::Error::from_raw_os_error(-(word(HEADER)? as i32))));
    }
    let (mut report, mut at) = (Report::default(), 2 * HEADER);
    while let Some(length @ 4..) = half(at) {
        match half(at + 2)? {
            PEER => report.peer = Some(word(at + 4)?.into()),
            QUEUES => (report.waiting, report.backlog) = (word(at + 4)?, word(at + 8)?),
            SHUTDOWN => {
                let bits = reply.get(at + 4)?;
                (report.reading_shut, report.writing_shut) = (bits & 1 != 0, bits & 2 != 0);
            }
            _ => {}
        }
        at += usize::from(length).next_multiple_of(4);
    }
    Some(Ok(report))
}
