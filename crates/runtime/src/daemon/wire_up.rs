//! Joins this host's PMIx and PMI server to the other hosts', through the overlay's fences and fetches.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use overlay::{FenceId, FenceOutput, Fences, FetchOutput, Fetches};
use plan::{HostId, Rank, RankSet};
use pmi::{FetchError, Output, Server, Stage};
use wire::{DaemonId, Message, Report, Spec, Tag};

use super::clients::Clients;
use super::mesh::Mesh;
use crate::keeper::{PMI_FD, Survey};
use crate::wait;

/// How long a fetch waits where the client names no time.
const FETCH_LIMIT: Duration = Duration::from_secs(600);
/// How often open fences are looked at. One that is seen twice is reported, in case a rank has left it.
const STALL_CHECK: Duration = Duration::from_millis(250);

/// The wait that the user is warned of. A later round is often the one in `MPI_Finalize`, where ranks wait
/// for another that is writing the results.
fn long_wait(round: u64) -> Duration {
    Duration::from_secs(if round == 0 { 10 } else { 60 })
}

/// What the ranks ask of the host.
pub(super) enum Demand {
    Abort(Rank, i32, String),
    Remove(String),
}

pub(super) struct WireUp {
    spec: Rc<Spec>,
    server: Server,
    clients: Clients,
    fences: Fences,
    fetches: Fetches,
    exited: BTreeSet<Rank>,
    /// How many checks each open fence has lasted.
    stalls: BTreeMap<(RankSet, u64), u32>,
    next_check: Option<Instant>,
    /// The last round of each set that the launcher has asked about.
    inquiries: BTreeMap<RankSet, u64>,
}

impl WireUp {
    pub fn new(spec: Rc<Spec>, host: HostId, survey: Survey, session: &Path) -> io::Result<Self> {
        let text = |word: &std::ffi::OsString| word.to_string_lossy().into_owned();
        let program = |program: &wire::Program| pmi::Program {
            argv: [&program.path].into_iter().chain(&program.arguments).map(text).collect(),
            wdir: program.directory.display().to_string(),
        };
        let mut server = Server::new(pmi::Job {
            namespace: format!("rankrun-{}@1", spec.id),
            placement: spec.placement.clone(),
            host,
            programs: spec.programs.iter().map(program).collect(),
            session_dir: session.display().to_string(),
            oversubscribed: spec.placement.ranks_on(host).len() as usize > survey.cores,
            bindings: survey
                .bindings
                .into_iter()
                .map(|(cpuset, locality)| pmi::Binding { cpuset, locality })
                .collect(),
        });
        if let Some((xml, path)) = survey.topology {
            server.set_topology(xml, path);
        }
        Ok(Self::around(server, Clients::listen()?, spec, host))
    }

    fn around(server: Server, clients: Clients, spec: Rc<Spec>, host: HostId) -> Self {
        Self {
            fences: Fences::new(spec.daemon_on(host), spec.settings.fence, spec.settings.fanout),
            spec,
            server,
            clients,
            fetches: Fetches::default(),
            exited: BTreeSet::new(),
            stalls: BTreeMap::new(),
            next_check: None,
            inquiries: BTreeMap::new(),
        }
    }

    /// Links to the daemons that a fence over the whole job will need, while the ranks start.
    pub fn connect_early(&self, mesh: &mut Mesh) {
        let members = self.members(&RankSet::all(self.spec.placement.size()));
        self.fences.partners(&members).into_iter().for_each(|partner| mesh.connect(partner));
    }

