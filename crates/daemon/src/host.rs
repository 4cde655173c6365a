//! One host's share of a job, from its preflight check to its last output.

mod checkpoint;
mod notices;
mod orders;

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use link::{MasterPort, wait};
use plan::{Rank, RankSet};
use proto::request::Reply;
use proto::text::reason;
use proto::{Error, Ready, Report, Spec, Traffic};
use wire::{DaemonId, Message, Tag};

use crate::benchmark::Benchmarks;
use crate::input::Inputs;
use crate::keeper::{KeeperHandle, Notice, Preflight};
use crate::library::Library;
use crate::mesh::Mesh;
use crate::output::Outputs;
use crate::recording::{self, Recording};
use crate::reply::ReplyTo;
use crate::wire_up::WireUp;

/// How long the children of ranks that are done may go on writing, as the `tee` of a wrapper script does.
const LINGER: Duration = Duration::from_millis(250);
/// They get longer where a slow reader holds them up, until they have written this much.
const LINGER_BYTES: u64 = 4 << 20;

/// What [`Host::next`] waits for.
pub(crate) enum Work {
    /// `None` if the keeper has died.
    Notice(Option<(Notice, Vec<OwnedFd>)>),
    Output,
    Input,
    WireUp,
    Library,
    Recording(recording::Event),
    Lingered,
    Introduced,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Serving,
    /// Until this time, or until so much output has been sent in all.
    Lingering(Instant, u64),
    Sweeping,
    Draining,
    Done,
}

pub(crate) struct Host {
    spec: Rc<Spec>,
    me: DaemonId,
    ranks: RankSet,
    keeper: KeeperHandle,
    recording: Recording,
    stage: Stage,
    /// What the keeper found, until the launcher has been told.
    preflight: Option<Result<Box<Preflight>, Error>>,
    master_port: Option<MasterPort>,
    /// Where `torchrun`'s workers meet.
    agent_store: Option<store::AgentStore>,
    wire_up: Option<WireUp>,
    library: Library,
    benchmarks: Benchmarks,
    outputs: Outputs,
    inputs: Inputs,
    /// Whether the ranks' streams and sockets are to be left alone, while they are saved or restored.
    is_paused: bool,
    /// What the keeper has restored of them so far.
    restored_ends: crate::labels::Labelled,
    /// The pids that the launcher has yet to hear, and how many more are to come.
    started: (Vec<(Rank, u32)>, u32),
    cores: u32,
    has_begun: bool,
    has_census: bool,
    /// Whether the ranks' grace period has begun.
    is_terminating: bool,
    /// Whether every rank of the job has ended by itself.
    is_finished: bool,
    /// The last round in which progress was asked about, and how much had been heard from the ranks by then.
    heard: (u64, u64),
    /// Puts off the snapshots of the script whose step this is.
    gate: Option<pool::Gate>,
}

impl Host {
    pub fn new(
        spec: Rc<Spec>,
        me: DaemonId,
        mut keeper: KeeperHandle,
        recording: Recording,
    ) -> io::Result<Self> {
        let ranks = spec.ranks_of(me);
        keeper.attach()?;
        Ok(Self {
            library: Library::new(spec.clone(), me)?,
            benchmarks: Benchmarks::new(&spec, me),
            outputs: Outputs::new(&spec)?,
            inputs: Inputs::new(ranks.iter().filter(|&rank| spec.settings.readers.includes(rank)))?,
            started: (Vec::new(), ranks.len()),
            stage: Stage::Serving,
            preflight: None,
            master_port: None,
            agent_store: None,
            wire_up: None,
            cores: 0,
            has_begun: false,
            has_census: false,
            is_terminating: false,
            is_finished: false,
            heard: (0, 0),
            gate: None,
            is_paused: false,
            restored_ends: Default::default(),
            spec,
            me,
            ranks,
            keeper,
            recording,
        })
    }

    pub fn into_parts(self) -> (KeeperHandle, Recording) {
        (self.keeper, self.recording)
    }

