//! Everything that depends on the CPU's architecture. A port is one more module with the same items.

#[cfg_attr(target_arch = "x86_64", path = "arch/x86_64.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "arch/unsupported.rs")]
mod native;

pub use native::{
    CpuMask, EPOLL_WAIT, ExtendedState, POLL, Registers, SYSCALL_INSTRUCTION, enable_features,
    enabled_features, instruction_sets, may_be_used, require_support, signal_frame_size, vdso,
    widen_trampolines,
};
