//! Interval timers and POSIX timers. Each resumes with the time that it had left.

use std::fs;

use serde::{Deserialize, Serialize};
use sys::status::Status;

use crate::error::{During, Error, Result, SAVE_IT_YOURSELF};
use crate::remote::Remote;
use crate::stopped::StoppedProcess;

/// A process's timer ids only count up, so an id is got back by creating all those before it.
const MAX_ID: u64 = 1 << 16;

/// An interval, then the time left, each as seconds and a fraction.
type Setting = [u64; 4];

#[derive(Debug, Serialize, Deserialize)]
pub struct Timers {
    /// Real, virtual and profiling.
    interval: [Setting; 3],
    /// In order of id.
    posix: Vec<PosixTimer>,
}

#[derive(Debug, Serialize, Deserialize)]
struct PosixTimer {
    id: u64,
    clock: i32,
    signal: i32,
    value: u64,
    notify: i32,
    /// The thread to signal, as the process knows it.
    thread: i32,
    setting: Setting,
}

impl Timers {
    pub fn capture(process: &StoppedProcess, remote: &Remote) -> Result<Self> {
        let mut interval = [Setting::default(); 3];
        for (which, setting) in (0..).zip(&mut interval) {
            *setting = remote.ask(libc::SYS_getitimer, &[which, remote.scratch()])?;
        }
        let mut posix = Vec::new();
        let listing = format!("\n{}", fs::read_to_string(format!("/proc/{}/timers", process.pid()))?);
        for entry in listing.split("\nID: ").skip(1) {
            let Some(mut timer) = PosixTimer::parse(entry).filter(|timer| timer.id < MAX_ID) else {
                let what = format!("it has created over {MAX_ID} POSIX timers, or one whose thread is gone");
                return Err(Error::refused(process, what, SAVE_IT_YOURSELF));
            };
            timer.setting = remote.ask(libc::SYS_timer_gettime, &[timer.id, remote.scratch()])?;
            posix.push(timer);
        }
        posix.sort_by_key(|timer| timer.id);
        Ok(Self { interval, posix })
    }

    /// The threads must exist by now.
    pub fn restore(&self, remote: &Remote) -> Result<()> {
        for (which, setting) in (0..).zip(&self.interval) {
            remote.call(libc::SYS_setitimer, &[which, remote.stage(setting)?, 0])?;
        }
        self.posix.iter().try_for_each(|timer| timer.restore(remote)).during("recreate a POSIX timer")
    }
}

impl PosixTimer {
    /// Parses `3 signal: 14/00000000000000ff notify: signal/tid.1234 ClockID: 1`.
    fn parse(entry: &str) -> Option<Self> {
        let words: Vec<_> = entry.split([' ', '\n', '/', '.']).collect();
        let [id, "signal:", signal, value, "notify:", how, whom, target, "ClockID:", clock, ..] = words[..]
        else {
            return None;
        };
        let (notify, thread) = match (how, whom) {
            ("none", _) => (libc::SIGEV_NONE, 0),
            (_, "tid") => {
                let status = Status::in_directory(format!("/proc/{target}")).ok()?;
                (libc::SIGEV_THREAD_ID, status.number("NSpid")?)
            }
            _ => (libc::SIGEV_SIGNAL, 0),
        };
        Some(Self {
            id: id.parse().ok()?,
            clock: clock.parse().ok()?,
            signal: signal.parse().ok()?,
            value: u64::from_str_radix(value, 16).ok()?,
            notify,
            thread,
            setting: Setting::default(),
        })
    }

    fn restore(&self, remote: &Remote) -> Result<()> {
        let mut event = self.value.to_ne_bytes().to_vec();
        event.extend([self.signal, self.notify, self.thread].map(i32::to_ne_bytes).as_flattened());
        event.resize(size_of::<libc::sigevent>(), 0);
        let event = remote.stage_at(64, &event)?;
        loop {
            let [id] = remote.ask(libc::SYS_timer_create, &[self.clock as u64, event, remote.scratch()])?;
            if id == self.id {
                remote.call(libc::SYS_timer_settime, &[id, 0, remote.stage(&self.setting)?, 0])?;
                return Ok(());
            }
            remote.call(libc::SYS_timer_delete, &[id])?;
            if id > self.id {
                return Err(Error::failed(format_args!("the kernel skipped id {}", self.id)));
            }
        }
    }
}
