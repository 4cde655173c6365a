//! Plain memory in the place of a vDSO, which leads new calls to this kernel's vDSO and lets old calls finish.
//!
//! It holds the old clock data and the old code. Each function's first bytes become a near jump to a *thunk* at the end
//! of the data, and the thunk jumps to the new function, or makes the system call if this kernel has no such function.
//! A call that was under way runs on in the old code, and gets the time of the snapshot or asks the kernel.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use sys::memory::{Address, Memory, page_size};

use super::functions::{self, Functions};
use super::{SavedVdso, Vdso, not_stored, own_code};
use crate::arch::Registers;
use crate::arch::vdso::{self as native, FUNCTIONS, NEAR_JUMP, THUNK};
use crate::error::{Error, Result};
use crate::remote::Remote;

/// How far above a stack pointer signal frames are looked for.
const STACK_SEARCHED: u64 = 8 << 20;
/// No vDSO is this long, with its data.
const MAX_LENGTH: u64 = 256 << 10;

/// The calls of the old vDSO that were under way at the snapshot.
pub struct Callers {
    /// The instructions that threads are at.
    threads: Vec<Address>,
    /// The instructions that signal handlers return to, each with the word that holds it.
    frames: Vec<(Address, Address)>,
}

pub struct StandIn {
    start: Address,
    bytes: Vec<u8>,
    /// Where the code begins in `bytes`.
    code: usize,
    functions: Functions,
}

/// Sends a call that stands within the bytes of a new jump to a copy of the stand-in that has no jumps.
#[derive(Default)]
pub struct Detour {
    overwritten: Vec<Range<Address>>,
    distance: u64,
}

impl Callers {
    /// The threads' stacks are among the `writable` mappings.
    pub fn find(
        vdso: &Vdso,
        memory: Memory,
        threads: &[Registers],
        writable: &[Range<Address>],
    ) -> Result<Self> {
        let (mut frames, mut searched) = (Vec::new(), Vec::<Range<Address>>::new());
        let mut stacks = Vec::from_iter(threads.iter().map(Registers::stack));
        while let Some(pointer) = stacks.pop() {
            let Some(mapping) = writable.iter().find(|mapping| mapping.contains(&pointer)) else { continue };
            if searched.iter().any(|range| range.contains(&pointer)) {
                continue;
            }
            let range = Address(pointer.0 & !7)..mapping.end.min(pointer + STACK_SEARCHED);
            let mut bytes = vec![0; (range.end - range.start) as usize];
            // A guard page ends the read, and the stack.
            let length = memory.read_some(range.start, &mut bytes).unwrap_or(0);
            for frame in native::signal_frames(range.start, &bytes[..length]) {
                // The handler may run on a stack of its own.
                stacks.push(frame.stack);
                frames.extend(vdso.is_in_code(frame.instruction).then_some((frame.instruction, frame.slot)));
            }
            searched.push(range.start..range.start + length as u64);
        }
        let threads = threads.iter().map(Registers::instruction).filter(|&at| vdso.is_in_code(at)).collect();
        Ok(Self { threads, frames })
    }

    pub fn is_empty(&self) -> bool {
        self.instructions().next().is_none()
    }

    fn instructions(&self) -> impl Iterator<Item = Address> {
        self.threads.iter().chain(self.frames.iter().map(|(instruction, _)| instruction)).copied()
    }
}

impl StandIn {
    pub fn from_saved(old: &Vdso, saved: &SavedVdso) -> Result<Self> {
        let (start, code) = (old.range().start, saved.data.len());
        let mut bytes = [&saved.data[..], &saved.code[..]].concat();
        if old.code != (start + code as u64..start + bytes.len() as u64) {
            return Err(Error::failed("its vDSO is not laid out like the saved one"));
        }
        let functions = functions::in_code(&saved.code)?;
        native::forget_counter(&mut bytes[..code]);
        if let Some(getcpu) = functions.get("__vdso_getcpu") {
            native::drop_rdpid(&mut bytes[code..][getcpu.clone()]);
        }
        Ok(Self { start, bytes, code, functions })
    }