    pub async fn next(&mut self) -> Work {
        let linger = if let Stage::Lingering(deadline, _) = self.stage { Some(deadline) } else { None };
        let introduced = self.gate.as_ref().and(self.wire_up.as_ref()).and_then(WireUp::introducing_until);
        tokio::select! {
            notice = self.keeper.next() => Work::Notice(notice),
            () = self.outputs.ready(), if !self.is_paused => Work::Output,
            () = self.inputs.ready(), if !self.is_paused => Work::Input,
            Some(()) = async { self.wire_up.as_mut()?.ready().await; Some(()) }, if !self.is_paused => Work::WireUp,
            () = self.library.ready() => Work::Library,
            event = self.recording.next() => Work::Recording(event),
            () = wait::until(linger) => Work::Lingered,
            () = wait::until(introduced) => Work::Introduced,
        }
    }

    pub fn work(&mut self, work: Work, mesh: &mut Mesh) -> Result<(), Error> {
        match work {
            Work::Notice(Some((notice, descriptors))) => return self.note(notice, descriptors, mesh),
            Work::Notice(None) => {
                // Its ranks' children may live on, so their changes are recorded until the daemon ends.
                self.swept();
                return Err(Error::failed("lost the ranks", "the process that kept them was killed", ""));
            }
            Work::Introduced => {}
            Work::Output => self.outputs.work(),
            Work::Input => self.inputs.work(),
            Work::WireUp => self.wire_up.iter_mut().for_each(|wire_up| wire_up.work(mesh)),
            Work::Library => {
                self.library.work();
                self.wire_up.iter_mut().for_each(|wire_up| wire_up.connect_early(mesh));
            }
            Work::Recording(event) => match event {
                recording::Event::Send(to, message) => {
                    mesh.send(to.into(), message).map_err(cannot_wire_up)?
                }
                recording::Event::Report(report) => mesh.report(&report),
                recording::Event::Reply(to, reply) => {
                    mesh.send_up(to.reply(reply.map(|it| *it), self.traffic()))
                }
                recording::Event::Ended => self.swept(),
            },
            Work::Lingered => match self.stage {
                Stage::Lingering(_, limit) if self.outputs.is_held_up() && self.outputs.sent() < limit => {
                    self.stage = Stage::Lingering(Instant::now() + LINGER, limit);
                }
                _ => self.sweep(),
            },
        }
        Ok(())
    }

    pub fn tick(&mut self, mesh: &mut Mesh) {
        // Without its keeper a host is as good as frozen.
        if self.keeper.renew_lease() {
            mesh.heartbeat();
        } else if self.me == DaemonId::ROOT {
            // Nobody watches this one.
            self.keeper.wake();
        }
    }

    pub fn hear(&mut self, from: DaemonId, message: Message, mesh: &mut Mesh) -> Result<(), Error> {
        match message.tag {
            Tag::BENCHMARK_PING | Tag::BENCHMARK_PONG | Tag::BENCHMARK_FENCE => {
                self.benchmarks.hear(from, message, mesh)
            }
            Tag::JOURNAL => return self.recording.hear(from, || self.spec.host_name(from), &message),
            Tag::HUB | Tag::HUB_FENCE => self.library.hear(from, message, mesh),
            _ => self.wire_up.as_mut().map_or(Ok(()), |wire_up| wire_up.hear(from, message)),
        }
        .map_err(cannot_wire_up)
    }

    fn sweep(&mut self) {
        if matches!(self.stage, Stage::Serving | Stage::Lingering(..)) {
            self.stage = Stage::Sweeping;
            self.library.close();
            self.keeper.sweep();
        }
    }

    fn swept(&mut self) {
        (self.stage, self.is_paused) = (Stage::Draining, false);
        self.outputs.close();
    }

