//! The vDSO: code and clock data that the kernel maps into every process.
//!
//! Its data is the running kernel's, so a restored process needs that kernel's vDSO. But the C library holds pointers
//! into the old vDSO. An equal vDSO is moved to the old place; otherwise a [stand-in](stand_in) goes there.

mod functions;
mod saved;
mod stand_in;

use std::ops::Range;

use rustix::process::getpid;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;
use sys::maps::{self, Map};
use sys::memory::{Address, Memory};

pub use self::saved::SavedVdso;
pub use self::stand_in::{Callers, Detour, StandIn};
use crate::arch::SYSCALL_INSTRUCTION;
use crate::error::{Error, Result};
use crate::remote::Remote;

const CODE: &[u8] = b"[vdso]";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vdso {
    /// Its mappings, lowest first. The code finds the data by its distance, so they move together.
    pieces: Vec<Range<Address>>,
    code: Range<Address>,
}

/// Tells one vDSO from another. Even one kernel has several, since it patches the code for the CPU that it boots on.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(ByteArray<32>);

/// Whether the kernel made this mapping, and will make it in a new process too.
pub fn is_kernels(map: &Map) -> bool {
    is_piece(map) || matches!(map.name(), b"[vsyscall]" | b"[uprobes]")
}

fn is_piece(map: &Map) -> bool {
    map.name() == CODE || map.name().starts_with(b"[vvar")
}

impl Vdso {
    pub fn find(maps: &[Map]) -> Result<Self> {
        let range = |map: &Map| Address(map.range.start)..Address(map.range.end);
        let code = maps.iter().find(|map| map.name() == CODE).map(range);
        let pieces = maps.iter().filter(|map| is_piece(map)).map(range).collect();
        Ok(Self { pieces, code: code.ok_or_else(|| Error::failed("it has no vDSO"))? })
    }

    pub fn range(&self) -> Range<Address> {
        self.pieces.first().unwrap_or(&self.code).start..self.pieces.last().unwrap_or(&self.code).end
    }

    pub fn is_in_code(&self, instruction: Address) -> bool {
        self.code.contains(&instruction)
    }

    /// Whether this one could be moved to exactly the other's place.
    pub fn has_shape_of(&self, other: &Self) -> bool {
        let shape = |it: &Self| [it.code.start, it.code.end, it.range().end].map(|at| at - it.range().start);
        shape(self) == shape(other)
    }

    /// Finds a system call instruction, which the code has for the clocks that it cannot read itself.
    pub fn gadget(&self, memory: Memory) -> Result<Address> {
        let offset = memchr::memmem::find(&self.read_code(memory)?, SYSCALL_INSTRUCTION);
        Ok(self.code.start + offset.ok_or_else(|| Error::failed("its vDSO makes no system call"))? as u64)
    }

    /// Moves it to a place that does not overlap the present one, and returns it as it is there.
    pub fn move_to(&self, start: Address, process: &mut Remote) -> Result<Self> {
        let moved = |address: Address| start + (address - self.range().start);
        for piece in &self.pieces {
            let (length, flags) =
                (piece.end - piece.start, (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64);
            process.call(libc::SYS_mremap, &[piece.start.0, length, length, flags, moved(piece.start).0])?;
            if *piece == self.code {
                process.set_gadget(moved(process.gadget()));
            }
        }
        let moved = |range: &Range<Address>| moved(range.start)..moved(range.end);
        Ok(Self { pieces: self.pieces.iter().map(moved).collect(), code: moved(&self.code) })
    }

    fn read_code(&self, memory: Memory) -> Result<Vec<u8>> {
        let mut code = vec![0; (self.code.end - self.code.start) as usize];
        memory.read(self.code.start, &mut code)?;
        Ok(code)
    }
}

impl Fingerprint {
    pub fn of_this_kernel() -> Result<Self> {
        Ok(Self::of(&own_code()?))
    }

    fn of(code: &[u8]) -> Self {
        Self(ByteArray::new(blake3::hash(code).into()))
    }
}

/// The refusal of an image that lacks the code of its vDSO, as those of format 1 do, where that code is needed.
pub fn not_stored(because: &str) -> Error {
    let why = format!("its kernel has another vDSO, the snapshot lacks the old one, and {because}");
    let help = "restart once on the kernel and CPU that took the snapshot, and save the job again; or restart from \
        another snapshot";
    Error::unfit(why, help)
}

fn own_code() -> Result<Vec<u8>> {
    Vdso::find(&maps::list(getpid())?)?.read_code(Memory(getpid()))
}
