//! A command that is running.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::Child;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;

use crate::{Outcome, Process, timeout};

/// Its output is read only while a method here waits. In between, it has the slowest of readers.
pub struct Job {
    child: Child,
    input: Option<File>,
    /// Stdout and stderr, until they end.
    outputs: [Option<File>; 2],
    so_far: Outcome,
}

impl Job {
    pub(crate) fn new(title: String, child: Child, input: File, outputs: [Option<OwnedFd>; 2]) -> Self {
        let outputs = outputs.map(|output| output.map(File::from));
        Self { child, input: Some(input), outputs, so_far: Outcome { title, ..Outcome::default() } }
    }

    pub fn process(&self) -> Process {
        Process::read("head", self.child.id() as i32).unwrap()
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        self.process().signal(signal);
    }

    /// Writes to its stdin, or types on its terminal.
    pub fn send(&mut self, text: &str) {
        self.input.as_ref().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub fn close_stdin(&mut self) {
        self.input = None;
    }

    /// Closes its terminal, or all of its pipes.
    pub fn hang_up(&mut self) {
        (self.input, self.outputs) = (None, [None, None]);
    }

    /// What it has printed by now.
    pub fn so_far(&self) -> &Outcome {
        &self.so_far
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits until stdout holds `text`.
    #[track_caller]
    pub fn await_output(&mut self, text: &str) {
        self.await_until(&format!("{text:?} on stdout"), |so_far| so_far.stdout().contains(text));
    }

    /// Waits until `count` lines of stdout hold `text`.
    #[track_caller]
    pub fn await_lines(&mut self, text: &str, count: usize) {
        self.await_until(&format!("{count} lines with {text:?}"), |so_far| so_far.count(text) >= count);
    }

    /// Waits until stderr holds `text`.
    #[track_caller]
    pub fn await_message(&mut self, text: &str) {
        self.await_until(&format!("{text:?} on stderr"), |so_far| so_far.stderr().contains(text));
    }

    #[track_caller]
    pub fn await_until(&mut self, what: &str, condition: impl Fn(&Outcome) -> bool) {
        let deadline = Instant::now() + timeout();
        while !condition(&self.so_far) {
            assert!(Instant::now() < deadline && !self.has_ended(), "no {what} from {}", self.so_far);
            self.read();
        }
    }

    /// Waits for it to exit, and reads nothing meanwhile.
    #[track_caller]
    pub fn await_exit(&mut self) {
        crate::eventually("it has exited", || !self.is_running());
    }

    /// Waits until it has exited, and nothing holds its stdout or stderr open.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        let deadline = Instant::now() + timeout();
        while !self.has_ended() {
            assert!(Instant::now() < deadline, "a hang of {}", self.so_far);
            self.read();
        }
        std::mem::take(&mut self.so_far)
    }

    fn has_ended(&mut self) -> bool {
        self.so_far.status = self.child.try_wait().unwrap();
        self.so_far.status.is_some() && self.outputs.iter().all(Option::is_none)
    }

    fn read(&mut self) {
        let is_ready = |files: &[&File], millis| {
            let mut waited: Vec<_> = files.iter().map(|file| PollFd::new(file, PollFlags::IN)).collect();
            poll(&mut waited, Duration::from_millis(millis).try_into().ok().as_ref()).is_ok_and(|n| n > 0)
        };
        is_ready(&Vec::from_iter(self.outputs.iter().flatten()), 10);
        let mut piece = [0; 64 << 10];
        for (output, text) in self.outputs.iter_mut().zip([&mut self.so_far.out, &mut self.so_far.err]) {
            match output.as_ref().filter(|file| is_ready(&[file], 0)).map(|mut file| file.read(&mut piece)) {
                Some(Ok(length @ 1..)) => text.extend_from_slice(&piece[..length]),
                // A terminal ends with an error.
                Some(_) => *output = None,
                None => {}
            }
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
