//! A rank's way through a snapshot, cue by cue.
//!
//! Every rank says how many safe points it has reached, and passes no other until it is told the one after the
//! furthest. All can get there, since no rank has passed it. The thread that then *attends* runs the hooks: the
//! program's, in that safe point, or else one of the library's.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use hub::protocol::{self, Cue, Heeded, Hindrance, Mode, Request};

use crate::line::{self, Line};
use crate::state::State;
use crate::{Error, HookError, HooksId, Restart, Result, Sequel, stowage};

/// How long a rank that is ready keeps out of a new critical section. Others may need it there to end theirs.
const COURTESY: Duration = Duration::from_millis(250);
/// The most characters of a hook's error that are passed on.
const MAX_WORDS: usize = 1000;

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

    fn attend_on_thread(&self, serial: u64) {
        self.idle(None, |state| {
            let is_dismissed =
                matches!(state.part.phase, Phase::Attending(Attendance { is_dismissed: true, .. }));
            (state.part.stalls == 0 || is_dismissed).then(|| state.heed(serial, Ok(())))
        });
        if let Err(error) = self.attend(None) {
            let _ = writeln!(io::stderr(), "rankrun: rank {}: {error}", self.rank);
        }
    }

    fn attend(&self, mut saver: Option<&mut Saver<'_>>) -> Result<Option<Sequel>> {
        let (mut told, mut directory) = (None, None);
        let next = |state: &mut State| match &mut state.part.phase {
            Phase::Attending(attendance) => attendance.cues.pop_front(),
            _ => None,
        };
        loop {
            let (serial, cue) = self.idle(None, next).unwrap_or((0, Cue::Resume(protocol::Sequel::Continue)));
            let outcome = match cue {
                Cue::Prepare(place) => {
                    directory = place.map(PathBuf::from);
                    self.prepare(directory.as_deref(), saver.as_deref_mut(), &mut told)
                }
                // From here on the directory is the daemon's to clear away.
                Cue::Stow => directory
                    .take()
                    .map_or(Ok(()), |directory| stowage::stow(self, &directory))
                    .map_err(|error| Hindrance::Failed(format!("cannot write down its messages: {error}"))),
                Cue::Resume(sequel) => {
                    directory.inspect(|directory| _ = std::fs::remove_dir_all(directory));
                    return self.resume(serial, sequel, told);
                }
                Cue::Count | Cue::Gather(_) => self.lock().check_say(),
            };
            self.change(|state| state.heed(serial, outcome));
        }
    }

    /// `told` gets the layers whose `before` has run.
    fn prepare(
        &self,
        directory: Option<&Path>,
        saver: Option<&mut Saver<'_>>,
        told: &mut Option<Vec<Arc<Mutex<Layer>>>>,
    ) -> std::result::Result<(), Hindrance> {
        let close = |state: &mut State| {
            let Part { phase: Phase::Attending(attendance), stalls: 0, layers, saver, .. } = &mut state.part
            else {
                return None;
            };
            attendance.runner = Some(thread::current().id());
            let hooks = (layers.clone(), saver.clone());
            Some(state.check_say().map(|()| hooks))
        };
        let (layers, registered) = self.idle(Some(COURTESY), close).ok_or_else(in_section)??;
        let told = told.insert(Vec::new());
        if let Some(files) = directory.map(stowage::files_in) {
            let save = || {
                stowage::make_empty(&files)
                    .map_err(|error| format!("cannot make {}: {error}", files.display()))?;
                match (saver, registered) {
                    (Some(save), _) => save(&files),
                    (None, Some(save)) => save.lock().unwrap_or_else(PoisonError::into_inner)(&files),
                    (None, None) => Ok(()),
                }
            };
            let outcome = guarded(save);
            stowage::make_removable(&files);
            outcome.map_err(|words| Hindrance::Failed(format!("failed in on_save: {words}")))?;
        }
        for layer in layers.into_values().rev() {
            let outcome = guarded(|| (layer.lock().unwrap_or_else(PoisonError::into_inner).before)());
            outcome.map_err(|words| Hindrance::Failed(format!("failed in a hook: {words}")))?;
            told.push(layer);
        }
        if directory.is_some() {
            flush_stdout();
            self.lock().outbox.is_held = true;
        }
        Ok(())
    }

    fn resume(
        &self,
        serial: u64,
        sequel: protocol::Sequel,
        told: Option<Vec<Arc<Mutex<Layer>>>>,
    ) -> Result<Option<Sequel>> {
        let sequel = self.change(|state| {
            state.part.has_wished &= told.is_none();
            state.outbox.is_held = false;
            state.pump();
            match sequel {
                protocol::Sequel::Continue => Sequel::Continued,
                protocol::Sequel::Stop => Sequel::Stopping,
                protocol::Sequel::Restart(environment) => {
                    let host = state.facts.host_of(self.rank).unwrap_or_default().to_owned();
                    Sequel::Restarted(Restart { host, environment })
                }
            }
        });
        let mut outcome = Ok(());
        for layer in told.iter().flatten().rev() {
            outcome = outcome
                .and(guarded(|| (layer.lock().unwrap_or_else(PoisonError::into_inner).after)(&sequel)));
        }
        if sequel == Sequel::Stopping {
            self.change(|state| state.heed(serial, Ok(())));
            loop {
                thread::park();
            }
        }
        self.change(|state| self.go_idle(state));
        outcome.map(|()| told.map(|_| sequel)).map_err(Error::Hook)
    }
}

/// Runs the program's code, and gives the words of its error or its panic.
pub(crate) fn guarded(hook: impl FnOnce() -> Outcome) -> std::result::Result<(), String> {
    let outcome = catch_unwind(AssertUnwindSafe(hook)).unwrap_or_else(|_| Err("it panicked".into()));
    outcome.map_err(|error| error.to_string().chars().take(MAX_WORDS).collect())
}

/// What C has buffered would be lost if the job stops here, since no memory is saved.
fn flush_stdout() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: the C library sets `stdout` before any code runs, and `fflush` locks the stream.
    unsafe { libc::fflush(stdout) };
}
