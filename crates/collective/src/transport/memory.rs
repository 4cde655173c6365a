//! A link through shared memory: a ring in each direction, and a Unix socket for waking and for noticing death.
//!
//! A ring is a circle of cells and a circle of bulk bytes. The reader watches only its next cell's stamp, so a
//! small message costs one cache line, which holds stamp, header and payload. The writer looks at how far the
//! reader has come only when it seems to be out of room.

use std::cell::UnsafeCell;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use rustix::event::PollFlags;
use rustix::fs::{self, MemfdFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::{self, RecvFlags, SendFlags};

use super::{Interest, ended, garbled};
use crate::tuning::{RING_BYTES, RING_CELLS, RING_CHUNK};

const LINE: usize = 64;
const INLINE: usize = 120;
const WANTS_INPUT: u32 = 1;
const WANTS_ROOM: u32 = 2;

// Counters wrap, and must land on the same place when they do.
const _: () = assert!(RING_CELLS.is_power_of_two() && RING_BYTES.is_power_of_two());
const _: () = assert!(RING_CHUNK.is_multiple_of(LINE) && RING_CHUNK < 1 << 24);

/// Two lines, since CPUs fetch them in pairs.
#[repr(C, align(128))]
struct Cell {
    /// How many cells had been written, with this one.
    stamp: AtomicU32,
    /// The inline bytes in the low 8 bits, and above those the bulk bytes that follow them.
    lengths: AtomicU32,
    inline: UnsafeCell<[u8; INLINE]>,
}

#[repr(C, align(128))]
struct Apart<T>(T);

#[repr(C)]
struct Ring {
    bulk: UnsafeCell<[u8; RING_BYTES]>,
    cells: [Cell; RING_CELLS],
    /// The cells and bulk bytes that the reader has finished with.
    freed: Apart<[AtomicU32; 2]>,
    /// What the reader sleeps for: input in this ring, or room in the other.
    wants: Apart<AtomicU32>,
}

/// A place in a ring, counted from its first use.
#[derive(Clone, Copy, Default)]
struct Position {
    cells: u32,
    bulk: u32,
}

impl Position {
    fn cell(self, ring: &Ring) -> &Cell {
        &ring.cells[self.cells as usize % RING_CELLS]
    }

    fn offset(self) -> usize {
        self.bulk as usize % RING_BYTES
    }

    fn after(self, bulk: usize) -> Self {
        Self {
            cells: self.cells.wrapping_add(1),
            bulk: self.bulk.wrapping_add(bulk.next_multiple_of(LINE) as u32),
        }
    }
}

pub struct Memory {
    pub(super) socket: OwnedFd,
    rings: NonNull<[Ring; 2]>,
    /// Which ring this end writes.
    end: usize,
    written: Position,
    /// The peer's `read`, when it was last looked at.
    freed: Position,
    read: Position,
    /// The inline and bulk lengths of the cell at `read`, once it has come.
    current: Option<(usize, usize)>,
    /// How much of that cell's bytes has been consumed.
    taken: usize,
    has_hung_up: bool,
}

// SAFETY: the mapping belongs to this value, and to no thread.
unsafe impl Send for Memory {}

impl Memory {
    /// The memory for a link. It has no name, and so is gone with the last process that uses it.
    pub fn allocate() -> io::Result<OwnedFd> {
        let memory = fs::memfd_create("rankrun-collective", MemfdFlags::CLOEXEC)?;
        fs::ftruncate(&memory, size_of::<[Ring; 2]>() as u64)?;
        Ok(memory)
    }

    /// The two ends pass opposite values of `is_first`.
    pub fn new(socket: OwnedFd, memory: BorrowedFd<'_>, is_first: bool) -> io::Result<Self> {
        let length = size_of::<[Ring; 2]>();
        if fs::fstat(memory)?.st_size != length as i64 {
            return Err(garbled());
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let address = unsafe { mm::mmap(ptr::null_mut(), length, access, MapFlags::SHARED, memory, 0) }?;
        Ok(Self {
            socket,
            rings: NonNull::new(address.cast()).ok_or(io::ErrorKind::OutOfMemory)?,
            end: usize::from(is_first),
            written: Position::default(),
            freed: Position::default(),
            read: Position::default(),
            current: None,
            taken: 0,
            has_hung_up: false,
        })
    }

    fn ring(&self, index: usize) -> &Ring {
        // SAFETY: the mapping lasts as long as `self`. Any bytes are a valid `Ring`, and all are mutable.
        unsafe { &self.rings.as_ref()[index & 1] }
    }

    fn outgoing(&self) -> &Ring {
        self.ring(self.end)
    }

    fn incoming(&self) -> &Ring {
        self.ring(self.end + 1)
    }

    /// The free bulk bytes, if a cell is free.
    fn room(&self) -> Option<usize> {
        let has_cell = (self.written.cells.wrapping_sub(self.freed.cells) as usize) < RING_CELLS;
        let used = self.written.bulk.wrapping_sub(self.freed.bulk) as usize;
        has_cell.then(|| RING_BYTES.saturating_sub(used) / LINE * LINE)
    }

    /// Fills one cell. `head` goes whole or not at all, and `body` is cut only at multiples of a line.
    #[inline]
    pub(super) fn write(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        if self.has_hung_up {
            return Err(ended());
        }
        let (tail, rest) = if head.len() + body.len() <= INLINE { (body, &[][..]) } else { (&[][..], body) };
        let wanted = rest.len().min(RING_CHUNK).min(RING_BYTES - self.written.offset());
        if self.room().is_none_or(|room| room < wanted) {
            let [cells, bulk] = self.outgoing().freed.0.each_ref().map(|count| count.load(Acquire));
            self.freed = Position { cells, bulk };
        }
        let Some(bulk) = self.room().map(|room| room.min(wanted)).filter(|&bulk| bulk > 0 || wanted == 0)
        else {
            return Ok(0);
        };
        let (ring, next) = (self.outgoing(), self.written.after(bulk));
        let (cell, inline) = (self.written.cell(ring), head.len() + tail.len());
        // SAFETY: the reader has freed this cell and these bulk bytes, and will not look until the stamp is set.
        // `wanted` ends within the ring.
        unsafe {
            let place = ring.bulk.get().cast::<u8>().add(self.written.offset());
            ptr::copy_nonoverlapping(rest.as_ptr(), place, bulk);
            let place = &mut *cell.inline.get();
            place[..head.len()].copy_from_slice(head);
            place[head.len()..inline].copy_from_slice(tail);
        }
        cell.lengths.store((bulk << 8 | inline) as u32, Relaxed);
        cell.stamp.store(next.cells, Release);
        self.written = next;
        self.wake(WANTS_INPUT);
        Ok(inline + bulk)
    }

    #[inline]
    pub(super) fn peek(&mut self, least: usize) -> io::Result<&[u8]> {
        let (inline, bulk) = match self.current {
            Some(lengths) => lengths,
            None => {
                let cell = self.read.cell(self.incoming());
                if cell.stamp.load(Acquire) != self.read.cells.wrapping_add(1) {
                    return if self.has_hung_up { Err(ended()) } else { Ok(&[]) };
                }
                let lengths = cell.lengths.load(Relaxed) as usize;
                let (inline, bulk) = (lengths & 0xff, lengths >> 8);
                if inline > INLINE || self.read.offset() + bulk > RING_BYTES {
                    return Err(garbled());
                }
                *self.current.insert((inline, bulk))
            }
        };
        let ring = self.incoming();
        // SAFETY: the lengths have been checked, and the writer leaves these bytes alone until they are freed.
        let bytes = unsafe {
            match self.taken.checked_sub(inline) {
                None => &(&*self.read.cell(ring).inline.get())[self.taken..inline],
                Some(taken) => {
                    let start = ring.bulk.get().cast::<u8>().add(self.read.offset() + taken);
                    std::slice::from_raw_parts(start, bulk - taken)
                }
            }
        };
        if bytes.len() < least { Err(garbled()) } else { Ok(bytes) }
    }

    #[inline]
    pub(super) fn consume(&mut self, length: usize) {
        self.taken += length;
        if let Some((_, bulk)) = self.current.take_if(|(inline, bulk)| self.taken == *inline + *bulk) {
            (self.read, self.taken) = (self.read.after(bulk), 0);
            let [cells, bulk] = &self.incoming().freed.0;
            cells.store(self.read.cells, Release);
            bulk.store(self.read.bulk, Release);
            self.wake(WANTS_ROOM);
        }
    }

    /// With the fence in [`Self::arm`], either the sleeper sees what was just stored, or this sees that it wants waking.
    #[inline]
    fn wake(&self, reason: u32) {
        fence(SeqCst);
        let wants = &self.outgoing().wants.0;
        if wants.load(Relaxed) & reason != 0 && wants.swap(0, Relaxed) != 0 {
            // A full socket will wake the peer anyway, and a closed one is noticed in `listen`.
            let _ = net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
        }
    }

    pub(super) fn arm(&self, interest: Interest) -> PollFlags {
        let wants = (u32::from(interest.input) * WANTS_INPUT) | (u32::from(interest.room) * WANTS_ROOM);
        self.incoming().wants.0.store(wants, Relaxed);
        fence(SeqCst);
        if wants == 0 { PollFlags::empty() } else { PollFlags::IN }
    }

    pub(super) fn listen(&mut self) -> bool {
        match net::recv(&self.socket, &mut [0; 64], RecvFlags::empty()) {
            Ok((1.., _)) => true,
            Err(Errno::AGAIN | Errno::INTR) => false,
            _ => !std::mem::replace(&mut self.has_hung_up, true),
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and nothing borrows from it any more.
        let _ = unsafe { mm::munmap(self.rings.as_ptr().cast(), size_of::<[Ring; 2]>()) };
    }
}
