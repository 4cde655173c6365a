//! Unix sockets: pairs, listeners and named datagram sockets, with the messages that wait in them.
//!
//! A connection comes back as a socket pair, so its ends no longer report names or each other's pids.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketAddrAny, SocketAddrUnix, SocketFlags,
    SocketType, sockopt,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use snapshot::path::{As, Raw};
use sys::socket::{set_socket_option, socket_option};

use super::description::{Description, Id};
use super::opened::Opened;
use super::socket_options::{Options, new_socket};
use crate::error::{Error, Result};
use crate::files::names::free_name;

/// More than the kernel lets one datagram have.
const MAX_MESSAGE: usize = 8 << 20;
/// On many clusters, looking a user up leaves a connection to SSSD open. That it comes back closed is no news, since
/// SSSD's own idle timeout does the same.
const NAME_SERVICE: &str = "sss/pipes/nss";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Sockets(BTreeMap<Id, Socket>);

#[derive(Debug, Serialize, Deserialize)]
struct Socket {
    kind: u32,
    name: Option<Name>,
    role: Role,
    /// What it has yet to read, each with its sender's name.
    queue: Vec<(Option<Name>, ByteBuf)>,
    reading_shut: bool,
    writing_shut: bool,
    send_buffer: usize,
    options: Options,
}

