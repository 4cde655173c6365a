//! The x86-64 part: registers, the system call convention, and XSAVE state.

#[path = "x86_64/instruction_sets.rs"]
mod instruction_sets;
#[path = "x86_64/trampolines.rs"]
mod trampolines;
#[path = "x86_64/vdso.rs"]
pub mod vdso;

use std::arch::x86_64::__cpuid_count;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sys::memory::{Address, Memory};
use sys::trace::{RegisterSet, Tracee};

pub use self::instruction_sets::{CpuMask, instruction_sets, may_be_used};
pub use self::trampolines::widen as widen_trampolines;
use crate::error::{Error, Result};

pub const SYSCALL_INSTRUCTION: &[u8] = &sys::call_site::SYSCALL;

/// Calls that newer architectures lack.
pub const POLL: Option<libc::c_long> = Some(libc::SYS_poll);
pub const EPOLL_WAIT: Option<libc::c_long> = Some(libc::SYS_epoll_wait);

pub fn require_support() -> Result<()> {
    Ok(())
}

/// The words of `user_regs_struct`, which include the bases of thread-local storage.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Registers([u64; 27]);

const RAX: usize = libc::RAX as usize;
const ORIG_RAX: usize = libc::ORIG_RAX as usize;
const RIP: usize = libc::RIP as usize;
const ARGUMENTS: [libc::c_int; 6] = [libc::RDI, libc::RSI, libc::RDX, libc::R10, libc::R8, libc::R9];

impl Registers {
    pub fn read(thread: Tracee) -> io::Result<Self> {
        let mut words = [[0; 8]; 27];
        let bytes = words.as_flattened_mut();
        if thread.registers(RegisterSet::General, bytes)? != bytes.len() {
            return Err(io::Error::other("it is a 32-bit program"));
        }
        Ok(Self(words.map(u64::from_ne_bytes)))
    }

    pub fn write(&self, thread: Tracee) -> io::Result<()> {
        thread.set_registers(RegisterSet::General, self.0.map(u64::to_ne_bytes).as_flattened())
    }

    pub fn instruction(&self) -> Address {
        Address(self.0[RIP])
    }

    pub fn stack(&self) -> Address {
        Address(self.0[libc::RSP as usize])
    }

    pub fn jump(&mut self, to: Address) {
        self.0[RIP] = to.0;
    }

    /// Sets up a system call through the instruction at `gadget`.
    pub fn prepare_call(&mut self, gadget: Address, number: libc::c_long, arguments: &[u64]) {
        self.jump(gadget);
        self.0[RAX] = number as u64;
        // Otherwise the kernel might take the number for a request to restart an interrupted call.
        self.0[ORIG_RAX] = u64::MAX;
        for (index, register) in ARGUMENTS.into_iter().enumerate() {
            self.0[register as usize] = arguments.get(index).copied().unwrap_or(0);
        }
    }

    /// The system call that the thread is on its way out of, if any.
    pub fn call(&self) -> Option<libc::c_long> {
        Some((self.0[ORIG_RAX] as i32).into()).filter(|&number| number >= 0)
    }

    /// The system call that the code before its instruction has made, where that can be told.
    pub fn call_in_code(&self, memory: Memory) -> Option<libc::c_long> {
        use libc::{R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP};
        let general = [RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15];
        sys::call_site::number(memory, self.instruction(), &general.map(|register| self.0[register as usize]))
    }

    pub fn arguments(&self) -> [u64; 6] {
        ARGUMENTS.map(|register| self.0[register as usize])
    }

    /// Marks the call, so that its repetition can be told from any later call. The kernel ignores the upper half of
    /// a call's number.
    pub fn mark_call(&mut self) {
        self.0[ORIG_RAX] |= 1 << 32;
    }

    pub fn is_call_marked(&self) -> bool {
        self.0[ORIG_RAX] >> 32 == 1
    }

    pub fn set_call(&mut self, number: libc::c_long) {
        self.0[ORIG_RAX] = number as u64;
    }

    /// What the call returns: an error is a small negative number.
    pub fn result(&self) -> i64 {
        self.0[RAX] as i64
    }

    pub fn set_result(&mut self, result: i64) {
        self.0[RAX] = result as u64;
    }
}

/// The floating-point and vector registers. Stored by component, since vendors lay the area out differently.
#[derive(Debug, Serialize, Deserialize)]
pub struct ExtendedState {
    legacy: ByteBuf,
    in_use: u64,
    components: BTreeMap<u32, ByteBuf>,
}

/// x87 and SSE, up to where the kernel keeps notes of its own.
const LEGACY: Range<usize> = 0..464;
const IN_USE: Range<usize> = 512..520;
const PROTECTION_KEYS: u32 = 9;
const TILE_DATA: u32 = 18;

