//! Passes a restarted job's calls about addresses and parents on to its init, which answers them itself.
//!
//! Such a call may block for good, as `accept` does, but the filter makes signals and stops wait for the answer. A
//! thread that a signal or a stop has woken goes back to sleep in state `D`. The relay looks for that state, and
//! answers that the call was interrupted.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;
use rustix::net::SendFlags;
use rustix::process::Pid;
use sys::family::Stat;
use sys::seccomp::{Answer, Call, Relayed, Rule, Trap};
use sys::status::Status;

/// How long a signal or a snapshot may wait for a call that blocks.
const TICK: Duration = Duration::from_millis(10);

pub struct Relay {
    trap: Arc<Trap>,
    relayed: Relayed,
    /// The calls that were passed on since the last tick, or still waited then.
    calls: Mutex<Vec<Call>>,
    has_calls: Condvar,
}

impl Relay {
    pub fn start(trap: Arc<Trap>, relayed: Relayed) -> io::Result<Arc<Self>> {
        let relay = Arc::new(Self { trap, relayed, calls: Mutex::default(), has_calls: Condvar::new() });
        let watcher = relay.clone();
        sys::signal::spawn_with_signals_blocked("relay", move || watcher.deliver_interruptions())
            .map(|_| relay)
    }

    /// Whether a call is trapped in order to be passed on.
    pub fn takes(&self, number: libc::c_long, arguments: [u64; 6]) -> bool {
        Rule::traps(&self.relayed.rules, number, arguments)
    }

    pub fn pass_on(&self, call: Call) {
        let inner = |thread| Pid::from_raw(Status::of(thread).ok()?.number("NSpid")?);
        if rustix::net::send(
            &self.relayed.socket,
            &call.to_bytes(call.thread.and_then(inner)),
            SendFlags::NOSIGNAL,
        )
        .is_err()
        {
            return self.trap.answer(&call, Answer::Fail(Errno::NOSYS));
        }
        self.calls.lock().push(call);
        self.has_calls.notify_one();
    }

    fn deliver_interruptions(&self) {
        loop {
            self.has_calls.wait_while(&mut self.calls.lock(), |calls| calls.is_empty());
            std::thread::sleep(TICK);
            self.calls.lock().retain(|call| {
                let is_waiting = self.trap.is_waiting(call);
                if is_waiting && call.thread.and_then(Stat::of).is_some_and(|stat| stat.is_uninterruptible())
                {
                    self.trap.answer(call, Answer::Interrupted);
                }
                is_waiting
            });
        }
    }
}
