//! What a job has learned about its host, and relies on: name, clocks, instruction sets, vDSO, memory.

use std::fs;
use std::path::Path;

use procfs::Current;
use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sys::namespace::{ClockOffsets, advance_clocks};

use crate::arch::{self, CpuMask};
use crate::error::{During, Error, Result};
use crate::memory::vdso::{Fingerprint, SavedVdso};
use crate::remote::Remote;

#[derive(Debug, Serialize, Deserialize)]
pub struct HostRecord {
    kernel: String,
    vdso: Fingerprint,
    /// Absent in format 1, and if no process was left to ask.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saved_vdso: Option<SavedVdso>,
    /// Those that the job may be using.
    instruction_sets: Vec<String>,
    /// The stack that a signal takes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    signal_frame: Option<u64>,
    /// Absent if no process was left to ask.
    pub view: Option<HostView>,
}

/// The host as the ranks see it, which after a restart differs from what the caller sees.
#[derive(Debug, Serialize, Deserialize)]
pub struct HostView {
    name: ByteBuf,
    /// In nanoseconds.
    monotonic: i64,
    boottime: i64,
    /// The pid that the ranks know their parent by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    parent: Option<i32>,
}

impl HostRecord {
    /// `processes` are the job's living ones.
    pub fn capture(view: Option<HostView>, saved_vdso: Option<SavedVdso>, processes: &[Pid]) -> Result<Self> {
        let environment = |pid| fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let masks = Vec::from_iter(processes.iter().map(|pid| CpuMask::in_environment(&environment(pid))));
        let mut instruction_sets = arch::instruction_sets()?;
        instruction_sets.retain(|set| !masks.iter().all(|mask| mask.hides(set)));
        Ok(Self {
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            vdso: saved_vdso
                .as_ref()
                .map_or_else(Fingerprint::of_this_kernel, |saved| Ok(saved.fingerprint()))?,
            saved_vdso,
            instruction_sets,
            signal_frame: Some(arch::signal_frame_size()),
            view,
        })
    }

    /// Whether the job's vDSO had the code that this kernel's has.
    pub fn has_this_vdso(&self) -> Result<bool> {
        Ok(self.vdso == Fingerprint::of_this_kernel()?)
    }

    /// Refuses a CPU that lacks instructions which the job may be using. `features` are those that any of its processes
    /// has asked the kernel for.
    pub fn check_cpu(&self, features: u64) -> Result<()> {
        let here = arch::instruction_sets()?;
        let is_missing = |set: &&str| arch::may_be_used(set, features) && !here.iter().any(|own| own == set);
        let missing = Vec::from_iter(self.instruction_sets.iter().map(String::as_str).filter(is_missing));
        if missing.is_empty() {
            return Ok(());
        }
        let (names, variable) = (missing.join(", "), CpuMask::variable_for(&missing));
        let why = format!("its CPU lacks {names}, which the job may be using: it started without {variable}");
        let help = "restart on a CPU that has them. A job can move between both kinds if it is built for the older, \
            and that variable is exported before rankrun starts it. Libraries that ask the CPU themselves need \
            their own variables too, such as OMPI_MCA_op=^avx";
        Err(Error::unfit(why, help))
    }

    /// Refuses a stack for signal handlers that had room for a frame there, and has none here.
    pub fn check_signal_stack(&self, size: u64) -> Result<()> {
        let frame = arch::signal_frame_size();
        if (self.signal_frame.unwrap_or(frame)..frame).contains(&size) {
            let why =
                format!("a signal takes {frame} bytes on its CPU, and a thread's signal stack has {size}");
            return Err(Error::unfit(why, "restart on a CPU like the first one"));
        }
        Ok(())
    }
}

impl HostView {
    /// `process` is a rank, or an orphan if no rank is left.
    pub fn capture(process: &Remote) -> Result<Self> {
        const FIELD: usize = 65;
        let read = |clock: libc::clockid_t| {
            let time = process.ask(libc::SYS_clock_gettime, &[clock as u64, process.scratch()]);
            time.map(|[seconds, fraction]| nanoseconds(seconds as i64, fraction as i64))
        };
        process.call(libc::SYS_uname, &[process.scratch()])?;
        let name = process.fetch(2 * FIELD)?.into_iter().skip(FIELD).take_while(|&byte| byte != 0);
        Ok(Self {
            name: name.collect::<Vec<_>>().into(),
            monotonic: read(libc::CLOCK_MONOTONIC)?,
            boottime: read(libc::CLOCK_BOOTTIME)?,
            parent: Some(process.call(libc::SYS_getppid, &[])? as i32).filter(|&parent| parent > 0),
        })
    }

