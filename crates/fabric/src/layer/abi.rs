//! libfabric's binary interface, as far as the layer serves or calls it. It is the same from 1.5 to 2.6.
//!
//! libfabric only ever appends members. A type here may therefore be shorter than the real one, unless the layer
//! allocates it for libfabric to read. The types of calls hold the callers' promises: a reference is valid, and a
//! pointer with a length is a buffer.

#![allow(dead_code, reason = "members that are never read still take their place")]

mod attributes;
mod objects;
mod operations;

use std::ffi::c_int;

pub use self::attributes::*;
pub use self::objects::*;
pub use self::operations::*;

pub const MSG: u64 = 1 << 1;
pub const RMA: u64 = 1 << 2;
pub const TAGGED: u64 = 1 << 3;
pub const ATOMIC: u64 = 1 << 4;
pub const READ: u64 = 1 << 8;
pub const WRITE: u64 = 1 << 9;
pub const RECV: u64 = 1 << 10;
pub const SEND: u64 = 1 << 11;
pub const REMOTE_READ: u64 = 1 << 12;
pub const REMOTE_WRITE: u64 = 1 << 13;
pub const MULTI_RECV: u64 = 1 << 16;
pub const REMOTE_CQ_DATA: u64 = 1 << 17;
pub const PEEK: u64 = 1 << 19;
pub const COMPLETION: u64 = 1 << 24;
pub const INJECT: u64 = 1 << 25;
pub const INJECT_COMPLETE: u64 = 1 << 26;
pub const TRANSMIT_COMPLETE: u64 = 1 << 27;
pub const DELIVERY_COMPLETE: u64 = 1 << 28;
pub const LOCAL_COMM: u64 = 1 << 51;
pub const REMOTE_COMM: u64 = 1 << 52;
pub const DIRECTED_RECV: u64 = 1 << 59;
pub const DISCARD: u64 = 1 << 58;
pub const CLAIM: u64 = 1 << 59;
pub const SELECTIVE_COMPLETION: u64 = 1 << 59;
pub const FETCH_ATOMIC: u64 = 1 << 58;
pub const COMPARE_ATOMIC: u64 = 1 << 59;
/// `FI_CONTEXT` and `FI_CONTEXT2`.
pub const CONTEXT_MODES: u64 = 1 << 59 | 1 << 52;
pub const ORDER_SAS: u64 = 1 << 8;
/// Reads and writes after reads and writes: in general, for RMA, and for atomics.
pub const ORDER_ONE_SIDED: u64 = 0b11011 | 0xff << 32;

pub const ANY_ADDRESS: u64 = u64::MAX;
pub const EP_RDM: c_int = 3;
pub const AV_TABLE: c_int = 2;
pub const MR_SCALABLE: c_int = 1 << 1;
/// `FI_MR_VIRT_ADDR`, `FI_MR_ALLOCATED`, `FI_MR_PROV_KEY` and `FI_MR_ENDPOINT`.
pub const MR_REMOTE_MODES: c_int = 0b111 << 4 | 1 << 9;
pub const THREAD_SAFE: c_int = 1;
pub const THREAD_DOMAIN: c_int = 3;
pub const PROGRESS_AUTO: c_int = 1;
pub const PROGRESS_MANUAL: c_int = 2;
pub const RM_ENABLED: c_int = 2;
pub const CQ_FORMAT_TAGGED: c_int = 4;
pub const ENABLE: c_int = 6;
pub const OPT_MIN_MULTI_RECV: c_int = 0;

pub const CLASS_FABRIC: usize = 1;
pub const CLASS_DOMAIN: usize = 2;
pub const CLASS_EP: usize = 3;
pub const CLASS_AV: usize = 11;
pub const CLASS_MR: usize = 12;
pub const CLASS_CQ: usize = 14;
pub const CLASS_CNTR: usize = 15;

/// One of libfabric's error numbers. Calls return it negated.
pub type Errno = c_int;
pub const ENOENT: Errno = 2;
pub const EAGAIN: Errno = 11;
pub const EACCES: Errno = 13;
pub const ENODEV: Errno = 19;
pub const EINVAL: Errno = 22;
pub const ENOSYS: Errno = 38;
pub const ENOMSG: Errno = 42;
pub const ENODATA: Errno = 61;
pub const EMSGSIZE: Errno = 90;
pub const ENOPROTOOPT: Errno = 92;
pub const EOPNOTSUPP: Errno = 95;
pub const ETIMEDOUT: Errno = 110;
pub const EHOSTUNREACH: Errno = 113;
pub const ECANCELED: Errno = 125;
pub const ETOOSMALL: Errno = 257;
pub const EOPBADSTATE: Errno = 258;
pub const EAVAIL: Errno = 259;
pub const ETRUNC: Errno = 265;
pub const ENOKEY: Errno = 266;

/// A caller's word for an operation, which comes back in its completion.
pub type Context = usize;
/// A descriptor of registered memory. The layer needs none, and asks for a provider that needs none.
pub type Descriptor = usize;
/// A call that the layer neither makes nor serves.
pub type Other = extern "C" fn() -> isize;

pub extern "C" fn unsupported() -> isize {
    -ENOSYS as isize
}