    fn members(&self, ranks: &RankSet) -> Vec<DaemonId> {
        self.spec.placement.hosts_of(ranks).into_iter().map(|host| self.spec.daemon_on(host)).collect()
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
            () = wait::until(self.fetches.deadline().into_iter().chain(self.next_check).min()) => {}
        }
    }

    pub fn work(&mut self, mesh: &mut Mesh) {
        self.clients.work(&mut self.server);
        let now = Instant::now();
        self.fetches.expire(now);
        if self.next_check.is_some_and(|due| due <= now) {
            self.check_stalls(mesh);
        }
        if self.next_check.is_none() && !self.server.waiting().is_empty() {
            self.next_check = Some(now + STALL_CHECK);
        }
    }

    fn check_stalls(&mut self, mesh: &mut Mesh) {
        self.next_check = None;
        let earlier = std::mem::take(&mut self.stalls);
        for fence in self.server.waiting() {
            let checks = earlier.get(&fence).map_or(0, |checks| checks + 1);
            let waited = STALL_CHECK * checks;
            if checks == 1 || waited == long_wait(fence.1) {
                mesh.report(&Report::Stalled(fence.0.clone(), fence.1, waited));
            }
            self.stalls.insert(fence, checks);
        }
    }

    /// Says which ranks here have not joined a fence: now, and again when one of them ends.
    pub fn inquire(&mut self, ranks: RankSet, round: u64, mesh: &mut Mesh) {
        mesh.report(&Report::Missing(ranks.clone(), round, self.server.missing(&ranks, round)));
        self.inquiries.insert(ranks, round);
    }

    /// Reads the last requests of ranks that have ended. [`Self::poll`] then has what came of them.
    pub fn catch_up(&mut self) {
        self.clients.catch_up(&mut self.server);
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
        for (ranks, &round) in &self.inquiries {
            let missing = self.server.missing(ranks, round);
            if missing.contains(rank) {
                mesh.report(&Report::Missing(ranks.clone(), round, missing));
            }
        }
    }

    /// Takes a message from another daemon's fences or fetches.
    pub fn hear(&mut self, from: DaemonId, message: Message) -> Result<(), overlay::Error> {
        match message.tag {
            Tag::FENCE => self.fences.handle(message),
            Tag::FETCH => self.fetches.handle(from, message),
            _ => Err(overlay::Error::Protocol("a message of an unknown kind")),
        }
    }

    /// Passes on what the server, the fences and the fetches have to say, until there is something for the host.
    pub fn poll(&mut self, mesh: &mut Mesh) -> Result<Option<Demand>, overlay::Error> {
        loop {
            if let Some(output) = self.server.poll() {
                match output {
                    Output::Send { client, bytes } => self.clients.send(client, bytes),
                    Output::Close { client, reason } => {
                        self.clients.close(client);
                        mesh.step(format!("closed a PMIx or PMI connection: {reason}"));
                    }
                    Output::Fence { ranks, round, data } => {
                        let members = self.members(&ranks);
                        self.fences.contribute(FenceId { ranks, round }, members, data)?;
                    }
                    Output::Fetch { rank, timeout } => {
                        let deadline = Instant::now() + timeout.unwrap_or(FETCH_LIMIT);
                        self.fetches.request(rank, self.spec.daemon_of(rank), deadline);
                        mesh.connect(self.spec.daemon_of(rank));
                    }
                    Output::Committed(rank) => self.provide(rank),
                    Output::Abort { rank, code, message } => {
                        return Ok(Some(Demand::Abort(rank, code, message)));
                    }
                    Output::Cleanup { path, .. } => return Ok(Some(Demand::Remove(path))),
                }
            } else if let Some(output) = self.fences.poll() {
                match output {
                    FenceOutput::Send(audience, message) => mesh.send(audience, message)?,
                    FenceOutput::Done(id, data) => self.server.fence_done(&id.ranks, id.round, data),
                }
            } else if let Some(output) = self.fetches.poll() {
                match output {
                    FetchOutput::Send(daemon, message) => mesh.send(daemon.into(), message)?,
                    FetchOutput::Wanted(rank) => self.provide(rank),
                    FetchOutput::Fetched(rank, data) => self.server.fetched(rank, Ok(data)),
                    FetchOutput::Gone(rank) => self.server.fetched(rank, Err(FetchError::Gone)),
                    FetchOutput::TimedOut(rank) => self.server.fetched(rank, Err(FetchError::TimedOut)),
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
