//! Finishes a blocking `write`, `send`, `sendfile` or `recv` with `MSG_WAITALL` that a stop has cut short, or a long
//! read of zeros or random bytes.
//!
//! A program that handles no signal may count on such a call being whole. So the thread stays traced and makes further
//! calls for the rest. It then gets its own registers back, with the sum as the result.

use std::io;
use std::time::Instant;

use libc::c_long;
use rustix::fs::{FileType, OFlags};
use rustix::net::{SocketType, sockopt};
use rustix::process::Pid;
use sys::descriptor::take_descriptor;
use sys::memory::{Address, Memory};
use sys::status::Status;
use sys::trace::{Stop, Tracee};

use crate::arch::{Registers, SYSCALL_INSTRUCTION};
use crate::interrupted::is_interrupted;
use crate::interrupted::timeout::Timeout;

#[derive(Debug)]
pub struct Transfer {
    thread: Tracee,
    /// The program's own. Their result counts the bytes so far.
    registers: Registers,
    /// The call that moves one buffer, and its flags.
    call: (c_long, u64),
    /// The address and length of each buffer.
    buffers: Vec<[u64; 2]>,
    is_in_call: bool,
    timeout: Option<Timeout>,
    is_overdue: bool,
}

impl Transfer {
    /// The one that a stopped thread is returning from too early, if any.
    pub fn cut_short(
        process: Pid,
        thread: Tracee,
        mut registers: Registers,
        timeout: Option<Timeout>,
    ) -> Option<Self> {
        let (memory, [descriptor, pointer, count, flags, _, more_flags]) =
            (Memory(process), registers.arguments());
        let vector = |[start, count]: [u64; 2]| -> Option<Vec<[u64; 2]>> {
            (0..count.min(libc::UIO_MAXIOV as u64))
                .map(|at| memory.read_words(Address(start + at * 16)).ok())
                .collect()
        };
        let message = || vector(memory.read_words(Address(pointer + 16)).ok()?);
        let (call, buffers) = match registers.call().filter(|_| registers.result() > 0)? {
            call @ (libc::SYS_write | libc::SYS_read) => ((call, 0), vec![[pointer, count]]),
            libc::SYS_pwritev2 if more_flags as i32 == 0 => ((libc::SYS_write, 0), vector([pointer, count])?),
            libc::SYS_sendfile => ((libc::SYS_sendfile, 0), vec![[0, flags]]),
            libc::SYS_getrandom => ((libc::SYS_getrandom, 0), vec![[descriptor, pointer]]),
            libc::SYS_writev => ((libc::SYS_write, 0), vector([pointer, count])?),
            call @ (libc::SYS_sendto | libc::SYS_recvfrom) => ((call, flags), vec![[pointer, count]]),
            libc::SYS_sendmsg => ((libc::SYS_sendto, count), message()?),
            libc::SYS_recvmsg => ((libc::SYS_recvfrom, count), message()?),
            _ => return None,
        };
        let has_time = timeout.is_none_or(|timeout| !timeout.left.is_zero());
        let timeout = timeout.map(|timeout| timeout.resume(&mut registers));
        let transfer =
            Self { thread, registers, call, buffers, is_in_call: false, timeout, is_overdue: false };
        let (flags, receives) = (call.1 as i32, call.0 == libc::SYS_recvfrom);
        let waits = flags & (libc::MSG_DONTWAIT | libc::MSG_PEEK) == 0
            && (!receives || flags & libc::MSG_WAITALL != 0);
        let would_be_whole = || match call.0 {
            libc::SYS_getrandom => Some(true),
            libc::SYS_read => is_endless(process, descriptor),
            _ => is_blocking_stream(process, descriptor),
        };
        (waits && has_time && transfer.rest().is_some() && would_be_whole()?).then_some(transfer)
    }

    pub fn timeout(&self) -> Option<Timeout> {
        self.timeout
    }

    /// When the socket's timeout runs out.
    pub fn due(&self) -> Option<Instant> {
        self.timeout.filter(|_| !self.is_overdue)?.due()
    }

    /// Has it end with the bytes so far, at the thread's next stop.
    pub fn expire(&mut self) -> io::Result<()> {
        self.is_overdue = true;
        self.thread.interrupt()
    }

    /// What is left of the first buffer that is not done.
    fn rest(&self) -> Option<[u64; 2]> {
        let mut done = self.registers.result() as u64;
        self.buffers.iter().find_map(|&[start, length]| {
            let rest = (done < length).then(|| [start + done, length - done]);
            done = done.saturating_sub(length);
            rest
        })
    }

    /// Has the thread make the next call.
    pub fn proceed(&self) -> io::Result<()> {
        let (mut registers, [start, length]) = (self.registers, self.rest().unwrap_or_default());
        let instruction = Address(registers.instruction().0 - SYSCALL_INSTRUCTION.len() as u64);
        let [first, second, third, ..] = registers.arguments();
        let arguments = match self.call {
            (libc::SYS_sendfile, _) => [first, second, third, length],
            (libc::SYS_getrandom, _) => [start, length, third, 0],
            (_, flags) => [first, start, length, flags],
        };
        registers.prepare_call(instruction, self.call.0, &arguments);
        registers.write(self.thread).and_then(|()| self.thread.resume_until_syscall(0))
    }

    /// Deals with a stop. Once the transfer is over, or `must_end`, the thread stays stopped with its own registers,
    /// and this returns the signal that it is to get, or 0.
    pub fn advance(&mut self, stop: Stop, must_end: bool) -> io::Result<Option<i32>> {
        let must_end = must_end || self.is_overdue;
        let signal = match stop {
            Stop::Syscall if !std::mem::replace(&mut self.is_in_call, true) => {
                if must_end {
                    self.thread.interrupt()?;
                }
                return self.thread.resume_until_syscall(0).map(|()| None);
            }
            Stop::Syscall => {
                let now = Registers::read(self.thread)?;
                self.registers.set_result(self.registers.result() + now.result().max(0));
                self.is_in_call = false;
                if !must_end && self.rest().is_some() && (now.result() > 0 || is_interrupted(&now)) {
                    return self.proceed().map(|()| None);
                }
                0
            }
            // A tracee is woken even by the signals that it ignores.
            Stop::Signal(signal) if !must_end && !Status::of(self.thread.id())?.catches(signal) => {
                return self.thread.resume_until_syscall(signal).map(|()| None);
            }
            Stop::Signal(signal) => signal,
            _ => 0,
        };
        self.registers.write(self.thread).map(|()| Some(signal))
    }
}

/// Whether it is one of the kernel's memory devices, such as `/dev/zero` and `/dev/urandom`.
fn is_endless(process: Pid, number: u64) -> Option<bool> {
    let stat = rustix::fs::fstat(take_descriptor(process, number as i32).ok()?).ok()?;
    Some(
        FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice
            && rustix::fs::major(stat.st_rdev) == 1,
    )
}

fn is_blocking_stream(process: Pid, number: u64) -> Option<bool> {
    let file = take_descriptor(process, number as i32).ok()?;
    let is_stream = match FileType::from_raw_mode(rustix::fs::fstat(&file).ok()?.st_mode) {
        FileType::Socket => sockopt::socket_type(&file) == Ok(SocketType::STREAM),
        kind => kind == FileType::Fifo || rustix::termios::isatty(&file),
    };
    Some(is_stream && !rustix::fs::fcntl_getfl(&file).ok()?.contains(OFlags::NONBLOCK))
}
