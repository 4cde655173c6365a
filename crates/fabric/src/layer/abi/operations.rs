//! What describes an operation, and its completion.

use std::ffi::c_int;
use std::ptr::null_mut;

use super::{Context, Errno};

/// In atomic calls, `length` counts elements.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Iov {
    pub base: *mut u8,
    pub length: usize,
}

impl Iov {
    pub const EMPTY: Self = Self { base: null_mut(), length: 0 };
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RemoteIov {
    pub offset: u64,
    pub length: usize,
    pub key: u64,
}

/// How the descriptions of all operations begin.
#[repr(C)]
pub struct Vector {
    pub iov: *const Iov,
    pub descriptors: usize,
    pub count: usize,
    pub address: u64,
}

#[repr(C)]
pub struct Message {
    pub vector: Vector,
    pub context: Context,
    pub data: u64,
}

#[repr(C)]
pub struct TaggedMessage {
    pub vector: Vector,
    pub tag: u64,
    pub ignore: u64,
    pub context: Context,
    pub data: u64,
}

#[repr(C)]
pub struct RmaMessage {
    pub vector: Vector,
    pub remote: &'static RemoteIov,
    pub remote_count: usize,
    pub context: Context,
}

#[repr(C)]
pub struct AtomicMessage {
    pub vector: Vector,
    pub remote: &'static RemoteIov,
    pub remote_count: usize,
    pub datatype: c_int,
    pub operation: c_int,
    pub context: Context,
}

/// The entries of the other formats are prefixes of this one.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub context: Context,
    pub flags: u64,
    pub length: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ErrorEntry {
    pub entry: Entry,
    pub overflow: usize,
    pub error: Errno,
    pub provider_error: c_int,
    pub details: usize,
    pub details_length: usize,
}
