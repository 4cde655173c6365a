//! Where x86-64 keeps a thread's registers.

use framehop::UnwindRegsNative;
use libc::{ORIG_RAX, RAX, RBP, REG_RBP, REG_RIP, REG_RSP, RIP, RSP, c_long};

use super::sample::Registers;

/// The words in `user_regs_struct`.
pub const REGISTERS: usize = 27;
/// Whether [`restart`] can undo what a stop does to a system call.
pub const CAN_RESTART: bool = true;
/// How the code to which a signal handler returns begins: `mov $15, %rax; syscall`.
pub const SIGRETURN: [u8; 8] = [0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f];

pub fn registers(words: &[u64; REGISTERS]) -> Registers {
    Registers { pc: words[RIP as usize], sp: words[RSP as usize], fp: words[RBP as usize] }
}

/// If one of `calls` has just failed with EINTR, has the kernel make it again, unless a handler runs
/// first and EINTR is due after all. Says whether `words` changed.
pub fn restart(words: &mut [u64; REGISTERS], calls: &[c_long]) -> bool {
    const ERESTARTNOHAND: i64 = 514;
    let (call, result) = (words[ORIG_RAX as usize] as i64, words[RAX as usize] as i64);
    let failed = calls.contains(&call) && result == -i64::from(libc::EINTR);
    if failed {
        words[RAX as usize] = -ERESTARTNOHAND as u64;
    }
    failed
}

/// What a signal interrupted. `word` reads at an offset from the stack pointer that its handler leaves.
pub fn interrupted(word: impl Fn(u64) -> Option<u64>) -> Option<Registers> {
    let saved = |index| word(std::mem::offset_of!(libc::ucontext_t, uc_mcontext) as u64 + 8 * index as u64);
    Some(Registers { pc: saved(REG_RIP)?, sp: saved(REG_RSP)?, fp: saved(REG_RBP)? })
}

pub fn for_unwinding(registers: Registers, _highest_address: u64) -> UnwindRegsNative {
    UnwindRegsNative::new(registers.pc, registers.sp, registers.fp)
}
