//! Works out which system call an x86-64 thread has made, once the call's result has overwritten its number.
//!
//! The number is still to be had where the code took it from. A C library takes it from a constant, a register or the
//! stack just before `syscall`, or has it as an argument of one of glibc's two wrappers for any call.

use libc::c_long;

use crate::memory::{Address, Memory};

/// The general registers, in the order in which instructions number them: rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8…
pub type GeneralRegisters = [u64; 16];

/// The `syscall` instruction.
pub const SYSCALL: [u8; 2] = [0x0f, 0x05];

const RSP: usize = 4;
const RBP: usize = 5;
/// `syscall` overwrites rax, rcx and r11.
const OVERWRITTEN: [usize; 3] = [0, 1, 11];
/// How far before an instruction the number is looked for.
const REACH: usize = 64;
/// Above every call's number.
const NUMBERS: u64 = 512;

/// glibc's `syscall(2)` up to its `syscall`. It moves the number from rdi, and shifts the other arguments down.
const GENERIC_WRAPPER: &[u8] =
    b"\x48\x89\xf8\x48\x89\xf7\x48\x89\xd6\x48\x89\xca\x4d\x89\xc2\x4d\x89\xc8\x4c\x8b\x4c\x24\x08";
/// The same part of `__syscall_cancel_arch`, through which glibc 2.41 and later make a thread's cancellable calls.
const CANCELLABLE_WRAPPER: &[u8] = b"\x48\x89\xf0\x48\x89\xd7\x48\x89\xce\x4c\x89\xc2\x4d\x89\xca\
    \x4c\x8b\x44\x24\x08\x4c\x8b\x4c\x24\x10\x4c\x89\x5c\x24\x08";
const ENDBR64: &[u8] = b"\xf3\x0f\x1e\xfa";

/// The number of the call that a thread has made with the instruction just before `after`. `None` if that instruction
/// is no `syscall`, or if the number was computed.
pub fn number(memory: Memory, after: Address, registers: &GeneralRegisters) -> Option<c_long> {
    let code = code_before(memory, after)?;
    let code = code.strip_suffix(&SYSCALL)?;
    let stack = Address(registers[RSP]);
    let word_at =
        |base: usize, offset: u8| word(memory, Address(registers[base].wrapping_add(offset as i8 as u64)));
    let register =
        |index: u8| Some(usize::from(index)).filter(|it| !OVERWRITTEN.contains(it)).map(|it| registers[it]);
    let number = match *code {
        _ if code.ends_with(GENERIC_WRAPPER) => {
            let wrapper = Address(after.0 - (SYSCALL.len() + GENERIC_WRAPPER.len()) as u64);
            first_argument(memory, Address(word(memory, stack)?), wrapper)
        }
        _ if code.ends_with(CANCELLABLE_WRAPPER) => seventh_argument_of_caller(memory, stack),
        // `mov OFFSET(%rsp), %eax` and `mov OFFSET(%rbp), %eax`, or the same for rax.
        [.., prefix, 0x8b, 0x44, 0x24, offset] if is_plain(prefix) => word_at(RSP, offset),
        [.., prefix, 0x8b, 0x45, offset] if is_plain(prefix) => word_at(RBP, offset),
        // `mov %REGISTER, %eax`, likewise.
        [.., prefix, 0x89, operands]
            if operands & 0xc7 == 0xc0 && !matches!(prefix, 0x41 | 0x45 | 0x49 | 0x4d) =>
        {
            register((operands >> 3 & 7) + if matches!(prefix, 0x44 | 0x4c) { 8 } else { 0 })
        }
        _ => constant_in_eax(code),
    };
    // The kernel ignores the upper half.
    Some(number? as u32).filter(|&number| u64::from(number) < NUMBERS).map(c_long::from)
}

/// Whether this byte before an instruction leaves its operands among the first eight registers.
fn is_plain(prefix: u8) -> bool {
    !matches!(prefix, 0x41..=0x47 | 0x49..=0x4f)
}