    /// For an image without the old vDSO. `variables` are the mappings that the dynamic linker has written to.
    ///
    /// All but the jumps is zeros. glibc takes those for a library with no name, segment or symbol, and makes system
    /// calls for the functions that it has not looked up yet.
    pub fn from_glibc(
        old: &Vdso,
        memory: Memory,
        mut variables: impl Iterator<Item = Range<Address>>,
        callers: &Callers,
    ) -> Result<Self> {
        if !callers.is_empty() {
            return Err(not_stored("a signal handler was to return into it"));
        }
        let found = variables.find_map(|range| functions::in_glibc(memory, range, &old.code).transpose());
        let functions = found
            .ok_or_else(|| not_stored("a program is not linked with a shared glibc of 2.31 or later"))??;
        let Range { start, end } = old.range();
        Ok(Self {
            start,
            bytes: vec![0; (end - start) as usize],
            code: (old.code.start - start) as usize,
            functions,
        })
    }

    /// Maps it. `new` is the process's vDSO, and the stand-ins of `earlier` restarts are among those mappings.
    pub fn install(
        self,
        process: &Remote,
        new: &Vdso,
        callers: &Callers,
        earlier: impl Iterator<Item = Range<Address>>,
    ) -> Result<Detour> {
        let (present, mut patched) = (functions::in_code(&own_code()?)?, self.bytes.clone());
        let (mut detour, mut shortcuts, mut slot) = (Detour::default(), Vec::new(), self.code);
        for (name, function) in &self.functions {
            let thunk = match (present.get(name), FUNCTIONS.iter().find(|(known, _)| known == name)) {
                (Some(present), _) => native::jump_thunk(new.code.start + present.start as u64),
                (None, Some(&(_, number))) => native::call_thunk(number),
                (None, None) => continue,
            };
            slot = slot.saturating_sub(THUNK);
            let entry = self.code + function.start;
            if patched.get(slot..slot + THUNK) != Some(&[0; THUNK]) || entry + NEAR_JUMP > patched.len() {
                return Err(Error::failed("the old vDSO has no room for jumps"));
            }
            patched[slot..slot + THUNK].copy_from_slice(&thunk);
            patched[entry..entry + NEAR_JUMP].copy_from_slice(&native::near_jump(entry, slot));
            let entry = self.start + entry as u64;
            detour.overwritten.push(entry + 1..entry + NEAR_JUMP as u64);
            shortcuts.push((native::jump_thunk(entry), thunk));
        }
        map_code(process, Some(self.start), &patched)?;
        for range in earlier.filter(|range| range.end - range.start <= MAX_LENGTH) {
            shorten_jumps(process.memory(), range, &shortcuts)?;
        }
        if callers.instructions().any(|at| detour.covers(at)) {
            detour.distance = map_code(process, None, &self.bytes)?.0.wrapping_sub(self.start.0);
            for &(instruction, slot) in &callers.frames {
                process.memory().write(slot, &detour.apply(instruction).0.to_ne_bytes())?;
            }
        }
        Ok(detour)
    }
}

impl Detour {
    /// The instruction at which a call goes on.
    pub fn apply(&self, instruction: Address) -> Address {
        Address(instruction.0.wrapping_add(if self.covers(instruction) { self.distance } else { 0 }))
    }

    fn covers(&self, instruction: Address) -> bool {
        self.overwritten.iter().any(|range| range.contains(&instruction))
    }
}

fn map_code(process: &Remote, at: Option<Address>, bytes: &[u8]) -> Result<Address> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | at.map_or(0, |_| libc::MAP_FIXED_NOREPLACE);
    let length = (bytes.len() as u64).next_multiple_of(page_size());
    let [writable, executable] = [libc::PROT_WRITE, libc::PROT_EXEC].map(|it| (libc::PROT_READ | it) as u64);
    let start = process
        .call(libc::SYS_mmap, &[at.unwrap_or_default().0, length, writable, flags as u64, u64::MAX, 0])?;
    process.memory().write(Address(start), bytes)?;
    process.call(libc::SYS_mprotect, &[start, length, executable])?;
    Ok(Address(start))
}

/// Gives an earlier stand-in the new thunks, in the place of those that lead to the vDSO which has just been replaced.
/// Otherwise each restart would add two jumps to every call.
fn shorten_jumps(
    memory: Memory,
    range: Range<Address>,
    shortcuts: &[([u8; THUNK], [u8; THUNK])],
) -> Result<()> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    let length = memory.read_some(range.start, &mut bytes).unwrap_or(0);
    for (at, found) in (range.start.0..).step_by(THUNK).zip(bytes[..length].as_chunks().0) {
        if let Some((_, thunk)) = shortcuts.iter().find(|(old, _)| old == found) {
            // The mapping is read-only.
            File::options().write(true).open(format!("/proc/{}/mem", memory.0))?.write_all_at(thunk, at)?;
        }
    }
    Ok(())
}
