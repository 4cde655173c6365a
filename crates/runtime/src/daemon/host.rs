//! One host's share of a job: turns orders into requests to the keeper, and its notices into reports.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use plan::{Rank, RankSet};
use wire::{
    Channel, DaemonId, Ending, Exit, Go, Message, Order, Problem, Ready, Report, Spec, Starter, Stream, Tag,
};

use super::input::Inputs;
use super::library::Library;
use super::mesh::Mesh;
use super::output::Outputs;
use super::trials::Trials;
use super::wire_up::{Demand, WireUp};
use crate::checkpoint::Answer;
use crate::dynamic::Ruling;
use crate::failure::{problem, reason};
use crate::keeper::{self, Ends, Keeper, Notice, Request, Survey};
use crate::link::MasterPort;
use crate::wait;

/// How long the children of ranks that are done may go on writing, as the `tee` of a wrapper script does.
const LINGER: Duration = Duration::from_millis(250);
/// They get longer where a slow reader holds them up, until they have written this much.
const LINGER_BYTES: u64 = 4 << 20;

/// What [`Host::next`] waits for.
pub(super) enum Work {
    /// `None` if the keeper has died.
    Notice(Option<(Notice, Vec<OwnedFd>)>),
    Output,
    Input,
    WireUp,
    Library,
    Lingered,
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

pub(super) struct Host {
    pub spec: Rc<Spec>,
    pub me: DaemonId,
    ranks: RankSet,
    pub keeper: Keeper,
    /// The only place where a guest reads or writes snapshots.
    pub directory: Option<PathBuf>,
    stage: Stage,
    /// What the keeper found, until the launcher has been told.
    survey: Option<Result<Survey, Problem>>,
    master_port: Option<MasterPort>,
    pub wire_up: Option<WireUp>,
    pub library: Library,
    trials: Trials,
    pub outputs: Outputs,
    pub inputs: Inputs,
    /// Whether the ranks' streams and sockets are to be left alone, while they are saved or restored.
    pub is_paused: bool,
    /// What the keeper has restored of them so far.
    pub returned: super::checkpoint::Ends,
    /// The pids that the launcher has yet to hear, and how many more are to come.
    started: (Vec<(Rank, u32)>, u32),
    /// The ranks whose files are to go into the snapshot.
    pub savers: RankSet,
    cores: usize,
    has_begun: bool,
    counted: bool,
}

impl Host {
    pub fn new(
        spec: Rc<Spec>,
        me: DaemonId,
        mut keeper: Keeper,
        directory: Option<PathBuf>,
    ) -> io::Result<Self> {
        let ranks = spec.ranks_of(me);
        keeper.attach()?;
        Ok(Self {
            library: Library::new(spec.clone(), me)?,
            trials: Trials::new(&spec, me),
            outputs: Outputs::new(&spec)?,
            inputs: Inputs::new(ranks.iter().filter(|&rank| spec.settings.readers.includes(rank)))?,
            started: (Vec::new(), ranks.len()),
            stage: Stage::Serving,
            survey: None,
            master_port: None,
            wire_up: None,
            savers: RankSet::default(),
            cores: 0,
            has_begun: false,
            counted: false,
            is_paused: false,
            returned: Default::default(),
            spec,
            me,
            ranks,
            keeper,
            directory,
        })
    }

    pub fn into_keeper(self) -> Keeper {
        self.keeper
    }

    pub async fn next(&mut self) -> Work {
        let linger = if let Stage::Lingering(deadline, _) = self.stage { Some(deadline) } else { None };
        tokio::select! {
            notice = self.keeper.next() => Work::Notice(notice),
            () = self.outputs.ready(), if !self.is_paused => Work::Output,
            () = self.inputs.ready(), if !self.is_paused => Work::Input,
            Some(()) = async { self.wire_up.as_mut()?.ready().await; Some(()) }, if !self.is_paused => Work::WireUp,
            () = self.library.ready() => Work::Library,
            () = wait::until(linger) => Work::Lingered,
        }
    }

