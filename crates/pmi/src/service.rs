//! Carries out the requests of a host's ranks, whichever protocol they came in.
//!
//! A request that may have to wait returns nothing. Its [`Completion`] is queued, at once or later, for the caller's
//! front end to pack.

mod fences;
mod gets;
mod job_requests;
mod keyspace;
mod ranks;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use plan::{HostSet, Placement, Rank, RankSet};

use self::fences::Fences;
use self::gets::Gets;
use self::job_requests::JobRequests;
use self::keyspace::Keyspace;
use self::ranks::Ranks;
use crate::client::{Caller, ClientId, Get, GetMode, Stage};
use crate::error::{FetchError, Refusal};
use crate::exchange::Update;
use crate::job::{Job, Program, Spawned, Topology};
use crate::job_request::{JobReply, JobRequest};
use crate::limits::{MAX_CLEANUPS, MAX_KEY, MAX_STORE};
use crate::output::{Outbox, Output};
use crate::saved;
use crate::store::{Scope, Store};

/// The exit status of a job that rankrun itself could not carry on.
const LAUNCHER_FAILED: i32 = 125;

#[derive(Debug)]
pub(crate) struct Service {
    job: Job,
    topology: Option<Topology>,
    ranks: Ranks,
    store: Store,
    keyspace: Keyspace,
    fences: Fences,
    gets: Gets,
    job_requests: JobRequests,
    /// How many paths have been registered for removal.
    cleanups: u32,
    /// Empty between the server's calls, and so never saved.
    completions: VecDeque<(Caller, Completion)>,
    outbox: Outbox,
}

/// The outcome of a request that may have had to wait.
#[derive(Debug)]
pub(crate) enum Completion {
    /// With the fence's set and round.
    Fence(Result<(Arc<RankSet>, u64), Refusal>),
    /// The reply is to be packed from the store as it is now.
    Get(Result<Read, Refusal>),
    Attribute(Result<Option<Bytes>, Refusal>),
    Job {
        reply: JobReply,
        pmi1_reply: String,
    },
}

/// What a get has asked for.
#[derive(Debug)]
pub(crate) struct Read {
    pub rank: Rank,
    pub key: Option<Bytes>,
    pub mode: GetMode,
}

/// The job and its ranks.
impl Service {
    pub fn new(job: Job) -> Self {
        let mut ranks = Ranks::default();
        ranks.add_local(&job.placement.ranks_on(job.host));
        Self {
            job,
            topology: None,
            ranks,
            store: Store::default(),
            keyspace: Keyspace::default(),
            fences: Fences::default(),
            gets: Gets::default(),
            job_requests: JobRequests::default(),
            cleanups: 0,
            completions: VecDeque::new(),
            outbox: Outbox::default(),
        }
    }

    pub fn job(&self) -> &Job {
        &self.job
    }

    pub fn topology(&self) -> Option<&Topology> {
        self.topology.as_ref()
    }

