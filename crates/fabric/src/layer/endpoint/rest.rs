//! Brings an endpoint to rest, takes its port away, and gives it another.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::super::abi::{self, Errno};
use super::super::network::Port;
use super::operations::Work;
use super::packets::Ring;
use super::{Endpoint, Names};
use crate::control::Status;

/// How long an endpoint that MPI closes may take to send what it has accepted.
const LINGER: Duration = Duration::from_secs(2);

impl Endpoint {
    pub fn enable(&mut self, port: Port) -> bool {
        self.port = Some(port);
        self.read_packets();
        self.learn_addresses()
    }

    /// Waiting for sends to complete would not do: a long one waits for its receive, which MPI may post much later.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.progress();
        self.hold_claimed();
        self.hold_unexpected();
    }

    pub fn status(&self) -> Status {
        let is_busy = !self.transfers.is_empty() || !self.ring.is_empty() || self.operations.has_sends();
        Status {
            endpoints: self.port.is_some().into(),
            busy: is_busy.into(),
            sent: self.sent,
            received: self.received,
        }
    }

    /// Closes the port, at a moment when no message is in flight. Only receives are open then, and hellos if the
    /// port has not reached its peers.
    pub fn detach(&mut self) {
        (self.port, self.ring, self.sent, self.received) = (None, Ring::default(), 0, 0);
        self.transfers = Default::default();
    }

    /// Takes a new port, which does nothing until [`Self::rejoin`].
    pub fn attach(&mut self, port: Port) {
        self.port = Some(port);
    }

    /// Posts all receives again, in their first order, and greets the old peers. Connecting takes both ends, so a later send
    /// would wait for a peer that is computing, where it would not have without the snapshot.
    pub fn rejoin(&mut self, names: Rc<Names>) -> Result<(), Errno> {
        let Some(port) = &self.port else {
            self.peers = super::Peers::new(names);
            return Ok(());
        };
        self.peers.rejoin(names, port);
        let mut receives = Vec::from_iter(self.operations.remove_all().filter_map(|work| match work {
            Work::Receive(posted) => Some(posted),
            _ => None,
        }));
        receives.sort_by_key(|posted| posted.order);
        let mut outcome = Ok(());
        for posted in receives {
            if posted.is_cancelled {
                self.completions.end(posted.receive.notice, abi::ECANCELED);
            } else if let Err(error) = outcome.and_then(|()| self.post(posted.receive)) {
                // The next network may take it.
                self.park(posted.receive);
                outcome = Err(error);
            }
        }
        self.read_packets();
        for peer in 0..self.peers.all.len() {
            if self.peers.all[peer].was_connected && self.peers.all[peer].address.is_some() {
                self.greet(peer);
            }
        }
        outcome
    }

    pub fn resume(&mut self) {
        self.is_draining = false;
    }

    /// Closes the endpoint, and gives its last counts.
    pub fn retire(mut self) -> Status {
        let deadline = Instant::now() + LINGER;
        while !self.transfers.is_empty() && Instant::now() < deadline {
            self.progress();
        }
        Status { sent: self.sent, received: self.received, ..Status::default() }
    }
}
