//! A hub's connections: the bytes that have come on each, and the rank behind it.

use std::collections::BTreeMap;

use bytes::Bytes;
use plan::Rank;

use crate::mail::ClientId;
use crate::protocol::{FIRST_TOOL, Request};
use crate::{frame, saved};

#[derive(Debug, Default)]
pub(crate) struct Connections {
    open: BTreeMap<ClientId, Connection>,
    next_id: u64,
}

#[derive(Debug, Default)]
struct Connection {
    reader: frame::Reader,
    /// Known once the client has been welcomed.
    rank: Option<Rank>,
}

impl Connections {
    /// Adds a connection, unless there are `limit` already.
    pub fn add(&mut self, limit: usize) -> Option<ClientId> {
        let client = ClientId(self.next_id);
        (self.open.len() < limit).then(|| {
            self.next_id += 1;
            self.open.insert(client, Connection::default());
            client
        })
    }

    /// Returns the client's rank, if it had been welcomed.
    pub fn remove(&mut self, client: ClientId) -> Option<Rank> {
        self.open.remove(&client)?.rank
    }

    pub fn remove_tools(&mut self) {
        self.open.retain(|_, connection| connection.rank.is_none_or(|rank| rank.0 < FIRST_TOOL));
    }

    pub fn push(&mut self, client: ClientId, bytes: &[u8]) {
        self.open.entry(client).and_modify(|connection| connection.reader.push(bytes));
    }

    /// The client's next whole request, with its payload.
    pub fn next_request(&mut self, client: ClientId) -> Result<Option<(Request, Bytes)>, frame::Error> {
        self.open.get_mut(&client).map_or(Ok(None), |connection| connection.reader.next_frame())
    }

    pub fn rank_of(&self, client: ClientId) -> Option<Rank> {
        self.open.get(&client)?.rank
    }

    pub fn set_rank(&mut self, client: ClientId, rank: Rank) {
        self.open.entry(client).and_modify(|connection| connection.rank = Some(rank));
    }

    pub fn welcomed(&self) -> impl Iterator<Item = ClientId> {
        self.open.iter().filter(|(_, connection)| connection.rank.is_some()).map(|(&client, _)| client)
    }

    /// The connections, and the next id.
    pub fn save(&self) -> (BTreeMap<ClientId, saved::Connection>, u64) {
        let Self { open, next_id } = self;
        let open = open.iter().map(|(&client, Connection { reader, rank })| {
            (client, saved::Connection { unread: Bytes::copy_from_slice(reader.unread()), rank: *rank })
        });
        (open.collect(), *next_id)
    }

    pub fn restore(open: BTreeMap<ClientId, saved::Connection>, next_id: u64) -> Self {
        let open = open.into_iter().map(|(client, saved::Connection { unread, rank })| {
            let mut reader = frame::Reader::default();
            reader.push(&unread);
            (client, Connection { reader, rank })
        });
        Self { open: open.collect(), next_id }
    }
}
