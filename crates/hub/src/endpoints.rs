//! The ranks of a host and the tools that are attached there: their processes, and the messages and pings for them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::mem::{replace, take};
use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use plan::{Rank, RankSet};

use crate::limits::{MAX_PROCESSES, MAX_TOOLS, MAX_WAITING, cost};
use crate::mail::{Caller, ClientId};
use crate::output::{Outbox, encode};
use crate::protocol::{Ending, FIRST_TOOL, Notice, Refusal};
use crate::saved;

#[derive(Debug)]
pub(crate) struct Endpoints {
    /// The machine's name.
    host: String,
    /// The numbers that tools get here.
    tools: Range<u32>,
    by_rank: BTreeMap<Rank, Endpoint>,
}

/// A rank of this host, or a tool that is attached here.
#[derive(Clone, Debug, Default)]
struct Endpoint {
    /// The connection that gets its messages and hook requests.
    primary: Option<ClientId>,
    processes: usize,
    /// The frames that came while it had no primary connection. Its senders' windows bound them.
    undelivered: Vec<Bytes>,
    /// For each sender, the cost of the messages that it has not taken.
    owed: BTreeMap<Rank, u64>,
    /// The same for messages that went to an earlier process. That credit is returned when the next process attaches.
    forfeited: BTreeMap<Rank, u64>,
    /// The ranks to tell when it ends.
    watchers: BTreeSet<Rank>,
    pingers: BTreeSet<Caller>,
    /// Whether it has been sent a ping that it has not answered.
    is_pinged: bool,
    /// Whether it has hooks or critical sections, and so takes part in snapshots of memory images.
    takes_part: bool,
    ending: Option<Ending>,
    restored_from: Option<OsString>,
    has_attached: bool,
}

/// What a process finds when it attaches.
pub(crate) struct Attached {
    pub is_primary: bool,
    /// Whether it is the first process of its rank ever.
    pub is_first: bool,
    pub restored_from: Option<OsString>,
    /// Frames to send it after its welcome.
    pub undelivered: Vec<Bytes>,
    /// Credit to return, by sender.
    pub forfeited: BTreeMap<Rank, u64>,
}

impl Endpoints {
    pub fn new(host: String, tools: Range<u32>) -> Self {
        Self { host, tools, by_rank: BTreeMap::new() }
    }

    /// Adds those of `ranks` that are new.
    pub fn add_ranks(&mut self, ranks: &RankSet) {
        ranks.iter().for_each(|rank| _ = self.by_rank.entry(rank).or_default());
    }

    /// Moves the ranks to another machine, and forgets the tools.
    pub fn relocate(&mut self, host: String, tools: Range<u32>) {
        self.by_rank.retain(|rank, _| rank.0 < FIRST_TOOL);
        (self.host, self.tools) = (host, tools);
    }

