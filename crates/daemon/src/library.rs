//! Serves the programs that link rankrun's library: joins this host's [`Hub`] to their sockets and to the other hubs.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::rc::Rc;

use bytes::Bytes;
use hub::protocol::{FIRST_TOOL, HookRequest, JobInfo, Mode, VARIABLE, socket_prefix};
use hub::{Addressees, ClientId, HookSummary, Hub, Mail, Output};
use overlay::{FenceId, FenceOutput, Fences};
use plan::{HostId, Rank, RankSet};
use proto::{Report, Spec, Traffic};
use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};
use wire::{Audience, DaemonId, Message, Tag};

use crate::connection::{Connection, Heard};
use crate::labels::{Labelled, Role};
use crate::mesh::Mesh;
use crate::poller::Poller;
use crate::reply::ReplyTo;

const LISTENER: u64 = u64::MAX;
const READ_BYTES: usize = 256 << 10;
/// How many times one socket is read or accepted on in a turn.
const TURN: usize = 16;
/// A tool's number has its daemon's above this many bits.
const TOOL_BITS: u32 = 10;

/// Part of the snapshot format. `H` is the hub, or a reference to it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Saved {
    /// That of the socket, which the ranks have in their environment.
    name: String,
    hub: hub::saved::Hub,
    connections: Vec<(ClientId, VecDeque<Bytes>)>,
}

pub(crate) struct Library {
    hub: Hub,
    /// Whether the sockets are to be left alone, while the ranks are saved or restored.
    is_paused: bool,
    /// How many snapshots have been begun.
    checkpoints_begun: u64,
    /// Who waits for the ranks' answers to the last request to their hooks.
    hooks_reply_to: Option<ReplyTo>,
    /// The ranks whose files are to go into the snapshot.
    savers: RankSet,
    spec: Rc<Spec>,
    me: DaemonId,
    name: String,
    listener: Option<UnixListener>,
    poller: Poller,
    connections: BTreeMap<ClientId, Connection>,
    buffer: Vec<u8>,
    /// Most jobs never attach, and are spared a table of all their hosts.
    knows_hosts: bool,
    fences: Fences,
    traffic: Traffic,
}

impl Library {
    pub fn new(spec: Rc<Spec>, me: DaemonId) -> io::Result<Self> {
        Ok(Self {
            hub: Hub::new(job_info(&spec, false), spec.host_name(me), &spec.ranks_of(me), tools(me)),
            is_paused: false,
            checkpoints_begun: 0,
            hooks_reply_to: None,
            savers: RankSet::default(),
            name: format!(
                "{}{:016x}",
                socket_prefix(rustix::process::geteuid().as_raw(), &spec.job.id),
                getrandom::u64()?
            ),
            listener: None,
            poller: Poller::new()?,
            connections: BTreeMap::new(),
            buffer: Vec::new(),
            knows_hosts: false,
            fences: Fences::new(me, spec.settings.fence, spec.settings.fanout),
            traffic: Traffic::default(),
            spec,
            me,
        })
    }

    pub fn hub(&self) -> &Hub {
        &self.hub
    }

    pub fn hub_mut(&mut self) -> &mut Hub {
        &mut self.hub
    }

    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    pub fn savers(&self) -> &RankSet {
        &self.savers
    }

    /// Passes a request on to the ranks' hooks. [`Self::flush`] gives their answers, if there is a `reply_to`.
    pub fn run_hooks(&mut self, request: HookRequest, reply_to: Option<ReplyTo>) {
        self.checkpoints_begun += u64::from(request == HookRequest::Count);
        if request == HookRequest::SaveMessages {
            self.savers = self.hub.participants();
        }
        // A rank that has ended, or has just added a hook, may not have been heard yet.
        self.catch_up();
        self.hooks_reply_to = reply_to;
        self.hub.request_hooks(request, reply_to.is_some());
    }

