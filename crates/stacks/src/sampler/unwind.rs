//! Follows a sampled stack from frame to frame, and names each.

use std::collections::HashMap;

use framehop::{CacheNative, FrameAddress, MayAllocateDuringUnwind, Unwinder as _};
use sys::maps::Source;

use super::arch;
use super::library::Library;
use super::memory::{Memory, short_name};
use super::sample::{Registers, Sample};
use crate::limits::{MAX_FRAMES, MAX_TABLES};

/// Keeps every library that it has met, since ranks share theirs.
pub struct Unwinder {
    libraries: HashMap<Source, Library>,
    budget: u64,
    cache: CacheNative<MayAllocateDuringUnwind>,
}

impl Default for Unwinder {
    fn default() -> Self {
        Self { libraries: HashMap::new(), budget: MAX_TABLES, cache: CacheNative::new() }
    }
}

impl Unwinder {
    pub fn frames(&mut self, sample: &Sample, memory: &Memory) -> Vec<String> {
        let mut frames = Vec::new();
        if self.follow(sample, memory, &mut frames).is_none() {
            frames.push("...".into());
        }
        frames
    }

    /// Succeeds if it comes to the outermost frame.
    fn follow(&mut self, sample: &Sample, memory: &Memory, frames: &mut Vec<String>) -> Option<()> {
        let begin = |at: Registers| (at.pc, false, arch::for_unwinding(at, memory.highest_address()));
        let (mut pc, mut is_return, mut registers) = begin(sample.registers);
        for _ in 0..MAX_FRAMES {
            if memory.has_code(pc, arch::SIGRETURN) {
                frames.push("<signal handler called>".into());
                let saved = |offset| sample.word(registers.sp().checked_add(offset)?, memory);
                (pc, is_return, registers) = begin(arch::interrupted(saved)?);
                continue;
            }
            // A call that never returns may be the last instruction of its function.
            let inside = pc.checked_sub(is_return.into())?;
            let mapping = memory.code_at(inside)?;
            let library = self.libraries.entry(mapping.source.clone()).or_insert_with(|| {
                memory.open(mapping).map(|image| Library::read(image, &mut self.budget)).unwrap_or_default()
            });
            let address = library.address_of(inside - mapping.range.start + mapping.offset).unwrap_or(0);
            let name = library.function_at(address);
            let name =
                name.or_else(|| Some(short_name(&mapping.source)).filter(|name| frames.last() != Some(name)));
            frames.extend(name);

            let frame = match is_return {
                true => FrameAddress::from_return_address(address.checked_add(1)?)?,
                false => FrameAddress::from_instruction_pointer(address),
            };
            let mut read = |address| sample.word(address, memory).ok_or(());
            match library.rules.unwind_frame(frame, &mut registers, &mut self.cache, &mut read).ok()? {
                Some(caller) => (pc, is_return) = (caller, true),
                None => return Some(()),
            }
        }
        None
    }
}
