//! The objects that libfabric's inline functions read, and their tables of calls.

use std::ffi::{c_char, c_int, c_void};

use super::{
    AtomicMessage, AvAttributes, Context, CqAttributes, Descriptor, ErrorEntry, Info, Iov, Message,
    MrAttributes, Other, RmaMessage, TaggedMessage,
};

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
