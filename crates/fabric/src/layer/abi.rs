//! libfabric's binary interface, as far as the layer serves or calls it. It is the same from 1.5 to 2.6.
//!
//! libfabric only ever appends members. A type here may therefore be shorter than the real one, unless the layer
//! allocates it for libfabric to read. The types of calls hold the callers' promises: a reference is valid, and a
//! pointer with a length is a buffer.

#![allow(dead_code, reason = "members that are never read still take their place")]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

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

#[repr(C)]
pub struct Provider {
    pub version: u32,
    pub fi_version: u32,
    pub context: [usize; 4],
    pub name: *const c_char,
    pub getinfo: extern "C" fn(u32, usize, usize, u64, Option<&Info>, &mut *mut Info) -> c_int,
    pub fabric: extern "C" fn(usize, &mut *mut Fabric, Context) -> c_int,
    pub cleanup: Option<extern "C" fn()>,
}

/// libfabric allocates and frees all of its parts. Hints may lack some.
#[repr(C)]
pub struct Info {
    pub next: Option<&'static mut Info>,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub addresses: [usize; 5],
    pub tx: Option<&'static mut TxAttributes>,
    pub rx: Option<&'static mut RxAttributes>,
    pub endpoint: Option<&'static mut EndpointAttributes>,
    pub domain: Option<&'static mut DomainAttributes>,
    pub fabric: Option<&'static mut FabricAttributes>,
}

#[repr(C)]
pub struct TxAttributes {
    pub caps: u64,
    pub mode: u64,
    pub op_flags: u64,
    pub msg_order: u64,
    pub comp_order: u64,
    pub inject_size: usize,
    pub size: usize,
    pub iov_limit: usize,
    pub rma_iov_limit: usize,
}

#[repr(C)]
pub struct RxAttributes {
    pub caps: u64,
    pub mode: u64,
    pub op_flags: u64,
    pub msg_order: u64,
    pub comp_order: u64,
    pub total_buffered_recv: usize,
    pub size: usize,
    pub iov_limit: usize,
}

#[repr(C)]
pub struct EndpointAttributes {
    pub kind: c_int,
    pub protocol: [u32; 2],
    pub max_msg_size: usize,
    pub msg_prefix_size: usize,
    pub max_order_sizes: [usize; 3],
    pub mem_tag_format: u64,
    pub context_counts: [usize; 2],
}

#[repr(C)]
pub struct DomainAttributes {
    pub domain: usize,
    pub name: *mut c_char,
    pub threading: c_int,
    pub control_progress: c_int,
    pub data_progress: c_int,
    pub resource_mgmt: c_int,
    pub av_type: c_int,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
    pub cq_data_size: usize,
    /// Of queues, endpoints, and transmit and receive contexts.
    pub counts: [usize; 4],
    pub contexts_per_endpoint: [usize; 2],
    pub shared_contexts: [usize; 2],
    pub cntr_cnt: usize,
    pub mr_iov_limit: usize,
    pub caps: u64,
    pub mode: u64,
    pub auth_key: [usize; 2],
    pub max_err_data: usize,
    pub mr_cnt: usize,
}

#[repr(C)]
pub struct FabricAttributes {
    pub fabric: usize,
    pub name: *mut c_char,
    pub prov_name: *mut c_char,
}

