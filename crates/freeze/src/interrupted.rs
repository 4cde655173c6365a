//! Hides a stop from the thread that it interrupted, in a system call or a restartable sequence.
//!
//! The kernel restarts a call whose result is one of its private `ERESTART` codes when the thread is let go,
//! and turns that into `EINTR` if a signal handler runs first. All that is done here is to choose the code.

pub mod timeout;

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use libc::c_long;
use rustix::process::Pid;
use sys::descriptor::take_descriptor;
use sys::memory::{Address, Memory};
use sys::socket::socket_option;
use sys::trace::Tracee;

use crate::arch::{Registers, SYSCALL_INSTRUCTION};
use crate::remote::Remote;

const EINTR: i64 = -libc::EINTR as i64;
/// `ERESTARTSYS`: make the same call again, unless a handler without `SA_RESTART` runs.
const REPEAT_UNLESS_TOLD_NOT_TO: i64 = -512;
/// `ERESTARTNOHAND`: make the same call again.
pub const REPEAT: i64 = -514;
/// `ERESTART_RESTARTBLOCK`: call `restart_syscall`, which carries on from notes that the kernel keeps.
pub const CARRY_ON: i64 = -516;

/// Whether the thread's call has not ended, but for the stop.
pub fn is_interrupted(registers: &Registers) -> bool {
    [EINTR, REPEAT_UNLESS_TOLD_NOT_TO, REPEAT, CARRY_ON].contains(&registers.result())
}

/// A thread may stop again after the kernel has sent it back to its system call instruction, but before it has got
/// there. This gives it registers that say so plainly, lest the call's number be taken for a result.
pub fn undo_rewind(process: Pid, registers: &mut Registers) {
    let (number, mut rewound) = (registers.result(), *registers);
    rewound.set_call(number);
    let code = match number {
        libc::SYS_restart_syscall => Some(CARRY_ON),
        _ if rewound.is_call_marked() => Some(REPEAT),
        _ if registers.call() == Some(number) => None,
        _ => return,
    };
    let mut next = vec![0; SYSCALL_INSTRUCTION.len()];
    if Memory(process).read(registers.instruction(), &mut next).is_err() || next != SYSCALL_INSTRUCTION {
        return;
    }
    match code {
        // Back into the interrupted call, so that its timeout is found.
        Some(code) => {
            rewound.jump(registers.instruction() + next.len() as u64);
            rewound.set_result(code);
            *registers = rewound;
        }
        None => registers.set_call(-1),
    }
}

/// Amends the registers that a freshly stopped thread will resume with.
pub fn hide_stop(process: Pid, thread: Tracee, registers: &mut Registers) -> io::Result<()> {
    // A few calls, `epoll_wait` first among them, fail at any stop. `close` fails only after it has acted.
    if registers.result() == EINTR && registers.call().is_some_and(fails_when_stopped) {
        registers.set_result(REPEAT);
    }
    clear_stored_interruption(process, registers);
    abort_restartable_sequence(thread, registers)
}

/// A `recvmmsg` that is interrupted after its first message stores that as the socket's error. The next call on the
/// socket would fail with it, even with the kernel's private code.
fn clear_stored_interruption(process: Pid, registers: &Registers) {
    let [descriptor, _, count, flags, ..] = registers.arguments();
    let waits = flags as i32 & (libc::MSG_DONTWAIT | libc::MSG_WAITFORONE) == 0;
    if registers.call() == Some(libc::SYS_recvmmsg)
        && waits
        && (1..i64::from(count as u32)).contains(&registers.result())
        && let Ok(socket) = take_descriptor(process, descriptor as i32)
    {
        let _ = socket_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_ERROR);
    }
}

/// The registers for a new thread, for which the kernel has no notes: the call is repeated. If it is not known which
/// call `restart_syscall` stands for, that call fails as if a handler had run.
pub fn for_new_thread(mut registers: Registers) -> Registers {
    match registers.call() {
        Some(libc::SYS_restart_syscall) if registers.result() == CARRY_ON => registers.set_result(EINTR),
        Some(_) if registers.result() == CARRY_ON => registers.set_result(REPEAT),
        _ => {}
    }
    registers
}

/// Has a new thread begin the sleep that its `registers` are to repeat, for the time that was `left`, and interrupts
/// it. The kernel then has its notes again, and tells the true remainder if a handler ends the sleep.
pub fn resume_sleep(thread: &Remote, registers: &mut Registers, left: Duration) -> io::Result<()> {
    let [a, b, _, d, ..] = registers.arguments();
    let (clock, remainder) = match registers.call().filter(|_| registers.result() == REPEAT) {
        Some(libc::SYS_nanosleep) => (libc::CLOCK_MONOTONIC as u64, b),
        Some(libc::SYS_clock_nanosleep) => (a, d),
        _ => return Ok(()),
    };
    let time = thread.stage(&[left.as_secs(), left.subsec_nanos().into()])?;
    registers.set_result(thread.call_interrupted(libc::SYS_clock_nanosleep, &[clock, 0, time, remainder])?);
    Ok(())
}

fn fails_when_stopped(call: c_long) -> bool {
    // These may also fail because a handler has run, but then the thread stops in that handler or on its
    // way out of `rt_sigreturn`, where no call is in progress.
    call != libc::SYS_close && call != libc::SYS_rt_sigreturn
}

/// The kernel would abort the sequence itself, but the calls that we have the thread make hide where it was stopped.
fn abort_restartable_sequence(thread: Tracee, registers: &mut Registers) -> io::Result<()> {
    let area = thread.rseq().map_or(0, |rseq| rseq.area);
    if area == 0 {
        return Ok(());
    }
    let memory = Memory(thread.id());
    let [_, sequence] = memory.read_words(Address(area))?;
    if sequence != 0 {
        let [_, start, length, abort] = memory.read_words(Address(sequence))?;
        if registers.instruction().0.wrapping_sub(start) < length {
            registers.jump(Address(abort));
        }
    }
    Ok(())
}