/// The last constant that `code` loads into eax, unless another `syscall` has used it.
fn constant_in_eax(code: &[u8]) -> Option<u64> {
    let start = code.windows(2).rposition(|bytes| bytes == SYSCALL).map_or(0, |earlier| earlier + 2);
    last_constant(&code[start..], 0)
}

/// The last small constant that `code` loads into one of the first eight registers, in either encoding of `mov`.
fn last_constant(code: &[u8], register: u8) -> Option<u64> {
    let is_for_a_high_register = |at: usize| matches!(code[..at], [.., 0x41 | 0x49]);
    (0..code.len())
        .rev()
        .filter(|&at| !is_for_a_high_register(at))
        .find_map(|at| match code[at..] {
            [opcode, low, high @ 0..2, 0, 0, ..] if opcode == 0xb8 + register => Some([low, high]),
            [0xc7, operand, low, high @ 0..2, 0, 0, ..] if operand == 0xc0 + register => Some([low, high]),
            _ => None,
        })
        .map(|number| u16::from_le_bytes(number).into())
}

/// The constant that the code before `return_address` passes in edi, if it calls `function` itself. Another callee may
/// have jumped to `function` with other arguments.
fn first_argument(memory: Memory, return_address: Address, function: Address) -> Option<u64> {
    const EDI: u8 = 7;
    let code = code_before(memory, return_address)?;
    let (code, callee) = match code.split_last_chunk()? {
        ([code @ .., 0xe8], distance) => (code, through_plt(memory, relative(return_address, *distance))?),
        ([code @ .., 0xff, 0x15], distance) => {
            (code, Address(word(memory, relative(return_address, *distance))?))
        }
        _ => return None,
    };
    // A constant from before an earlier `call` or a `ret` is not for this call.
    let is_barrier = |at: usize| matches!(code[at..], [0xe8 | 0xc3, ..] | [0xff, 0x15 | 0xd0..=0xd7, ..]);
    let start = (0..code.len()).rfind(|&at| is_barrier(at)).map_or(0, |at| at + 1);
    let is_function = callee == function || callee + ENDBR64.len() as u64 == function;
    last_constant(&code[start..], EDI).filter(|_| is_function)
}

/// Where a call to `callee` ends up, if that is a stub that jumps through the global offset table.
fn through_plt(memory: Memory, callee: Address) -> Option<Address> {
    const BND: &[u8] = b"\xf2";
    let mut stub = [0; 16];
    memory.read(callee, &mut stub).ok()?;
    let jump =
        [ENDBR64, BND].iter().fold(&stub[..], |code, prefix| code.strip_prefix(*prefix).unwrap_or(code));
    let [0xff, 0x25, a, b, c, d, ref rest @ ..] = *jump else { return Some(callee) };
    word(memory, relative(callee + (stub.len() - rest.len()) as u64, [a, b, c, d])).map(Address)
}

/// The caller of `__syscall_cancel_arch` has the number as its seventh argument, right above its own return address.
/// The size of its frame depends on the compiler. So that address is known by the `call` before it.
fn seventh_argument_of_caller(memory: Memory, stack: Address) -> Option<u64> {
    /// More than the length of that caller's code.
    const LENGTH: u64 = 256;
    let [in_caller, frame @ ..] = memory.read_words::<12>(stack).ok()?;
    let is_its_return_address = |word: u64| {
        let mut call = [0; 5];
        memory.read(Address(word.wrapping_sub(5)), &mut call).is_ok()
            && matches!(call, [0xe8, distance @ ..] if in_caller.wrapping_sub(relative(Address(word), distance).0) < LENGTH)
    };
    frame.windows(2).find(|words| is_its_return_address(words[0])).map(|words| words[1])
}

/// Up to [`REACH`] bytes. There are fewer at the start of a mapping.
fn code_before(memory: Memory, end: Address) -> Option<Vec<u8>> {
    let in_page = (end.0 % crate::memory::page_size()) as usize;
    [REACH, in_page.min(REACH)].into_iter().find_map(|length| {
        let mut code = vec![0; length];
        memory.read(Address(end.0.checked_sub(length as u64)?), &mut code).ok().map(|()| code)
    })
}

