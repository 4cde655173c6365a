//! The other endpoints that this one knows: from MPI's address vector, or because they have sent to it.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use super::super::abi::{self, Errno};
use super::super::name::Name;
use super::super::network::Port;
use super::Endpoint;
use super::transfers::Piece;

/// The names that endpoints got when the job last took its devices again, by id. Younger endpoints are not here.
pub type Names = HashMap<u64, Name>;

pub struct Peer {
    id: u64,
    /// The real provider's. `None` if the peer was closed before this port was opened.
    pub address: Option<u64>,
    /// Whether this port has said hello to the peer, and has heard its hello.
    pub is_greeted: bool,
    pub has_greeted: bool,
    /// Whether an earlier port has done either.
    pub was_connected: bool,
    /// What the provider could not take yet. Nothing may overtake it.
    pub outbox: VecDeque<Piece>,
}

/// Peers are known by their index here, which never changes.
pub struct Peers {
    pub all: Vec<Peer>,
    by_id: HashMap<u64, usize>,
    /// By MPI's address.
    by_address: Vec<usize>,
    names: Rc<Names>,
}

impl Peers {
    pub fn new(names: Rc<Names>) -> Self {
        Self { all: Vec::new(), by_id: HashMap::new(), by_address: Vec::new(), names }
    }

    pub fn with_id(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    pub fn at(&self, address: u64) -> Result<usize, Errno> {
        self.by_address.get(address as usize).copied().ok_or(abi::EINVAL)
    }

    pub fn named(&mut self, name: &Name, port: Option<&Port>) -> usize {
        let id = name.id();
        *self.by_id.entry(id).or_insert_with(|| {
            let address = port.and_then(|port| port.insert(self.names.get(&id).unwrap_or(name)));
            self.all.push(Peer {
                id,
                address,
                is_greeted: false,
                has_greeted: false,
                was_connected: false,
                outbox: VecDeque::new(),
            });
            self.all.len() - 1
        })
    }

    /// Makes all peers known to a new `port`.
    pub fn rejoin(&mut self, names: Rc<Names>, port: &Port) {
        for peer in &mut self.all {
            peer.address = names.get(&peer.id).and_then(|name| port.insert(name));
            peer.was_connected |= peer.is_greeted | peer.has_greeted;
            (peer.is_greeted, peer.has_greeted) = (false, false);
            peer.outbox.clear();
        }
        self.names = names;
    }
}

impl Endpoint {
    /// Catches up with the address vector, and says whether all its new peers can be reached.
    ///
    /// The provider learns of them at once, since `tcp` reads on past an unexpected message only from a known peer.
    pub fn learn_addresses(&mut self) -> bool {
        let (Some(table), Some(port)) = (&self.table, &self.port) else { return true };
        let mut are_reachable = true;
        for name in &table.borrow().names[self.peers.by_address.len()..] {
            let peer = self.peers.named(name, Some(port));
            self.peers.by_address.push(peer);
            are_reachable &= self.peers.all[peer].address.is_some();
        }
        are_reachable
    }

    /// The peer that a receive names, if it names one.
    pub(super) fn source(&self, address: u64) -> Result<Option<usize>, Errno> {
        (self.is_directed && address != abi::ANY_ADDRESS).then(|| self.peers.at(address)).transpose()
    }
}