    pub fn ranks(&self) -> &Ranks {
        &self.ranks
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    pub fn next_completion(&mut self) -> Option<(Caller, Completion)> {
        self.completions.pop_front()
    }

    pub fn set_topology(&mut self, topology: Topology) {
        self.topology = Some(topology);
    }

    pub fn grow(
        &mut self,
        placement: Placement,
        programs: Vec<Program>,
        world: Spawned,
        oversubscribed: bool,
    ) {
        self.ranks.add_local(&placement.ranks_on(self.job.host));
        (self.job.placement, self.job.oversubscribed) = (placement, oversubscribed);
        self.job.programs.extend(programs);
        self.job.spawned.push(world);
    }

    pub fn set_universe(&mut self, size: u32) {
        self.job.universe = size;
    }

    pub fn set_stage(&mut self, rank: Rank, stage: Stage) {
        self.ranks.set_stage(rank, stage);
    }

    pub fn rank_exited(&mut self, rank: Rank) {
        if self.ranks.is_local(rank) {
            self.ranks.set_exited(rank);
            self.complete_gets(rank);
            self.complete_attribute_gets();
        }
    }

    /// Fails the fences with `rank`, now and from now on. Returns whether the death is news.
    pub fn rank_died(&mut self, rank: Rank) -> bool {
        let is_news = rank.0 < self.job.size() && self.ranks.set_dead(rank);
        if is_news {
            for caller in self.fences.fail_with(rank) {
                self.end_wait(caller, Completion::Fence(Err(Refusal::Dead)));
            }
        }
        is_news
    }

    /// Asks for the job to end. The rank's `words` are made safe to print.
    pub fn abort(&mut self, rank: Rank, code: i32, words: &[u8]) {
        let words = String::from_utf8_lossy(&words[..words.len().min(1024)]);
        let message = words.trim().replace(char::is_control, " ");
        self.outbox.push(Output::Abort { rank, code, message });
    }

    /// `paths` says of each whether it is a directory.
    pub fn register_cleanup(&mut self, paths: &[(&str, bool)]) -> Result<(), Refusal> {
        if paths.len() > (MAX_CLEANUPS - self.cleanups) as usize {
            return Err(Refusal::Exhausted);
        }
        self.cleanups += paths.len() as u32;
        for &(path, directory) in paths {
            self.outbox.push(Output::Cleanup { path: path.to_owned(), directory });
        }
        Ok(())
    }

    /// Passes `request` to the launcher. `pmi1_reply` comes back in the completion.
    pub fn ask_launcher(&mut self, caller: Caller, request: JobRequest, pmi1_reply: &str) {
        let (rank, pmi1_reply) = (caller.rank, pmi1_reply.to_owned());
        if let Err(refusal) = self.ranks.begin_wait(rank) {
            return self.complete(caller, Completion::Job { reply: JobReply::Refused(refusal), pmi1_reply });
        }
        let ticket = self.job_requests.add(caller, pmi1_reply);
        self.outbox.push(Output::JobRequest { ticket, rank, request });
    }

    pub fn launcher_replied(&mut self, ticket: u64, reply: JobReply) {
        if let Some((caller, pmi1_reply)) = self.job_requests.remove(ticket) {
            self.end_wait(caller, Completion::Job { reply, pmi1_reply });
        }
    }

    fn complete(&mut self, caller: Caller, completion: Completion) {
        self.completions.push_back((caller, completion));
    }

    /// Completes a request that [`Ranks::begin_wait`] has counted.
    fn end_wait(&mut self, caller: Caller, completion: Completion) {
        self.ranks.end_wait(caller.rank);
        self.complete(caller, completion);
    }
}

/// The values of ranks.
impl Service {
    pub fn commit(&mut self, rank: Rank, values: &[(Scope, &[u8], &[u8])]) -> Result<(), Refusal> {
        let outcome = self.store.commit(rank, values);
        self.outbox.push(Output::Committed(rank));
        self.complete_gets(rank);
        outcome
    }

    /// Reads the values of `rank`, which is one of the job's: at once if the store can answer, or else after a fetch.
    pub fn get(&mut self, rank: Rank, get: Get) {
        if is_ready(&self.job, &self.ranks, &self.store, rank, &get) {
            return self.complete_get(rank, get, Ok(()));
        }
        match self.ranks.begin_wait(get.caller.rank) {
            Ok(()) => self.gets.add(rank, get, &mut self.outbox),
            refused => self.complete_get(rank, get, refused),
        }
    }

    pub fn fetched(&mut self, rank: Rank, result: Result<Bytes, FetchError>) {
        if !self.gets.is_fetching(rank) {
            return;
        }
        let result = result.and_then(|data| self.import(&data).map(drop).ok_or(FetchError::Gone));
        self.complete_gets(rank);
        for (get, outcome) in self.gets.end_fetch(rank, result, &mut self.outbox) {
            self.ranks.end_wait(get.caller.rank);
            self.complete_get(rank, get, outcome);
        }
    }

    /// Completes the gets for `rank` that need wait no longer.
    fn complete_gets(&mut self, rank: Rank) {
        for get in self.gets.take_if(rank, |get| is_ready(&self.job, &self.ranks, &self.store, rank, get)) {
            self.ranks.end_wait(get.caller.rank);
            self.complete_get(rank, get, Ok(()));
        }
    }

    fn complete_get(&mut self, rank: Rank, Get { caller, key, mode, .. }: Get, outcome: Result<(), Refusal>) {
        self.complete(caller, Completion::Get(outcome.map(|()| Read { rank, key, mode })));
    }

    /// Takes in an encoded [`Update`], and returns its clock.
    ///
    /// Ranks would read wrong data if an update were lost, so a failure here ends the job.
    fn import(&mut self, bytes: &[u8]) -> Option<u64> {
        let outcome = self.try_import(bytes);
        if let (Err(message), Some(rank)) = (outcome.clone(), self.ranks.local().next()) {
            self.outbox.push(Output::Abort { rank, code: LAUNCHER_FAILED, message });
        }
        outcome.ok()
    }

