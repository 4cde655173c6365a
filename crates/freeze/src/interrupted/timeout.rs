//! What is left of the timeout of an interrupted call.
//!
//! A call that is repeated has the program's own arguments, and so its whole timeout again. It is therefore marked, and
//! when the time is up, the thread is stopped and given the result of a timeout if it is still in the marked call.

use std::time::{Duration, Instant};

use libc::c_long;
use rustix::net::sockopt::{self, socket_timeout};
use rustix::process::Pid;
use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr};
use sys::descriptor::take_descriptor;
use sys::memory::{Address, Memory};

use super::{CARRY_ON, REPEAT, is_interrupted};
use crate::arch::{self, Registers};

#[derive(Clone, Copy, Debug)]
pub struct Timeout {
    call: c_long,
    arguments: [u64; 6],
    /// The instruction after the call.
    instruction: Address,
    /// What was left at `noted`. A call without a relative timeout is noted only for its number, which the kernel
    /// replaces by that of `restart_syscall`.
    left: Option<Duration>,
    noted: Instant,
    /// Whether the kernel has started the timeout over.
    is_repeated: bool,
}

impl Timeout {
    /// For the call that `registers` are in.
    pub fn new(registers: &Registers, left: Option<Duration>) -> Option<Self> {
        let (call, arguments, instruction) =
            (registers.call()?, registers.arguments(), registers.instruction());
        (left.is_some() || registers.result() == CARRY_ON).then(|| Self {
            call,
            arguments,
            instruction,
            left,
            noted: Instant::now(),
            is_repeated: false,
        })
    }

    /// The timeout of a thread that has just stopped. `known` is from an earlier stop, and `slept` says for how long
    /// the thread has waited. Ends the call if its time is up.
    ///
    /// Replaces `restart_syscall` in `registers` by the call that it stands for, which a new thread will have to make.
    pub fn find(
        process: Pid,
        registers: &mut Registers,
        known: Option<Self>,
        slept: impl FnOnce() -> Option<Duration>,
    ) -> Option<Self> {
        let may_be_halfway = |call| registers.result() > 0 && direction(call).is_some();
        let mut call = registers.call().filter(|&call| is_interrupted(registers) || may_be_halfway(call))?;
        let Some(known) = known.filter(|known| known.is_for(registers)) else {
            if call == libc::SYS_restart_syscall {
                // Something else has interrupted the call before: job control, a debugger or a frozen control group.
                call = registers.call_in_code(Memory(process)).filter(|&call| is_carried_on(call))?;
                registers.set_call(call);
            }
            let unslept =
                || Some(asked_for(process, call, registers)?.saturating_sub(slept().unwrap_or_default()));
            return Self::new(registers, remainder(process, call, registers).or_else(unslept));
        };
        registers.set_call(known.call);
        let left = known.left.map(|left| left.saturating_sub(known.noted.elapsed()));
        if known.is_repeated && left == Some(Duration::ZERO) && is_interrupted(registers) {
            registers.set_result(expiry(process, known.call, registers));
            return None;
        } else if known.is_repeated && registers.result() == CARRY_ON {
            registers.set_result(REPEAT);
        }
        Self::new(registers, left)
    }

    /// Whether a thread with these registers is still in the call that this was noted for.
    fn is_for(&self, registers: &Registers) -> bool {
        let is_carried_on = registers.call() == Some(libc::SYS_restart_syscall)
            && (self.instruction, self.arguments) == (registers.instruction(), registers.arguments());
        registers.is_call_marked() || !self.is_repeated && is_carried_on
    }

    /// What was left when the thread stopped.
    pub fn left(&self) -> Option<Duration> {
        self.left
    }

    /// The thread is about to run again, with `registers`.
    pub fn resume(self, registers: &mut Registers) -> Self {
        registers.mark_call();
        match registers.result() {
            CARRY_ON => self,
            // The time that the job stood still does not count, since a peer could not answer then.
            _ => Self { noted: Instant::now(), is_repeated: true, ..self },
        }
    }

    /// When the call has to be ended, unless the kernel sees to that.
    pub fn due(&self) -> Option<Instant> {
        self.noted.checked_add(self.left?).filter(|_| self.is_repeated)
    }

    /// False if a thread is seen to be elsewhere by now, and need not be disturbed.
    pub fn may_be_awaited_by(&self, thread: Pid) -> bool {
        let call = std::fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap_or_default();
        call.trim_end().ends_with(&format!(" {}", self.instruction)) || call.starts_with("running")
    }
}

/// Whether the kernel goes on with such a call through `restart_syscall`.
fn is_carried_on(call: c_long) -> bool {
    [libc::SYS_nanosleep, libc::SYS_clock_nanosleep, libc::SYS_futex].contains(&call)
        || Some(call) == arch::POLL
}

