//! A rank's way through a snapshot, cue by cue.
//!
//! Every rank says how many safe points it has reached, and passes no other until it is told the one after the
//! furthest. All can get there, since no rank has passed it. The thread that then *attends* runs the hooks: the
//! program's, in that safe point, or else one of the library's.

mod attendant;

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use hub::protocol::{Cue, Heeded, Hindrance, Mode, Request};

pub(crate) use self::attendant::guarded;
use crate::line::{self, Line};
use crate::state::State;
use crate::{HookError, HooksId, Result, Sequel};

/// How long a rank that is ready keeps out of a new critical section. Others may need it there to end theirs.
const COURTESY: Duration = Duration::from_millis(250);

type Outcome = std::result::Result<(), HookError>;
pub(crate) type Saver<'a> = dyn FnMut(&Path) -> Outcome + 'a;
type After = dyn FnMut(&Sequel) -> Outcome + Send;
type SharedSaver = Arc<Mutex<dyn FnMut(&Path) -> Outcome + Send>>;

pub(crate) struct Layer {
    pub before: Box<dyn FnMut() -> Outcome + Send>,
    pub after: Box<After>,
}

/// What the program has said about snapshots, and how far the present one is.
#[derive(Default)]
pub(crate) struct Part {
    /// From the bottom up.
    pub layers: BTreeMap<HooksId, Arc<Mutex<Layer>>>,
    pub saver: Option<SharedSaver>,
    pub is_on_thread: bool,
    pub is_disabled: bool,
    pub stalls: usize,
    /// Grows when a snapshot begins, or the job is restored.
    pub rounds: u64,
    /// Whether the program has asked for the next snapshot.
    pub has_wished: bool,
    is_engaged: bool,
    phase: Phase,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    Counted {
        at_safe_points: bool,
    },
    /// On the way to this safe point, for the cue with this number.
    Gathering {
        serial: u64,
        target: u64,
    },
    Attending(Attendance),
}

#[derive(Default)]
struct Attendance {
    cues: VecDeque<(u64, Cue)>,
    /// Whether the last of them has come.
    is_dismissed: bool,
    is_at_safe_point: bool,
    /// The thread that runs the hooks, once it does. No other may then begin a critical section.
    runner: Option<ThreadId>,
}

impl Part {
    /// Whether a snapshot has begun that will hold what this rank has done so far.
    pub fn is_under_way(&self) -> bool {
        matches!(self.phase, Phase::Counted { .. } | Phase::Gathering { .. })
    }

    /// Whether hooks may be running, so that no other snapshot can begin.
    pub fn is_attending(&self) -> bool {
        matches!(self.phase, Phase::Attending(_))
    }
}

impl State {
    pub fn engage_once(&mut self) {
        if !std::mem::replace(&mut self.part.is_engaged, true) {
            self.request(&Request::Engage);
        }
    }

    fn heed(&mut self, serial: u64, outcome: std::result::Result<(), Hindrance>) {
        let heeded = Heeded {
            safe_points: None,
            has_hooks: !self.part.layers.is_empty(),
            awaits_commit: self.part.has_wished,
        };
        self.request(&Request::Heed(serial, outcome.map(|()| heeded)));
    }

    /// The program may have changed its say since it was counted.
    fn check_say(&self) -> std::result::Result<(), Hindrance> {
        match self.part.phase {
            _ if self.part.is_disabled => Err(Hindrance::Disabled),
            Phase::Attending(Attendance { is_at_safe_point: false, .. })
                if self.is_saved_at_safe_points() =>
            {
                Err(setting_up())
            }
            _ => Ok(()),
        }
    }

    fn is_saved_at_safe_points(&self) -> bool {
        !self.part.is_on_thread && (self.facts.mode == Some(Mode::App) || !self.part.layers.is_empty())
    }
}

fn in_section() -> Hindrance {
    Hindrance::Busy("is in a critical section".into())
}

fn setting_up() -> Hindrance {
    Hindrance::Busy("is setting up its hooks".into())
}

impl Line {
    /// Tells the hub that the program has changed its say, which a snapshot that is under way has to allow for.
    pub fn engage(&self, state: &mut State) {
        state.part.is_engaged = true;
        state.request(&Request::Engage);
        match state.part.phase {
            Phase::Counted { .. } if state.part.is_on_thread => {
                state.part.phase = Phase::Counted { at_safe_points: false };
            }
            Phase::Gathering { serial, .. } if state.part.is_on_thread => {
                state.heed(serial, Err(setting_up()));
            }
            _ => {}
        }
    }

