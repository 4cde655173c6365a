//! Joins this host's PMIx and PMI server to the other hosts', through the overlay's fences and fetches.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use link::wait;
use overlay::{FenceId, FenceOutput, Fences, FetchOutput, Fetches};
use plan::{HostId, Rank, RankSet};
use pmi::{FetchError, Output, Server, Stage};
use proto::{Growth, JobUpdate, Report, Spec, Traffic};
use serde::{Deserialize, Serialize};
use wire::{Audience, DaemonId, Message, Tag};

use crate::clients::{self, Clients};
use crate::keeper::{PMI_FD, Preflight};
use crate::labels::Labelled;
use crate::mesh::Mesh;
use crate::stalls::Stalls;

/// How long a fetch waits where the client names no time.
const FETCH_LIMIT: Duration = Duration::from_secs(600);

/// How long ranks are given to find their neighbours, in case no fence follows to say that they have.
const INTRODUCTIONS: Duration = Duration::from_secs(5);
/// The same after Open MPI's first fence, which a second follows unless the user has turned that off.
const FIRST_INTRODUCTIONS: Duration = Duration::from_secs(600);

fn describe(program: &proto::Program) -> pmi::Program {
    let argv =
        [&program.path].into_iter().chain(&program.arguments).map(|word| word.to_string_lossy().into_owned());
    pmi::Program { argv: argv.collect(), wdir: program.directory.display().to_string() }
}

fn user_namespace(process: impl std::fmt::Display) -> Option<u64> {
    Some(std::fs::metadata(format!("/proc/{process}/ns/user")).ok()?.ino())
}

/// What the ranks ask of the host.
pub(crate) enum RankRequest {
    Abort(Rank, i32, String),
    Remove(String),
}

/// What this host has asked of the others, and would have to ask again after a restart.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Outstanding {
    fences: BTreeMap<FenceId, Bytes>,
    fetches: BTreeMap<Rank, Duration>,
}

/// Part of the snapshot format. `S` is the server, or a reference to it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Saved {
    server: pmi::saved::Server,
    clients: clients::Saved,
    outstanding: Outstanding,
    exited: BTreeSet<Rank>,
}

pub(crate) struct WireUp {
    spec: Rc<Spec>,
    me: DaemonId,
    server: Server,
    clients: Clients,
    fences: Fences,
    fetches: Fetches,
    outstanding: Outstanding,
    traffic: Traffic,
    exited: BTreeSet<Rank>,
    stalls: Stalls,
    /// When the ranks began to find their neighbours, unless they have joined a fence since.
    introductions: Option<Instant>,
    /// Whether the ranks have joined their first fence, and no other.
    is_at_first_fence: bool,
    /// This process's user namespace at its start, in a script that is saved.
    first_namespace: Option<u64>,
    /// Whether [`Self::connect_early`] has asked for its links.
    has_partners: bool,
}

impl WireUp {
    pub fn new(spec: Rc<Spec>, host: HostId, preflight: Preflight, session: &Path) -> io::Result<Self> {
        let cores = preflight.shape.count(plan::Level::Core);
        let mut server = Server::new(pmi::Job {
            namespace: format!("rankrun-{}@1", spec.job.id),
            placement: spec.job.placement.clone(),
            host,
            programs: spec.job.programs.iter().map(describe).collect(),
            spawned: spec.attempt.spawned.clone(),
            universe: spec.universe(cores).max(spec.job.placement.size()),
            session_dir: session.display().to_string(),
            oversubscribed: spec.job.placement.ranks_on(host).len() > cores,
            bindings: preflight
                .bindings
                .into_iter()
                .map(|(cpuset, locality)| pmi::Binding { cpuset, locality })
                .collect(),
        });
        if let Some((xml, path)) = preflight.topology {
            server.set_topology(xml, path);
        }
        Ok(Self::around(server, Clients::listen()?, spec.daemon_on(host), spec))
    }

    fn around(server: Server, clients: Clients, me: DaemonId, spec: Rc<Spec>) -> Self {
        Self {
            fences: Fences::new(me, spec.settings.fence, spec.settings.fanout),
            stalls: Stalls::new(me, spec.daemons()),
            spec,
            me,
            server,
            clients,
            fetches: Fetches::default(),
            outstanding: Outstanding::default(),
            traffic: Traffic::default(),
            exited: BTreeSet::new(),
            introductions: None,
            is_at_first_fence: false,
            has_partners: false,
            first_namespace: crate::keeper::is_in_saved_script().then(|| user_namespace("self")).flatten(),
        }
    }

