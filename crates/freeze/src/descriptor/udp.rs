//! UDP sockets: their addresses and options. Datagrams that were waiting are lost, as UDP allows.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use netvirt::socket::{family_of, wildcard_like};
use rustix::io::Errno;
use rustix::net::{SocketType, bind, connect, getpeername, getsockname};
use serde::{Deserialize, Serialize};

use super::description::{Description, Id};
use super::opened::Opened;
use super::socket_options::{Options, new_socket};
use crate::error::{Error, Result};

#[derive(Debug, Serialize, Deserialize)]
pub struct Socket {
    id: Id,
    local: SocketAddr,
    peer: Option<SocketAddr>,
    options: Options,
}

impl Socket {
    pub fn capture(description: &Description) -> Result<Self> {
        Ok(Self {
            id: description.id(),
            local: getsockname(description)?.try_into()?,
            peer: getpeername(description).ok().flatten().map(TryInto::try_into).transpose()?,
            options: Options::capture(description.as_fd())?,
        })
    }

    pub fn restore(&self, opened: &mut Opened) -> Result<()> {
        let socket = new_socket(family_of(self.local), SocketType::DGRAM)?;
        self.options.restore(socket.as_fd())?;
        if self.local.port() != 0 {
            // On another host the address is gone. The port of a connected socket is seldom of the program's choice.
            let any = |port| bind(&socket, &SocketAddr::new(wildcard_like(self.local), port));
            bind(&socket, &self.local)
                .or_else(
                    |error| if error == Errno::ADDRNOTAVAIL { any(self.local.port()) } else { Err(error) },
                )
                .or_else(|error| if self.peer.is_some() { any(0) } else { Err(error) })
                .map_err(|error| Error::address_taken(format_args!("UDP {}", self.local), error))?;
        }
        if let Some(peer) = self.peer {
            connect(&socket, &peer)?;
        }
        opened.insert(self.id, socket)
    }
}