    fn try_import(&mut self, bytes: &[u8]) -> Result<u64, String> {
        let damaged = || "rankrun received damaged wire-up data from another host".to_owned();
        let full = |_| format!("the job's wire-up data passed rankrun's limit of {} MiB", MAX_STORE >> 20);
        let Update { clock, ranks, pairs } = rmp_serde::from_slice(bytes).map_err(|_| damaged())?;
        for (rank, entries) in ranks {
            if rank.0 >= self.job.size() {
                return Err(damaged());
            }
            if !self.ranks.is_local(rank) {
                self.store.import(rank, clock, entries).map_err(full)?;
            }
        }
        // This host's own keys are put again in their turn, so that all hosts agree on a key that two of them set.
        for (key, value) in pairs {
            self.keyspace.import(key, value, self.store.budget()).map_err(full)?;
        }
        Ok(clock)
    }
}

/// Whether waiting could not improve the answer to `get`, which is for the values of `rank`.
fn is_ready(job: &Job, ranks: &Ranks, store: &Store, rank: Rank, get: &Get) -> bool {
    let table = store.table(rank);
    if ranks.is_local(rank) {
        return table.is_some()
            || ranks.has_exited(rank)
            || get.mode == GetMode::Immediate
            || rank == get.caller.rank;
    }
    let has_key = table.is_some_and(|table| get.key.as_ref().is_none_or(|key| table.get(key).is_some()));
    match get.mode {
        GetMode::Wait | GetMode::Immediate if has_key => store.is_current(rank, job.placement.host_of(rank)),
        GetMode::Immediate => true,
        // The command has no timeout, and would hang on a rank that never commits.
        GetMode::RefreshCommand => table.is_none(),
        GetMode::Wait | GetMode::Refresh => false,
    }
}

/// Fences.
impl Service {
    /// Adds the caller to the first round over `set` that its rank has not joined.
    pub fn fence(&mut self, caller: Caller, set: RankSet, collect: bool) {
        let admitted = self.fences.admit(caller.rank, &set, &self.ranks);
        if let Err(refusal) = admitted.and_then(|()| self.ranks.begin_wait(caller.rank)) {
            return self.complete(caller, Completion::Fence(Err(refusal)));
        }
        let rank = caller.rank;
        let pairs = |set: &RankSet| {
            let world = self.job.world_of(rank);
            if *set == world.all() { self.keyspace.take_unsent(world.index) } else { Vec::new() }
        };
        if let Some(contribution) = self.fences.join(caller, set, collect, &self.store, pairs) {
            self.outbox.push(contribution);
        }
    }

    /// PMI's fence: over the caller's world, with data.
    pub fn barrier(&mut self, caller: Caller) {
        let set = self.job.world_of(caller.rank).all();
        self.fence(caller, set, true);
    }

    pub fn fence_done(&mut self, set: &RankSet, round: u64, data: &[(HostSet, Bytes)]) {
        let Some(callers) = self.fences.finish(set, round) else { return };
        for (hosts, contribution) in data.iter().filter(|(_, data)| !data.is_empty()) {
            let Some(clock) = self.import(contribution) else { return };
            self.note_clock(hosts, clock);
        }
        let set = Arc::new(set.clone());
        for caller in callers {
            self.end_wait(caller, Completion::Fence(Ok((set.clone(), round))));
        }
        for rank in Vec::from_iter(self.gets.ranks()) {
            self.complete_gets(rank);
        }
    }

    /// Notes that the clocks of `hosts` have reached `clock`, so that older copies of their values are fetched again.
    fn note_clock(&mut self, hosts: &HostSet, clock: u64) {
        if hosts.len() as usize <= self.store.copied().len() + self.gets.ranks().len()
            || self.fences.is_any_open()
        {
            return hosts.iter().for_each(|host| self.store.fenced(host, clock));
        }
        // In a large job, skip the hosts with no copy here and none on its way. With no other fence open, whatever is
        // first copied from them later is fresh anyway.
        let known = self.store.copied().chain(self.gets.ranks()).map(|rank| self.job.placement.host_of(rank));
        for host in Vec::from_iter(known.filter(|&host| hosts.contains(host))) {
            self.store.fenced(host, clock);
        }
    }

    pub fn open_fences(&self) -> Vec<(RankSet, u64)> {
        self.fences.open().collect()
    }

    pub fn missing(&self, set: &RankSet, round: u64) -> RankSet {
        self.fences.missing(set, round, &self.ranks)
    }
}

/// The keys of PMI-1 and PMI-2.
impl Service {
    pub fn put_pair(&mut self, rank: Rank, key: &[u8], value: &[u8]) -> Result<(), Refusal> {
        self.keyspace.put(self.job.world_of(rank).index, key, value, self.store.budget())
    }

