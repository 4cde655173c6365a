//! The sockets of PMIx and PMI clients: carries bytes between them and the server.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytes::Bytes;
use pmi::{ClientId, Server};
use rustix::event::epoll::EventFlags;
use rustix::net::sockopt;

use crate::connection::{Connection, Heard};
use crate::labels::{Labelled, Role};
use crate::poller::Poller;

const LISTENER: u64 = u64::MAX;
const READ_BYTES: usize = 64 << 10;
/// A client with this many replies unread is not listened to until it reads.
const MAX_UNSENT: usize = 1024;
/// How many connections are accepted or turned away in one turn.
const ACCEPTS_PER_TURN: usize = 64;

/// Each connection with its unsent replies. Part of the snapshot format.
pub(crate) type Saved = Vec<(ClientId, VecDeque<Bytes>)>;

struct Client {
    connection: Connection,
    is_tcp: bool,
}

pub(crate) struct Clients {
    poller: Poller,
    listener: TcpListener,
    clients: BTreeMap<ClientId, Client>,
    buffer: Vec<u8>,
    /// The ranks that have hung up without finalizing, for the owner to take.
    pub leavers: Vec<plan::Rank>,
}

impl Clients {
    pub fn listen() -> io::Result<Self> {
        Self::new(link::listen_at((Ipv4Addr::LOCALHOST, 0).into())?)
    }

    fn new(listener: TcpListener) -> io::Result<Self> {
        let mut poller = Poller::new()?;
        poller.add(&listener, LISTENER, EventFlags::IN)?;
        Ok(Self {
            poller,
            listener,
            clients: BTreeMap::new(),
            buffer: Vec::with_capacity(READ_BYTES),
            leavers: Vec::new(),
        })
    }

    pub fn ends(&self) -> impl Iterator<Item = (u64, BorrowedFd<'_>)> {
        let clients = self
            .clients
            .iter()
            .map(|(id, client)| (Role::Client.label(id.0), client.connection.socket.as_fd()));
        clients.chain([(Role::Listener.label(0), self.listener.as_fd())])
    }

    pub fn save(&self) -> Saved {
        self.clients.iter().map(|(&id, client)| (id, client.connection.unsent.clone())).collect()
    }

    pub fn load(saved: Saved, ends: &mut Labelled) -> io::Result<Self> {
        let mut clients = Self::new(Role::Listener.take(0, ends)?.into())?;
        for (id, unsent) in saved {
            clients.add(id, Role::Client.take(id.0, ends)?)?;
            unsent.into_iter().for_each(|bytes| clients.send(id, bytes));
        }
        Ok(clients)
    }

    /// Where PMIx clients connect.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub fn add(&mut self, id: ClientId, socket: OwnedFd) -> io::Result<()> {
        let is_tcp = sockopt::set_tcp_nodelay(&socket, true).is_ok();
        let connection = Connection::new(socket, VecDeque::new(), id.0, &mut self.poller)?;
        self.clients.insert(id, Client { connection, is_tcp });
        Ok(())
    }

    /// Waits until [`Self::work`] has some.
    pub async fn ready(&mut self) {
        self.poller.ready().await;
    }

    /// Gives each socket that is ready one turn.
    pub fn work(&mut self, server: &mut Server) {
        for _ in 0..self.poller.waiting() {
            match self.poller.next_turn() {
                Some(LISTENER) => self.accept(server),
                Some(token) => self.serve(ClientId(token), server),
                None => {}
            }
        }
    }

    /// Reads what clients have sent by now, such as the last request of a rank that has ended. Returns whether
    /// any socket was ready.
    pub fn catch_up(&mut self, server: &mut Server) -> bool {
        self.poller.collect();
        let has_work = self.poller.waiting() > 0;
        self.work(server);
        has_work
    }

    fn accept(&mut self, server: &mut Server) {
        for _ in 0..ACCEPTS_PER_TURN {
            let stream = match self.listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(_) => return,
            };
            if sys::peer::tcp_user(&stream)
                .is_ok_and(|user| user == Some(rustix::process::geteuid().as_raw()))
            {
                let id = server.connect_pmix();
                if self.add(id, stream.into()).is_err() {
                    server.disconnected(id);
                }
            }
        }
        self.poller.mark(LISTENER);
    }

    fn serve(&mut self, id: ClientId, server: &mut Server) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        client.connection.write(&mut self.poller);
        if client.connection.unsent.len() >= MAX_UNSENT {
            return;
        }
        match client.connection.read(&mut self.buffer) {
            Heard::Bytes => {
                // Some requests get no reply, and the client's next one would wait for a delayed ACK.
                if client.is_tcp {
                    let _ = sockopt::set_tcp_quickack(&client.connection.socket, true);
                }
                server.receive(id, &self.buffer);
                self.poller.mark(id.0);
            }
            Heard::Nothing => {}
            Heard::Hangup => {
                self.clients.remove(&id);
                self.leavers.extend(server.disconnected(id));
            }
        }
    }

    /// Queues bytes, which go out at the client's next turn, together with all others queued by then.
    pub fn send(&mut self, id: ClientId, bytes: Bytes) {
        if let Some(client) = self.clients.get_mut(&id).filter(|_| !bytes.is_empty()) {
            client.connection.unsent.push_back(bytes);
            self.poller.mark(id.0);
        }
    }

    /// Closes a connection, after sending what it takes at once.
    pub fn close(&mut self, id: ClientId) {
        if let Some(client) = self.clients.remove(&id) {
            client.connection.close();
        }
    }
}