    pub fn listen(&mut self) -> io::Result<()> {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&self.name)?)?;
        self.poller.add(&listener, LISTENER, EventFlags::IN)?;
        self.listener = Some(listener);
        Ok(())
    }

    /// Frees the socket's name for the job's next attempt on this machine, and tells tools that this attempt is over.
    pub fn close(&mut self) {
        self.listener = None;
        std::mem::take(&mut self.connections)
            .into_values()
            .filter(|_| !self.is_paused)
            .for_each(Connection::close);
    }

    /// What leads a rank here.
    pub fn variable(&self) -> (String, String) {
        (VARIABLE.into(), self.name.clone())
    }

    pub fn grow(&mut self, spec: Rc<Spec>) {
        self.hub.grow(job_info(&spec, self.knows_hosts), &spec.ranks_of(self.me));
        self.spec = spec;
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    fn of_ranks(&self) -> impl Iterator<Item = (&ClientId, &Connection)> {
        self.connections.iter().filter(|(id, _)| !self.hub.is_tool(**id))
    }

    pub fn ends(&self) -> impl Iterator<Item = (u64, BorrowedFd<'_>)> {
        self.of_ranks().map(|(id, connection)| (Role::Library.label(id.0), connection.socket.as_fd()))
    }

    pub fn save(&self) -> Saved {
        let connections = self.of_ranks().map(|(&id, connection)| (id, connection.unsent.clone())).collect();
        Saved { name: self.name.clone(), hub: self.hub.save(), connections }
    }

    pub fn load(&mut self, Saved { name, hub, connections }: Saved, ends: &mut Labelled) -> io::Result<()> {
        self.knows_hosts = !connections.is_empty();
        let mut hub = Hub::restore(hub);
        hub.relocate(job_info(&self.spec, self.knows_hosts), self.spec.host_name(self.me), tools(self.me));
        (self.name, self.hub) = (name, hub);
        connections
            .into_iter()
            .try_for_each(|(id, unsent)| self.add(id, Role::Library.take(id.0, ends)?, unsent))
    }

    fn add(&mut self, id: ClientId, socket: OwnedFd, unsent: VecDeque<Bytes>) -> io::Result<()> {
        self.connections.insert(id, Connection::new(socket, unsent, id.0, &mut self.poller)?);
        Ok(())
    }

    /// Waits until [`Self::work`] has some.
    pub async fn ready(&mut self) {
        if self.is_paused { std::future::pending().await } else { self.poller.ready().await }
    }

    /// Gives each socket that is ready one turn.
    pub fn work(&mut self) {
        for _ in 0..self.poller.waiting() {
            match self.poller.next_turn() {
                Some(LISTENER) => self.accept(),
                Some(token) => self.serve(ClientId(token)),
                None => {}
            }
        }
    }

    /// Reads what has been sent by now, such as the last messages of a rank that has ended. Returns whether any
    /// socket was ready.
    pub fn catch_up(&mut self) -> bool {
        self.poller.collect();
        let has_work = !self.is_paused && self.poller.waiting() > 0;
        if has_work {
            self.work();
        }
        has_work
    }

    fn accept(&mut self) {
        for _ in 0..TURN {
            let Some(Ok((socket, _))) = self.listener.as_ref().map(UnixListener::accept) else { return };
            if link::is_own_user(&socket)
                && let Some(id) = self.hub.connect()
            {
                if !std::mem::replace(&mut self.knows_hosts, true) {
                    self.grow(self.spec.clone());
                }
                if self.add(id, socket.into(), VecDeque::new()).is_err() {
                    self.hub.disconnected(id);
                }
            }
        }
        self.poller.mark(LISTENER);
    }

    fn serve(&mut self, id: ClientId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.write(&mut self.poller);
        self.buffer.reserve(READ_BYTES.saturating_sub(self.buffer.len()));
        for _ in 0..TURN {
            match connection.read(&mut self.buffer) {
                Heard::Bytes => self.hub.receive(id, &self.buffer),
                Heard::Nothing => return,
                Heard::Hangup => {
                    self.connections.remove(&id);
                    return self.hub.disconnected(id);
                }
            }
        }
        self.poller.mark(id.0);
    }

    /// Takes a message from another daemon's hub or its fences.
    pub fn hear(&mut self, from: DaemonId, message: Message, mesh: &mut Mesh) -> Result<(), overlay::Error> {
        self.traffic.received += self.counted([from].into_iter());
        if message.tag == Tag::HUB_FENCE {
            return self.fences.handle(message);
        }
        let mail: Mail = wire::decode(&message.body)?;
        if mail.invites_reply() {
            mesh.connect(from);
        }
        self.hub.receive_mail(mail, message.payload);
        Ok(())
    }

    /// A root without ranks has no part in a snapshot, so what passes between it and the others is not counted.
    fn counted(&self, peers: impl Iterator<Item = DaemonId>) -> u64 {
        let has_ranks = |daemon: &DaemonId| self.spec.host_of(*daemon).is_some();
        if has_ranks(&self.me) { peers.filter(has_ranks).count() as u64 } else { 0 }
    }

    /// Passes on all that the hub and its fences have to say. Returns the hooks' answers, once they have come.
    pub fn flush(&mut self, mesh: &mut Mesh) -> Result<Option<(ReplyTo, HookSummary)>, overlay::Error> {
        let (mut summary, mut written) = (None, Vec::new());
        loop {
            if let Some(output) = self.hub.poll() {
                match output {
                    Output::Send(id, bytes) => {
                        let Some(connection) = self.connections.get_mut(&id) else { continue };
                        // One that has a backlog gets its turn when it has room.
                        written.extend(connection.unsent.is_empty().then_some(id));
                        connection.unsent.push_back(bytes);
                    }
                    Output::Close(id) => self.connections.remove(&id).into_iter().for_each(Connection::close),
                    Output::Mail(addressees, mail, payload) => {
                        let audience = self.audience(addressees);
                        self.send(audience, Message::new(Tag::HUB, &mail).carrying(payload), mesh)?;
                    }
                    Output::Fence(ranks, round, data) => {
                        let members = self.spec.daemons_of(&ranks);
                        self.fences.contribute(FenceId { ranks, round }, members, data)?;
                    }
                    Output::CheckpointRequested => {
                        mesh.report(&Report::CheckpointWanted(self.checkpoints_begun))
                    }
                    Output::HookSummary(given) => {
                        summary = self.hooks_reply_to.take().map(|reply_to| (reply_to, given))
                    }
                }
            } else if let Some(output) = self.fences.poll() {
                match output {
                    FenceOutput::Connect(partner) => mesh.connect(partner),
                    FenceOutput::Send(audience, message) => {
                        self.send(audience, Message { tag: Tag::HUB_FENCE, ..message }, mesh)?
                    }
                    FenceOutput::Done(id, data) => self.hub.fence_done(
                        &id.ranks,
                        id.round,
                        &Vec::from_iter(data.into_iter().map(|(_, data)| data)),
                    ),
                }
            } else {
                break;
            }
        }
        for id in written {
            match self.connections.get_mut(&id) {
                Some(connection) if !self.is_paused => connection.write(&mut self.poller),
                _ => self.poller.mark(id.0),
            }
        }
        Ok(summary)
    }

    fn send(&mut self, audience: Audience, message: Message, mesh: &mut Mesh) -> Result<(), overlay::Error> {
        self.traffic.sent += match &audience {
            Audience::Only(daemons) => self.counted(daemons.iter().copied()),
            Audience::AllBut(_) => {
                self.counted([self.me].into_iter()) * (self.spec.job.placement.hosts().len() as u64 - 1)
            }
        };
        mesh.send(audience, message)
    }

    fn audience(&self, addressees: Addressees) -> Audience {
        let is_other = |daemon: &DaemonId| *daemon != self.me && daemon.0 < self.spec.daemons();
        match addressees {
            Addressees::All => Audience::AllBut(vec![self.me]),
            Addressees::HubsOf(ranks) => self.spec.daemons_of(&ranks).iter().filter(is_other).collect(),
            Addressees::HubOf(Rank(tool @ FIRST_TOOL..)) => {
                [DaemonId((tool - FIRST_TOOL) >> TOOL_BITS)].into_iter().filter(is_other).collect()
            }
            Addressees::HubOf(rank) => (rank.0 < self.spec.job.placement.size())
                .then(|| self.spec.daemon_of(rank))
                .into_iter()
                .collect(),
        }
    }
}

fn tools(daemon: DaemonId) -> Range<u32> {
    let first = FIRST_TOOL + (daemon.0 << TOOL_BITS);
    first..first + (1 << TOOL_BITS)
}

fn job_info(spec: &Spec, with_hosts: bool) -> JobInfo {
    let (mut hosts, mut places) = (Vec::<(String, Vec<_>)>::new(), BTreeMap::new());
    for host in (0..spec.job.placement.hosts().len()).map(HostId).take_while(|_| with_hosts) {
        let name = spec.machine(host).name;
        let place = *places.entry(name.clone()).or_insert(hosts.len());
        hosts.extend((place == hosts.len()).then(|| (name, Vec::new())));
        hosts[place].1.extend(spec.job.placement.ranks_on(host).runs().map(|run| (run.start, run.end)));
    }
    JobInfo {
        id: spec.job.id.clone(),
        size: spec.job.placement.size(),
        hosts: hosts.into_iter().map(|(name, runs)| (name, runs.into())).collect(),
        restarts: spec.attempt.generation,
        mode: spec.is_savable().then_some(if spec.saves_itself() { Mode::App } else { Mode::Image }),
    }
}
