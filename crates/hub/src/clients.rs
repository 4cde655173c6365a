//! The hub as its owner sees it: connections, who is behind them, and the requests that come on them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::cues::Cues;
use crate::fences::Fences;
use crate::limits::{MAX_PROCESSES, MAX_TOOLS};
use crate::mail::{Addressees, Caller, Letter};
use crate::protocol::{Ending, FIRST_TOOL, Facts, Notice, Refusal, Request, VERSION, Welcome};
use crate::values::Values;
use crate::{Output, frame};

/// A payload up to this size goes out in one piece with its head.
const JOINED_BYTES: usize = 4 << 10;

/// One connection to a hub. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClientId(pub u64);

/// The service for one host's ranks and tools. Drain [`Self::poll`] after every call that changes it.
///
/// Part of the snapshot format.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hub {
    pub(crate) facts: Facts,
    /// The machine's name.
    pub(crate) host: String,
    /// The numbers that tools get here.
    tools: Range<u32>,
    pub(crate) residents: BTreeMap<Rank, Resident>,
    clients: BTreeMap<ClientId, Client>,
    next_client: u64,
    pub(crate) losses: Vec<Ending>,
    pub(crate) values: Values,
    pub(crate) fences: Fences,
    pub(crate) cues: Cues,
    pub(crate) outputs: VecDeque<Output>,
}

/// A rank of this host, or a tool that is attached here.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Resident {
    /// The connection that gets its messages and cues.
    pub principal: Option<ClientId>,
    processes: usize,
    /// What has come for it while it had no such connection. Its senders' windows bound that.
    pub early: Vec<Bytes>,
    /// For each sender, the cost of the messages that it has not taken.
    pub owed: BTreeMap<Rank, u64>,
    /// The same for messages that went with an earlier process. The next returns that credit.
    forfeited: BTreeMap<Rank, u64>,
    pub watchers: BTreeSet<Rank>,
    pub pingers: BTreeSet<Caller>,
    pub is_pinged: bool,
    pub is_engaged: bool,
    pub ending: Option<Ending>,
    restored_from: Option<OsString>,
    has_attached: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Client {
    reader: frame::Reader,
    /// Once it has been welcomed.
    rank: Option<Rank>,
}

impl Hub {
    /// A hub on the machine `host`, for these of the job's ranks. Tools get their numbers from `tools`.
    pub fn new(facts: Facts, host: String, ranks: &RankSet, tools: Range<u32>) -> Self {
        Self {
            values: Values::new(facts.size),
            residents: ranks.iter().map(|rank| (rank, Resident::default())).collect(),
            clients: BTreeMap::new(),
            next_client: 0,
            losses: Vec::new(),
            fences: Fences::default(),
            cues: Cues::default(),
            outputs: VecDeque::new(),
            facts,
            host,
            tools,
        }
    }

    /// Takes note of ranks that are being spawned. `ranks` are all of this host's.
    pub fn grow(&mut self, facts: Facts, ranks: &RankSet) {
        self.facts = facts;
        ranks.iter().for_each(|rank| _ = self.residents.entry(rank).or_default());
    }

    /// Says that each rank's saved files are in `directory`, under its number.
    pub fn set_restored_from(&mut self, directory: &Path) {
        for (rank, resident) in &mut self.residents {
            resident.restored_from = Some(directory.join(rank.to_string()).into());
        }
    }

    /// Brings a hub that was loaded from a snapshot up to date. Only its ranks' connections have come back.
    pub fn relocate(&mut self, facts: Facts, host: String, tools: Range<u32>) {
        self.residents.retain(|rank, _| rank.0 < FIRST_TOOL);
        self.clients.retain(|_, client| client.rank.is_none_or(|rank| rank.0 < FIRST_TOOL));
        (self.facts, self.host, self.tools) = (facts, host, tools);
        self.tell_all(&Notice::Restored(self.facts.clone()));
    }

