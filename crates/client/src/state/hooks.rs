//! The program's hooks, and a rank's way through a snapshot, request by request.
//!
//! Every rank reports how many safe points it has reached, and passes no other until the hub names the target: the safe
//! point after the furthest. All ranks can get there, since none has passed it. One thread, the *runner*, then takes the
//! hub's requests and runs the hooks. It is the program's thread in that safe point, or else a thread of the library's.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use hub::protocol::{HookFailure, HookReply, HookRequest, Mode, Request};

use super::outbox::Flow;
use super::safe_points::SafePoints;
use crate::error::{Error, HookError};
use crate::sequel::Sequel;

/// Names a layer's hooks, for [`Job::remove_hooks`](crate::Job::remove_hooks).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HooksId(pub u64);

type Outcome = Result<(), HookError>;
type After = dyn FnMut(&Sequel) -> Outcome + Send;
pub(crate) type Saver<'a> = dyn FnMut(&Path) -> Outcome + 'a;
pub(crate) type SharedSaver = Arc<Mutex<dyn FnMut(&Path) -> Outcome + Send>>;
pub(crate) type SharedLayer = Arc<Mutex<Layer>>;

pub(crate) struct Layer {
    pub before: Box<dyn FnMut() -> Outcome + Send>,
    pub after: Box<After>,
}

/// What the program has set up.
#[derive(Clone, Default)]
pub(crate) struct Settings {
    /// From the bottom up.
    pub layers: BTreeMap<HooksId, SharedLayer>,
    pub saver: Option<SharedSaver>,
    /// Whether the saver writes to the directory that all ranks share.
    pub is_shared: bool,
    pub is_on_thread: bool,
    pub is_disabled: bool,
}

#[derive(Default)]
pub(crate) struct Hooks {
    settings: Settings,
    safe_points: Arc<SafePoints>,
    /// Whether the job saves itself, so that every rank stops at a safe point even without hooks.
    saves_itself: bool,
    /// Whether the hub knows that this rank takes part in snapshots.
    is_registered: bool,
    /// How many critical sections are open.
    stalls: usize,
    /// Whether the program has asked for the next snapshot.
    wants_snapshot: bool,
    /// Grows when a snapshot begins, or the job is restored.
    epoch: u64,
    phase: Phase,
    flow: Flow,
    /// For the hub.
    requests: Vec<Request>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    /// The rank has reported its count, and waits for the target.
    Counted {
        at_safe_points: bool,
    },
    /// On the way to the safe point `target`, for the request with the number `serial`.
    Gathering {
        serial: u64,
        target: u64,
    },
    Running(Run),
}

/// The part of a snapshot in which the runner takes the hub's requests.
#[derive(Default)]
struct Run {
    requests: VecDeque<(u64, HookRequest)>,
    /// Whether the last request, [`HookRequest::Resume`], has come.
    has_resume: bool,
    is_at_safe_point: bool,
    /// The runner, once it has begun the hooks. No other thread may then begin a critical section.
    runner: Option<ThreadId>,
}

/// For the state.
impl Hooks {
    pub(super) fn new(mode: Option<Mode>) -> Self {
        Self { saves_itself: mode == Some(Mode::App), ..Self::default() }
    }

    pub(super) fn restored(&mut self, mode: Option<Mode>) {
        self.saves_itself = mode == Some(Mode::App);
        self.epoch += 1;
    }

    pub(super) fn flow(&self) -> Flow {
        self.flow
    }

    pub(super) fn take_requests(&mut self) -> impl Iterator<Item = Request> {
        self.requests.drain(..)
    }

    pub(super) fn is_on_thread(&self) -> bool {
        self.settings.is_on_thread
    }

    /// Takes a request from the hub. `start_runner` starts a thread of the library's as the runner.
    pub(super) fn handle(
        &mut self,
        serial: u64,
        request: HookRequest,
        start_runner: impl FnOnce() -> Result<(), Error>,
    ) {
        match (&mut self.phase, request) {
            (Phase::Running(run), request) if !run.has_resume => {
                run.has_resume = matches!(request, HookRequest::Resume(_));
                run.requests.push_back((serial, request));
            }
            (Phase::Running(_), HookRequest::Count) => {
                self.reply(serial, Err(busy("is still in a hook of the last snapshot")))
            }
            (Phase::Running(_), _) => {}
            (_, HookRequest::Count) => self.count(serial),
            (Phase::Counted { at_safe_points: false }, HookRequest::Gather(_)) => {
                self.flow.is_gathering = true;
                match start_runner() {
                    Ok(()) => self.phase = Phase::Running(Run::default()),
                    Err(error) => self.reply(serial, Err(HookFailure::Failed(error.to_string()))),
                }
            }
            (_, HookRequest::Gather(target)) => {
                (self.phase, self.flow.is_gathering) = (Phase::Gathering { serial, target }, true);
                self.safe_points.stop_at(target);
            }
            (_, HookRequest::Prepare(_) | HookRequest::SaveMessages) => {
                self.reply(serial, Err(busy("is not at its safe point")))
            }
            (_, HookRequest::Resume(_)) => {
                self.end_snapshot();
                self.reply(serial, Ok(()));
            }
        }
    }

    fn count(&mut self, serial: u64) {
        self.epoch += 1;
        if self.settings.is_disabled {
            return self.reply(serial, Err(HookFailure::Disabled));
        }
        let at_safe_points = self.is_saved_at_safe_points();
        self.phase = Phase::Counted { at_safe_points };
        let safe_points = at_safe_points.then(|| self.safe_points.stop_and_count());
        self.requests.push(Request::HookReply(serial, Ok(HookReply { safe_points, ..HookReply::default() })));
    }