/// What an interrupted sleep has told the program.
fn remainder(process: Pid, call: c_long, registers: &Registers) -> Option<Duration> {
    let [a, b, _, d, ..] = registers.arguments();
    match call {
        libc::SYS_nanosleep if registers.result() == CARRY_ON => timespec(process, b),
        libc::SYS_clock_nanosleep if registers.result() == CARRY_ON && is_wall_time(a) => {
            timespec(process, d)
        }
        _ => None,
    }
}

/// The relative timeout of a call. `select` and `ppoll` need none: the kernel leaves what is left in their arguments.
fn asked_for(process: Pid, call: c_long, registers: &Registers) -> Option<Duration> {
    const FUTEX_COMMAND: u64 = 0x7f;
    let [a, b, c, d, ..] = registers.arguments();
    let milliseconds = |count: u64| u64::try_from(count as i32).ok().map(Duration::from_millis);
    let of = |socket: u64, direction| {
        socket_timeout(take_descriptor(process, socket as i32).ok()?, direction).ok()?
    };
    let of_socket = || of(a, direction(call)?);
    match call {
        libc::SYS_nanosleep => timespec(process, a),
        libc::SYS_clock_nanosleep if b as i32 & libc::TIMER_ABSTIME == 0 && is_wall_time(a) => {
            timespec(process, c)
        }
        libc::SYS_futex if b & FUTEX_COMMAND == libc::FUTEX_WAIT as u64 => timespec(process, d),
        libc::SYS_rt_sigtimedwait => timespec(process, c),
        libc::SYS_semtimedop | libc::SYS_epoll_pwait2 => timespec(process, d),
        libc::SYS_epoll_pwait => milliseconds(d),
        _ if Some(call) == arch::EPOLL_WAIT => milliseconds(d),
        _ if Some(call) == arch::POLL => milliseconds(c),
        libc::SYS_splice => of(c, sockopt::Timeout::Send).or_else(|| of(a, sockopt::Timeout::Recv)),
        libc::SYS_read | libc::SYS_readv => of_socket().or_else(|| of_terminal(process, a)),
        _ => direction(call).and_then(|_| of_socket()),
    }
}

/// How long a raw terminal lets a read wait for its first byte.
fn of_terminal(process: Pid, number: u64) -> Option<Duration> {
    let modes = tcgetattr(take_descriptor(process, number as i32).ok()?).ok()?;
    let [least, tenths] = [SpecialCodeIndex::VMIN, SpecialCodeIndex::VTIME].map(|at| modes.special_codes[at]);
    (!modes.local_modes.contains(LocalModes::ICANON) && least == 0 && tenths > 0)
        .then(|| Duration::from_millis(100) * tenths.into())
}

/// Which timeout applies, if a call is made on a socket.
fn direction(call: c_long) -> Option<sockopt::Timeout> {
    match call {
        libc::SYS_read | libc::SYS_readv | libc::SYS_preadv2 => Some(sockopt::Timeout::Recv),
        libc::SYS_recvfrom | libc::SYS_recvmsg | libc::SYS_recvmmsg => Some(sockopt::Timeout::Recv),
        libc::SYS_accept | libc::SYS_accept4 => Some(sockopt::Timeout::Recv),
        libc::SYS_write | libc::SYS_writev | libc::SYS_pwritev2 => Some(sockopt::Timeout::Send),
        libc::SYS_sendto | libc::SYS_sendmsg | libc::SYS_sendmmsg => Some(sockopt::Timeout::Send),
        libc::SYS_sendfile | libc::SYS_splice | libc::SYS_connect => Some(sockopt::Timeout::Send),
        _ => None,
    }
}

/// What a call returns when its time is up.
fn expiry(process: Pid, call: c_long, registers: &Registers) -> i64 {
    -i64::from(match call {
        libc::SYS_futex => libc::ETIMEDOUT,
        libc::SYS_connect => libc::EINPROGRESS,
        libc::SYS_rt_sigtimedwait | libc::SYS_semtimedop => libc::EAGAIN,
        _ if direction(call).is_some() && of_terminal(process, registers.arguments()[0]).is_none() => {
            libc::EAGAIN
        }
        _ => 0,
    })
}

fn is_wall_time(clock: u64) -> bool {
    [libc::CLOCK_REALTIME, libc::CLOCK_MONOTONIC, libc::CLOCK_BOOTTIME, libc::CLOCK_TAI]
        .contains(&(clock as i32))
}

fn timespec(process: Pid, pointer: u64) -> Option<Duration> {
    let [seconds, nanoseconds] = Memory(process).read_words(Address(pointer)).ok()?;
    Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanoseconds))
}
