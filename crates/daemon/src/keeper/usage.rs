//! What a rank that runs has used, and which of its processes runs its program.

use proto::Usage;
use rustix::process::Pid;
use sys::family::{self, Stat};
use sys::status::Status;

/// The names of programs that only start another, and wait for it.
const WRAPPERS: [&str; 12] =
    ["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "time", "timeout", "uv", "conda"];

pub(super) fn of(rank: Pid) -> Usage {
    let mut usage = Usage { program: Some(program(rank).as_raw_pid() as u32), ..Usage::default() };
    for pid in [rank].into_iter().chain(family::descendants(rank)) {
        let Some((stat, status)) = Stat::of(pid).zip(Status::of(pid).ok()) else { continue };
        usage.cpu += stat.cpu() + stat.children_cpu();
        usage.memory += stat.resident_bytes();
        usage.peak_memory = usage.peak_memory.max(status.bytes("VmHWM")).max(usage.memory);
    }
    usage
}

/// Of a wrapper's several children, such as the parts of a pipeline, the one that has worked most.
fn program(pid: Pid) -> Pid {
    let is_wrapper = std::fs::read_link(format!("/proc/{pid}/exe"))
        .is_ok_and(|path| WRAPPERS.iter().any(|name| path.file_name() == Some(name.as_ref())));
    let children = if is_wrapper { family::children(pid) } else { Vec::new() };
    let weight = |&child: &Pid| Stat::of(child).map(|stat| (stat.cpu(), stat.resident_bytes()));
    children.into_iter().map(program).max_by_key(weight).unwrap_or(pid)
}
