//! Follows a sampled stack from frame to frame, and names each.

use std::collections::HashMap;

use framehop::{CacheNative, FrameAddress, MayAllocateDuringUnwind, Unwinder as _};
use sys::maps::Source;

use super::arch;
use super::library::Library;
use super::memory::{Memory, short_name};
use super::sample::{Registers, Sample};
use crate::limits::{MAX_FRAMES, MAX_TABLES};

/// One call on a stack.
#[derive(Clone, Debug, Default)]
pub struct Frame {
    pub function: Option<String>,
    /// The name of its library's file, or the path of its Python source. Empty for a frame that is only a remark.
    pub file: String,
    /// Only a Python frame has one.
    pub line: Option<i32>,
    /// Where it goes on, and its stack pointer. Both are 0 unless it is native code.
    pub pc: u64,
    pub sp: u64,
}

impl Frame {
    fn remark(text: &str) -> Self {
        Self { function: Some(text.into()), ..Self::default() }
    }

    pub fn function(&self) -> &str {
        self.function.as_deref().unwrap_or_default()
    }

    /// What people are shown.
    pub fn name(&self) -> String {
        match (&self.function, self.line) {
            (Some(function), Some(line)) => {
                format!("{function} ({}:{line})", self.file.rsplit('/').next().unwrap_or_default())
            }
            (function, _) => function.as_ref().unwrap_or(&self.file).clone(),
        }
    }
}

/// Frames without a function that follow each other in one library count as one.
pub fn names(frames: &[Frame]) -> Vec<String> {
    let runs = frames
        .chunk_by(|one, next| one.function.is_none() && next.function.is_none() && one.file == next.file);
    runs.map(|run| run[0].name()).collect()
}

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
    pub fn frames(&mut self, sample: &Sample, memory: &Memory) -> Vec<Frame> {
        let mut frames = Vec::new();
        if self.follow(sample, memory, &mut frames).is_none() {
            frames.push(Frame::remark("..."));
        }
        frames
    }

    /// Succeeds if it comes to the outermost frame.
    fn follow(&mut self, sample: &Sample, memory: &Memory, frames: &mut Vec<Frame>) -> Option<()> {
        let begin = |at: Registers| (at.pc, false, arch::for_unwinding(at, memory.highest_address()));
        let (mut pc, mut is_return, mut registers) = begin(sample.registers);
        for _ in 0..MAX_FRAMES {
            if memory.has_code(pc, arch::SIGRETURN) {
                frames.push(Frame::remark("<signal handler called>"));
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
            let (function, file) = (library.function_at(address), short_name(&mapping.source));
            frames.push(Frame { function, file, line: None, pc, sp: registers.sp() });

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
