//! Gives glibc's trampolines room for this CPU's vector registers.
//!
//! The first call of a library function saves those registers on the stack, in an area whose size the dynamic linker
//! worked out when the program started. On a CPU with wider registers, `xsave` would write beyond that area.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use sys::memory::{Address, Memory};

use super::xsave_size;
use crate::error::{Error, Result};

/// `and $-64, %rsp`, and the start of `sub SIZE(%rip), %rsp`.
const RESERVE: &[u8] = &[0x48, 0x83, 0xe4, 0xc0, 0x48, 0x2b, 0x25];
/// From there, `xsave` comes within this many bytes.
const PROLOGUE: usize = 256;
/// More than a trampoline keeps beside the area.
const SPARE: u64 = 256;

/// `code` is that of a rebuilt process's dynamic linker, and `threads` are the instructions that its threads are at.
pub fn widen(memory: Memory, code: Range<Address>, threads: &[Address]) -> Result<()> {
    let mut bytes = vec![0; (code.end - code.start) as usize];
    memory.read_pages(code.start, &mut bytes)?;
    for start in memchr::memmem::find_iter(&bytes, RESERVE).map(|at| at + RESERVE.len()) {
        let Some((distance, rest)) = bytes[start..].split_first_chunk() else { continue };
        // `mov $COMPONENTS, %eax`, then `xor %edx, %edx`.
        let components = rest.windows(7).take(PROLOGUE).find_map(|code| match *code {
            [0xb8, a, b, c, d, 0x31, 0xd2] => Some(u32::from_le_bytes([a, b, c, d])),
            _ => None,
        });
        let Some(components) = components else { continue };
        let next = code.start + (start + distance.len()) as u64;
        let variable = Address(next.0.wrapping_add_signed(i32::from_le_bytes(*distance).into()));
        let [size] = memory.read_words(variable)?;
        if size >= xsave_size(components.into()) + 64 {
            continue;
        } else if threads.iter().any(|thread| (next..next + PROLOGUE as u64).contains(thread)) {
            let why =
                "its CPU has wider registers, and a thread was saved just as it made room for the old ones";
            return Err(Error::unfit(why, "restart on a CPU like the first one, or from another snapshot"));
        }
        let size = (xsave_size(components.into()) + SPARE).next_multiple_of(64);
        // The variable is read-only by now.
        let forced = File::options().write(true).open(format!("/proc/{}/mem", memory.0))?;
        forced.write_all_at(&size.to_ne_bytes(), variable.0)?;
    }
    Ok(())
}
