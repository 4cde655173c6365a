//! What a stand-in for the vDSO needs to know of x86-64: jumps, the clock data, and signal frames.

use sys::memory::Address;

/// The functions that have a system call with the same arguments, in the order of glibc's pointers to them.
pub const FUNCTIONS: [(&str, libc::c_long); 6] = [
    ("__vdso_clock_gettime", libc::SYS_clock_gettime),
    ("__vdso_gettimeofday", libc::SYS_gettimeofday),
    ("__vdso_time", libc::SYS_time),
    ("__vdso_getcpu", libc::SYS_getcpu),
    ("__vdso_clock_getres", libc::SYS_clock_getres),
    ("__vdso_getrandom", libc::SYS_getrandom),
];

/// Lengths in bytes.
pub const NEAR_JUMP: usize = 5;
pub const THUNK: usize = 16;

/// A jump between two offsets in one mapping.
pub fn near_jump(from: usize, to: usize) -> [u8; NEAR_JUMP] {
    let [a, b, c, d] = (to.wrapping_sub(from + NEAR_JUMP) as u32).to_le_bytes();
    [0xe9, a, b, c, d]
}

/// `jmp *2(%rip)`, padding, and the target. It is one instruction, so no thread can be saved inside it.
pub fn jump_thunk(to: Address) -> [u8; THUNK] {
    (u128::from(to.0) << 64 | u128::from(u64::from_le_bytes([0xff, 0x25, 2, 0, 0, 0, 0xcc, 0xcc])))
        .to_le_bytes()
}

/// `mov $NUMBER, %eax; syscall; ret`. That serves for functions of up to three arguments.
pub fn call_thunk(number: libc::c_long) -> [u8; THUNK] {
    let [a, b, c, d] = (number as u32).to_le_bytes();
    u128::from(u64::from_le_bytes([0xb8, a, b, c, d, 0x0f, 0x05, 0xc3])).to_le_bytes()
}

/// Changes a copy of the clock data so that the code which reads it starts over, and then asks the kernel for the
/// time, instead of applying the old machine's scale to this machine's counter.
///
/// Kernels lay the data out differently. But in all since 5.7, each clock begins with a 32-bit sequence number and a
/// 32-bit mode: 1 to 3 for the TSC or a hypervisor's counter, and 0 for none. What the coarse clocks and a time
/// namespace read are seconds and nanoseconds, which never look like that.
pub fn forget_counter(data: &mut [u8]) {
    for word in data.as_chunks_mut().0 {
        if matches!(u64::from_le_bytes(*word) >> 32, 1..=3) {
            *word = [0; 8];
        }
    }
}

/// Replaces `rdpid`, which this CPU may lack, in the code of `getcpu`. The call then answers "CPU 0".
pub fn drop_rdpid(code: &mut [u8]) {
    for start in 0..code.len() {
        if let [0xf3, 0x0f, 0xc7, register @ 0xf8..=0xff, ..] = code[start..] {
            // `xor` of that register with itself, and a `nop`.
            code[start..start + 4].copy_from_slice(&[0x31, 0xc0 + 9 * (register & 7), 0x66, 0x90]);
        }
    }
}

/// Where a signal handler returns to.
pub struct SignalFrame {
    /// The word that holds `instruction`.
    pub slot: Address,
    pub instruction: Address,
    pub stack: Address,
}

/// Finds the frames in a piece of stack, which begins on a word at `start`. Some may be left from handlers that have
/// returned.
pub fn signal_frames(start: Address, stack: &[u8]) -> Vec<SignalFrame> {
    const CODE_SEGMENT: u16 = 0x33;
    /// The vector registers follow the rest of the frame.
    const NEAR: u64 = 1024;
    let frame = |(at, words): (usize, &[[u8; 8]])| {
        let word = |register: usize| u64::from_le_bytes(words[register - libc::REG_RSP as usize]);
        let slot = start + 8 * (at as u64 + 1);
        let vector_registers = word(libc::REG_CR2 as usize + 1);
        let is_frame = word(libc::REG_CSGSFS as usize) as u16 == CODE_SEGMENT
            && vector_registers.is_multiple_of(64)
            && (slot.0..slot.0 + NEAR).contains(&vector_registers);
        let [stack, instruction] = [libc::REG_RSP, libc::REG_RIP].map(|it| Address(word(it as usize)));
        is_frame.then_some(SignalFrame { slot, instruction, stack })
    };
    // From the saved stack pointer to the pointer behind the last register.
    let length = (libc::REG_CR2 - libc::REG_RSP + 2) as usize;
    let words = stack.as_chunks().0;
    let segment = (libc::REG_CSGSFS - libc::REG_RSP) as usize;
    let candidates =
        memchr::memmem::find_iter(stack, &[CODE_SEGMENT as u8, 0]).filter(|at| at.is_multiple_of(8));
    candidates
        .filter_map(|at| (at / 8).checked_sub(segment))
        .filter_map(|at| Some((at, words.get(at..at + length)?)))
        .filter_map(frame)
        .collect()
}
