//! Safe wrappers for the parts of Linux that rankrun uses.

pub mod arena;
pub mod boot;
#[cfg(target_arch = "x86_64")]
pub mod call_site;
pub mod cpus;
pub mod descriptor;
pub mod event;
pub mod family;
pub mod file;
pub mod headroom;
pub mod interface;
pub mod ipc;
pub mod kcmp;
pub mod maps;
pub mod memory;
pub mod namespace;
pub mod passing;
pub mod peer;
pub mod process;
pub mod range_lock;
pub mod seccomp;
pub mod signal;
pub mod sock_diag;
pub mod socket;
pub mod spawn;
pub mod stat;
pub mod status;
pub mod terminal;
pub mod time;
pub mod trace;
pub mod yields;

use std::io;

/// Turns the C convention, -1 and `errno`, into a result.
fn checked<T: PartialEq + From<i8>>(value: T) -> io::Result<T> {
    if value == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(value) }
}
