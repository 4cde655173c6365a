//! Runs the program's hooks as the hub's requests come, and makes the program's threads wait where a snapshot needs it.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::PoisonError;
use std::thread;
use std::time::Duration;

use hub::protocol::{HookFailure, HookRequest, Resumption};

use crate::app_snapshot;
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::sequel::{Restart, Sequel};
use crate::state::{Hooks, Saver, Settings, SharedLayer, State, in_section};
use crate::threads::catch;

/// How long the runner and a critical section wait for each other before the hooks have begun.
///
/// A new section yields to a snapshot, but only for so long: other ranks may need this rank in its section to end theirs.
const SECTION_GRACE: Duration = Duration::from_millis(250);

pub(crate) fn begin_stall(connection: &Connection) {
    let enter = |state: &mut State, is_yielding: bool| {
        let is_broken = state.broken().is_some();
        state.hooks(|hooks| (is_broken || !hooks.blocks_stall(is_yielding)).then(|| hooks.begin_stall()))
    };
    if connection.wait_passively(Some(SECTION_GRACE), |state| enter(state, true)).is_none() {
        connection.wait_passively(None, |state| enter(state, false));
    }
}

/// The rest of the safe point `number`, at which the program may have to stop.
#[cold]
pub(crate) fn at_safe_point(
    connection: &Connection,
    number: u64,
    saver: Option<&mut Saver<'_>>,
) -> Result<Option<Sequel>> {
    let is_runner = connection.check_process().is_ok()
        && wait(connection, None, |hooks| hooks.arrive(number)) == Some(true);
    if is_runner { run(connection, saver) } else { Ok(None) }
}

/// The life of a thread of the library's that runs the hooks. It answers the request `serial` once it can.
pub(crate) fn on_thread(connection: &Connection, serial: u64) {
    wait(connection, None, |hooks| hooks.is_ready_for_thread().then(|| hooks.reply(serial, Ok(()))));
    if let Err(error) = run(connection, None) {
        let _ = writeln!(io::stderr(), "rankrun: rank {}: {error}", connection.rank());
    }
}

/// Serves the hub's requests until the snapshot is over. Returns its sequel, if the hooks have run.
fn run(connection: &Connection, mut saver: Option<&mut Saver<'_>>) -> Result<Option<Sequel>> {
    let (mut prepared, mut directory) = (None, None);
    loop {
        // If the job is gone, the layers that have been prepared still get their `after`.
        let (serial, request) = wait(connection, None, Hooks::next_request)
            .unwrap_or((0, HookRequest::Resume(Resumption::Continue)));
        let outcome = match request {
            HookRequest::Count | HookRequest::Gather(_) => change(connection, |hooks| hooks.check_settings()),
            HookRequest::Prepare(path) => {
                directory = path.map(PathBuf::from);
                prepare(connection, directory.as_deref(), saver.as_deref_mut(), &mut prepared)
            }
            // From here on the daemon removes the directory.
            HookRequest::SaveMessages => {
                directory.take().map_or(Ok(()), |directory| save_messages(connection, &directory))
            }
            HookRequest::Resume(resumption) => {
                directory.inspect(|directory| _ = std::fs::remove_dir_all(directory));
                return resume(connection, serial, resumption, prepared);
            }
        };
        change(connection, |hooks| hooks.reply(serial, outcome));
    }
}

/// Runs the hooks that come before a snapshot. `prepared` gets the layers whose `before` has succeeded.
fn prepare(
    connection: &Connection,
    directory: Option<&Path>,
    saver: Option<&mut Saver<'_>>,
    prepared: &mut Option<Vec<SharedLayer>>,
) -> std::result::Result<(), HookFailure> {
    let Settings { layers, saver: registered, is_shared, .. } =
        wait(connection, Some(SECTION_GRACE), Hooks::begin_hooks).ok_or_else(in_section)??;
    let prepared = prepared.insert(Vec::new());
    if let Some(directory) = directory {
        let files = app_snapshot::files_in(directory);
        let save = || {
            app_snapshot::make_empty(&files)
                .map_err(|error| format!("cannot make {}: {error}", files.display()))?;
            let shared = is_shared.then(|| app_snapshot::make_shared(directory)).transpose();
            let shared = shared.map_err(|error| format!("cannot make the ranks' directory: {error}"))?;
            let files = shared.as_ref().unwrap_or(&files);
            match (saver, registered) {
                (Some(save), _) => save(files),
                (None, Some(save)) => save.lock().unwrap_or_else(PoisonError::into_inner)(files),
                (None, None) => Ok(()),
            }
        };
        let outcome = catch(save);
        app_snapshot::make_removable(&files);
        outcome.map_err(|words| HookFailure::Failed(format!("failed in on_save: {words}")))?;
    }
    for layer in layers.into_values().rev() {
        let outcome = catch(|| (layer.lock().unwrap_or_else(PoisonError::into_inner).before)());
        outcome.map_err(|words| HookFailure::Failed(format!("failed in a hook: {words}")))?;
        prepared.push(layer);
    }
    if directory.is_some() {
        flush_stdout();
        change(connection, Hooks::hold_messages);
    }
    Ok(())
}

fn save_messages(connection: &Connection, directory: &Path) -> std::result::Result<(), HookFailure> {
    app_snapshot::write_messages(directory, &connection.with(|state| state.save_messages()))
        .map_err(|error| HookFailure::Failed(format!("cannot write down its messages: {error}")))
}

/// Runs the hooks that come after a snapshot. It does not return in a job that stops.
fn resume(
    connection: &Connection,
    serial: u64,
    resumption: Resumption,
    prepared: Option<Vec<SharedLayer>>,
) -> Result<Option<Sequel>> {
    change(connection, |hooks| hooks.resume(prepared.is_some()));
    let sequel = match resumption {
        Resumption::Continue => Sequel::Continued,
        Resumption::Stop => Sequel::Stopping,
        Resumption::Restart(environment) => {
            let host =
                connection.with(|state| state.job().host_of(connection.rank()).unwrap_or_default().into());
            Sequel::Restarted(Restart { host, environment })
        }
    };
    let mut outcome = Ok(());
    for layer in prepared.iter().flatten().rev() {
        outcome =
            outcome.and(catch(|| (layer.lock().unwrap_or_else(PoisonError::into_inner).after)(&sequel)));
    }
    if sequel == Sequel::Stopping {
        change(connection, |hooks| hooks.reply(serial, Ok(())));
        loop {
            thread::park();
        }
    }
    change(connection, Hooks::end_snapshot);
    outcome.map(|()| prepared.map(|_| sequel)).map_err(Error::Hook)
}

fn change<T>(connection: &Connection, change: impl FnOnce(&mut Hooks) -> T) -> T {
    connection.change(|state| state.hooks(change))
}

fn wait<T>(
    connection: &Connection,
    limit: Option<Duration>,
    mut check: impl FnMut(&mut Hooks) -> Option<T>,
) -> Option<T> {
    connection.wait_passively(limit, |state| state.hooks(&mut check))
}

/// What C has buffered would be lost if the job stops here, since no memory is saved.
fn flush_stdout() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: the C library sets `stdout` before any code runs, and `fflush` locks the stream.
    unsafe { libc::fflush(stdout) };
}