    pub fn work(&mut self, work: Work, mesh: &mut Mesh) -> Result<(), Problem> {
        match work {
            Work::Notice(Some((notice, descriptors))) => return self.note(notice, descriptors, mesh),
            Work::Notice(None) => {
                self.swept();
                return Err(problem("lost the ranks", "the process that kept them was killed", ""));
            }
            Work::Output => self.outputs.work(),
            Work::Input => self.inputs.work(),
            Work::WireUp => self.wire_up.iter_mut().for_each(|wire_up| wire_up.work(mesh)),
            Work::Library => self.library.work(),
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

    pub fn hear(&mut self, from: DaemonId, message: Message, mesh: &mut Mesh) -> Result<(), Problem> {
        match message.tag {
            Tag::TRIAL_PING | Tag::TRIAL_PONG | Tag::TRIAL_FENCE => self.trials.hear(from, message, mesh),
            Tag::HUB | Tag::HUB_FENCE => self.library.hear(from, message, mesh),
            _ => self.wire_up.as_mut().map_or(Ok(()), |wire_up| wire_up.hear(from, message)),
        }
        .map_err(cannot_wire_up)
    }

    pub fn obey(&mut self, message: Message, mesh: &mut Mesh) -> Result<(), Problem> {
        match wire::decode(&message.body).map_err(|error| problem("cannot read an order", error, ""))? {
            Order::Ship { .. } | Order::Input if self.spec.is_guest(self.me) => {}
            Order::Ship { program } => self.keeper.ask(&Request::Ship(program, message.payload)),
            Order::Go(go) => self.go(go, mesh).map_err(cannot_serve)?,
            Order::Input => self.inputs.push(&message.payload),
            Order::Credit(credit) => self.outputs.grant(credit),
            Order::Continue(_) if self.is_paused => {}
            Order::Continue(stream) => self.outputs.hurry(stream),
            Order::Resize(rows, columns) => {
                self.outputs.resize((rows, columns));
                self.keeper.ask(&Request::Signal(libc::SIGWINCH));
            }
            Order::Signal(signal) => self.keeper.ask(&Request::Signal(signal)),
            Order::Census if self.keeper.is_gone() => mesh.report(&Report::Counted),
            Order::Census => {
                self.counted = true;
                self.keeper.ask(&Request::Census);
            }
            Order::Inquire(ranks, round, is_roll_call) => {
                self.wire_up
                    .iter_mut()
                    .for_each(|wire_up| wire_up.inquire(ranks.clone(), round, is_roll_call, mesh));
            }
            Order::Stacks => self.keeper.ask(&Request::Stacks),
            Order::Checkpoint => self.pass_step(&message.payload, mesh)?,
            Order::Rule => self.abide(&message.payload, mesh)?,
            Order::Ping => (0..self.spec.daemons()).for_each(|daemon| mesh.ping(DaemonId(daemon))),
            Order::Trial(trial) => self.trials.begin(trial, mesh).map_err(cannot_wire_up)?,
            Order::Terminate if self.keeper.is_gone() => mesh.report(&Report::Vacant),
            Order::Terminate => self.keeper.ask(&Request::Terminate),
            Order::Finish if self.stage == Stage::Serving => {
                self.stage = Stage::Lingering(Instant::now() + LINGER, self.outputs.sent() + LINGER_BYTES);
            }
            Order::Finish | Order::Kill => self.sweep(),
        }
        Ok(())
    }

    fn go(&mut self, go: Go, mesh: &mut Mesh) -> io::Result<()> {
        let is_first = !std::mem::replace(&mut self.has_begun, true) && !self.spec.is_restored;
        let Some(wire_up) = self.wire_up.as_mut().filter(|_| is_first) else { return Ok(()) };
        let address = if go.master_address.is_loopback() { Some(go.master_address) } else { mesh.address() };
        let interface = address.and_then(|address| mesh.interfaces.name_of(address)).map(str::to_owned);
        if go.resumed_without.is_some() {
            self.library.hub.set_restored_from(&self.keeper.session().join(keeper::RESTORED));
        }
        let finished = go.resumed_without.clone().unwrap_or_default();
        self.keeper.ask(&Request::Begin(go, interface));
        for rank in self.ranks.iter() {
            if finished.contains(rank) {
                self.started.1 -= 1;
                self.inputs.remove(rank);
                self.library.hub.rank_finished(rank);
                wire_up.rank_exited(rank);
            } else {
                self.keeper.ask(&spawn(rank, wire_up, &self.library)?);
            }
        }
        if self.spec.is_guest(self.me) {
            // Its launcher may speak once it has been spoken to.
            mesh.show(&Report::Started(Vec::new()), Bytes::new());
        }
        wire_up.connect_early(mesh);
        Ok(())
    }

    fn abide(&mut self, payload: &[u8], mesh: &mut Mesh) -> Result<(), Problem> {
        let ruling = wire::decode(payload).map_err(|error| problem("cannot read an order", error, ""))?;
        match (&ruling, &self.wire_up) {
            (Ruling::Grow(_) | Ruling::Populate(_), _) if self.spec.starter == Starter::Join => return Ok(()),
            (Ruling::Grow(_), _) if self.keeper.is_gone() => return Ok(()),
            (Ruling::Grow(growth), _) => {
                growth.apply(Rc::make_mut(&mut self.spec));
                self.ranks = self.spec.ranks_of(self.me);
                self.library.grow(self.spec.clone());
                self.outputs.cut_at_lines();
                self.keeper.ask(&Request::Grow(growth.clone()));
            }
            (Ruling::Lost(ending), _) => self.library.hub.lose(ending.clone()),
            (Ruling::Populate(first), Some(wire_up)) => {
                for rank in self.ranks.iter().filter(|rank| rank >= first) {
                    self.started.1 += 1;
                    self.keeper.ask(&spawn(rank, wire_up, &self.library).map_err(cannot_serve)?);
                }
            }
            _ => {}
        }
        let is_crowded = self.ranks.len() as usize > self.cores;
        self.wire_up
            .iter_mut()
            .zip([ruling])
            .for_each(|(wire_up, ruling)| wire_up.abide(ruling, &self.spec, is_crowded));
        self.serve_demands(mesh)
    }

    fn note(&mut self, notice: Notice, descriptors: Vec<OwnedFd>, mesh: &mut Mesh) -> Result<(), Problem> {
        match notice {
            Notice::Surveyed(survey) => {
                (self.cores, self.survey) = (survey.as_ref().map_or(0, |survey| survey.cores), Some(survey))
            }
            Notice::Grown(problem) => mesh.report(&Report::Grown(problem)),
            Notice::Shipped => mesh.report(&Report::Shipped),
            Notice::Spawned(rank, pid) => {
                self.started.0.push((rank, pid));
                self.started.1 -= 1;
                if self.started.1 == 0 {
                    mesh.report(&Report::Started(std::mem::take(&mut self.started.0)));
                }
                self.adopt(rank, descriptors).map_err(cannot_serve)?;
            }
            Notice::Failed(problem) => return Err(problem),
            Notice::Exited { rank, ending, late } => self.exited(rank, ending, late, mesh)?,
            Notice::Counted => mesh.report(&Report::Counted),
            Notice::Stacks(stacks) => mesh.report(&Report::Stacks(stacks)),
            Notice::Ends(labels) => self.returned.extend(labels.into_iter().zip(descriptors)),
            Notice::Restored(record, pids) => self.restored(&record, pids, mesh)?,
            Notice::Checkpoint(answer) => self.pass_answer(answer, mesh)?,
            Notice::Registered(_) | Notice::Created(_) => {}
            Notice::Vacant => mesh.report(&Report::Vacant),
            Notice::Swept(left) => {
                if !left.is_empty() {
                    mesh.report(&Report::Unkillable(left));
                }
                self.swept();
            }
        }
        Ok(())
    }

    fn adopt(&mut self, rank: Rank, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let ends = Ends::from_descriptors(descriptors).ok_or(rustix::io::Errno::MFILE)?;
        self.outputs.add(Stream(rank, Channel::Stdout), ends.stdout)?;
        self.outputs.add(Stream(rank, Channel::Stderr), ends.stderr)?;
        ends.stdin.map_or(Ok(()), |stdin| self.inputs.add(rank, stdin))?;
        self.wire_up.as_mut().map_or(Ok(()), |wire_up| wire_up.add(rank, ends.pmi))
    }

    fn exited(&mut self, rank: Rank, ending: Ending, late: bool, mesh: &mut Mesh) -> Result<(), Problem> {
        self.inputs.remove(rank);
        // An abort is reported before the exit that follows it.
        self.wire_up.as_mut().map(WireUp::catch_up);
        self.serve_demands(mesh)?;
        let unfinalized = self.wire_up.as_mut().is_some_and(|wire_up| wire_up.rank_exited(rank));
        self.library.catch_up();
        // The others hear of a failure once the launcher has judged it, so that theirs is not taken for its cause.
        if ending == Ending::Status(0) && !unfinalized {
            self.library.hub.rank_finished(rank);
            mesh.digest.finish(rank);
        } else {
            self.report_exit(Exit { rank, ending, late, unfinalized }, mesh);
        }
        if self.wire_up.as_ref().is_some_and(|wire_up| wire_up.exits() == self.ranks.len()) {
            mesh.send_digest();
        }
        self.wire_up.iter().for_each(|wire_up| wire_up.report_desertions(rank, mesh));
        Ok(())
    }

    fn report_exit(&mut self, exit: Exit, mesh: &mut Mesh) {
        let words = self.outputs.last_words(exit.rank);
        mesh.send_up(Message::new(Tag::REPORT, &Report::Exited(exit)).carrying(words));
    }

    fn serve_demands(&mut self, mesh: &mut Mesh) -> Result<(), Problem> {
        while let Some(demand) =
            self.wire_up.as_mut().map_or(Ok(None), |it| it.poll(mesh)).map_err(cannot_wire_up)?
        {
            match demand {
                Demand::Abort(rank, code, words) => {
                    let exit = Exit {
                        rank,
                        ending: Ending::Abort(code, words),
                        late: self.counted,
                        unfinalized: false,
                    };
                    self.report_exit(exit, mesh);
                }
                Demand::Remove(path) => self.keeper.remove_at_end(path),
            }
        }
        Ok(())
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
    pub fn speak(&mut self, mesh: &mut Mesh) -> Result<(), Problem> {
        if let Some(address) = mesh.address()
            && let Some(survey) = self.survey.take()
        {
            let facts = self
                .spec
                .programs
                .is_empty()
                .then(|| super::facts::gather(survey.as_ref().ok(), address, mesh));
            let (warnings, can_restore) = survey
                .as_ref()
                .map(|survey| (survey.warnings.clone(), survey.can_restore))
                .unwrap_or_default();
            let problem = survey.and_then(|survey| self.prepare(survey).map_err(cannot_serve)).err();
            let (addresses, has_bridge) = (mesh.interfaces.outward(), mesh.interfaces.has_bridge());
            let master_port = self.master_port.as_ref().map(|claimed| claimed.port);
            mesh.report(&Report::Ready(Ready {
                address,
                addresses,
                has_bridge,
                master_port,
                problem,
                warnings,
                can_restore,
                facts,
            }));
        }
        while let Some((stream, piece)) = self.outputs.poll() {
            if piece.is_empty() {
                mesh.digest.close(stream)
            } else {
                mesh.show(&Report::Output(stream), piece)
            }
        }
        self.inputs.poll().inspect(|report| mesh.report(report));
        match self.stage {
            Stage::Lingering(..) if self.outputs.have_ended() => self.sweep(),
            Stage::Draining if self.outputs.have_ended() => {
                self.stage = Stage::Done;
                mesh.send_digest();
                mesh.show(&Report::Drained, Bytes::new());
                if self.spec.is_guest(self.me) {
                    mesh.report(&Report::Drained);
                }
            }
            _ => {}
        }
        self.serve_demands(mesh)?;
        let tally = self.library.flush(mesh).map_err(cannot_wire_up)?;
        tally.into_iter().for_each(|tally| self.reply(Ok(Answer::Heeded(tally)), mesh));
        Ok(())
    }

    fn prepare(&mut self, survey: Survey) -> io::Result<()> {
        if !self.spec.is_restored || self.ranks.is_empty() {
            self.library.listen()?;
        }
        let Some(host) =
            self.spec.host_of(self.me).filter(|_| !self.ranks.is_empty() && !self.spec.is_restored)
        else {
            return Ok(());
        };
        if self.ranks.contains(Rank(0)) {
            self.master_port = Some(MasterPort::claim(self.spec.settings.ports.as_ref())?);
        }
        self.wire_up = Some(WireUp::new(self.spec.clone(), host, survey, self.keeper.session())?);
        Ok(())
    }
}

fn spawn(rank: Rank, wire_up: &WireUp, library: &Library) -> io::Result<Request> {
    Ok(Request::Spawn(rank, [wire_up.environment(rank)?, vec![library.variable()]].concat()))
}

pub(super) fn cannot_serve(error: io::Error) -> Problem {
    problem("cannot serve ranks", reason(&error), "")
}

pub(super) fn cannot_wire_up(error: overlay::Error) -> Problem {
    problem("cannot wire up the ranks", error, "")
}
