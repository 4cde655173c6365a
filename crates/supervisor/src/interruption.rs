//! Has a trapped call repeated that a signal has made fail.
//!
//! Until the supervisor receives a call, a handler without `SA_RESTART` makes the call fail with `EINTR`. No program
//! expects that of a call that cannot block, such as a write to a regular file or `getsockname`. So the return from
//! every handler is trapped too. If it leads to such a failure, the thread is sent back to its `syscall` instruction
//! instead, as the kernel would have done with `SA_RESTART`.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use libc::{REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
use libc::{REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI, REG_RSP, c_long};
use rustix::fs::{FileType, OFlags};
use sys::call_site::{self, SYSCALL};
use sys::memory::{Address, Memory};
use sys::seccomp::Rule;
use sys::stat::Stat;

use crate::caller::Caller;
use crate::rules;

/// Where the registers begin in a `ucontext`.
const REGISTERS: u64 = 40;
/// The order of [`call_site::GeneralRegisters`].
const GENERAL: [i32; 16] = [
    REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9, REG_R10, REG_R11,
    REG_R12, REG_R13, REG_R14, REG_R15,
];
/// How long the caller gets to leave its CPU, without which the kernel does not show its stack pointer.
const SLEEP_TIMEOUT: Duration = Duration::from_secs(1);

/// The caller is about to return from a signal handler.
pub fn undo(caller: &Caller) -> Option<()> {
    static RULES: LazyLock<Vec<Rule>> = LazyLock::new(rules::all);
    let (memory, saved) = (Memory(caller.thread()), Address(stack_pointer(caller)? + REGISTERS));
    let words: [u64; REG_RIP as usize + 1] = memory.read_words(saved).ok()?;
    let register = |index: i32| words[index as usize];
    if register(REG_RAX) as i64 != -i64::from(libc::EINTR) {
        return None;
    }
    let number = call_site::number(memory, Address(register(REG_RIP)), &GENERAL.map(register))?;
    let arguments = [REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9].map(register);
    let is_trapped = Rule::traps(&RULES, number, arguments)
        || caller.relay().is_some_and(|relay| relay.takes(number, arguments));
    if is_trapped && !may_block(caller, number, arguments) {
        for (index, value) in [(REG_RAX, number as u64), (REG_RIP, register(REG_RIP) - SYSCALL.len() as u64)]
        {
            memory.write(saved + 8 * index as u64, &value.to_ne_bytes()).ok()?;
        }
    }
    None
}

fn stack_pointer(caller: &Caller) -> Option<u64> {
    let deadline = Instant::now() + SLEEP_TIMEOUT;
    loop {
        let call = std::fs::read_to_string(format!("/proc/{}/syscall", caller.thread())).ok()?;
        match call.split_ascii_whitespace().rev().nth(1) {
            Some(pointer) => return u64::from_str_radix(pointer.strip_prefix("0x")?, 16).ok(),
            None if Instant::now() < deadline && caller.is_waiting() => std::thread::yield_now(),
            None => return None,
        }
    }
}

/// Whether the call may have failed in the kernel itself, as the program intended.
fn may_block(caller: &Caller, number: c_long, [a, b, c, ..]: [u64; 6]) -> bool {
    let is_stream = |stat: Stat| !matches!(stat.kind, FileType::RegularFile | FileType::Directory);
    let is_blocking_stream = |number| {
        let descriptor = caller.descriptor(number);
        Stat::cached(&descriptor.link()).map_or(true, is_stream)
            && !descriptor.describe().is_ok_and(|description| description.flags.contains(OFlags::NONBLOCK))
    };
    let is_fifo = |directory, path| {
        let found = caller.path(path).and_then(|path| caller.follow(directory, &path)?.1);
        found.is_some_and(|found| found.kind == FileType::Fifo)
    };
    match number {
        libc::SYS_write | libc::SYS_writev | libc::SYS_pwritev2 => is_blocking_stream(a),
        libc::SYS_accept | libc::SYS_accept4 | libc::SYS_connect => is_blocking_stream(a),
        libc::SYS_sendfile => is_blocking_stream(a) || is_blocking_stream(b),
        libc::SYS_splice => is_blocking_stream(a) || is_blocking_stream(c),
        libc::SYS_openat | libc::SYS_openat2 => is_fifo(a, b),
        libc::SYS_open | libc::SYS_creat => is_fifo(libc::AT_FDCWD as u64, a),
        _ => false,
    }
}
