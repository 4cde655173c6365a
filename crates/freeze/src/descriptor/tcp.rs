//! TCP listeners and connections, with their unread bytes. They come back at other real addresses, under
//! aliases that say what they had before.

pub mod buffers;
pub mod live;

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use netvirt::Alias;
use netvirt::Aliases;
use netvirt::socket::{canonical, family_of};
use netvirt::{Link, Pairing};
use rustix::net::{self, Shutdown, SocketType};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use self::buffers::refill;
use self::live::{LiveSocket, Role};
use super::description::Id;
use super::opened::Opened;
use super::socket_options::{Options, new_socket};
use crate::error::{Error, Result};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Sockets {
    unconnected: Vec<Unconnected>,
    connections: Vec<(End, Far)>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Unconnected {
    id: Id,
    /// With port 0 if it is not bound.
    alias: Alias,
    /// Only if it listens.
    backlog: Option<u32>,
    options: Options,
}

#[derive(Debug, Serialize, Deserialize)]
struct End {
    id: Id,
    alias: Alias,
    unread: ByteBuf,
    writing_shut: bool,
    options: Options,
}

/// What is at a connection's other end.
#[derive(Debug, Serialize, Deserialize)]
enum Far {
    Here(End),
    Elsewhere(Link),
    Closed,
    /// Something that is no part of the job. The connection comes back reset.
    Outside,
}

impl Sockets {
    /// The sockets of all hosts must have settled. Adds the connections that leave the job to `outside`.
    pub fn capture(all: &[LiveSocket], pairing: &Pairing, outside: &mut Vec<String>) -> Result<Self> {
        let mut sockets = Self::default();
        for (index, socket) in all.iter().enumerate() {
            let backlog = match socket.role {
                Role::Unconnected => None,
                Role::Listening { backlog } => Some(backlog),
                Role::Opening => return Err(socket.not_now("is still being opened")),
                Role::Connected { .. } => {
                    let far = match (socket.far, pairing.link(socket.cookie)) {
                        (Some(far), _) if far < index => continue,
                        (Some(far), _) if far == index => return Err(socket.not_now("leads to itself")),
                        (Some(far), _) => Far::Here(End::capture(&all[far])?),
                        (None, Some(link)) => Far::Elsewhere(link),
                        (None, None) if socket.peer_has_closed()? || !socket.description.belongs_to_job() => {
                            Far::Closed
                        }
                        (None, None) if pairing.leads_outside(socket.cookie) => {
                            socket.description.require_no_launcher()?;
                            outside.extend(
                                socket
                                    .alias
                                    .peer
                                    .and_then(|peer| socket.description.outside(canonical(peer))),
                            );
                            Far::Outside
                        }
                        (None, None) => return Err(socket.not_now("has only just been opened")),
                    };
                    sockets.connections.push((End::capture(socket)?, far));
                    continue;
                }
            };
            let (alias, options) =
                (Alias { peer: None, ..socket.alias }, Options::capture(socket.description.as_fd())?);
            sockets.unconnected.push(Unconnected { id: socket.description.id(), alias, backlog, options });
        }
        Ok(sockets)
    }

    /// The connections to other hosts, each with what this end has yet to read.
    pub fn links(&self) -> Vec<(Link, &[u8])> {
        let links = self.connections.iter().filter_map(|(near, far)| match far {
            Far::Elsewhere(link) => Some((*link, &near.unread[..])),
            Far::Here(_) | Far::Closed | Far::Outside => None,
        });
        links.collect()
    }

    /// `reconnected` has a socket for each of the [`links`](Self::links).
    pub fn restore(
        &self,
        mut reconnected: HashMap<usize, OwnedFd>,
        aliases: &mut Aliases,
        opened: &mut Opened,
    ) -> Result<()> {
        // Listeners first, while their old ports are likeliest to be free.
        for saved in &self.unconnected {
            let wanted = saved.alias.local;
            let socket = saved.restore(wanted.port(), aliases).or_else(|_| saved.restore(0, aliases))?;
            opened.insert(saved.id, socket)?;
        }
        let meeting = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        for (near, far) in &self.connections {
            let socket = if let Far::Elsewhere(link) = far {
                reconnected
                    .remove(&link.number)
                    .ok_or_else(|| Error::failed("two connections have one number"))?
            } else {
                let (socket, peer) = connect_pair(&meeting)?;
                refill(peer.as_fd(), socket.as_fd(), &near.unread)?;
                if let Far::Here(far) = far {
                    refill(socket.as_fd(), peer.as_fd(), &far.unread)?;
                    far.finish(peer, aliases, opened)?;
                } else if let Far::Outside = far {
                    near.finish(socket, aliases, opened)?;
                    net::sockopt::set_socket_linger(&peer, Some(Duration::ZERO))?;
                    continue;
                }
                socket
            };
            near.finish(socket, aliases, opened)?;
        }
        Ok(())
    }
}

impl Unconnected {
    fn restore(&self, real_port: u16, aliases: &mut Aliases) -> Result<OwnedFd> {
        let local = self.alias.local;
        let taken = |error| Error::address_taken(format_args!("TCP {local}"), error);
        let socket = new_socket(family_of(local), SocketType::STREAM).map_err(taken)?;
        self.options.restore(socket.as_fd())?;
        if local.port() != 0 {
            aliases.bind(socket.as_fd(), local, real_port).map_err(taken)?;
            aliases.claim(socket.as_fd(), self.alias)?;
        }
        if let Some(backlog) = self.backlog {
            aliases.listen(socket.as_fd(), backlog as i32).map_err(taken)?;
        }
        Ok(socket)
    }
}

impl End {
    fn capture(socket: &LiveSocket) -> Result<Self> {
        Ok(Self {
            id: socket.description.id(),
            alias: socket.alias,
            unread: socket.unread()?.into(),
            writing_shut: socket.role == Role::Connected { writing_shut: true },
            options: Options::capture(socket.description.as_fd())?,
        })
    }

    fn finish(&self, socket: OwnedFd, aliases: &mut Aliases, opened: &mut Opened) -> Result<()> {
        self.options.restore(socket.as_fd())?;
        if self.writing_shut {
            net::shutdown(&socket, Shutdown::Write)?;
        }
        aliases.set(socket.as_fd(), self.alias)?;
        opened.insert(self.id, socket)
    }
}

fn connect_pair(meeting: &TcpListener) -> Result<(OwnedFd, OwnedFd)> {
    let client = TcpStream::connect(meeting.local_addr()?)?;
    loop {
        // Anyone may have connected meanwhile, and must not be taken for the job's peer.
        let (server, from) = meeting.accept()?;
        if from == client.local_addr()? {
            return Ok((client.into(), server.into()));
        }
    }
}
