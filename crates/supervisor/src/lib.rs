//! The supervisor: shows the journal each system call of a job's that changes a file, before it goes ahead.
//!
//! Ranks run under a seccomp filter from their first instruction. Its calls are answered by threads of an ancestor of
//! the ranks, since only an ancestor may read their memory under Yama. A thread can have one such filter only, so the
//! calls that a restarted job's init answers come here too, and are passed on.
//!
//! This is no sandbox. It trusts the job not to change a call's arguments while that waits.

#![forbid(unsafe_code)]

mod caller;
mod calls;
#[cfg(target_arch = "x86_64")]
mod interruption;
mod listener;
mod mappings;
mod outcome;
mod queues;
mod relay;
mod rules;
mod watched;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use journal::Recorder;
use rustix::event::{PollFd, PollFlags};
use rustix::process::Pid;
use sys::descriptor::Descriptor;
use sys::seccomp::{Enrolment, Enrolments};
use sys::signal::spawn_with_signals_blocked;

use self::listener::Listener;
pub use self::queues::created_queues;

/// Closes that come within this time are noted together, so that a burst of them costs the job no wake-ups.
const CLOSING_INTERVAL: Duration = Duration::from_millis(2);

/// The end through which ranks put themselves under the filter, and the one for [`serve`].
pub fn enrolment() -> io::Result<(Enrolment, Enrolments)> {
    Enrolment::new(rules::all())
}

/// Starts the threads that answer the ranks. They last as long as this process.
pub fn serve(enrolments: Enrolments, recorder: &Arc<Recorder>) -> io::Result<()> {
    let (for_calls, for_closings) = (recorder.clone(), recorder.clone());
    spawn_with_signals_blocked("supervisor", move || {
        for enrolled in enrolments {
            let started = enrolled.map_err(io::Error::from).and_then(|it| Listener::start(it, &for_calls));
            if let Err(error) = started {
                for_calls.abandon_for_good(format!("a rank cannot be put under a seccomp filter: {error}"));
            }
        }
    })?;
    spawn_with_signals_blocked("closings", move || {
        let Some(closings) = for_closings.closings() else { return };
        while rustix::event::poll(&mut [PollFd::new(&closings, PollFlags::IN)], None).is_ok() {
            for_closings.note_closings();
            std::thread::sleep(CLOSING_INTERVAL);
        }
    })?;
    Ok(())
}

/// Tells a recorder, at the start of an interval, what the stopped `processes` can already write to.
pub fn record_open_files(processes: &[Pid], recorder: &Recorder) {
    recorder.record(|changes| {
        for &process in processes {
            let unreadable = |source| journal::Error::Io {
                action: "read",
                path: format!("/proc/{process}").into(),
                source,
            };
            for descriptor in Descriptor::all_of(process).map_err(unreadable)? {
                changes.inherit(descriptor, rules::WATCHED.contains(&descriptor.number))?;
            }
            mappings::inherit(changes, process)?;
        }
        Ok(())
    });
}
