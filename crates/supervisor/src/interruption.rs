//! Has a trapped call repeated that a signal has made fail.
//!
//! Until the supervisor receives a call, a handler without `SA_RESTART` makes the call fail with `EINTR`. No program
//! expects that of a regular file. So the return from every handler is trapped too. If it leads to such a failure, the
//! thread is sent back to its `syscall` instruction instead, as the kernel would have done with `SA_RESTART`.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use libc::{REG_R8, REG_R9, REG_R10, REG_RAX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI, c_long};
use rustix::fs::FileType;
use sys::memory::{Address, Memory};
use sys::seccomp::Rule;
use sys::stat::Stat;

use crate::caller::Caller;
use crate::rules;

const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// How far before that instruction its number is looked for.
const REACH: usize = 64;
/// Where the registers begin in a `ucontext`.
const REGISTERS: u64 = 40;
/// How long the caller gets to leave its CPU, without which the kernel does not show its stack pointer.
const SLEEP_TIMEOUT: Duration = Duration::from_secs(1);

/// The caller is about to return from a signal handler.
pub fn undo(caller: &Caller) -> Option<()> {
    static RULES: LazyLock<Vec<Rule>> = LazyLock::new(rules::all);
    let memory = Memory(caller.thread());
    let read = |address, into: &mut [u8]| memory.read(Address(address), into).ok();
    let (saved, mut words) = (stack_pointer(caller)? + REGISTERS, [[0; 8]; REG_RIP as usize + 1]);
    read(saved, words.as_flattened_mut())?;
    let register = |index: i32| u64::from_ne_bytes(words[index as usize]);
    // `syscall` leaves its return address in rcx.
    if register(REG_RAX) as i64 != -i64::from(libc::EINTR) || register(REG_RCX) != register(REG_RIP) {
        return None;
    }
    let (instruction, mut code) =
        (register(REG_RIP).checked_sub(SYSCALL.len() as u64)?, [0; REACH + SYSCALL.len()]);
    read(instruction.checked_sub(REACH as u64)?, &mut code)?;
    let number = number_before(code.strip_suffix(&SYSCALL)?)?;
    let arguments = [REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9].map(register);
    if Rule::traps(&RULES, number, arguments) && !may_block(caller, number, arguments) {
        for (index, value) in [(REG_RAX, number as u64), (REG_RIP, instruction)] {
            memory.write(Address(saved + 8 * index as u64), &value.to_ne_bytes()).ok()?;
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

/// The failure has overwritten the call's number, but libraries load that as a constant just before.
fn number_before(code: &[u8]) -> Option<c_long> {
    let start = code.windows(2).rposition(|bytes| bytes == SYSCALL).map_or(0, |earlier| earlier + 2);
    (start..code.len()).rev().find_map(|at| match code[at..] {
        // `mov $NUMBER, %eax`, in either encoding.
        [0xb8, low, high @ 0..2, 0, 0, ..] | [0xc7, 0xc0, low, high @ 0..2, 0, 0, ..] => {
            Some(u16::from_le_bytes([low, high]).into())
        }
        _ => None,
    })
}

/// Whether the call may have failed in the kernel itself, as the program intended.
fn may_block(caller: &Caller, number: c_long, [a, b, c, ..]: [u64; 6]) -> bool {
    let is_stream = |stat: Stat| !matches!(stat.kind, FileType::RegularFile | FileType::Directory);
    let is_open_stream = |number| Stat::cached(&caller.descriptor(number).link()).map_or(true, is_stream);
    let is_fifo = |directory, path| {
        let found = caller.path(path).and_then(|path| caller.follow(directory, &path)?.1);
        found.is_some_and(|found| found.kind == FileType::Fifo)
    };
    match number {
        libc::SYS_write | libc::SYS_writev | libc::SYS_pwritev2 => is_open_stream(a),
        libc::SYS_sendfile => is_open_stream(a) || is_open_stream(b),
        libc::SYS_splice => is_open_stream(a) || is_open_stream(c),
        libc::SYS_openat | libc::SYS_openat2 => is_fifo(a, b),
        libc::SYS_open | libc::SYS_creat => is_fifo(libc::AT_FDCWD as u64, a),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::number_before;

    #[test]
    fn a_number_counts_only_if_no_other_call_has_used_it() {
        assert_eq!(number_before(&[0xb8, 2, 0, 0, 0, 0xb8, 1, 1, 0, 0, 0x89, 0xfe]), Some(libc::SYS_openat));
        assert_eq!(number_before(&[0x48, 0xc7, 0xc0, 15, 0, 0, 0]), Some(libc::SYS_rt_sigreturn));
        assert_eq!(number_before(&[0xb8, 83, 0, 0, 0, 0x0f, 0x05, 0xc3, 0x31, 0xc0]), None);
    }
}