    fn is_saved_at_safe_points(&self) -> bool {
        !self.settings.is_on_thread && (self.saves_itself || !self.settings.layers.is_empty())
    }
}

/// For the program's calls.
impl Hooks {
    pub fn safe_points(&self) -> Arc<SafePoints> {
        self.safe_points.clone()
    }

    /// Changes the settings, and tells the hub, since a snapshot that is under way may have counted on the old ones.
    pub fn configure<T>(&mut self, change: impl FnOnce(&mut Settings) -> T) -> T {
        let outcome = change(&mut self.settings);
        self.is_registered = true;
        self.requests.push(Request::HooksChanged);
        match self.phase {
            Phase::Counted { .. } if self.settings.is_on_thread => {
                self.phase = Phase::Counted { at_safe_points: false }
            }
            Phase::Gathering { serial, .. } if self.settings.is_on_thread => {
                self.reply(serial, Err(setting_up()))
            }
            _ => {}
        }
        outcome
    }

    pub fn remove_layer(&mut self, id: HooksId) -> Option<SharedLayer> {
        self.settings.layers.remove(&id)
    }

    fn register(&mut self) {
        if !std::mem::replace(&mut self.is_registered, true) {
            self.requests.push(Request::HooksChanged);
        }
    }

    /// Whether this thread has to wait before it begins a critical section. It has to while another thread runs the
    /// hooks, and with `is_yielding` also while that is about to.
    pub fn blocks_stall(&self, is_yielding: bool) -> bool {
        let Phase::Running(run) = &self.phase else { return false };
        self.stalls == 0 && run.runner.map_or(is_yielding, |runner| runner != thread::current().id())
    }

    pub fn begin_stall(&mut self) {
        self.stalls += 1;
        self.register();
    }

    pub fn end_stall(&mut self) {
        self.stalls -= 1;
    }

    /// Asks for a snapshot, unless one has begun that will hold what the rank has done so far.
    ///
    /// Returns the [epoch](Self::epoch) to wait out. There is none while hooks may be running, since the caller may be
    /// one of them, and no other snapshot can begin before they return.
    pub fn request_snapshot(&mut self) -> Option<u64> {
        self.wants_snapshot = true;
        if matches!(self.phase, Phase::Counted { .. } | Phase::Gathering { .. }) {
            return None;
        }
        self.register();
        self.requests.push(Request::Checkpoint);
        matches!(self.phase, Phase::Idle).then_some(self.epoch)
    }

    /// Grows when a snapshot begins, or the job is restored.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Whether the thread at safe point `number` is now the runner. `None` while the target is not known.
    pub fn arrive(&mut self, number: u64) -> Option<bool> {
        match self.phase {
            Phase::Counted { at_safe_points: true } => None,
            Phase::Gathering { serial, target } if number >= target => {
                let failure = self
                    .settings
                    .is_disabled
                    .then_some(HookFailure::Disabled)
                    .or((self.stalls > 0).then(in_section));
                let is_runner = failure.is_none();
                if is_runner {
                    self.phase = Phase::Running(Run { is_at_safe_point: true, ..Run::default() });
                } else {
                    self.end_snapshot();
                }
                self.reply(serial, failure.map_or(Ok(()), Err));
                Some(is_runner)
            }
            _ => Some(false),
        }
    }
}

/// For the runner.
impl Hooks {
    /// Whether a thread of the library's need wait no longer: no critical section is open, or the snapshot is over.
    pub fn is_ready_for_thread(&self) -> bool {
        self.stalls == 0 || matches!(self.phase, Phase::Running(Run { has_resume: true, .. }))
    }

    pub fn next_request(&mut self) -> Option<(u64, HookRequest)> {
        let Phase::Running(run) = &mut self.phase else { return None };
        run.requests.pop_front()
    }

    pub fn reply(&mut self, serial: u64, outcome: Result<(), HookFailure>) {
        let reply = HookReply {
            safe_points: None,
            has_hooks: !self.settings.layers.is_empty(),
            awaits_commit: self.wants_snapshot,
        };
        self.requests.push(Request::HookReply(serial, outcome.map(|()| reply)));
    }

    /// Checks that the settings still allow this snapshot. The program may have changed them since it was counted.
    pub fn check_settings(&self) -> Result<(), HookFailure> {
        match self.phase {
            _ if self.settings.is_disabled => Err(HookFailure::Disabled),
            Phase::Running(Run { is_at_safe_point: false, .. }) if self.is_saved_at_safe_points() => {
                Err(setting_up())
            }
            _ => Ok(()),
        }
    }

    /// Keeps other threads out of critical sections, and returns the hooks to run. `None` while a section is open.
    pub fn begin_hooks(&mut self) -> Option<Result<Settings, HookFailure>> {
        let (Phase::Running(run), 0) = (&mut self.phase, self.stalls) else { return None };
        run.runner = Some(thread::current().id());
        Some(self.check_settings().map(|()| self.settings.clone()))
    }

    /// Keeps messages from leaving until [`Self::resume`], so that none is both saved and sent.
    pub fn hold_messages(&mut self) {
        self.flow.is_held = true;
    }

    /// Lets messages leave again. If the snapshot `has_run_hooks`, it has served the program's request for one.
    pub fn resume(&mut self, has_run_hooks: bool) {
        self.wants_snapshot &= !has_run_hooks;
        self.flow.is_held = false;
    }

    pub fn end_snapshot(&mut self) {
        self.safe_points.stop_at(u64::MAX);
        (self.phase, self.flow.is_gathering) = (Phase::Idle, false);
    }
}

pub(crate) fn in_section() -> HookFailure {
    busy("is in a critical section")
}

fn setting_up() -> HookFailure {
    busy("is setting up its hooks")
}

fn busy(why: &str) -> HookFailure {
    HookFailure::Busy(why.into())
}
