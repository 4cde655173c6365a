//! What the thread that attends a snapshot does: it runs the program's hooks as the cues come.

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use hub::protocol::{self, Cue, Hindrance};

use super::{Attendance, COURTESY, Layer, Outcome, Part, Phase, Saver, in_section};
use crate::line::Line;
use crate::state::State;
use crate::{Error, Restart, Result, Sequel, stowage};

/// The most characters of a hook's error that are passed on.
const MAX_WORDS: usize = 1000;

impl Line {
    pub(super) fn attend_on_thread(&self, serial: u64) {
        self.idle(None, |state| {
            let is_dismissed =
                matches!(state.part.phase, Phase::Attending(Attendance { is_dismissed: true, .. }));
            (state.part.stalls == 0 || is_dismissed).then(|| state.heed(serial, Ok(())))
        });
        if let Err(error) = self.attend(None) {
            let _ = writeln!(io::stderr(), "rankrun: rank {}: {error}", self.rank);
        }
    }

    pub(super) fn attend(&self, mut saver: Option<&mut Saver<'_>>) -> Result<Option<Sequel>> {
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
