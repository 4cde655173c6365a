//! Puts the frames of a Python program in the place of its interpreter's.
//!
//! `py-spy` knows each CPython's layout. It reads while the process runs, so a thread that is busy may have moved on a
//! little between its native frames and these.

use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};
use rustix::process::Pid;

use super::memory::Memory;
use super::printable;
use super::task::Task;
use super::unwind::Frame;
use crate::limits::{MAX_FRAMES, MAX_NAME};

/// Runs one or more Python frames.
const EVALUATOR: &str = "_PyEval_EvalFrameDefault";
/// A read fails if the frames change under it.
const TRIES: usize = 4;

/// One process's. It is not looked into before one of its threads is seen to run Python.
pub struct Interpreter {
    pid: Pid,
    threads: Option<Vec<StackTrace>>,
}

impl Interpreter {
    pub fn of(pid: Pid) -> Self {
        Self { pid, threads: None }
    }

    /// Gives the `native` frames of `task` back as they are, if there are no others.
    pub fn merge(&mut self, task: Task, native: Vec<Frame>, memory: &Memory) -> Vec<Frame> {
        let Some(sp) = native.iter().find(|frame| frame.function() == EVALUATOR).map(|frame| frame.sp) else {
            return native;
        };
        let threads = self.threads.get_or_insert_with(|| read(self.pid).unwrap_or_default());
        // Python knows a thread by its `pthread_t`, which lies above its stack unless it is the first, and so the last here.
        let own = threads.iter().find(|thread| memory.are_together(thread.thread_id, sp));
        match own.or(threads.last().filter(|_| task.0 == self.pid)) {
            Some(thread) if !thread.frames.is_empty() => interleave(native, &thread.frames),
            _ => native,
        }
    }
}

fn read(pid: Pid) -> Option<Vec<StackTrace>> {
    let config =
        Config { blocking: LockingStrategy::NonBlocking, collect_thread_names: false, ..Config::default() };
    let mut spy = (0..TRIES).find_map(|_| PythonSpy::new(pid.as_raw_pid(), &config).ok())?;
    (0..TRIES).find_map(|_| spy.get_stack_traces().ok())
}

/// Both are innermost first. Of the interpreter's own frames, only those inside all of Python's stay.
fn interleave(native: Vec<Frame>, python: &[py_spy::Frame]) -> Vec<Frame> {
    let interpreter =
        native.iter().find(|frame| frame.function() == EVALUATOR).map(|frame| frame.file.clone());
    let mut calls = python.split_inclusive(|frame| frame.is_entry || frame.is_shim_entry);
    let last = native.iter().rposition(|frame| frame.function() == EVALUATOR);
    let (mut merged, mut is_inside) = (Vec::new(), true);
    for (index, frame) in native.into_iter().enumerate() {
        if frame.function() == EVALUATOR {
            let count = if Some(index) == last { usize::MAX } else { 1 };
            merged.extend(calls.by_ref().take(count).flatten().map(convert));
            is_inside = false;
        } else if Some(&frame.file) != interpreter.as_ref() || is_inside && frame.function.is_some() {
            merged.push(frame);
        }
    }
    merged.truncate(MAX_FRAMES);
    merged
}

fn convert(frame: &py_spy::Frame) -> Frame {
    let function = printable(frame.name.as_bytes()).chars().take(MAX_NAME).collect();
    Frame {
        function: Some(function),
        file: printable(frame.filename.as_bytes()),
        line: Some(frame.line),
        pc: 0,
        sp: 0,
    }
}