    /// Whether a connection is a tool's, and so no part of a snapshot.
    pub fn is_tool(&self, client: ClientId) -> bool {
        self.clients.get(&client).and_then(|client| client.rank).is_some_and(|rank| rank.0 >= FIRST_TOOL)
    }

    /// Adds a connection, unless there are too many. The caller must have checked the peer's user.
    pub fn connect(&mut self) -> Option<ClientId> {
        let client = ClientId(self.next_client);
        (self.clients.len() < (self.residents.len() + 1) * (MAX_PROCESSES + 1) + MAX_TOOLS).then(|| {
            self.next_client += 1;
            self.clients.insert(client, Client::default());
            client
        })
    }

    /// Takes bytes from a connection, cut anywhere.
    pub fn receive(&mut self, client: ClientId, bytes: &[u8]) {
        self.clients.entry(client).and_modify(|state| state.reader.push(bytes));
        while let Some(state) = self.clients.get_mut(&client) {
            match (state.reader.next_frame(), state.rank) {
                (Ok(None), _) => return,
                (Ok(Some((Request::Hello { version, rank }, _))), None) => self.greet(client, version, rank),
                (Ok(Some((request, payload))), Some(rank)) => self.serve(client, rank, request, payload),
                _ => self.close(client),
            }
        }
    }

