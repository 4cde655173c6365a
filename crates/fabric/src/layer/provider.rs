//! How libfabric finds the layer, and what the layer says that it can do.

use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::abi::{self, Info, Provider};
use super::library::Library;
use super::network::Limits;
use super::packet::INLINE;
use super::process::{self, Process};
use super::{calls, service};
use crate::control;

const NAME: &CStr = c"rankrun";
const PLACES: u64 = abi::LOCAL_COMM | abi::REMOTE_COMM;
const KINDS: u64 = abi::MSG | abi::TAGGED | abi::RMA | abi::ATOMIC;
const TRANSMIT: u64 = KINDS | abi::SEND | abi::READ | abi::WRITE;
const RECEIVE: u64 =
    KINDS | abi::RECV | abi::REMOTE_READ | abi::REMOTE_WRITE | abi::MULTI_RECV | abi::DIRECTED_RECV;
const ORDER: u64 = abi::ORDER_SAS | abi::ORDER_ONE_SIDED;
/// What MPI is told of queues and tables, which have no fixed sizes.
const PLENTY: usize = 1 << 16;

unsafe extern "C" {
    fn strdup(string: *const c_char) -> *mut c_char;
}

/// libfabric calls this once for each of the layer's two files. It gets no provider if there is no device.
///
/// Ranks are told to use `rankrun` or `tcp`, so that they can be saved whether or not the layer loads. MPI would prefer
/// `tcp`. So the second provider takes that name, with a version that displaces the real one, and offers nothing.
#[cfg_attr(loadable, unsafe(no_mangle))]
pub extern "C" fn fi_prov_ini() -> *mut std::ffi::c_void {
    static HAS_DEVICE: OnceLock<bool> = OnceLock::new();
    static IS_SECOND: AtomicBool = AtomicBool::new(false);
    let Some(libfabric) = Library::of_mpi() else { return null_mut() };
    // SAFETY: that is its type in libfabric's manual.
    let Ok(version) = (unsafe { libfabric.symbol::<extern "C" fn() -> u32>(c"fi_version") }) else {
        return null_mut();
    };
    if !HAS_DEVICE.get_or_init(|| begin(libfabric.path()).is_some()) {
        return null_mut();
    }
    let layer = Provider {
        version: 1 << 16,
        fi_version: version(),
        context: [0; 4],
        name: NAME.as_ptr(),
        getinfo,
        fabric: calls::open_fabric,
        cleanup: None,
    };
    let provider = match IS_SECOND.fetch_not(Ordering::Relaxed) {
        false => layer,
        true => Provider { name: c"tcp".as_ptr(), version: i32::MAX as u32, getinfo: offer_nothing, ..layer },
    };
    Box::into_raw(provider.into()).cast()
}

fn begin(libfabric: String) -> Option<()> {
    let directory = PathBuf::from(std::env::var_os(control::VARIABLE)?);
    service::start(&directory).ok()?;
    let mut process = process::enter();
    *process = Process::new(directory, libfabric);
    process.as_ref().map(drop)
}

extern "C" fn offer_nothing(
    _: u32,
    _: usize,
    _: usize,
    _: u64,
    _: Option<&Info>,
    _: &mut *mut Info,
) -> c_int {
    -abi::ENODATA
}

extern "C" fn getinfo(
    version: u32,
    _: usize,
    _: usize,
    _: u64,
    hints: Option<&Info>,
    out: &mut *mut Info,
) -> c_int {
    let offer = || {
        let (limits, tags) = process::enter().as_ref().map(|process| (process.limits, process.tags()))?;
        hints.is_none_or(is_possible).then_some(())?;
        // SAFETY: that is its type in libfabric's manual.
        let allocate = unsafe {
            Library::of_mpi()?.symbol::<extern "C" fn(usize) -> Option<&'static mut Info>>(c"fi_dupinfo")
        };
        let info = allocate.ok()?(0)?;
        describe(info, version, hints, limits, tags.mask()).map(|()| &raw mut *info)
    };
    offer().map_or(-abi::ENODATA, |info| {
        *out = info;
        0
    })
}

fn is_possible(hints: &Info) -> bool {
    hints.caps & !(TRANSMIT | RECEIVE | PLACES) == 0
        && hints.addr_format == 0
        && hints.endpoint.as_ref().is_none_or(|it| matches!(it.kind, 0 | abi::EP_RDM))
        && hints.tx.as_ref().is_none_or(|it| it.msg_order & !ORDER == 0 && it.iov_limit <= 1)
        && hints
            .domain
            .as_ref()
            .is_none_or(|it| it.cq_data_size <= 4 && it.data_progress != abi::PROGRESS_AUTO)
}

/// Promises only what the layer can keep on any network.
fn describe(info: &mut Info, version: u32, hints: Option<&Info>, limits: Limits, tags: u64) -> Option<()> {
    // These are given only if asked for. Without directed receives, for one, a program may pass anything as the source.
    let wanted = hints.map(|hints| hints.caps).filter(|caps| *caps != 0).unwrap_or(u64::MAX);
    info.caps = (TRANSMIT | RECEIVE | PLACES) & (wanted | !(abi::TAGGED | abi::DIRECTED_RECV));

    let tx = info.tx.as_mut()?;
    (tx.caps, tx.msg_order, tx.size, tx.iov_limit, tx.rma_iov_limit) =
        (info.caps & TRANSMIT, ORDER, PLENTY, 1, 1);
    tx.op_flags = hints.and_then(|hints| hints.tx.as_ref()).map_or(0, |it| it.op_flags);
    tx.inject_size = limits.inject.min(INLINE);

    let rx = info.rx.as_mut()?;
    (rx.caps, rx.msg_order, rx.size, rx.iov_limit) = (info.caps & RECEIVE, ORDER, PLENTY, 1);
    rx.op_flags = hints.and_then(|hints| hints.rx.as_ref()).map_or(0, |it| it.op_flags);

    let endpoint = info.endpoint.as_mut()?;
    (endpoint.kind, endpoint.max_msg_size, endpoint.mem_tag_format) =
        (abi::EP_RDM, isize::MAX as usize, tags);
    (endpoint.max_order_sizes, endpoint.context_counts) = ([INLINE; 3], [1; 2]);

    let (domain, wanted) = (info.domain.as_mut()?, hints.and_then(|hints| hints.domain.as_deref()));
    let choose = |choice: fn(&abi::DomainAttributes) -> c_int, default| {
        wanted.map(choice).filter(|it| *it != 0).unwrap_or(default)
    };
    domain.threading = choose(|it| it.threading, abi::THREAD_SAFE);
    domain.control_progress = choose(|it| it.control_progress, abi::PROGRESS_AUTO);
    domain.av_type = choose(|it| it.av_type, abi::AV_TABLE);
    (domain.data_progress, domain.resource_mgmt) = (abi::PROGRESS_MANUAL, abi::RM_ENABLED);
    domain.mr_mode = if version < 0x1_0005 { abi::MR_SCALABLE } else { 0 };
    (domain.mr_key_size, domain.cq_data_size, domain.mr_iov_limit, domain.caps) = (8, 4, 1, PLACES);
    (domain.counts, domain.cntr_cnt, domain.mr_cnt) = ([PLENTY; 4], PLENTY, PLENTY);
    domain.contexts_per_endpoint = [1; 2];
    // SAFETY: the name is a string. libfabric frees the copies.
    (domain.name, info.fabric.as_mut()?.name) = unsafe { (strdup(NAME.as_ptr()), strdup(NAME.as_ptr())) };
    Some(())
}
