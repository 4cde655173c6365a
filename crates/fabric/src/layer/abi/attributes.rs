//! What describes a provider, and the objects that are asked of it.

use std::ffi::{c_char, c_int};

use super::{Context, Iov};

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