    /// A key of the world of `rank`: one that the launcher provides, that a rank put, or that the world began with.
    pub fn pair(&mut self, rank: Rank, key: &[u8]) -> Option<Bytes> {
        let world = self.job.world_of(rank);
        let provided = match key {
            b"PMI_dead_processes" => {
                let dead = self.ranks.dead().filter(|rank| world.ranks.contains(&rank.0));
                Some(RankSet::from_iter(dead.map(|rank| Rank(world.own(rank)))).to_string())
            }
            // In a spawned world, MPICH compares host names.
            b"PMI_process_mapping"
                if self.job.spawned.is_empty() || world.index == 0 && self.keyspace.has_mapping() =>
            {
                self.keyspace.mapping(&self.job.placement)
            }
            b"PMI_hwloc_xmlfile" => self.topology.as_ref().map(|topology| topology.path.clone()),
            _ => None,
        };
        let inherited = || {
            let spawned = self.job.spawned.get(world.index.checked_sub(1)?)?;
            spawned.keys.iter().find(|(name, _)| name == key).map(|(_, value)| value)
        };
        provided.map(Bytes::from).or_else(|| self.keyspace.get(world.index, key).or_else(inherited).cloned())
    }

    pub fn has_mpich_broadcast(&self) -> bool {
        self.keyspace.get(0, b"-bcast-1-0").is_some()
    }

    pub fn put_attribute(&mut self, key: &[u8], value: &[u8]) -> Result<(), Refusal> {
        self.keyspace.put_attribute(key, value, self.store.budget())?;
        self.complete_attribute_gets();
        Ok(())
    }

    /// Reads a node attribute. With `wait`, it completes once a rank has set the attribute, or none can.
    pub fn get_attribute(&mut self, caller: Caller, key: &[u8], wait: bool) {
        let value = self.keyspace.attribute(key);
        if value.is_some() || !wait || key.len() > MAX_KEY {
            return self.complete(caller, Completion::Attribute(Ok(value)));
        }
        if let Err(refusal) = self.ranks.begin_wait(caller.rank) {
            return self.complete(caller, Completion::Attribute(Err(refusal)));
        }
        self.keyspace.wait_for_attribute(key, caller);
        self.complete_attribute_gets();
    }

    fn complete_attribute_gets(&mut self) {
        for (caller, value) in self.keyspace.take_ready_waiters(&self.ranks) {
            self.end_wait(caller, Completion::Attribute(Ok(value)));
        }
    }
}

/// Snapshots. The format has the server's connections among the service's parts, so they pass through here.
impl Service {
    pub fn save(
        &self,
        connections: BTreeMap<ClientId, saved::Connection>,
        next_client: u64,
    ) -> saved::Server {
        let Self {
            job,
            topology,
            ranks,
            store,
            keyspace,
            fences,
            gets,
            job_requests,
            cleanups,
            completions: _,
            outbox,
        } = self;
        let (local, dead) = ranks.save();
        saved::Server {
            job: job.clone().into(),
            topology: topology
                .as_ref()
                .map(|Topology { xml, path }| saved::Topology { xml: xml.clone(), path: path.clone() }),
            job_requests: job_requests.save(),
            dead,
            local,
            connections,
            next_client,
            store: store.save(),
            keyspace: keyspace.save(),
            fences: fences.save(),
            fetches: gets.save(),
            cleanups: *cleanups,
            outbox: saved::Outbox { queue: outbox.queued().cloned().collect(), bytes: outbox.bytes() },
        }
    }

    /// Also returns the two arguments of [`Self::save`].
    pub fn restore(saved: saved::Server) -> (Self, BTreeMap<ClientId, saved::Connection>, u64) {
        let saved::Server {
            job,
            topology,
            job_requests,
            dead,
            local,
            connections,
            next_client,
            store,
            keyspace,
            fences,
            fetches,
            cleanups,
            outbox: saved::Outbox { queue, bytes: _ },
        } = saved;
        let ranks = Ranks::restore(local, dead);
        let service = Self {
            job: job.into(),
            topology: topology.map(|saved::Topology { xml, path }| Topology { xml, path }),
            store: Store::restore(store),
            keyspace: Keyspace::restore(keyspace),
            fences: Fences::restore(fences, &ranks),
            gets: Gets::restore(fetches),
            job_requests: JobRequests::restore(job_requests),
            cleanups,
            completions: VecDeque::new(),
            outbox: queue.into_iter().collect(),
            ranks,
        };
        (service, connections, next_client)
    }
}
