//! A modelled daemon with its ranks, which run, stop and finish together.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hub::HookSummary;
use hub::protocol::{HookFailure, HookRequest, Resumption};
use journal::{Action, Difference};
use plan::RankSet;
use proto::request::{
    Access, Destination, Drained, Examined, Opened, Part, PlanUndo, Reply, Request, Source, UndoPlan,
};
use proto::{Ending, Error, Exit, Order, Report, RequestId, Spec, Traffic};
use snapshot::storage::Memory;
use snapshot::{Compression, PartWriter, Storage, key};
use wire::{DaemonId, Lane};

use super::part::{self, Contents};
use super::scenario::{Fault, Scenario};

/// The running time that ranks need.
const WORK: Duration = Duration::from_secs(10);

/// How far a host is with taking the job's files back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Undoing {
    #[default]
    Needless,
    Planned,
    Done,
    Kept,
}

/// What the checks see of a host.
#[derive(Debug, Default)]
pub(super) struct State {
    pub is_up: bool,
    /// The ranks that have a process.
    pub live: RankSet,
    pub is_released: bool,
    pub is_frozen: bool,
    pub is_in_hooks: bool,
    /// Whether the libfabric layer keeps MPI out, and whether it is without a network or its peers' names.
    pub is_fabric_paused: bool,
    pub is_fabric_closed: bool,
    /// Whether its ranks have all done their work.
    pub has_finished: bool,
    /// The snapshot that its ranks have been rebuilt or unpacked from.
    pub restored: Option<u64>,
    pub undoing: Undoing,
    pub is_recording: bool,
    /// Whether the job's files have been synced since the host last wrote an image.
    pub is_synced: bool,
    /// A part that is not durable yet, with its token, and whether the host keeps it.
    pub part: Option<(PartWriter, u64, bool)>,
}

pub(super) struct Host {
    me: DaemonId,
    spec: Rc<Spec>,
    has_hooks: bool,
    padding: usize,
    /// The checkpoint directory, if this host sees it, and its own disk.
    shared: Option<Memory>,
    local: Memory,
    state: State,
    /// The work that was left at the time `now`.
    work: Duration,
    now: Duration,
    has_crashed_rank: bool,
    /// The snapshot whose part it has kept, and how much of that part it has sent.
    upload: (u64, u64),
    download: Vec<u8>,
    examined: Option<Source>,
    /// The requests that are answered when [`Order::Hurry`] comes, and when the ranks are thawed.
    hanging_hook: Option<RequestId>,
    termination: Option<RequestId>,
    is_drained: bool,
    reports: Vec<(Lane, Report)>,
}