    pub fn ends(&self) -> impl Iterator<Item = (u64, BorrowedFd<'_>)> {
        self.clients.ends()
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// Whether neighbours may be comparing the ids of their namespaces, which a restart changes. Those that
    /// disagree take a slower path to each other, on which they can hang.
    pub fn is_introducing(&self) -> bool {
        self.introducing_until().is_some()
    }

    pub fn introducing_until(&self) -> Option<Instant> {
        let limit = if self.is_at_first_fence { FIRST_INTRODUCTIONS } else { INTRODUCTIONS };
        Some(self.introductions? + limit).filter(|&end| Instant::now() < end)
    }

    /// Notes where this host's ranks were restored. `pid` is that of any one.
    pub fn restored_as(&mut self, pid: u32) {
        user_namespace(pid).into_iter().for_each(|id| self.server.set_user_namespace(id));
    }

    /// The daemon of a script's step is restored together with its ranks, and nobody tells it.
    fn notice_restart(&mut self) {
        let now = self.first_namespace.and_then(|first| user_namespace("self").filter(|&now| now != first));
        now.into_iter().for_each(|id| self.server.set_user_namespace(id));
    }

    pub fn save(&self) -> Saved {
        Saved {
            server: self.server.save(),
            clients: self.clients.save(),
            outstanding: self.outstanding.clone(),
            exited: self.exited.clone(),
        }
    }

    pub fn load(spec: Rc<Spec>, me: DaemonId, saved: Saved, ends: &mut Labelled) -> io::Result<Self> {
        let Saved { server, clients, outstanding, exited } = saved;
        Ok(Self {
            outstanding,
            exited,
            ..Self::around(Server::restore(server), Clients::load(clients, ends)?, me, spec)
        })
    }

    /// Begins again what was outstanding at the snapshot. Every host must have been loaded.
    pub fn resume(&mut self, mesh: &mut Mesh) -> Result<(), overlay::Error> {
        let Outstanding { fences, fetches } = std::mem::take(&mut self.outstanding);
        self.stalls.next_check = Some(Instant::now());
        fetches.into_iter().for_each(|(rank, limit)| self.fetch(rank, limit, mesh));
        fences.into_iter().try_for_each(|(id, data)| self.contribute(id, data))
    }

    fn contribute(&mut self, id: FenceId, data: Bytes) -> Result<(), overlay::Error> {
        self.outstanding.fences.insert(id.clone(), data.clone());
        let members = self.spec.daemons_of(&id.ranks);
        self.fences.contribute(id, members, data)
    }

    fn fetch(&mut self, rank: Rank, limit: Duration, mesh: &mut Mesh) {
        self.outstanding.fetches.insert(rank, limit);
        self.fetches.request(rank, self.spec.daemon_of(rank), Instant::now() + limit);
        mesh.connect(self.spec.daemon_of(rank));
    }

    fn fetched(&mut self, rank: Rank, outcome: Result<Bytes, FetchError>) {
        self.outstanding.fetches.remove(&rank);
        self.server.fetched(rank, outcome);
    }

    /// Passes on what concerns MPI of a change in the job.
    pub fn update(&mut self, update: JobUpdate) {
        match update {
            JobUpdate::Answer(ticket, answer) => self.server.answered(ticket, answer),
            JobUpdate::Raise(event) => self.server.raise(&event),
            JobUpdate::Died(rank) => self.server.rank_died(rank),
            JobUpdate::Populate(_) | JobUpdate::Lost(_) => {}
        }
    }

    /// Adds a world, which `spec` has already.
    pub fn grow(&mut self, spec: &Rc<Spec>, growth: &Growth, cores: u32) {
        let Growth { world, placement, programs } = growth.clone();
        let is_crowded = spec.ranks_of(self.me).len() > cores;
        self.spec = spec.clone();
        self.server.set_universe(spec.universe(cores).max(placement.size()));
        self.server.grow(placement, programs.iter().map(describe).collect(), world, is_crowded);
    }

    /// Links to the daemons that a fence over the whole job will need. That waits for a rank's first word, since the
    /// handshakes are a large part of a daemon's start, and many programs never fence.
    pub fn connect_early(&mut self, mesh: &mut Mesh) {
        if std::mem::replace(&mut self.has_partners, true) {
            return;
        }
        let members = self.spec.daemons_of(&RankSet::all(self.spec.job.placement.size()));
        self.fences.partners(&members).into_iter().for_each(|partner| mesh.connect(partner));
    }

    pub fn environment(&self, rank: Rank) -> io::Result<Vec<(String, String)>> {
        Ok(self.server.environment(rank, self.clients.address()?, PMI_FD))
    }

    pub fn add(&mut self, rank: Rank, pmi: OwnedFd) -> io::Result<()> {
        self.clients.add(self.server.connect_pmi(rank), pmi)
    }

    /// Waits until [`Self::work`] has some.
    pub async fn ready(&mut self) {
        tokio::select! {
            () = self.clients.ready() => {}
            () = wait::until(self.fetches.deadline().into_iter().chain(self.stalls.next_check).min()) => {}
        }
    }

    pub fn work(&mut self, mesh: &mut Mesh) {
        self.notice_restart();
        self.clients.work(&mut self.server);
        let now = Instant::now();
        self.fetches.expire(now);
        self.stalls.check(now, || self.server.waiting()).iter().for_each(|report| mesh.report(report));
    }

    /// Says which ranks here have not joined a fence: at a roll call, and when one of them has ended.
    pub fn inquire(&mut self, ranks: RankSet, round: u64, at_once: bool, mesh: &mut Mesh) {
        let missing = self.server.missing(&ranks, round);
        if at_once || self.exited.iter().any(|&rank| missing.contains(rank)) {
            mesh.report(&Report::Missing(ranks.clone(), round, missing));
        }
        self.stalls.inquiries.insert(ranks, (round, at_once));
    }

    /// How many of this host's ranks have ended.
    pub fn exits(&self) -> u32 {
        self.exited.len() as u32
    }

    /// Reads the last requests of ranks that have ended. [`Self::poll`] then has what came of them.
    pub fn catch_up(&mut self) -> bool {
        self.clients.catch_up(&mut self.server)
    }

    /// Notes the end of a rank. Returns whether it had begun to use MPI and not finalized.
    pub fn rank_exited(&mut self, rank: Rank) -> bool {
        self.exited.insert(rank);
        self.server.rank_exited(rank);
        self.provide(rank);
        self.server.stage(rank) == Stage::Initialized
    }

    /// Tells the launcher of the fences that it has asked about and that `rank` will now never join.
    pub fn report_desertions(&self, rank: Rank, mesh: &mut Mesh) {
        for (ranks, &(round, _)) in &self.stalls.inquiries {
            let missing = self.server.missing(ranks, round);
            if missing.contains(rank) {
                mesh.report(&Report::Missing(ranks.clone(), round, missing));
            }
        }
    }

    /// Takes a message from another daemon's fences or fetches.
    pub fn hear(&mut self, from: DaemonId, message: Message) -> Result<(), overlay::Error> {
        match message.tag {
            Tag::FENCE => {
                self.traffic.received += 1;
                self.fences.handle(message)
            }
            Tag::FETCH => self.fetches.handle(from, message),
            _ => Err(overlay::Error::Protocol("a message of an unknown kind")),
        }
    }

    /// Passes on what the server, the fences and the fetches have to say, until there is something for the host.
    pub fn poll(&mut self, mesh: &mut Mesh) -> Result<Option<RankRequest>, overlay::Error> {
        self.notice_restart();
        self.clients.leavers.drain(..).for_each(|rank| mesh.report(&Report::Left(rank)));
        loop {
            if self.server.has_sent_user_namespace() {
                self.introductions = Some(Instant::now());
            }
            if let Some(output) = self.server.poll() {
                match output {
                    Output::Send { client, bytes } => {
                        self.clients.send(client, bytes);
                        self.connect_early(mesh);
                    }
                    Output::Close { client, reason } => {
                        self.clients.close(client);
                        tracing::info!("closed a PMIx or PMI connection: {reason}");
                    }
                    Output::Fence { ranks, round, data } => {
                        (self.introductions, self.is_at_first_fence) = (None, round == 0);
                        self.contribute(FenceId { ranks, round }, data)?
                    }
                    Output::Fetch { rank, timeout } => self.fetch(rank, timeout.unwrap_or(FETCH_LIMIT), mesh),
                    Output::JobRequest { ticket, rank, request } => {
                        mesh.report(&Report::JobRequest(ticket, rank, request));
                    }
                    Output::Committed(rank) => self.provide(rank),
                    Output::Abort { rank, code, message } => {
                        return Ok(Some(RankRequest::Abort(rank, code, message)));
                    }
                    Output::Cleanup { path, .. } => return Ok(Some(RankRequest::Remove(path))),
                }
            } else if let Some(output) = self.fences.poll() {
                match output {
                    FenceOutput::Connect(partner) => mesh.connect(partner),
                    FenceOutput::Send(audience, message) => {
                        if let Audience::Only(daemons) = &audience {
                            self.traffic.sent += daemons.len() as u64;
                        }
                        mesh.send(audience, message)?;
                    }
                    FenceOutput::Done(id, data) => {
                        self.outstanding.fences.remove(&id);
                        // UCX under MPICH 4 reads the id of its IPC namespace after the second fence.
                        if id.round == 1 && self.server.has_mpich_broadcast() {
                            self.introductions = Some(Instant::now());
                        }
                        let data =
                            data.into_iter().map(|(daemons, data)| (self.spec.hosts_of(&daemons), data));
                        self.server.fence_done(&id.ranks, id.round, data.collect());
                    }
                }
            } else if let Some(output) = self.fetches.poll() {
                match output {
                    FetchOutput::Send(daemon, message) => mesh.send(daemon.into(), message)?,
                    FetchOutput::Wanted(rank) => self.provide(rank),
                    FetchOutput::Fetched(rank, data) => self.fetched(rank, Ok(data)),
                    FetchOutput::Gone(rank) => self.fetched(rank, Err(FetchError::Gone)),
                    FetchOutput::TimedOut(rank) => self.fetched(rank, Err(FetchError::TimedOut)),
                }
            } else {
                return Ok(None);
            }
        }
    }

    /// Answers those who wait for the data of `rank`, if there is any or will never be.
    fn provide(&mut self, rank: Rank) {
        if self.server.has_committed(rank) || self.exited.contains(&rank) {
            self.fetches.provide(rank, || self.server.rank_data(rank));
        }
    }
}