impl ExtendedState {
    pub fn read(thread: Tracee) -> Result<Self> {
        let area = xsave_area(thread)?;
        let in_use = area[IN_USE].iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        if in_use & 1 << TILE_DATA != 0 {
            // The kernel has no room for tiles in a thread until that thread has itself touched them.
            return Err(Error::not_now("a thread is in the middle of using AMX tiles"));
        }
        let components = (2..64)
            .filter(|index| in_use & 1 << index != 0)
            .filter_map(|index| Some((index, area.get(component_range(index))?.to_vec().into())))
            .collect();
        Ok(Self { legacy: area[LEGACY].to_vec().into(), in_use, components })
    }

    /// Catches a job that hides instruction sets from glibc, while other code in it uses them.
    pub fn check(&self) -> Result<()> {
        let is_lost = |&(&index, bytes): &(&u32, &ByteBuf)| {
            index != PROTECTION_KEYS
                && component_range(index).is_empty()
                && bytes.iter().any(|&byte| byte != 0)
        };
        let name = match self.components.iter().find(is_lost) {
            None => return Ok(()),
            Some((2, _)) => "AVX".into(),
            Some((5..=7, _)) => "AVX-512".into(),
            Some((index, _)) => format!("XSAVE component {index}"),
        };
        let why = format!("its CPU lacks the registers of {name}, and the job has used them");
        Err(Error::unfit(why, "restart on a CPU that has them"))
    }

    pub fn write(&self, thread: Tracee) -> Result<()> {
        let mut area = xsave_area(thread)?;
        let mut copy = |range: Range<usize>, bytes: &[u8]| {
            area.get_mut(range)
                .filter(|room| room.len() == bytes.len())
                .map(|room| room.copy_from_slice(bytes))
        };
        let mut in_use = self.in_use & 0b11;
        copy(LEGACY, &self.legacy);
        // After `check`, a component that this CPU lacks holds only zeros, or protection keys.
        for (&index, bytes) in &self.components {
            in_use |= copy(component_range(index), bytes).map_or(0, |()| 1 << index);
        }
        copy(IN_USE, &in_use.to_le_bytes());
        Ok(thread.set_registers(RegisterSet::X86Extended, &area)?)
    }
}

fn xsave_area(thread: Tracee) -> io::Result<Vec<u8>> {
    let mut area = vec![0; 32 << 10];
    let length = thread.registers(RegisterSet::X86Extended, &mut area)?;
    area.truncate(length.max(IN_USE.end));
    Ok(area)
}

#[allow(unused_unsafe, reason = "CPUID is a safe function only in newer releases of Rust")]
fn component_range(component: u32) -> Range<usize> {
    // SAFETY: every x86-64 CPU has CPUID.
    let leaf = unsafe { __cpuid_count(0xd, component) };
    leaf.ebx as usize..(leaf.ebx + leaf.eax) as usize
}

/// The most that `xsave` writes on this CPU, when asked for these components.
fn xsave_size(components: u64) -> u64 {
    const HEADER_END: usize = 576;
    (2..64)
        .filter(|index| components & 1 << index != 0)
        .map(|index| component_range(index).end)
        .fold(HEADER_END, usize::max) as u64
}

/// The stack that a signal takes on this CPU, in a process that uses no tiles.
pub fn signal_frame_size() -> u64 {
    const CONTEXT: u64 = 576;
    xsave_size(!(1 << TILE_DATA)) + CONTEXT
}

/// The CPU features that a process has had to ask the kernel for. `ask` has the process make a call with one argument
/// and a pointer, and returns the word that the kernel wrote there.
pub fn enabled_features(ask: impl FnOnce(libc::c_long, u64) -> io::Result<u64>) -> u64 {
    const GET_PERMISSIONS: u64 = 0x1022;
    // Kernels that lack the call have no such features.
    ask(libc::SYS_arch_prctl, GET_PERMISSIONS).map_or(0, |components| components & 1 << TILE_DATA)
}

/// Asks for those features again. `call` has the process make a system call.
pub fn enable_features(
    features: u64,
    call: impl FnOnce(libc::c_long, &[u64]) -> io::Result<u64>,
) -> io::Result<()> {
    const REQUEST_PERMISSION: u64 = 0x1023;
    if features != 0 {
        call(libc::SYS_arch_prctl, &[REQUEST_PERMISSION, TILE_DATA.into()])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_in_registers_that_this_cpu_lacks_are_refused_and_zeros_are_not() {
        let holding = |byte| ExtendedState {
            legacy: ByteBuf::new(),
            in_use: 1 << 40,
            components: [(40, vec![byte; 64].into())].into(),
        };
        holding(0).check().unwrap();
        assert!(holding(1).check().unwrap_err().to_string().contains("XSAVE component 40"));
    }
}
