//! Where AArch64 keeps a thread's registers.

use framehop::aarch64::{PtrAuthMask, UnwindRegsAarch64};
use libc::c_long;

use super::sample::Registers;

/// The words in `user_pt_regs`: x0 to x30, sp, pc and pstate.
pub const REGISTERS: usize = 34;
/// By the time of a stop, a call's result has replaced its first argument, so it cannot be made again.
pub const CAN_RESTART: bool = false;
/// The code to which a signal handler returns: `mov x8, #139; svc #0`.
pub const SIGRETURN: [u8; 8] = [0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4];

pub fn registers(words: &[u64; REGISTERS]) -> Registers {
    Registers { fp: words[29], lr: words[30], sp: words[31], pc: words[32] }
}

pub fn restart(_words: &mut [u64; REGISTERS], _calls: &[c_long]) -> bool {
    false
}

/// What a signal interrupted. `word` reads at an offset from the stack pointer that its handler leaves.
pub fn interrupted(word: impl Fn(u64) -> Option<u64>) -> Option<Registers> {
    // Past the `siginfo_t`, the head of the `ucontext_t`, and the fault address.
    let saved = |index: u64| word(128 + 176 + 8 + 8 * index);
    Some(Registers { fp: saved(29)?, lr: saved(30)?, sp: saved(31)?, pc: saved(32)? })
}

/// Return addresses may carry a signature in the bits that no address uses.
pub fn for_unwinding(registers: Registers, highest_address: u64) -> UnwindRegsAarch64 {
    let mask = PtrAuthMask::from_max_known_address(highest_address);
    UnwindRegsAarch64::new_with_ptr_auth_mask(mask, registers.lr, registers.sp, registers.fp)
}