#[derive(Debug, Serialize, Deserialize)]
enum Role {
    Unconnected,
    Listening {
        backlog: u32,
    },
    /// Without a peer if that has been closed.
    Paired(Option<Id>),
    /// A datagram socket with a default destination.
    SendingTo(Name),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Name {
    Path(#[serde(with = "As::<Raw>")] PathBuf),
    Abstract(ByteBuf),
}

impl Sockets {
    /// Adds the connections that leave the job to `outside`. They come back closed.
    pub fn capture(description: &[&Description], outside: &mut Vec<String>) -> Result<Self> {
        let by_inode = description.iter().map(|socket| (socket.metadata().ino(), socket.id())).collect();
        description
            .iter()
            .map(|description| Ok((description.id(), Socket::capture(description, &by_inode, outside)?)))
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn restore(&self, opened: &mut Opened, created: &mut Vec<PathBuf>) -> Result<()> {
        // Far ends that must be closed again, once they have written what they had sent.
        let mut closed = HashMap::new();
        for (&id, socket) in &self.0 {
            let kind = SocketType::from_raw(socket.kind);
            match socket.role {
                Role::Paired(Some(peer)) if peer < id => {}
                Role::Paired(peer) => {
                    let (near, far) = net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?;
                    opened.insert(id, near)?;
                    match peer {
                        Some(peer) => opened.insert(peer, far)?,
                        None => drop(closed.insert(id, far)),
                    }
                }
                _ => opened.insert(id, socket.create_alone(created)?)?,
            }
        }
        for (&id, socket) in &self.0 {
            for (from, message) in &socket.queue {
                match socket.role {
                    Role::Paired(Some(peer)) => send_whole(opened.get(peer)?, message, None)?,
                    Role::Paired(None) => send_whole(closed[&id].as_fd(), message, None)?,
                    _ => {
                        let unnamed = new_socket(AddressFamily::UNIX, SocketType::DGRAM)?;
                        let sender = self.0.iter().find(|(_, sender)| from.is_some() && sender.name == *from);
                        let sender = sender.map_or(Ok(unnamed.as_fd()), |(&id, _)| opened.get(id))?;
                        send_whole(sender, message, socket.name.as_ref())?;
                    }
                }
            }
        }
        self.0.iter().try_for_each(|(&id, socket)| socket.finish(opened.get(id)?))
    }
}

impl Socket {
    fn capture(
        description: &Description,
        by_inode: &HashMap<u64, Id>,
        outside: &mut Vec<String>,
    ) -> Result<Self> {
        let not_now = |what| Error::not_now(format_args!("a Unix socket of {} {what}", description.holder()));
        let kind = sockopt::socket_type(description)?;
        let state = sys::sock_diag::unix_socket(description.metadata().ino())?;
        let peer_name = net::getpeername(description).ok().flatten().and_then(Name::of);
        let role = match (state.peer, peer_name) {
            _ if sockopt::socket_acceptconn(description)? => match state.waiting {
                0 => Role::Listening { backlog: state.backlog },
                _ => return Err(not_now("has connections that it has not accepted yet")),
            },
            (None, _) => Role::Unconnected,
            (Some(0), _) if kind == SocketType::DGRAM || state.reading_shut => Role::Paired(None),
            (Some(0), _) => return Err(not_now("has not been accepted yet")),
            (Some(_), Some(name)) if kind == SocketType::DGRAM => Role::SendingTo(name),
            (Some(inode), name) => match by_inode.get(&inode) {
                Some(&peer) => Role::Paired(Some(peer)),
                None if matches!(&name, Some(Name::Path(path)) if path.ends_with(NAME_SERVICE)) => {
                    Role::Paired(None)
                }
                None => {
                    outside.extend(
                        description.outside(name.map_or("a Unix socket".to_owned(), |name| name.to_string())),
                    );
                    Role::Paired(None)
                }
            },
        };
        if description.info()?.number("scm_fds", 10).is_ok_and(|count| count > 0) {
            return Err(not_now("has descriptors on their way to it"));
        }
        let can_receive = matches!(role, Role::Paired(_)) || kind == SocketType::DGRAM;
        let mut name = Name::of(net::getsockname(description)?);
        if let (Some(Name::Path(path)), Some(descriptor)) = (&mut name, description.descriptors().first())
            && path.is_relative()
        {
            *path = std::fs::read_link(format!("/proc/{}/cwd", descriptor.process))?.join(&path);
        }
        Ok(Self {
            kind: kind.as_raw(),
            name,
            queue: if can_receive { peek(description, kind, state.reading_shut)? } else { Vec::new() },
            role,
            reading_shut: state.reading_shut,
            writing_shut: state.writing_shut,
            send_buffer: sockopt::socket_send_buffer_size(description)?,
            options: Options::capture(description.as_fd())?,
        })
    }

    fn create_alone(&self, created: &mut Vec<PathBuf>) -> Result<OwnedFd> {
        let socket = new_socket(AddressFamily::UNIX, SocketType::from_raw(self.kind))?;
        if let Some(name) = &self.name {
            if let Name::Path(path) = name
                && path.symlink_metadata().map_or(true, |found| found.file_type().is_socket())
            {
                free_name(path)?;
            }
            net::bind(&socket, &name.address()?).map_err(|error| Error::address_taken(name, error))?;
            if let Name::Path(path) = name {
                created.push(path.clone());
            }
        }
        if let Role::Listening { backlog } = self.role {
            net::listen(&socket, backlog as i32)?;
        }
        Ok(socket)
    }

    /// Does what would have stood in the way of refilling the queues.
    fn finish(&self, socket: BorrowedFd) -> Result<()> {
        if let Role::SendingTo(name) = &self.role {
            // A receiver outside the job, such as syslog, may be missing here. Sending then fails, as it would have.
            let _ = net::connect(socket, &name.address()?);
        }
        // The kernel doubles what it is given.
        sockopt::set_socket_send_buffer_size(socket, self.send_buffer / 2)?;
        for (shut, how) in [(self.reading_shut, Shutdown::Read), (self.writing_shut, Shutdown::Write)] {
            if shut {
                net::shutdown(socket, how)?;
            }
        }
        self.options.restore(socket)
    }
}

/// Copies every waiting message without consuming any.
fn peek(socket: &Description, kind: SocketType, reading_shut: bool) -> Result<Vec<(Option<Name>, ByteBuf)>> {
    let set_offset =
        |value: &[u8]| set_socket_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_PEEK_OFF, value);
    let before = socket_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_PEEK_OFF)?;
    set_offset(&0i32.to_ne_bytes())?;
    let (mut queue, mut buffer) = (Vec::new(), vec![0; MAX_MESSAGE]);
    let outcome = loop {
        match net::recvfrom(socket, &mut buffer[..], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((0, ..)) if kind != SocketType::DGRAM && reading_shut => break Ok(queue),
            Ok((length, _, from)) => queue.push((from.and_then(Name::of), buffer[..length].to_vec().into())),
            Err(Errno::AGAIN | Errno::CONNRESET) => break Ok(queue),
            Err(error) => break Err(error.into()),
        }
    };
    set_offset(&before)?;
    outcome
}

fn send_whole(sender: BorrowedFd, message: &[u8], to: Option<&Name>) -> Result<()> {
    // The same bytes may take more room now, depending on how they are cut up.
    sockopt::set_socket_send_buffer_size(sender, i32::MAX as usize / 2)?;
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let sent = match to {
        Some(name) => net::sendto(sender, message, flags, &name.address()?),
        None => net::send(sender, message, flags),
    };
    match sent {
        Ok(length) if length == message.len() => Ok(()),
        Ok(_) | Err(Errno::AGAIN) => Err(Error::unfit(
            "a Unix socket does not take back the bytes that were on their way",
            "raise the sysctls net.core.wmem_max and net.unix.max_dgram_qlen to what the first host had",
        )),
        Err(error) => Err(error.into()),
    }
}

impl Name {
    fn of(address: SocketAddrAny) -> Option<Self> {
        let address = SocketAddrUnix::try_from(address).ok()?;
        let path =
            address.path_bytes().map(|bytes| Self::Path(Path::new(OsStr::from_bytes(bytes)).to_owned()));
        // A socket without a name reports an empty abstract one.
        let name = address.abstract_name().filter(|name| !name.is_empty());
        path.or(name.map(|name| Self::Abstract(name.to_vec().into())))
    }

    fn address(&self) -> rustix::io::Result<SocketAddrUnix> {
        match self {
            Self::Path(path) => SocketAddrUnix::new(path),
            Self::Abstract(name) => SocketAddrUnix::new_abstract_name(name),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(formatter),
            Self::Abstract(name) => write!(formatter, "@{}", name.escape_ascii()),
        }
    }
}