    /// Runs on whichever thread reads, with the state locked.
    pub fn take_cue(self: &Arc<Self>, state: &mut State, serial: u64, cue: Cue) {
        match (&mut state.part.phase, cue) {
            (Phase::Attending(attendance), cue) if !attendance.is_dismissed => {
                attendance.is_dismissed = matches!(cue, Cue::Resume(_));
                attendance.cues.push_back((serial, cue));
            }
            (Phase::Attending(_), Cue::Count) => {
                state.heed(serial, Err(Hindrance::Busy("is still in a hook of the last snapshot".into())));
            }
            (Phase::Attending(_), _) => {}
            (_, Cue::Count) => {
                state.part.rounds += 1;
                if state.part.is_disabled {
                    return state.heed(serial, Err(Hindrance::Disabled));
                }
                let at_safe_points = state.is_saved_at_safe_points();
                state.part.phase = Phase::Counted { at_safe_points };
                let safe_points = at_safe_points.then(|| {
                    self.halt.store(0, Ordering::SeqCst);
                    self.safe_points.load(Ordering::SeqCst)
                });
                state.request(&Request::Heed(serial, Ok(Heeded { safe_points, ..Heeded::default() })));
            }
            (Phase::Counted { at_safe_points: false }, Cue::Gather(_)) => {
                let line = self.clone();
                self.widen(state);
                match line::spawn("rankrun-hooks", move || line.attend_on_thread(serial)) {
                    Ok(()) => state.part.phase = Phase::Attending(Attendance::default()),
                    Err(error) => state.heed(serial, Err(Hindrance::Failed(error.to_string()))),
                }
            }
            (_, Cue::Gather(target)) => {
                state.part.phase = Phase::Gathering { serial, target };
                self.halt.store(target, Ordering::SeqCst);
                self.widen(state);
            }
            (_, Cue::Prepare(_) | Cue::Stow) => {
                state.heed(serial, Err(Hindrance::Busy("is not at its safe point".into())))
            }
            (_, Cue::Resume(_)) => {
                self.go_idle(state);
                state.heed(serial, Ok(()));
            }
        }
    }

    fn widen(&self, state: &mut State) {
        state.outbox.is_gathering = true;
        state.pump();
    }

    fn go_idle(&self, state: &mut State) {
        self.halt.store(u64::MAX, Ordering::SeqCst);
        (state.part.phase, state.outbox.is_gathering) = (Phase::Idle, false);
    }

    pub fn begin_stall(&self) {
        let enter = |state: &mut State, is_patient: bool| {
            let must_wait = match &state.part.phase {
                Phase::Attending(Attendance { runner: Some(runner), .. }) => {
                    *runner != thread::current().id()
                }
                Phase::Attending(_) => is_patient,
                _ => false,
            };
            (!must_wait || state.part.stalls > 0 || state.broken.is_some()).then(|| {
                state.part.stalls += 1;
                state.engage_once();
            })
        };
        self.idle(Some(COURTESY), |state| enter(state, true))
            .or_else(|| self.idle(None, |state| enter(state, false)));
    }

    /// The rest of a safe point at which there may be something to do.
    #[cold]
    pub fn halt_at(&self, number: u64, saver: Option<&mut Saver<'_>>) -> Result<Option<Sequel>> {
        let arrive = |state: &mut State| match state.part.phase {
            Phase::Counted { at_safe_points: true } => None,
            Phase::Gathering { serial, target } if number >= target => {
                let hindrance = state
                    .part
                    .is_disabled
                    .then_some(Hindrance::Disabled)
                    .or((state.part.stalls > 0).then(in_section));
                match &hindrance {
                    Some(_) => self.go_idle(state),
                    None => {
                        state.part.phase =
                            Phase::Attending(Attendance { is_at_safe_point: true, ..Attendance::default() })
                    }
                }
                state.heed(serial, hindrance.clone().map_or(Ok(()), Err));
                Some(hindrance.is_none())
            }
            _ => Some(false),
        };
        if self.check_process().is_ok() && self.idle(None, arrive) == Some(true) {
            self.attend(saver)
        } else {
            Ok(None)
        }
    }
}