    /// This host as it is, for a trial restore.
    pub fn present() -> Self {
        let name = rustix::system::uname().nodename().to_bytes().to_vec().into();
        Self { name, monotonic: now(ClockId::Monotonic), boottime: now(ClockId::Boottime), parent: None }
    }

    pub fn parent(&self) -> Option<i32> {
        self.parent
    }

    /// Sets the calling process's new namespaces up, so that the clocks go on from where they stood.
    pub fn restore(&self) -> Result<()> {
        rustix::system::sethostname(&self.name).during("set the host's name")?;
        let monotonic = self.monotonic - now(ClockId::Monotonic);
        let boottime = self.boottime - now(ClockId::Boottime);
        advance_clocks(ClockOffsets { monotonic, boottime }).during("set the clocks")
    }
}

/// Refuses a load that could only end with the kernel killing something.
pub fn require_memory(bytes: u64) -> Result<()> {
    let memory = procfs::Meminfo::current()?;
    let free =
        memory.mem_available.unwrap_or(memory.mem_total).min(control_group_limit().unwrap_or(u64::MAX));
    let available = free.saturating_add(memory.swap_free);
    if bytes <= available {
        return Ok(());
    }
    let (needed, available) = (bytes.div_ceil(1 << 20), available >> 20);
    let why = format!("the job needs {needed} MiB of memory here, and only {available} MiB are available");
    Err(Error::unfit(why, "free some memory, ask the scheduler for more, or restart on a larger host"))
}

/// The tightest limit on this process's control group and those above it, in either version of them.
fn control_group_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let files = groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => Some(("/sys/fs/cgroup", group, "memory.max")),
        [_, "memory", group] => Some(("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes")),
        _ => None,
    });
    let paths = files.flat_map(|(root, group, file)| {
        Path::new(group).ancestors().map(move |group| format!("{root}{}/{file}", group.display()))
    });
    paths.filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok()).min()
}

fn now(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    nanoseconds(time.tv_sec, time.tv_nsec)
}

fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds * 1_000_000_000 + fraction
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn job_larger_than_the_free_memory_is_refused() {
        require_memory(1 << 20).unwrap();
        assert!(
            require_memory(1 << 60).unwrap_err().to_string().contains("needs 1099511627776 MiB of memory")
        );
    }

    #[test]
    fn cpu_is_refused_only_for_instruction_sets_that_the_job_may_be_using() {
        let mut saved = HostRecord::capture(None, None, &[rustix::process::getpid()]).unwrap();
        saved.instruction_sets.pop().unwrap();
        saved.instruction_sets.extend(["rdpid".into(), "amx_future".into()]);
        saved.check_cpu(0).unwrap();
        assert!(saved.check_cpu(u64::MAX).unwrap_err().to_string().contains("lacks amx_future,"));
        saved.instruction_sets.push("avx4096".into());
        let refusal = saved.check_cpu(0).unwrap_err().to_string();
        assert!(
            refusal.contains("lacks avx4096,") && refusal.contains("glibc.cpu.hwcaps=-AVX4096"),
            "{refusal}"
        );
    }

    #[test]
    fn instruction_set_is_left_out_only_if_every_process_hides_it() {
        let start = |tunables| {
            let mut cat = Command::new("cat");
            let mut child = cat
                .env("GLIBC_TUNABLES", tunables)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            // Once it echoes, it has its environment.
            child.stdin.as_mut().unwrap().write_all(b"x").unwrap();
            child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            child
        };
        let both = "glibc.malloc.check=0:glibc.cpu.hwcaps=-SSE4_2,-SSSE3:glibc.malloc.perturb=0";
        let children = [start(both), start("glibc.cpu.hwcaps=-SSE4_2")];
        let saved = HostRecord::capture(None, None, &children.each_ref().map(Pid::from_child)).unwrap();
        children.into_iter().for_each(|child| drop(child.wait_with_output()));
        let has = |set: &str| saved.instruction_sets.iter().any(|saved| saved == set);
        assert_eq!((has("sse4_2"), has("ssse3")), (false, true));
    }
}
