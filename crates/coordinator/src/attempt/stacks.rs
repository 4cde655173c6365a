//! Gathers the ranks' call stacks from their hosts, for `rankrun stacks`, beside whichever phase the job is in.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use plan::{Rank, RankSet};
use proto::control::Response;
use proto::request::{Reply, Stacks};
use proto::{Error, Order, RequestId, Thread};
use wire::{Audience, DaemonId};

use crate::control::Caller;
use crate::monitor::Monitor;
use crate::port::{self, Port};

/// How long hosts get to read their ranks' stacks.
const TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct StackDump {
    id: RequestId,
    deadline: Instant,
    callers: Vec<Caller>,
    due: BTreeSet<DaemonId>,
    groups: BTreeMap<Result<Vec<Thread>, String>, Vec<Rank>>,
}

impl StackDump {
    pub fn begin(port: &Port, monitor: &Monitor) -> Self {
        let (id, due) = (port.new_id(), monitor.processes().at_work());
        port.order(Audience::ALL, Order::Request(id, Box::new(Stacks.into())));
        Self { id, deadline: port.now() + TIMEOUT, callers: Vec::new(), due, groups: BTreeMap::new() }
    }

    pub fn id(&self) -> RequestId {
        self.id
    }

    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    pub fn add_caller(&mut self, caller: Caller) {
        self.callers.push(caller);
    }

    pub fn add_reply(&mut self, monitor: &Monitor, daemon: DaemonId, reply: Result<Box<Reply>, Error>) {
        let stacks = reply.and_then(|reply| port::unwrap::<Stacks, _, _>(*reply)).unwrap_or_else(|error| {
            monitor.spec().ranks_of(daemon).iter().map(|rank| (rank, Err(error.headline()))).collect()
        });
        if self.due.remove(&daemon) {
            stacks.into_iter().for_each(|(rank, threads)| self.groups.entry(threads).or_default().push(rank));
        }
    }

    pub fn is_over(&self, now: Instant) -> bool {
        self.due.is_empty() || self.deadline <= now
    }

    pub fn hand_over(mut self, monitor: &Monitor) {
        let is_unheard = |&rank: &Rank| self.due.contains(&monitor.spec().daemon_of(rank));
        let unheard = Vec::from_iter(monitor.processes().running().iter().filter(is_unheard));
        if !unheard.is_empty() {
            self.groups.insert(Err("the host did not answer".into()), unheard);
        }
        let groups = self.groups.into_iter().map(|(threads, ranks)| (RankSet::from_iter(ranks), threads));
        let response = Response::Stacks(groups.collect());
        self.callers.into_iter().for_each(|caller| caller.tell(response.clone()));
    }
}