    pub fn set_restored_from(&mut self, directory: &Path) {
        for (rank, endpoint) in &mut self.by_rank {
            endpoint.restored_from = Some(directory.join(rank.to_string()).into());
        }
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn ranks_and_tools(&self) -> impl ExactSizeIterator<Item = Rank> {
        self.by_rank.keys().copied()
    }

    /// Whether mail for `rank` belongs here. That includes mail for a tool that has left.
    pub fn is_local(&self, rank: Rank) -> bool {
        self.tools.contains(&rank.0) || self.by_rank.contains_key(&rank)
    }

    pub fn primary(&self, rank: Rank) -> Option<ClientId> {
        self.by_rank.get(&rank)?.primary
    }

    /// Sends `notice` to the primary process of `rank`, if there is one.
    pub fn notify(&self, rank: Rank, notice: &Notice, outbox: &mut Outbox) {
        if let Some(client) = self.primary(rank) {
            outbox.notify(client, notice, Bytes::new());
        }
    }

    /// How a local rank or tool has ended, if it has.
    pub fn ending_of(&self, rank: Rank) -> Option<Ending> {
        self.by_rank
            .get(&rank)
            .map_or_else(|| Some(Ending::of_tool(rank, &self.host)), |it| it.ending.clone())
    }

    /// The refusal of a request that needs the local `rank`, if that has ended.
    pub fn refusal_if_ended(&self, rank: Rank) -> Option<Refusal> {
        self.ending_of(rank).map(|ending| Refusal::Ended(rank, ending))
    }

    /// The living ranks that take part in snapshots: `all`, or those that have said so.
    pub fn participants(&self, all: bool) -> BTreeSet<Rank> {
        let ranks = self.by_rank.range(..Rank(FIRST_TOOL));
        ranks.filter(|(_, it)| it.ending.is_none() && (all || it.takes_part)).map(|(&rank, _)| rank).collect()
    }

    pub fn set_takes_part(&mut self, rank: Rank) {
        self.by_rank.entry(rank).and_modify(|endpoint| endpoint.takes_part = true);
    }

    /// Checks that a process of `rank` may attach, or for `None`, picks a tool's number. The error is for the user.
    pub fn admit(&self, client: ClientId, rank: Option<Rank>) -> Result<Rank, String> {
        let Some(rank) = rank else {
            // Numbers go round, so that a late message for one tool does not reach the next.
            let turn = (client.0 % self.tools.len().max(1) as u64) as usize;
            let mut numbers = self.tools.clone().skip(turn).chain(self.tools.clone()).map(Rank);
            let has_room = self.by_rank.range(Rank(FIRST_TOOL)..).count() < MAX_TOOLS;
            let free = numbers.find(|tool| !self.by_rank.contains_key(tool)).filter(|_| has_room);
            return free.ok_or_else(|| format!("{MAX_TOOLS} tools are attached on this host already"));
        };
        match self.by_rank.get(&rank).filter(|_| rank.0 < FIRST_TOOL) {
            None => Err(format!(
                "rank {rank} does not run on this host\n  help: leave RANKRUN_RANK as rankrun set it"
            )),
            Some(Endpoint { ending: Some(_), .. }) => Err(format!("rank {rank} has ended")),
            Some(Endpoint { processes: MAX_PROCESSES.., .. }) => {
                Err(format!("{MAX_PROCESSES} processes of rank {rank} are attached already"))
            }
            Some(_) => Ok(rank),
        }
    }

    /// Adds a process that was [admitted](Self::admit).
    pub fn attach(&mut self, client: ClientId, rank: Rank) -> Attached {
        let endpoint = self.by_rank.entry(rank).or_default();
        endpoint.processes += 1;
        Attached {
            is_primary: *endpoint.primary.get_or_insert(client) == client,
            is_first: !replace(&mut endpoint.has_attached, true),
            restored_from: endpoint.restored_from.clone(),
            undelivered: take(&mut endpoint.undelivered),
            forfeited: take(&mut endpoint.forfeited),
        }
    }

    /// Removes a process. Returns whether it was its rank's primary one.
    pub fn detach(&mut self, client: ClientId, rank: Rank) -> bool {
        let Some(endpoint) = self.by_rank.get_mut(&rank) else { return false };
        endpoint.processes -= 1;
        let was_primary = endpoint.primary.take_if(|primary| *primary == client).is_some();
        if was_primary {
            (endpoint.takes_part, endpoint.is_pinged) = (false, false);
            endpoint.forfeited = take(&mut endpoint.owed);
        }
        was_primary
    }

    pub fn remove_tool(&mut self, tool: Rank) {
        self.by_rank.remove(&tool);
    }

    /// Notes the end of `rank`. Returns its watchers and the pings that wait for it, or `None` if it is not here.
    pub fn end(&mut self, rank: Rank, ending: Ending) -> Option<(BTreeSet<Rank>, BTreeSet<Caller>)> {
        let endpoint = self.by_rank.get_mut(&rank)?;
        (endpoint.ending, endpoint.undelivered) = (Some(ending), Vec::new());
        Some((take(&mut endpoint.watchers), take(&mut endpoint.pingers)))
    }

    pub fn watch(&mut self, rank: Rank, by: Rank) {
        self.by_rank.entry(rank).and_modify(|endpoint| _ = endpoint.watchers.insert(by));
    }

    /// Delivers a message to `to`, or for `None`, to every living rank here but its sender.
    pub fn deliver(&mut self, from: Rank, to: Option<Rank>, tag: u32, payload: Bytes, outbox: &mut Outbox) {
        let (cost, pieces) = (cost(payload.len()), encode(&Notice::Message { from, tag }, payload));
        let addressed = to.map_or(Rank(0)..=Rank(FIRST_TOOL - 1), |to| to..=to);
        for (&rank, endpoint) in self.by_rank.range_mut(addressed) {
            if endpoint.ending.is_none() && (to.is_some() || rank != from) {
                *endpoint.owed.entry(from).or_default() += cost;
                match endpoint.primary {
                    Some(client) => outbox.send(client, pieces.clone()),
                    None => endpoint.undelivered.extend(pieces.clone()),
                }
            }
        }
    }

    /// Notes that `rank` has taken messages of `sender`. Returns false if `sender` has never sent it any.
    pub fn repay(&mut self, rank: Rank, sender: Rank, cost: u64) -> bool {
        let owed = self.by_rank.get_mut(&rank).and_then(|endpoint| endpoint.owed.get_mut(&sender));
        owed.map(|owed| *owed = owed.saturating_sub(cost)).is_some()
    }

    /// Has `caller` wait until `rank` answers a ping.
    pub fn ping(&mut self, rank: Rank, caller: Caller, outbox: &mut Outbox) -> Result<(), Refusal> {
        self.refusal_if_ended(rank).map_or(Ok(()), Err)?;
        let endpoint = self.by_rank.get_mut(&rank).filter(|endpoint| endpoint.pingers.len() < MAX_WAITING);
        endpoint
            .ok_or_else(|| Refusal::Invalid(format!("too many pings wait for rank {rank}")))?
            .pingers
            .insert(caller);
        self.send_ping(rank, outbox);
        Ok(())
    }

    /// Pings `rank` if a caller waits for that. One ping serves all callers, so pings do not pile up at a stopped rank.
    pub fn send_ping(&mut self, rank: Rank, outbox: &mut Outbox) {
        if let Some(endpoint) = self.by_rank.get_mut(&rank)
            && let Some(client) = endpoint.primary
            && !endpoint.pingers.is_empty()
            && !replace(&mut endpoint.is_pinged, true)
        {
            outbox.notify(client, &Notice::Ping, Bytes::new());
        }
    }

    /// Returns the callers that have waited for this answer of `rank`.
    pub fn pong(&mut self, rank: Rank) -> BTreeSet<Caller> {
        let Some(endpoint) = self.by_rank.get_mut(&rank) else { return BTreeSet::new() };
        endpoint.is_pinged = false;
        take(&mut endpoint.pingers)
    }

    pub fn cancel_ping(&mut self, rank: Rank, caller: Caller) {
        self.by_rank.entry(rank).and_modify(|endpoint| _ = endpoint.pingers.remove(&caller));
    }

    /// The machine's name, the tools' numbers, and the endpoints.
    pub fn save(&self) -> (String, Range<u32>, BTreeMap<Rank, saved::Endpoint>) {
        let Self { host, tools, by_rank } = self;
        (
            host.clone(),
            tools.clone(),
            by_rank.iter().map(|(&rank, endpoint)| (rank, endpoint.save())).collect(),
        )
    }

    pub fn restore(host: String, tools: Range<u32>, endpoints: BTreeMap<Rank, saved::Endpoint>) -> Self {
        let by_rank = endpoints.into_iter().map(|(rank, saved)| (rank, Endpoint::restore(saved))).collect();
        Self { host, tools, by_rank }
    }
}

impl Endpoint {
    fn save(&self) -> saved::Endpoint {
        let Self {
            primary,
            processes,
            undelivered,
            owed,
            forfeited,
            watchers,
            pingers,
            is_pinged,
            takes_part,
            ending,
            restored_from,
            has_attached,
        } = self.clone();
        saved::Endpoint {
            primary,
            processes,
            undelivered,
            owed,
            forfeited,
            watchers,
            pingers,
            is_pinged,
            takes_part,
            ending,
            restored_from,
            has_attached,
        }
    }

    fn restore(saved: saved::Endpoint) -> Self {
        let saved::Endpoint {
            primary,
            processes,
            undelivered,
            owed,
            forfeited,
            watchers,
            pingers,
            is_pinged,
            takes_part,
            ending,
            restored_from,
            has_attached,
        } = saved;
        Self {
            primary,
            processes,
            undelivered,
            owed,
            forfeited,
            watchers,
            pingers,
            is_pinged,
            takes_part,
            ending,
            restored_from,
            has_attached,
        }
    }
}
