//! Finishes a blocking transfer that a stop has cut short.
//!
//! A program that handles no signal may count on such a call being whole. So the thread stays traced and makes further
//! calls for the rest. It then gets its own registers back, with the sum as the result.

use std::io;
use std::time::{Duration, Instant};

use rustix::process::Pid;
use sys::memory::Address;
use sys::status::Status;
use sys::trace::{Stop, Tracee};

use super::remainder::Remainder;
use crate::arch::{Registers, SYSCALL_INSTRUCTION};
use crate::interrupted::is_interrupted;
use crate::interrupted::timeout::Timeout;

#[derive(Debug)]
pub struct Transfer {
    thread: Tracee,
    /// The program's own. Their result counts what has been moved so far.
    registers: Registers,
    remainder: Remainder,
    is_in_call: bool,
    timeout: Option<Timeout>,
    is_overdue: bool,
}

impl Transfer {
    /// The transfer that a stopped thread is returning from too early, if any.
    pub fn cut_short(
        process: Pid,
        thread: Tracee,
        mut registers: Registers,
        timeout: Option<Timeout>,
    ) -> Option<Self> {
        let has_time = timeout.is_none_or(|timeout| timeout.left() != Some(Duration::ZERO));
        let call = registers.call().filter(|_| registers.result() > 0 && has_time)?;
        let remainder = Remainder::of(process, (call, registers.arguments()), registers.result() as u64)?;
        let timeout = timeout.map(|timeout| timeout.resume(&mut registers));
        Some(Self { thread, registers, remainder, is_in_call: false, timeout, is_overdue: false })
    }

    pub fn timeout(&self) -> Option<Timeout> {
        self.timeout
    }

    /// When the socket's timeout runs out.
    pub fn due(&self) -> Option<Instant> {
        self.timeout.filter(|_| !self.is_overdue)?.due()
    }

    /// Has the transfer end with what it has moved so far, at the thread's next stop.
    pub fn expire(&mut self) -> io::Result<()> {
        self.is_overdue = true;
        self.thread.interrupt()
    }

    /// Has the thread make the next call. Returns false, and leaves the thread as it is, if nothing is left to do.
    pub fn proceed(&mut self) -> io::Result<bool> {
        let mut registers = self.registers;
        let Some((number, arguments)) = self.remainder.next_call(registers.result() as u64) else {
            return Ok(false);
        };
        let instruction = Address(registers.instruction().0 - SYSCALL_INSTRUCTION.len() as u64);
        registers.prepare_call(instruction, number, &arguments);
        registers.write(self.thread)?;
        self.thread.resume_until_syscall(0).map(|()| true)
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
                self.is_in_call = false;
                let now = Registers::read(self.thread)?;
                if now.result() > 0 {
                    self.count(now.result() as u64)?;
                }
                if !must_end && (now.result() > 0 || is_interrupted(&now)) && self.proceed()? {
                    return Ok(None);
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

    fn count(&mut self, result: u64) -> io::Result<()> {
        let before = self.registers.result() as u64;
        let after = self.remainder.add(before, result)?;
        self.registers.set_result(after as i64);
        // The kernel times the next message by itself.
        self.timeout.take_if(|_| after > before && self.remainder.times_each_step());
        Ok(())
    }
}
