//! Keeps the signals of another user, as which a scheduler acts, from a job's processes.
//!
//! Only a tracer can drop a signal without the program's help. So while the shield is up, every thread of the job stays
//! traced, and stops for each signal and for each thread or process that it creates.

use std::cell::Cell;
use std::collections::HashSet;
use std::io;

use rustix::process::{Pid, getuid};
use sys::family::{descendants, is_traced_here, threads};
use sys::trace::{SignalInfo, Stop, Tracee, signal_number, signal_sender};

/// Down at first.
#[derive(Debug, Default)]
pub struct Shield {
    is_up: Cell<bool>,
    /// Any thread may still be traced then.
    has_been_up: Cell<bool>,
}

impl Shield {
    /// Whether the threads are traced.
    pub fn is_up(&self) -> bool {
        self.is_up.get()
    }

    /// Holds for the threads that are let go from now on, and for those that are [covered](Self::cover).
    pub fn set(&self, is_up: bool) {
        self.is_up.set(is_up);
        self.has_been_up.set(is_up || self.has_been_up.get());
    }

    /// Traces a running process with all its descendants, if the shield is up.
    pub fn cover(&self, process: Pid) {
        let mut seen = HashSet::new();
        // A thread may create another until it is traced, so look again until there is none that is new.
        while self.is_up() {
            let family = [process].into_iter().chain(descendants(process)).flat_map(threads);
            let unseen = family.filter(|&thread| seen.insert(thread));
            if unseen.filter(|&thread| Tracee::seize_with_offspring(thread).is_ok()).count() == 0 {
                return;
            }
        }
    }

    /// Whether a thread is traced for it.
    pub(crate) fn holds(&self, thread: Pid) -> bool {
        self.has_been_up.get() && is_traced_here(thread)
    }

    /// Turns a stop that the thread is merely to run on from into one for the signal 0.
    pub(crate) fn sift(&self, thread: Tracee, stop: Stop) -> Stop {
        let is_kept_off =
            || self.is_up() && thread.signal_info().is_ok_and(|signal| is_foreign(&signal, thread));
        match stop {
            Stop::Signal(_) if is_kept_off() => Stop::Signal(0),
            Stop::Spawned(_) => Stop::Signal(0),
            stop => stop,
        }
    }

    /// Lets a stopped thread run, with `signal` unless that is 0.
    pub(crate) fn let_go(&self, thread: Tracee, signal: i32) -> io::Result<()> {
        if !self.is_up() {
            return thread.detach_with(signal);
        }
        thread.follow_all_offspring()?;
        if signal != 0 {
            return thread.resume(signal);
        }
        // Only on its way out of such a halt does a thread repeat an interrupted call, or go back to being suspended.
        thread.interrupt()?;
        thread.resume(0)?;
        thread.wait_until(None)?;
        thread.resume_unless_suspended()
    }
}

/// Whether another user has sent a signal, other than for job control.
pub(crate) fn is_foreign(signal: &SignalInfo, receiver: Tracee) -> bool {
    signal_sender(signal).is_some_and(|sender| !is_this_user(sender, receiver.id()))
        && ![libc::SIGCONT, libc::SIGSTOP, libc::SIGTSTP].contains(&signal_number(signal))
}

/// A thread in a user namespace of its own knows the `sender` by another number.
fn is_this_user(sender: u32, receiver: Pid) -> bool {
    let (sender, own) = (u64::from(sender), u64::from(getuid().as_raw()));
    let maps_to_own = |line: &str| match Vec::from_iter(line.split_whitespace().flat_map(str::parse::<u64>))[..]
    {
        [inside, outside, count] => {
            (inside..inside + count).contains(&sender) && outside + sender - inside == own
        }
        _ => false,
    };
    sender == own
        || std::fs::read_to_string(format!("/proc/{receiver}/uid_map"))
            .is_ok_and(|map| map.lines().any(maps_to_own))
}