#[repr(C)]
#[derive(Default)]
pub struct AvAttributes {
    pub kind: c_int,
    pub rx_ctx_bits: c_int,
    pub count: usize,
    pub ep_per_node: usize,
    pub name: usize,
    pub map_addr: usize,
    pub flags: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct CqAttributes {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait_obj: c_int,
    pub waiting: [usize; 2],
}

#[repr(C)]
pub struct MrAttributes {
    pub iov: *const Iov,
    pub iov_count: usize,
    pub access: u64,
    pub offset: u64,
    pub requested_key: u64,
    pub context: Context,
}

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

#[repr(C)]
pub struct Fid {
    pub class: usize,
    pub context: Context,
    pub calls: &'static FidCalls,
}

#[repr(C)]
pub struct FidCalls {
    pub size: usize,
    pub close: extern "C" fn(*mut Fid) -> c_int,
    pub bind: extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
    pub control: extern "C" fn(*mut Fid, c_int, *mut c_void) -> c_int,
    pub open: Other,
}

#[repr(C)]
pub struct Fabric {
    pub fid: Fid,
    pub calls: &'static FabricCalls,
    pub api_version: u32,
}

#[repr(C)]
pub struct FabricCalls {
    pub size: usize,
    pub domain: extern "C" fn(*mut Fabric, *mut Info, &mut *mut Domain, Context) -> c_int,
    pub others: [Other; 4],
}

#[repr(C)]
pub struct Domain {
    pub fid: Fid,
    pub calls: &'static DomainCalls,
    pub regions: &'static MrCalls,
}

#[repr(C)]
pub struct DomainCalls {
    pub size: usize,
    pub av_open: extern "C" fn(*mut Domain, &mut AvAttributes, &mut *mut Av, Context) -> c_int,
    pub cq_open: extern "C" fn(*mut Domain, &mut CqAttributes, &mut *mut Cq, Context) -> c_int,
    pub endpoint: extern "C" fn(*mut Domain, &Info, &mut *mut Ep, Context) -> c_int,
    pub scalable_ep: Other,
    pub cntr_open: extern "C" fn(*mut Domain, usize, &mut *mut Cntr, Context) -> c_int,
    pub others: [Other; 3],
    pub query_atomic: extern "C" fn(*mut Domain, c_int, c_int, &mut [usize; 2], u64) -> c_int,
}

#[repr(C)]
pub struct Mr {
    pub fid: Fid,
    pub descriptor: Descriptor,
    pub key: u64,
}

#[repr(C)]
pub struct MrCalls {
    pub size: usize,
    pub reg: extern "C" fn(*mut Domain, *mut u8, usize, u64, u64, u64, u64, &mut *mut Mr, Context) -> c_int,
    pub regv: Other,
    pub regattr: extern "C" fn(*mut Domain, &MrAttributes, u64, &mut *mut Mr) -> c_int,
}

#[repr(C)]
pub struct Av {
    pub fid: Fid,
    pub calls: &'static AvCalls,
}

#[repr(C)]
pub struct AvCalls {
    pub size: usize,
    pub insert: extern "C" fn(*mut Av, *const u8, usize, *mut u64, u64, Context) -> c_int,
    pub others: [Other; 2],
    pub remove: extern "C" fn() -> c_int,
    pub lookup: extern "C" fn(*mut Av, u64, *mut u8, &mut usize) -> c_int,
    pub straddr: extern "C" fn(*mut Av, *const u8, *mut u8, &mut usize) -> *const u8,
}

#[repr(C)]
pub struct Cq {
    pub fid: Fid,
    pub calls: &'static CqCalls,
}

#[repr(C)]
pub struct CqCalls {
    pub size: usize,
    pub read: extern "C" fn(*mut Cq, *mut u8, usize) -> isize,
    pub readfrom: Other,
    pub readerr: extern "C" fn(*mut Cq, *mut ErrorEntry, u64) -> isize,
    pub waiting: [Other; 3],
    pub strerror: extern "C" fn(*mut Cq, c_int, usize, *mut u8, usize) -> *const c_char,
}

#[repr(C)]
pub struct Cntr {
    pub fid: Fid,
    pub calls: &'static CntrCalls,
}

#[repr(C)]
pub struct CntrCalls {
    pub size: usize,
    pub read: extern "C" fn(*mut Cntr) -> u64,
    pub readerr: extern "C" fn(*mut Cntr) -> u64,
    pub changes: [Other; 2],
    pub wait: extern "C" fn(*mut Cntr, u64, c_int) -> c_int,
    pub error_changes: [Other; 2],
}

#[repr(C)]
pub struct Ep {
    pub fid: Fid,
    pub calls: &'static EpCalls,
    pub cm: &'static CmCalls,
    pub plain: &'static PlainCalls,
    pub rma: Option<&'static RmaCalls>,
    pub tagged: &'static TaggedCalls,
    pub atomic: Option<&'static AtomicCalls>,
    pub collective: usize,
}

#[repr(C)]
pub struct EpCalls {
    pub size: usize,
    pub cancel: extern "C" fn(*mut Ep, Context) -> isize,
    pub getopt: extern "C" fn() -> c_int,
    pub setopt: extern "C" fn(*mut Ep, c_int, c_int, *const usize, usize) -> c_int,
    pub others: [Other; 4],
}

#[repr(C)]
pub struct CmCalls {
    pub size: usize,
    pub setname: Other,
    pub getname: extern "C" fn(*mut Ep, *mut u8, &mut usize) -> c_int,
    pub others: [Other; 7],
}

#[repr(C)]
pub struct PlainCalls {
    pub size: usize,
    pub recv: extern "C" fn(*mut Ep, *mut u8, usize, Descriptor, u64, Context) -> isize,
    pub recvv: extern "C" fn(*mut Ep, *const Iov, usize, usize, u64, Context) -> isize,
    pub recvmsg: extern "C" fn(*mut Ep, &Message, u64) -> isize,
    pub send: extern "C" fn(*mut Ep, *mut u8, usize, Descriptor, u64, Context) -> isize,
    pub sendv: extern "C" fn(*mut Ep, *const Iov, usize, usize, u64, Context) -> isize,
    pub sendmsg: extern "C" fn(*mut Ep, &Message, u64) -> isize,
    pub inject: extern "C" fn(*mut Ep, *mut u8, usize, u64) -> isize,
    pub senddata: extern "C" fn(*mut Ep, *mut u8, usize, Descriptor, u64, u64, Context) -> isize,
    pub injectdata: extern "C" fn(*mut Ep, *mut u8, usize, u64, u64) -> isize,
}

#[repr(C)]
pub struct TaggedCalls {
    pub size: usize,
    pub recv: extern "C" fn(*mut Ep, *mut u8, usize, Descriptor, u64, u64, u64, Context) -> isize,
    pub recvv: extern "C" fn(*mut Ep, *const Iov, usize, usize, u64, u64, u64, Context) -> isize,
    pub recvmsg: extern "C" fn(*mut Ep, &TaggedMessage, u64) -> isize,
    pub send: extern "C" fn(*mut Ep, *mut u8, usize, Descriptor, u64, u64, Context) -> isize,
    pub sendv: extern "C" fn(*mut Ep, *const Iov, usize, usize, u64, u64, Context) -> isize,
    pub sendmsg: extern "C" fn(*mut Ep, &TaggedMessage, u64) -> isize,
    pub inject: extern "C" fn(*mut Ep, *mut u8, usize, u64, u64) -> isize,
    pub senddata: extern "C" fn(*mut Ep, *mut u8, usize, Descriptor, u64, u64, u64, Context) -> isize,
    pub injectdata: extern "C" fn(*mut Ep, *mut u8, usize, u64, u64, u64) -> isize,
}

type Access = extern "C" fn(*mut Ep, *mut u8, usize, Descriptor, u64, u64, u64, Context) -> isize;

#[repr(C)]
pub struct RmaCalls {
    pub size: usize,
    pub read: Access,
    pub readv: Other,
    pub readmsg: extern "C" fn(*mut Ep, &RmaMessage, u64) -> isize,
    pub write: Access,
    pub writev: Other,
    pub writemsg: extern "C" fn(*mut Ep, &RmaMessage, u64) -> isize,
    pub inject: extern "C" fn(*mut Ep, *mut u8, usize, u64, u64, u64) -> isize,
    pub with_data: [Other; 2],
}

type Validity = extern "C" fn(*mut Ep, c_int, c_int, &mut usize) -> c_int;

#[repr(C)]
#[rustfmt::skip]
#[allow(clippy::type_complexity)]
pub struct AtomicCalls {
    pub size: usize,
    pub write: extern "C" fn(*mut Ep, *mut u8, usize, Descriptor, u64, u64, u64, c_int, c_int, Context) -> isize,
    pub writev: Other,
    pub writemsg: extern "C" fn(*mut Ep, &AtomicMessage, u64) -> isize,
    pub inject: extern "C" fn(*mut Ep, *mut u8, usize, u64, u64, u64, c_int, c_int) -> isize,
    pub fetch: extern "C" fn(
        *mut Ep, *mut u8, usize, Descriptor, *mut u8, Descriptor, u64, u64, u64, c_int, c_int, Context,
    ) -> isize,
    pub fetchv: Other,
    pub fetchmsg: extern "C" fn(*mut Ep, &AtomicMessage, &Iov, usize, usize, u64) -> isize,
    pub compare: extern "C" fn(
        *mut Ep, *mut u8, usize, Descriptor, *mut u8, Descriptor, *mut u8, Descriptor, u64, u64, u64, c_int, c_int,
        Context,
    ) -> isize,
    pub comparev: Other,
    pub comparemsg: extern "C" fn(*mut Ep, &AtomicMessage, &Iov, usize, usize, &Iov, usize, usize, u64) -> isize,
    pub validity: [Validity; 3],
}