impl Host {
    pub fn new(me: DaemonId, spec: Rc<Spec>, scenario: &Scenario, storage: &Memory) -> Self {
        let is_sharing = scenario.shares_storage || spec.host_name(me) == "node1";
        Self {
            has_hooks: scenario.has_hooks || spec.saves_itself(),
            padding: scenario.padding,
            shared: is_sharing.then(|| storage.clone()),
            local: Memory::default(),
            state: State::default(),
            work: WORK,
            now: Duration::ZERO,
            has_crashed_rank: false,
            upload: (0, 0),
            download: Vec::new(),
            examined: None,
            hanging_hook: None,
            termination: None,
            is_drained: false,
            reports: Vec::new(),
            me,
            spec,
        }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn take_reports(&mut self) -> Vec<(Lane, Report)> {
        std::mem::take(&mut self.reports)
    }

    pub fn boot(&mut self, error: Option<Error>) {
        let mut report = crate::job::ready(self.me);
        if let Report::Ready(ready) = &mut report {
            (ready.error, ready.has_fabric) = (error, self.spec.takes_images());
        }
        self.state.is_up = true;
        self.reports.push((Lane::Control, report));
    }

    /// When its ranks finish, if nothing stops them.
    pub fn deadline(&self) -> Option<Duration> {
        let State { live, is_released, is_frozen, is_in_hooks, is_fabric_paused, .. } = &self.state;
        (!live.is_empty() && *is_released && !is_frozen && !is_in_hooks && !is_fabric_paused)
            .then_some(self.now + self.work)
    }

    /// Lets the ranks run until `now`.
    pub fn advance(&mut self, now: Duration) {
        if let Some(deadline) = self.deadline() {
            self.work = deadline.saturating_sub(now);
            if self.work.is_zero() {
                self.state.has_finished = !self.has_crashed_rank;
                self.reports.push((Lane::Control, Report::Finished(std::mem::take(&mut self.state.live))));
            }
        }
        self.now = now;
    }

    pub fn skip_work(&mut self) {
        self.work = Duration::ZERO;
    }

    /// Ends up to `count` ranks with `signal`.
    pub fn kill(&mut self, count: usize, signal: i32) {
        for rank in self.state.live.iter().take(count) {
            let (ending, last_words) = (Ending::Signal(signal), Default::default());
            let exit = Exit { rank, ending, late: false, unfinalized: false, last_words };
            self.reports.push((Lane::Control, Report::Exited(exit)));
            self.has_crashed_rank = true;
        }
        self.state.live = self.state.live.iter().skip(count).collect();
    }

    pub fn obey(&mut self, order: Order, fault: Option<Fault>) {
        match order {
            _ if self.is_drained => {}
            Order::Request(id, request) => self.serve(id, *request, fault),
            Order::Go(go) => {
                let exited = go.resumed_without.unwrap_or_default();
                self.state.live =
                    self.spec.ranks_of(self.me).iter().filter(|&it| !exited.contains(it)).collect();
                self.release();
            }
            Order::Release => self.release(),
            Order::Thaw => self.state.is_frozen = false,
            Order::DropPart => self.state.part = None,
            Order::Hook(HookRequest::Resume(Resumption::Continue)) => self.state.is_in_hooks = false,
            Order::Hurry => {
                let summary = HookSummary { missing: self.state.live.clone(), ..HookSummary::default() };
                if let Some(id) = self.hanging_hook.take() {
                    self.reply(id, Lane::Bulk, Ok(Reply::Hook(summary)));
                }
            }
            Order::Finish | Order::Kill | Order::KillSaved { .. } => {
                (self.is_drained, self.state.live) = (true, RankSet::default());
                (self.state.is_frozen, self.state.is_in_hooks, self.state.part) = (false, false, None);
                self.reports.push((Lane::Bulk, Report::Drained));
            }
            _ => {}
        }
        if let Some(id) = self.termination.take_if(|_| !self.state.is_frozen) {
            self.kill(usize::MAX, libc::SIGTERM);
            self.reply(id, Lane::Control, Ok(Reply::Terminate(())));
        }
    }

    fn release(&mut self) {
        (self.state.is_released, self.state.has_finished) = (true, self.state.live.is_empty());
        let pids = self.state.live.iter().map(|rank| (rank, 100 + rank.0)).collect();
        self.reports.push((Lane::Control, Report::Started(pids)));
    }

    fn reply(&mut self, id: RequestId, lane: Lane, reply: Result<Reply, Error>) {
        self.reports.push((lane, Report::Reply(id, reply.map(Box::new), Traffic::default())));
    }

    fn serve(&mut self, id: RequestId, request: Request, fault: Option<Fault>) {
        let lane = request.lane();
        if fault == Some(Fault::StaleReply) {
            self.reply(RequestId(id.0 - 1), lane, Err(Error::launcher("stale")));
        }
        // A freeze that fails may still have stopped some ranks.
        self.state.is_frozen |= matches!(request, Request::Freeze(_));
        self.follow_fabric(&request);
        let reply = match (request, fault) {
            (_, Some(Fault::Fails(kind))) => Err(Error::new(kind, "injected")),
            (_, Some(Fault::WrongReply)) => Ok(Reply::Grow(())),
            (Request::Hook(_), Some(Fault::HookHangs)) => return self.hanging_hook = Some(id),
            (Request::Hook(_), Some(Fault::HookBusy)) => {
                let failure =
                    self.state.live.iter().next().map(|rank| (rank, HookFailure::Busy("is busy".into())));
                Ok(Reply::Hook(HookSummary { failure, ..HookSummary::default() }))
            }
            (Request::Terminate(_), _) => return self.termination = Some(id),
            (request, _) => self.perform(request).map_err(Error::from),
        };
        self.reply(id, lane, reply);
    }

    /// Like a freeze, these steps may take effect although they fail.
    fn follow_fabric(&mut self, request: &Request) {
        let State { is_fabric_paused: is_paused, is_fabric_closed: is_closed, is_frozen, .. } =
            &mut self.state;
        match request {
            Request::DrainFabric(_) => *is_paused = true,
            Request::CloseFabric(_) | Request::Restore(_) => (*is_paused, *is_closed) = (true, true),
            Request::OpenFabric(_) => assert!(!*is_frozen, "frozen ranks are asked to take a network"),
            Request::JoinFabric(_) => *is_closed = false,
            Request::ResumeFabric(_) => {
                assert!(!*is_closed, "MPI goes on without a network");
                *is_paused = false;
            }
            _ => {}
        }
    }

    fn perform(&mut self, request: Request) -> Result<Reply, snapshot::Error> {
        match request {
            Request::Wake(_) => self.state.is_frozen = false,
            Request::Record(_) => self.state.is_recording = true,
            Request::SaveImages(_) => self.state.is_synced = false,
            Request::SyncFiles(_) => self.state.is_synced = true,
            Request::Undo(_) if self.state.undoing == Undoing::Planned => self.state.undoing = Undoing::Done,
            Request::KeepUndo(_) if self.state.undoing == Undoing::Done => self.state.undoing = Undoing::Kept,
            _ => {}
        }
        Ok(match request {
            Request::Stacks(_) => {
                Reply::Stacks(self.state.live.iter().map(|it| (it, Ok(Vec::new()))).collect())
            }
            Request::Census(_) => Reply::Census(()),
            Request::FindProgress(find) => {
                Reply::FindProgress(find.witness.or(self.state.live.iter().next()))
            }
            Request::Hook(hook) => Reply::Hook(self.run_hooks(&hook.request)),
            Request::DrainFabric(_) => Reply::DrainFabric(Drained { is_open: true, ..Drained::default() }),
            Request::CloseFabric(_) => Reply::CloseFabric(()),
            Request::OpenFabric(_) => {
                Reply::OpenFabric(Some(Opened { provider: "verbs".into(), names: Default::default() }))
            }
            Request::JoinFabric(_) => Reply::JoinFabric(()),
            Request::ResumeFabric(_) => Reply::ResumeFabric(()),
            Request::Freeze(_) => Reply::Freeze(()),
            Request::ListSteps(_) => Reply::ListSteps(Vec::new()),
            Request::Settle(_) => Reply::Settle(Default::default()),
            Request::ListClosing(_) => Reply::ListClosing(Vec::new()),
            Request::Count(_) => Reply::Count(()),
            Request::BeginPart(begin) => Reply::BeginPart(self.begin_part(begin.to)?),
            Request::SaveImages(_) => Reply::SaveImages(self.fill_part().map(|()| Vec::new())?),
            Request::TakeShare(_) => Reply::TakeShare(()),
            Request::SaveFiles(_) => Reply::SaveFiles(self.fill_part()?),
            Request::FinishPart(_) => Reply::FinishPart(self.finish_part()?),
            Request::FlushOutput(_) => Reply::FlushOutput(()),
            Request::Record(_) => Reply::Record(()),
            Request::SyncFiles(_) => Reply::SyncFiles(()),
            Request::Upload(upload) => {
                let (seq, offset) = self.upload;
                self.upload.1 += upload.length;
                Reply::Upload(part::piece(&self.local, seq, self.number(), offset, upload.length)?.into())
            }
            Request::Wake(_) => Reply::Wake(()),
            Request::Download(download) => {
                self.download.extend(download.piece);
                Reply::Download(())
            }
            Request::Examine(examine) => Reply::Examine(self.examine(examine.source)?),
            Request::Unpack(unpack) => Reply::Unpack(self.unpack(unpack.source)?),
            Request::DownloadJournal(_) => Reply::DownloadJournal(()),
            Request::PlanUndo(plan) => Reply::PlanUndo(self.plan_undo(&plan)),
            Request::Undo(_) => Reply::Undo(None),
            Request::Recheck(_) => Reply::Recheck(Default::default()),
            Request::Restore(_) => Reply::Restore(self.rebuild()?),
            Request::KeepUndo(_) => Reply::KeepUndo(()),
            other => unreachable!("the modelled job needs no {}", other.name()),
        })
    }

    fn number(&self) -> u32 {
        self.spec.host_of(self.me).expect("only a daemon with ranks has a part").0
    }

    fn run_hooks(&mut self, request: &HookRequest) -> HookSummary {
        let has_hooks = self.has_hooks && !self.state.live.is_empty();
        self.state.is_in_hooks |= has_hooks && matches!(request, HookRequest::Gather(_));
        HookSummary { has_participants: has_hooks, has_hooks, ..HookSummary::default() }
    }

    fn begin_part(&mut self, Destination { seq, token, .. }: Destination) -> Result<(), snapshot::Error> {
        (self.local, self.upload) = (Memory::default(), (seq, 0));
        let shared = self.shared.as_ref().filter(|storage| storage.has(&key::token(seq, token)));
        let storage = Arc::new(shared.unwrap_or(&self.local).clone());
        let writer = PartWriter::create(storage, seq, self.number(), Compression::None)?;
        self.state.part = Some((writer, token, shared.is_none()));
        Ok(())
    }

    fn fill_part(&mut self) -> Result<(), snapshot::Error> {
        let (writer, token, _) = self.state.part.as_mut().expect("a part has begun");
        Contents { token: *token, live: self.state.live.clone(), work: self.work }.write(writer, self.padding)
    }

    fn finish_part(&mut self) -> Result<Part, snapshot::Error> {
        let (writer, _, is_kept) = self.state.part.take().expect("a part has begun");
        Ok(Part { summary: writer.finish(&mut |_, _| {})?, is_kept, interference: Duration::ZERO })
    }

    /// `None` if the part has to be sent to this host.
    fn read(&mut self, source: Source) -> Result<Option<Contents>, snapshot::Error> {
        if !self.download.is_empty() {
            self.local
                .put(&key::part(source.seq, source.summary.host), &std::mem::take(&mut self.download))?;
        }
        let storage = if source.is_downloaded { Some(&self.local) } else { self.shared.as_ref() };
        storage.map(|storage| Contents::read(storage, source.seq, &source.summary)).transpose()
    }

    fn examine(&mut self, source: Source) -> Result<Access<Examined>, snapshot::Error> {
        self.examined = self.read(source)?.map(|_| source);
        let examined = Examined { resolver: Default::default(), files: Default::default() };
        Ok(self.examined.map_or(Access::Lacking, |_| Access::Done(examined)))
    }

    fn unpack(&mut self, source: Source) -> Result<Access<bool>, snapshot::Error> {
        let Some(contents) = self.read(source)? else { return Ok(Access::Lacking) };
        self.work = if self.state.restored.is_none() { contents.work } else { self.work.max(contents.work) };
        self.state.restored = Some(source.seq);
        Ok(Access::Done(true))
    }

    fn plan_undo(&mut self, plan: &PlanUndo) -> Access<UndoPlan> {
        if self.shared.is_none() && !plan.is_downloaded {
            return Access::Lacking;
        }
        self.state.undoing = Undoing::Planned;
        let difference =
            Difference { path: format!("/work/{}", self.number()).into(), action: Action::Revert };
        Access::Done(UndoPlan { differences: vec![difference], ..UndoPlan::default() })
    }

    fn rebuild(&mut self) -> Result<(), snapshot::Error> {
        let source = self.examined.expect("a host restores only a part that it has examined");
        let contents = self.read(source)?.expect("it had the part then");
        self.state.restored = Some(source.seq);
        self.state.has_finished = contents.live.is_empty();
        (self.state.live, self.work) = (contents.live, contents.work);
        Ok(())
    }
}
