//! Goes through every thread of every process, on a thread that the caller can give up on.

#[cfg_attr(target_arch = "x86_64", path = "sampler/x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "sampler/aarch64.rs")]
mod arch;
mod breakpoint;
mod image;
mod library;
mod memory;
mod place;
mod progress;
mod python;
mod sample;
mod task;
mod unwind;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;
use std::{io, iter, thread};

use rustix::process::Pid;

pub use self::breakpoint::any_reaches;
use self::memory::Memory;
pub use self::progress::Observer;
use self::python::Interpreter;
use self::task::Task;
use self::unwind::Unwinder;
use crate::Thread;
use crate::limits::{MAX_THREADS, TIMEOUT};

type Outcome = Result<Vec<Thread>, String>;

pub fn run(pids: &[Pid]) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    if let Err(why) = collect(pids.to_vec(), &mut outcomes) {
        outcomes.resize(pids.len(), Err(why));
    }
    outcomes
}

fn collect(pids: Vec<Pid>, outcomes: &mut Vec<Outcome>) -> Result<(), String> {
    let (sender, receiver) = mpsc::channel();
    let work = move || {
        let mut unwinder = Unwinder::default();
        let _ = pids.into_iter().try_for_each(|pid| sender.send(family(pid, &mut unwinder)));
        Task::current()
    };
    let worker =
        thread::Builder::new().spawn(work).map_err(|error| format!("cannot start a thread: {error}"))?;
    loop {
        match receiver.recv_timeout(TIMEOUT) {
            Ok(outcome) => outcomes.push(outcome),
            Err(RecvTimeoutError::Timeout) => {
                return Err(format!("gave up after {TIMEOUT:?}; a file server may not be answering"));
            }
            Err(RecvTimeoutError::Disconnected) => {
                return worker.join().map(Task::await_end).map_err(|_| "the unwinder failed".into());
            }
        }
    }
}

/// The threads of `root` and its descendants. It is an error only if none of them has a stack to show.
fn family(root: Pid, unwinder: &mut Unwinder) -> Outcome {
    // The margin lets this end by itself, with what it has, before the caller gives up.
    let deadline = Instant::now() + TIMEOUT * 2 / 3;
    let mut found = Vec::new();
    for pid in iter::once(root).chain(sys::family::descendants(root)) {
        let Some(process) = Task(pid).name() else { continue };
        let tasks = Task::all_of(pid);
        // Only a living thread leads to the process's memory, and the main one need not be the last.
        let memory = tasks.iter().find_map(|&task| Some(Memory::of(task)).filter(|_| task.is_alive()));
        let Some(memory) = memory else { continue };
        let mut interpreter = Interpreter::of(pid);
        for task in tasks.into_iter().filter(|task| task.is_alive()).take(MAX_THREADS - found.len()) {
            let frames = match &memory {
                _ if Instant::now() > deadline => Err("out of time".into()),
                Err(error) => Err(explain(error)),
                Ok(memory) => match sample::take(task, memory) {
                    Ok(sample) => {
                        Ok(unwind::names(&interpreter.merge(task, unwinder.frames(&sample, memory), memory)))
                    }
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) || !task.is_alive() => continue,
                    Err(error) => Err(explain(&error)),
                },
            };
            found.push((process.clone(), frames));
        }
    }
    if found.iter().all(|(_, frames)| frames.is_err()) {
        let why = found.into_iter().find_map(|(_, frames)| frames.err());
        return Err(why.unwrap_or_else(|| "it has exited".into()));
    }
    let thread = |(process, frames): (_, Result<_, _>)| Thread {
        process,
        frames: frames.unwrap_or_else(|why| vec![format!("<{why}>")]),
    };
    Ok(found.into_iter().map(thread).collect())
}

fn explain(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "not allowed to trace it: it has a debugger already, or is set-uid, \
                                            or kernel.yama.ptrace_scope is above 1"
                .into()
        }
        _ => error.to_string(),
    }
}

/// A name from another process, made safe for a terminal.
fn printable(name: &[u8]) -> String {
    String::from_utf8_lossy(name).replace(char::is_control, "?")
}