fn relative(next_instruction: Address, distance: [u8; 4]) -> Address {
    Address(next_instruction.0.wrapping_add_signed(i32::from_le_bytes(distance).into()))
}

fn word(memory: Memory, at: Address) -> Option<u64> {
    memory.read_words(at).ok().map(|[word]| word)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lays `pieces` of code out 128 bytes apart. The first ends in the call. `stack` is given their ends.
    fn number_in(pieces: &[&[u8]], stack: impl Fn(&[u64]) -> Vec<u64>) -> Option<c_long> {
        let mut code = vec![0x90; 128 * (pieces.len() + 1)];
        let ends = Vec::from_iter((1..).zip(pieces).map(|(slot, piece)| {
            code[128 * slot - piece.len()..128 * slot].copy_from_slice(piece);
            code.as_ptr() as u64 + 128 * slot as u64
        }));
        let stack = [stack(&ends), vec![0; 12]].concat();
        let mut registers = std::array::from_fn(|index| 100 + index as u64);
        (registers[RSP], registers[RBP]) = (stack.as_ptr() as u64, stack.as_ptr() as u64 + 8);
        let found = number(Memory(rustix::process::getpid()), Address(ends[0]), &registers);
        std::hint::black_box((&code, &stack));
        found
    }

    /// A `call` at the end of the second piece, to `before` bytes before the end of the first.
    fn call(before: usize) -> Vec<u8> {
        [&[0xe8][..], &(-128 - before as i32).to_le_bytes()].concat()
    }

    #[test]
    fn a_constant_counts_only_if_no_other_call_has_used_it() {
        assert_eq!(constant_in_eax(&[0xb8, 2, 0, 0, 0, 0xb8, 1, 1, 0, 0, 0x89, 0xfe]), Some(257));
        assert_eq!(constant_in_eax(&[0x48, 0xc7, 0xc0, 15, 0, 0, 0]), Some(15));
        assert_eq!(constant_in_eax(&[0xb8, 83, 0, 0, 0, 0x0f, 0x05, 0xc3, 0x31, 0xc0]), None);
        assert_eq!(constant_in_eax(&[0xb8, 83, 0, 0, 0, 0x41, 0xb8, 1, 0, 0, 0]), Some(83));
    }

    #[test]
    fn a_number_is_found_in_a_register_or_on_the_stack() {
        let found = |code: &[u8]| number_in(&[&[code, &SYSCALL].concat()], |_| vec![5, 6, 7, 8]);
        assert_eq!(found(&[0x89, 0xd8]), Some(103));
        assert_eq!(found(&[0x44, 0x89, 0xc0]), Some(108));
        assert_eq!(found(&[0x89, 0xc8]), None, "rcx is overwritten");
        assert_eq!(found(&[0x48, 0x8b, 0x44, 0x24, 0x10]), Some(7));
        assert_eq!(found(&[0x48, 0x8b, 0x45, 0x10]), Some(8));
    }

    #[test]
    fn the_generic_wrappers_argument_counts_only_in_a_call_of_that_wrapper() {
        let wrapper = [GENERIC_WRAPPER, &SYSCALL].concat();
        let found = |code: &[u8], target| {
            number_in(&[&wrapper, &[code, &call(target)].concat()], |ends| vec![ends[1]])
        };
        assert_eq!(found(&[0xbf, 18, 0, 0, 0, 0x31, 0xc0], wrapper.len()), Some(18));
        assert_eq!(found(&[0xbf, 18, 0, 0, 0], wrapper.len() + 32), None);
        assert_eq!(found(&[0xbf, 18, 0, 0, 0, 0xe8, 1, 2, 3, 4, 0x89, 0xc7], wrapper.len()), None);
    }

    #[test]
    fn a_cancellable_calls_number_is_found_above_a_frame_of_any_size() {
        let wrapper = [CANCELLABLE_WRAPPER, &SYSCALL].concat();
        for saved in 2..6 {
            let stack = |ends: &[u64]| [vec![ends[0] - 60], vec![3; saved], vec![ends[1], 18]].concat();
            assert_eq!(number_in(&[&wrapper, &call(100)], stack), Some(18));
        }
    }
}
