//! Signal handlers, and signals that have been sent but not yet delivered.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;
use sys::status::Status;
use sys::trace::{Tracee, signal_number};

use crate::error::{During, Result};
use crate::remote::Remote;
use crate::shield::is_foreign;

/// The kernel's `sigaction`: handler, flags, trampoline, mask.
type Action = [u64; 4];

const DEFAULT: Action = [0; 4];
const MASK_LENGTH: u64 = 8;

/// What a process does on each signal for which that is not the default.
#[derive(Debug, Serialize, Deserialize)]
pub struct Handlers(BTreeMap<i32, Action>);

impl Handlers {
    /// Each call costs the job four switches of context. Without a handler, only the flags of `SIGCHLD` do anything, and
    /// that is among those that `status` calls ignored.
    pub fn capture(remote: &Remote, status: &Status) -> Result<Self> {
        let mut actions = BTreeMap::new();
        for signal in catchable().filter(|&signal| status.catches(signal) || status.ignores(signal)) {
            let action =
                remote.ask(libc::SYS_rt_sigaction, &[signal as u64, 0, remote.scratch(), MASK_LENGTH])?;
            actions.extend((action != DEFAULT).then_some((signal, action)));
        }
        Ok(Self(actions))
    }

    /// Expects the defaults, as [`reset`] leaves them.
    pub fn restore(&self, remote: &Remote) -> Result<()> {
        // This drops the SIGCHLD that recreating a dead child has sent.
        set(remote, libc::SIGCHLD, &DEFAULT)?;
        self.0.iter().try_for_each(|(&signal, action)| set(remote, signal, action))
    }
}

/// Gives every signal its default action.
pub fn reset(remote: &Remote) -> Result<()> {
    catchable().try_for_each(|signal| set(remote, signal, &DEFAULT))
}

fn set(remote: &Remote, signal: i32, action: &Action) -> Result<()> {
    let arguments = [signal as u64, remote.stage(action)?, 0, MASK_LENGTH];
    remote.call(libc::SYS_rt_sigaction, &arguments).map(drop).during(format_args!("handle signal {signal}"))
}

fn catchable() -> impl Iterator<Item = i32> {
    (1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal))
}

/// The signals waiting for a thread or a process, with their senders and values, oldest first.
#[derive(Debug, Serialize, Deserialize)]
pub struct Queue(Vec<ByteArray<128>>);

impl Queue {
    pub fn of_thread(thread: Tracee) -> Result<Self> {
        Ok(Self(thread.queued_signals(false)?.into_iter().map(ByteArray::new).collect()))
    }

    /// A scheduler's signal is meant for this run of the job, and would end the next one.
    pub fn of_process(leader: Tracee) -> Result<Self> {
        let own = leader.queued_signals(true)?.into_iter().filter(|signal| !is_foreign(signal, leader));
        Ok(Self(own.map(ByteArray::new).collect()))
    }

    /// `remote` must be the addressee: only to itself may a thread send a signal in another's name.
    pub fn restore(&self, remote: &Remote, process: i32, thread: Option<i32>) -> Result<()> {
        for info in &self.0 {
            let signal = signal_number(info);
            if signal == libc::SIGSTOP {
                continue;
            }
            let (process, signal, info) = (process as u64, signal as u64, remote.stage_at(0, &info[..])?);
            match thread {
                Some(thread) => {
                    remote.call(libc::SYS_rt_tgsigqueueinfo, &[process, thread as u64, signal, info])
                }
                None => remote.call(libc::SYS_rt_sigqueueinfo, &[process, signal, info]),
            }
            .during(format_args!("queue signal {signal}"))?;
        }
        Ok(())
    }
}
