//! Copies one thread's registers and the top of its stack, and leaves it as it was.
//!
//! Each stop is made by a thread of its own, which never waits for the tracee and never detaches: it just
//! ends. The kernel then passes on any signal at which the tracee had stopped, puts it back in its group
//! stop, or hands its exit status to its parent. That is also the only way to let go of a tracee that has
//! not stopped, which `PTRACE_DETACH` refuses to do.

use std::time::Duration;
use std::{io, thread};

use libc::c_long;
use sys::trace::{RegisterSet, Tracee};

use super::arch;
use super::memory::Memory;
use super::task::{Task, within};
use crate::limits::{STACK_COPY, STOP_TIMEOUT};

/// Most uninterruptible sleeps are over by then.
const DISK_WAIT: Duration = Duration::from_millis(10);
/// Unwind rules may point this far below the stack pointer.
const RED_ZONE: u64 = 128;
/// For a register that could not be read. It points nowhere, while 0 would pass for the stack's proper end.
const UNKNOWN: u64 = 8;

/// The calls that fail with EINTR after a mere stop, as signal(7) lists, and that have then done nothing.
#[rustfmt::skip]
const FRAGILE_CALLS: &[c_long] = {
    use libc::*;
    &[
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait,
        SYS_epoll_pwait, SYS_epoll_pwait2, SYS_rt_sigtimedwait, SYS_semop, SYS_semtimedop,
        SYS_io_getevents, SYS_io_uring_enter,
        // These only on a socket that has a timeout.
        SYS_accept, SYS_accept4, SYS_connect, SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg,
        SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_sendmmsg,
    ]
};

/// The registers that unwinding starts from.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
    /// The link register, where there is one.
    #[cfg(target_arch = "aarch64")]
    pub lr: u64,
}

pub struct Sample {
    pub registers: Registers,
    start: u64,
    stack: Vec<u8>,
}

impl Sample {
    fn copy(registers: Registers, memory: &Memory) -> Self {
        let start = registers.sp.saturating_sub(RED_ZONE);
        Self { registers, start, stack: memory.stack(start, STACK_COPY) }
    }

    /// The word at `address`, from the copy if it is there.
    pub fn word(&self, address: u64, memory: &Memory) -> Option<u64> {
        let copied = || self.stack.get(address.checked_sub(self.start)? as usize..)?.first_chunk().copied();
        copied().or_else(|| memory.stack(address, 8).try_into().ok()).map(u64::from_ne_bytes)
    }
}

pub fn take(task: Task, memory: &Memory) -> io::Result<Sample> {
    take_unless(!arch::CAN_RESTART, task, memory)
}

/// Likewise, but leaves no trace on a thread that sleeps in a call, and so may lose some of its outer frames.
pub fn take_gently(task: Task, memory: &Memory) -> io::Result<Sample> {
    take_unless(true, task, memory)
}

fn take_unless(is_gentle: bool, task: Task, memory: &Memory) -> io::Result<Sample> {
    let would_suffer = is_gentle && task.blocked().is_some_and(|at| FRAGILE_CALLS.contains(&at.call));
    let is_stuck = !within(DISK_WAIT, || !task.is_uninterruptible());
    if (would_suffer || is_stuck)
        && let Some(sample) = unstopped(task, memory)
    {
        return Ok(sample);
    }
    let (sample, tracer) = thread::scope(|scope| {
        let tracer =
            thread::Builder::new().spawn_scoped(scope, || (stopped(task, memory), Task::current()))?;
        tracer.join().map_err(|_| io::Error::other("the tracer failed"))
    })?;
    tracer.await_end();
    sample.or_else(|error| unstopped(task, memory).ok_or(error))
}

/// Without the frame pointer, the stack can be followed only until some function's rule needs it.
fn unstopped(task: Task, memory: &Memory) -> Option<Sample> {
    let at = task.blocked().filter(|at| at.pc != 0)?;
    let registers = Registers {
        pc: at.pc,
        sp: at.sp,
        fp: UNKNOWN,
        #[cfg(target_arch = "aarch64")]
        lr: UNKNOWN,
    };
    let sample = Sample::copy(registers, memory);
    (task.blocked() == Some(at)).then_some(sample)
}

/// The tracee stays stopped until the calling thread ends.
fn stopped(task: Task, memory: &Memory) -> io::Result<Sample> {
    let tracee = Tracee::seize(task.0)?;
    tracee.interrupt()?;
    let (mut bytes, mut length) = ([0; arch::REGISTERS * 8], None);
    within(STOP_TIMEOUT, || {
        length = tracee.registers(RegisterSet::General, &mut bytes).ok();
        length.is_some() || !task.is_alive()
    });
    if length.ok_or_else(|| io::Error::other("it did not stop"))? != bytes.len() {
        return Err(io::Error::other("it is a 32-bit program"));
    }
    Ok(Sample::copy(mend(tracee, &bytes)?, memory))
}

/// Has a thread that was just stopped make a call again that has failed for that. `bytes` are its registers.
pub fn mend(tracee: Tracee, bytes: &[u8; arch::REGISTERS * 8]) -> io::Result<Registers> {
    let mut words = std::array::from_fn(|index| u64::from_ne_bytes(bytes.as_chunks().0[index]));
    if arch::restart(&mut words, FRAGILE_CALLS) {
        tracee.set_registers(RegisterSet::General, words.map(u64::to_ne_bytes).as_flattened())?;
    }
    Ok(arch::registers(&words))
}
