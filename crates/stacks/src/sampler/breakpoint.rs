//! Finds out for certain whether threads return from the calls that they are in.
//!
//! No sample of a stack tells a call that never returns from the same call that is made again and again. A breakpoint in a
//! debug register does, at no cost until it is hit. One that stayed behind would kill its process.

use std::io;
use std::time::{Duration, Instant};

use rustix::process::Pid;
use sys::trace::{RegisterSet, Stop, Tracee, is_breakpoint};

use super::{arch, sample};

const POLL: Duration = Duration::from_millis(2);

/// A thread that runs with a breakpoint. Dropping it takes that away, and lets the thread go.
struct Armed(Tracee);

/// Whether any of the threads comes to its address within `time`, or cannot be watched.
pub fn any_reaches(threads: &[(Pid, u64)], time: Duration) -> bool {
    let watch = || {
        let armed = threads
            .iter()
            .map(|&(thread, address)| Armed::new(thread, address))
            .collect::<io::Result<Vec<_>>>()?;
        let deadline = Instant::now() + time;
        while Instant::now() < deadline && !armed.is_empty() {
            for Armed(tracee) in &armed {
                match tracee.poll()? {
                    None => {}
                    Some(stop) if go_on(*tracee, stop)? => {}
                    Some(_) => return Ok(true),
                }
            }
            std::thread::sleep(POLL);
        }
        io::Result::Ok(false)
    };
    watch().unwrap_or(true)
}

impl Armed {
    fn new(thread: Pid, address: u64) -> io::Result<Self> {
        let armed = Self(Tracee::seize(thread)?);
        let stop = halt(armed.0)?;
        let outcome = armed.0.set_breakpoint(Some(address));
        go_on(armed.0, stop).and(outcome).map(|()| armed)
    }
}

impl Drop for Armed {
    fn drop(&mut self) {
        let tracee = self.0;
        let release = || {
            let mut stop = halt(tracee)?;
            tracee.set_breakpoint(None)?;
            // It may have hit the breakpoint just before it stopped for another reason.
            while tracee.queued_signals(false)?.iter().any(is_breakpoint) {
                tracee.resume(signal_of(tracee, stop)?)?;
                stop = tracee.wait()?;
            }
            tracee.detach_with(signal_of(tracee, stop)?)
        };
        // This fails only for a thread that has been killed.
        let _ = release();
    }
}

fn halt(tracee: Tracee) -> io::Result<Stop> {
    tracee.interrupt()?;
    let (stop, mut registers) = (tracee.wait_until(None)?.unwrap_or(Stop::Exited), [0; arch::REGISTERS * 8]);
    tracee.registers(RegisterSet::General, &mut registers)?;
    sample::mend(tracee, &registers).map(|_| stop)
}

/// The signal that the program is to get.
fn signal_of(tracee: Tracee, stop: Stop) -> io::Result<i32> {
    match stop {
        Stop::Signal(signal) if !is_breakpoint(&tracee.signal_info()?) => Ok(signal),
        _ => Ok(0),
    }
}

/// Lets a thread go on from `stop` as if it were not traced. Returns false if it has hit the breakpoint, or is dead.
fn go_on(tracee: Tracee, stop: Stop) -> io::Result<bool> {
    match stop {
        Stop::Halted => tracee.resume_unless_suspended().map(|()| true),
        Stop::Signal(_) => {
            signal_of(tracee, stop).and_then(|signal| tracee.resume(signal).map(|()| signal != 0))
        }
        _ => Ok(false),
    }
}