    /// Sends whatever the last event has left to be said.
    pub fn flush(&mut self, mesh: &mut Mesh) -> Result<(), Error> {
        if let Some(address) = mesh.address()
            && let Some(preflight) = self.preflight.take()
        {
            let facts = self
                .spec
                .job
                .programs
                .is_empty()
                .then(|| crate::facts::gather(preflight.as_deref().ok(), address, mesh));
            let (warnings, can_restore, has_fabric) = preflight
                .as_ref()
                .map(|preflight| (preflight.warnings.clone(), preflight.can_restore, preflight.has_fabric))
                .unwrap_or_default();
            let error = preflight.and_then(|preflight| self.prepare(*preflight).map_err(cannot_serve)).err();
            let (addresses, has_bridge) = (mesh.interfaces().outward(), mesh.interfaces().has_bridge());
            let master_port = self.master_port.as_ref().map(|claimed| claimed.port);
            mesh.report(&Report::Ready(Box::new(Ready {
                address,
                addresses,
                has_bridge,
                master_port,
                error,
                warnings,
                can_restore,
                has_fabric,
                facts,
            })));
        }
        while let Some((stream, piece)) = self.outputs.poll() {
            if piece.is_empty() {
                mesh.batch().close(stream)
            } else {
                mesh.show(&Report::Output(stream), piece)
            }
        }
        if self.agent_store.as_ref().is_some_and(store::AgentStore::has_refused) {
            let warning = Error::launcher(
                "rankrun's store at MASTER_PORT has hung up on a request that it cannot serve",
            )
            .detail("it speaks the protocol of PyTorch 2.2 to 2.13, and holds 1 GiB")
            .help("with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, rank 0 serves PyTorch's own store");
            mesh.report(&Report::Warning(warning));
        }
        self.inputs.poll().inspect(|report| mesh.report(report));
        match self.stage {
            Stage::Lingering(..) if self.outputs.have_ended() => self.sweep(),
            Stage::Draining if self.outputs.have_ended() => {
                self.stage = Stage::Done;
                mesh.send_batch();
                mesh.show(&Report::Drained, Bytes::new());
                if self.spec.is_guest(self.me) {
                    mesh.report(&Report::Drained);
                }
            }
            _ => {}
        }
        self.serve_rank_requests(mesh)?;
        self.guard_script(mesh);
        let summary = self.library.flush(mesh).map_err(cannot_wire_up)?;
        summary
            .into_iter()
            .for_each(|(to, summary)| mesh.send_up(to.reply(Ok(Reply::Hook(summary)), self.traffic())));
        Ok(())
    }

    /// Keeps the snapshots of a script from the moments at which this step of it could not go on after one.
    fn guard_script(&mut self, mesh: &mut Mesh) {
        let Some((directory, _)) = pool::Directory::current().filter(|(_, pool)| pool.is_saved) else {
            return;
        };
        let has_hooks = self.library.hub().has_hooks();
        if has_hooks && self.gate.is_none() && directory.is_first_to("hook") {
            let what =
                "the script cannot be saved while this step runs, since its program has a say in snapshots";
            mesh.report(&Report::Warning(Error::launcher(what).help("run it as a job of its own")));
        }
        let is_delicate = match self.stage {
            Stage::Serving => {
                has_hooks || self.is_terminating || self.wire_up.as_ref().is_some_and(WireUp::is_introducing)
            }
            Stage::Lingering(..) => !self.outputs.is_held_up(),
            _ => false,
        };
        self.gate = is_delicate.then(|| self.gate.take().or_else(pool::Gate::close)).flatten();
    }

    /// The reply follows the output so far, so that the launcher has all that is not in a snapshot.
    fn reply(&mut self, to: ReplyTo, reply: Result<Reply, Error>, mesh: &mut Mesh) -> Result<(), Error> {
        self.flush(mesh)?;
        mesh.send_up(to.reply(reply, self.traffic()));
        Ok(())
    }

    fn traffic(&self) -> Traffic {
        self.wire_up.as_ref().map(WireUp::traffic).unwrap_or_default() + self.library.traffic()
    }

    fn prepare(&mut self, preflight: Preflight) -> io::Result<()> {
        if !self.spec.attempt.is_restored || self.ranks.is_empty() {
            self.library.listen()?;
        }
        let Some(host) = self
            .spec
            .host_of(self.me)
            .filter(|_| !self.spec.job.programs.is_empty() && !self.spec.attempt.is_restored)
        else {
            return Ok(());
        };
        if self.ranks.contains(Rank(0)) {
            let claimed = self.master_port.insert(MasterPort::claim(self.spec.settings.ports.as_ref())?);
            let port = environment::agent_store_port(&self.spec, claimed.port);
            self.agent_store = port.map(store::AgentStore::serve).transpose()?;
        }
        self.wire_up = Some(WireUp::new(self.spec.clone(), host, preflight, self.keeper.session())?);
        Ok(())
    }
}

pub(crate) fn cannot_serve(error: io::Error) -> Error {
    Error::failed("cannot serve ranks", reason(&error), "")
}

fn cannot_wire_up(error: overlay::Error) -> Error {
    Error::failed("cannot wire up the ranks", error, "")
}
