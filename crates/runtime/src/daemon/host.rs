//! One host's share of a job, from its survey to its last output.

mod notices;
mod orders;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use plan::{Rank, RankSet};
use serde::de::DeserializeOwned;
use wire::{DaemonId, Message, Problem, Ready, Report, Spec, Tag};

use super::input::Inputs;
use super::library::Library;
use super::mesh::Mesh;
use super::output::Outputs;
use super::recording::{self, Recording};
use super::trials::Trials;
use super::wire_up::WireUp;
use crate::checkpoint::Answer;
use crate::failure::{problem, reason};
use crate::keeper::{Keeper, Notice, Survey};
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
    Recording(recording::Event),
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
    pub recording: Recording,
    /// The only place where a host of a job that is joined reads or writes snapshots.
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
        recording: Recording,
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
            recording,
            directory,
        })
    }

    pub fn into_parts(self) -> (Keeper, Recording) {
        (self.keeper, self.recording)
    }

    pub async fn next(&mut self) -> Work {
        let linger = if let Stage::Lingering(deadline, _) = self.stage { Some(deadline) } else { None };
        tokio::select! {
            notice = self.keeper.next() => Work::Notice(notice),
            () = self.outputs.ready(), if !self.is_paused => Work::Output,
            () = self.inputs.ready(), if !self.is_paused => Work::Input,
            Some(()) = async { self.wire_up.as_mut()?.ready().await; Some(()) }, if !self.is_paused => Work::WireUp,
            () = self.library.ready() => Work::Library,
            event = self.recording.next() => Work::Recording(event),
            () = wait::until(linger) => Work::Lingered,
        }
    }

    pub fn work(&mut self, work: Work, mesh: &mut Mesh) -> Result<(), Problem> {
        match work {
            Work::Notice(Some((notice, descriptors))) => return self.note(notice, descriptors, mesh),
            Work::Notice(None) => {
                // Its ranks' children may live on, so their changes are recorded until the daemon ends.
                self.swept();
                return Err(problem("lost the ranks", "the process that kept them was killed", ""));
            }
            Work::Output => self.outputs.work(),
            Work::Input => self.inputs.work(),
            Work::WireUp => self.wire_up.iter_mut().for_each(|wire_up| wire_up.work(mesh)),
            Work::Library => self.library.work(),
            Work::Recording(event) => match event {
                recording::Event::Send(to, message) => {
                    mesh.send(to.into(), message).map_err(cannot_wire_up)?
                }
                recording::Event::Report(report) => mesh.report(&report),
                recording::Event::Answer(answer) => self.reply(answer, mesh),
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

    pub fn hear(&mut self, from: DaemonId, message: Message, mesh: &mut Mesh) -> Result<(), Problem> {
        match message.tag {
            Tag::TRIAL_PING | Tag::TRIAL_PONG | Tag::TRIAL_FENCE => self.trials.hear(from, message, mesh),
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

pub(super) fn read_order<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Problem> {
    wire::decode(bytes).map_err(|error| problem("cannot read an order", error, ""))
}

pub(super) fn cannot_serve(error: io::Error) -> Problem {
    problem("cannot serve ranks", reason(&error), "")
}

pub(super) fn cannot_wire_up(error: overlay::Error) -> Problem {
    problem("cannot wire up the ranks", error, "")
}
