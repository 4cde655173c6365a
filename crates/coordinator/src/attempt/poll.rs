//! One request to some daemons, whose replies are collected beside whichever phase the job is in.

use std::collections::BTreeSet;

use proto::request::{Reply, Request};
use proto::{Ask, Error, Order, RequestId};
use wire::{Audience, DaemonId};

use crate::monitor::Monitor;
use crate::port::{self, Port};

pub(super) struct Poll<R: Ask<Request, Reply>> {
    id: RequestId,
    /// Those that have yet to reply.
    pub due: BTreeSet<DaemonId>,
    pub replies: Vec<(DaemonId, Result<R::Reply, Error>)>,
    /// The monitor's count of losses when `due` was last checked against it.
    losses: u32,
}

impl<R: Ask<Request, Reply>> Poll<R> {
    /// Asks `only` that daemon, or else all that are at work.
    pub fn begin(port: &Port, monitor: &Monitor, only: Option<DaemonId>, request: R) -> Self {
        let (id, processes) = (port.new_id(), monitor.processes());
        port.order(only.map_or(Audience::ALL, Audience::from), Order::Request(id, Box::new(request.into())));
        let due = only.map_or_else(
            || processes.at_work(),
            |it| [it].into_iter().filter(|&it| processes.is_at_work(it)).collect(),
        );
        Self { id, due, replies: Vec::new(), losses: processes.losses() }
    }

    pub fn id(&self) -> RequestId {
        self.id
    }

    pub fn add_reply(&mut self, daemon: DaemonId, reply: Result<Box<Reply>, Error>) {
        if self.due.remove(&daemon) {
            self.replies.push((daemon, reply.and_then(|reply| port::unwrap::<R, _, _>(*reply))));
        }
    }

    /// Whether every daemon has replied, or is lost.
    pub fn is_complete(&mut self, monitor: &Monitor) -> bool {
        let processes = monitor.processes();
        if std::mem::replace(&mut self.losses, processes.losses()) != processes.losses() {
            self.due.retain(|&daemon| processes.is_at_work(daemon));
        }
        self.due.is_empty()
    }
}
