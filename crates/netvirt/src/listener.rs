//! Accepts connections at a resolver's port, and reads one request from each.

use std::collections::VecDeque;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, RawFd};

use rustix::event::{PollFd, PollFlags};

use crate::message::{IncomingMessage, Key, ResolverRequest};

/// The most connections whose requests have not arrived in full. One more closes the oldest.
const MAX_PENDING: usize = 256;

/// Never blocks, and sends nothing to a client that has not proved that it has the job's secret.
pub struct RequestListener {
    listener: TcpListener,
    host: u32,
    key: Key,
    pending: VecDeque<IncomingMessage>,
}

impl RequestListener {
    pub fn new(listener: TcpListener, host: u32, key: Key) -> Self {
        Self { listener, host, key, pending: VecDeque::new() }
    }

    /// Closes the pending connections, and returns the one descriptor that is then left.
    pub fn close_pending(&mut self) -> RawFd {
        self.pending.clear();
        self.listener.as_raw_fd()
    }

    pub fn watched(&self) -> impl Iterator<Item = PollFd<'_>> {
        let pending = self.pending.iter().map(|client| PollFd::new(&client.stream, PollFlags::IN));
        pending.chain([PollFd::new(&self.listener, PollFlags::IN)])
    }

    /// Returns the valid requests that have arrived since the last call, each with its connection.
    pub fn take_requests(&mut self) -> Vec<(ResolverRequest, IncomingMessage)> {
        let new = self.listener.incoming().map_while(Result::ok).take(MAX_PENDING / 4);
        let new = new.filter(|stream| stream.set_nonblocking(true).is_ok()).map(IncomingMessage::new);
        let mut requests = Vec::new();
        for mut client in std::mem::take(&mut self.pending).into_iter().chain(new) {
            match client.advance() {
                Ok(true) => {
                    let request = self.key.open(&self.host.to_le_bytes(), &client.message);
                    requests.extend(request.map(|request| (request, client)));
                }
                Ok(false) => self.pending.push_back(client),
                Err(_) => {}
            }
        }
        self.pending.drain(..self.pending.len().saturating_sub(MAX_PENDING));
        requests
    }
}