    /// Forgets a connection. Another process of its rank may take its place.
    pub fn disconnected(&mut self, client: ClientId) {
        let Some(rank) = self.clients.remove(&client).and_then(|client| client.rank) else { return };
        let Some(resident) = self.residents.get_mut(&rank) else { return };
        resident.processes -= 1;
        if resident.principal.take_if(|principal| *principal == client).is_some() {
            (resident.is_engaged, resident.is_pinged) = (false, false);
            resident.forfeited = std::mem::take(&mut resident.owed);
            self.excuse(rank, false);
        }
        if rank.0 >= FIRST_TOOL {
            self.end(rank, Ending::of_tool(rank, &self.host));
            self.residents.remove(&rank);
        }
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub(crate) fn is_local(&self, rank: Rank) -> bool {
        self.tools.contains(&rank.0) || self.residents.contains_key(&rank)
    }

    fn close(&mut self, client: ClientId) {
        self.disconnected(client);
        self.outputs.push_back(Output::Close(client));
    }

    fn greet(&mut self, client: ClientId, version: u32, rank: Option<Rank>) {
        let rank = match self.admit(client, version, rank) {
            Ok(rank) => rank,
            Err(why) => {
                self.tell(client, &Notice::Welcome(Err(why)), Bytes::new());
                return self.close(client);
            }
        };
        self.clients.entry(client).and_modify(|client| client.rank = Some(rank));
        let resident = self.residents.entry(rank).or_default();
        let is_principal = *resident.principal.get_or_insert(client) == client;
        resident.processes += 1;
        let welcome = Welcome {
            rank,
            is_principal,
            facts: self.facts.clone(),
            losses: self.losses.clone(),
            cue: self.cues.for_newcomer(rank, &self.facts).filter(|_| is_principal),
            restored_from: resident.restored_from.clone(),
            takes_messages: !std::mem::replace(&mut resident.has_attached, true),
        };
        let (early, forfeited) =
            (std::mem::take(&mut resident.early), std::mem::take(&mut resident.forfeited));
        self.tell(client, &Notice::Welcome(Ok(welcome.into())), Bytes::new());
        self.outputs.extend(early.into_iter().map(|bytes| Output::Send(client, bytes)));
        for (sender, cost) in forfeited {
            self.write_to(sender, Letter::Credit { from: rank, to: sender, cost });
        }
        self.sound(rank);
    }

    fn admit(&self, client: ClientId, version: u32, rank: Option<Rank>) -> Result<Rank, String> {
        if version > VERSION {
            return Err(
                "the program's library is newer than the rankrun that started it\n  help: upgrade rankrun"
                    .into(),
            );
        }
        let Some(rank) = rank else {
            // Numbers go round, so that a late message for one tool does not reach the next.
            let turn = (client.0 % self.tools.len().max(1) as u64) as usize;
            let mut numbers = self.tools.clone().skip(turn).chain(self.tools.clone()).map(Rank);
            let has_room = self.residents.range(Rank(FIRST_TOOL)..).count() < MAX_TOOLS;
            let free = numbers.find(|tool| !self.residents.contains_key(tool)).filter(|_| has_room);
            return free.ok_or_else(|| format!("{MAX_TOOLS} tools are attached on this host already"));
        };
        match self.residents.get(&rank).filter(|_| rank.0 < FIRST_TOOL) {
            None => Err(format!(
                "rank {rank} does not run on this host\n  help: leave RANKRUN_RANK as rankrun set it"
            )),
            Some(Resident { ending: Some(_), .. }) => Err(format!("rank {rank} has ended")),
            Some(Resident { processes: MAX_PROCESSES.., .. }) => {
                Err(format!("{MAX_PROCESSES} processes of rank {rank} are attached already"))
            }
            Some(_) => Ok(rank),
        }
    }

    fn serve(&mut self, client: ClientId, rank: Rank, request: Request, payload: Bytes) {
        let is_principal = self.residents.get(&rank).is_some_and(|it| it.principal == Some(client));
        let caller = |id| Caller { rank, client, id };
        match request {
            Request::Ask(id, query) => self.ask(caller(id), query, payload),
            Request::Fence { id, ranks, collect } => self.fence(caller(id), ranks, collect),
            Request::Inquire(ranks) => self.inquire(rank, ranks),
            Request::Wish => self.wish(rank),
            _ if !is_principal => self.close(client),
            Request::Hello { .. } => self.close(client),
            Request::Send { to, tag } => {
                let addressees = to.map_or(Addressees::All, Addressees::HubOf);
                self.mail(addressees, Letter::Message { from: rank, to, tag }, payload);
            }
            Request::Taken(sender, cost) => self.taken(rank, sender, cost),
            Request::Watch(other) => self.write_to(other, Letter::Watch { rank: other, by: rank }),
            Request::Pong => self.pong(rank),
            Request::Engage => self.engage(rank),
            Request::Heed(serial, outcome) => self.heed(rank, serial, outcome),
        }
    }

    pub(crate) fn pass_reply(&mut self, caller: Caller, outcome: Result<(), Refusal>, payload: Bytes) {
        // After a restart, a tool's connection has its id from another hub.
        if self.clients.get(&caller.client).is_some_and(|client| client.rank == Some(caller.rank)) {
            self.tell(caller.client, &Notice::Reply(caller.id, outcome), payload);
        }
    }

    pub(crate) fn tell(&mut self, client: ClientId, notice: &Notice, payload: Bytes) {
        self.outputs.extend(pieces(notice, payload).map(|bytes| Output::Send(client, bytes)));
    }

    /// Tells the principal process of `rank`, if there is one.
    pub(crate) fn tell_rank(&mut self, rank: Rank, notice: &Notice) {
        if let Some(client) = self.residents.get(&rank).and_then(|resident| resident.principal) {
            self.tell(client, notice, Bytes::new());
        }
    }

    pub(crate) fn tell_all(&mut self, notice: &Notice) {
        let frame = Bytes::from(frame::start(notice, 0));
        let welcomed = self.clients.iter().filter(|(_, client)| client.rank.is_some());
        self.outputs.extend(welcomed.map(|(&client, _)| Output::Send(client, frame.clone())));
    }
}

/// A frame in one piece, or in two where its payload is worth sharing.
pub(crate) fn pieces(notice: &Notice, payload: Bytes) -> impl Iterator<Item = Bytes> + Clone + use<> {
    match payload.len() {
        ..=JOINED_BYTES => [frame::whole(notice, &[&payload]).into()].into_iter().chain(None),
        length => [frame::start(notice, length).into()].into_iter().chain(Some(payload)),
    }
}
