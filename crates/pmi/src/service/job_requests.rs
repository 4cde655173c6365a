//! The requests that wait for the launcher's reply.

use std::collections::BTreeMap;

use crate::client::Caller;
use crate::saved;

#[derive(Debug, Default)]
pub(super) struct JobRequests {
    /// By ticket: the caller, and under PMI-1, the `cmd` of its reply.
    open: BTreeMap<u64, (Caller, String)>,
    tickets: u64,
}

impl JobRequests {
    /// Returns the request's ticket.
    pub fn add(&mut self, caller: Caller, pmi1_reply: String) -> u64 {
        self.tickets += 1;
        self.open.insert(self.tickets, (caller, pmi1_reply));
        self.tickets
    }

    pub fn remove(&mut self, ticket: u64) -> Option<(Caller, String)> {
        self.open.remove(&ticket)
    }

    pub fn save(&self) -> saved::JobRequests {
        let Self { open, tickets } = self;
        saved::JobRequests { open: open.clone(), tickets: *tickets }
    }

    pub fn restore(saved::JobRequests { open, tickets }: saved::JobRequests) -> Self {
        Self { open, tickets }
    }
}
