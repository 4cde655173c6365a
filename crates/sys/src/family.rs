//! A process's children and their descendants: finding them, watching them end, and ending them.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::process::{Pid, Signal, WaitOptions};

use crate::status::Status;

/// What `/proc/PID/stat` says about a process.
#[derive(Clone, Copy, Debug)]
pub struct Stat {
    state: char,
    parent: i32,
    group: i32,
    flags: u32,
    /// In user mode and in the kernel, and the same of the children that it has waited for.
    ticks: [u64; 4],
    resident_pages: u64,
}

impl Stat {
    /// Reads it, unless the process is gone.
    pub fn of(pid: Pid) -> Option<Self> {
        Self::at(&format!("/proc/{pid}/stat"))
    }

    /// Likewise, but its times are those of that thread alone.
    pub fn of_thread(thread: Pid) -> Option<Self> {
        Self::at(&format!("/proc/{thread}/task/{thread}/stat"))
    }

    fn at(path: &str) -> Option<Self> {
        let text = fs::read(path).ok()?;
        // The name before this parenthesis may hold any byte.
        let rest = &text[text.iter().rposition(|&byte| byte == b')')? + 1..];
        let mut fields = std::str::from_utf8(rest).ok()?.split_ascii_whitespace();
        let (state, parent, group) =
            (fields.next()?.chars().next()?, fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let flags = fields.nth(3)?.parse().ok()?;
        let mut number = |skipped| fields.nth(skipped).and_then(|field| field.parse().ok()).unwrap_or(0);
        let ticks = [4, 0, 0, 0].map(&mut number);
        Some(Self { state, parent, group, flags, ticks, resident_pages: number(6) })
    }

    /// The CPU time that it has used.
    pub fn cpu(&self) -> Duration {
        from_ticks(self.ticks[0] + self.ticks[1])
    }

    /// That of the children which it has waited for.
    pub fn children_cpu(&self) -> Duration {
        from_ticks(self.ticks[2] + self.ticks[3])
    }

    /// How much of its memory is in RAM.
    pub fn resident_bytes(&self) -> u64 {
        self.resident_pages * crate::memory::page_size()
    }

    /// Whether it runs, or waits for a CPU.
    pub fn is_runnable(&self) -> bool {
        self.state == 'R'
    }

    /// Whether a debugger has stopped it.
    pub fn is_debugged(&self) -> bool {
        self.state == 't'
    }

    /// Whether the process has begun to exit. This is true before any of its sockets closes.
    pub fn is_exiting(&self) -> bool {
        self.flags & libc::PF_EXITING as u32 != 0
    }

    /// Whether a signal has stopped the process.
    pub fn is_stopped(&self) -> bool {
        self.state == 'T'
    }

    /// Whether it sleeps where no signal wakes it, as for a disk.
    pub fn is_uninterruptible(&self) -> bool {
        self.state == 'D'
    }

    /// The leader of its process group.
    pub fn group(&self) -> Option<Pid> {
        // The kernel shows -1 for a process that is being reaped.
        Pid::from_raw(self.group.max(0))
    }
}

fn from_ticks(ticks: u64) -> Duration {
    Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

/// A child's change of state, and what it and the children that it waited for have used.
#[derive(Clone, Copy, Debug)]
pub struct Waited {
    /// Which.
    pub pid: Pid,
    /// As `wait` gives it.
    pub status: ExitStatus,
    /// In user mode and in the kernel.
    pub cpu: Duration,
    /// The most memory that one of them has had in RAM.
    pub peak_bytes: u64,
}

/// Reaps any child that has ended, or takes the stop of any tracee. Does not block.
pub fn wait_any() -> io::Result<Option<Waited>> {
    // SAFETY: `rusage` has only integers.
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: both pointers are valid for the call.
    let pid = crate::checked(unsafe { libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage) })?;
    let time = |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
    let (cpu, peak_bytes) = (time(usage.ru_utime) + time(usage.ru_stime), (usage.ru_maxrss as u64) << 10);
    Ok(Pid::from_raw(pid).map(|pid| Waited { pid, status: ExitStatus::from_raw(status), cpu, peak_bytes }))
}

/// Whether a thread has exited, be it reaped or not.
pub fn is_dead(thread: Pid) -> bool {
    Stat::of(thread).is_none_or(|stat| matches!(stat.state, 'Z' | 'X'))
}

/// Whether the calling thread traces this one.
pub fn is_traced_here(thread: Pid) -> bool {
    let tracer = Status::of(thread).ok().and_then(|status| status.number("TracerPid"));
    tracer == Some(rustix::thread::gettid().as_raw_pid())
}

/// The threads of a process, oldest first. There are none once it is gone.
pub fn threads(process: Pid) -> Vec<Pid> {
    ids_in(&format!("/proc/{process}/task")).collect()
}

fn ids_in(directory: &str) -> impl Iterator<Item = Pid> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| parse_id(entry.file_name().to_str()?))
}

fn parse_id(digits: &str) -> Option<Pid> {
    Pid::from_raw(digits.parse().ok()?)
}

/// The children of `parent`, those not yet reaped included.
pub fn children(parent: Pid) -> Vec<Pid> {
    if fs::exists("/proc/thread-self/children").unwrap_or(false) {
        threads(parent)
            .into_iter()
            .filter_map(|thread| fs::read_to_string(format!("/proc/{parent}/task/{thread}/children")).ok())
            .flat_map(|list| list.split_ascii_whitespace().filter_map(parse_id).collect::<Vec<_>>())
            .collect()
    } else {
        ids_in("/proc")
            .filter(|&pid| Stat::of(pid).is_some_and(|stat| stat.parent == parent.as_raw_nonzero().get()))
            .collect()
    }
}

/// Every process below `ancestor`, parents before their children.
pub fn descendants(ancestor: Pid) -> Vec<Pid> {
    let mut found = children(ancestor);
    let mut next = 0;
    while let Some(&pid) = found.get(next) {
        found.extend(children(pid));
        next += 1;
    }
    found
}

/// Kills and reaps everything below this process but the `spared` children and theirs. Returns those
/// that are still there when `timeout` runs out, such as one that waits for a dead file server.
///
/// The caller must be a subreaper: each generation then becomes its children in turn, and the pid of an
/// unreaped child cannot pass to a stranger.
pub fn kill_descendants(spared: &[Pid], timeout: Duration) -> Vec<Pid> {
    let deadline = Instant::now() + timeout;
    let mut pause = Duration::from_micros(100);
    loop {
        let mut left = children(rustix::process::getpid());
        left.retain(|pid| !spared.contains(pid));
        if left.is_empty() || Instant::now() > deadline {
            return left;
        }
        for &pid in &left {
            let _ = rustix::process::kill_process_group(pid, Signal::KILL);
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        let reaped =
            |&&pid: &&Pid| !matches!(rustix::process::waitpid(Some(pid), WaitOptions::NOHANG), Ok(None));
        if left.iter().filter(reaped).count() == 0 {
            // A process lingers until its tracer has collected its threads, and an init until then for all below it.
            let family = descendants(rustix::process::getpid()).into_iter().flat_map(threads);
            for thread in family.filter(|thread| !spared.contains(thread) && is_traced_here(*thread)) {
                let _ = rustix::process::waitpid(Some(thread), WaitOptions::NOHANG);
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(10));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_process_that_is_being_reaped_is_in_no_group() {
        assert_eq!(
            super::Stat { state: 'X', parent: 0, group: -1, flags: 0, ticks: [0; 4], resident_pages: 0 }
                .group(),
            None
        );
    }
}
