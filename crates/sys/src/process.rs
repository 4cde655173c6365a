//! Making processes, and what they inherit.

use std::ffi::c_ulong;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use rustix::process::{Pid, Resource, Rlimit, Signal};

use crate::checked;
use crate::seccomp::Enrolment;

/// Forks. The parent gets the child's pid, and the child gets `None`.
///
/// Refused in a process with several threads, whose child could inherit a held lock.
pub fn fork() -> io::Result<Option<Pid>> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("cannot fork a process that has threads"));
    }
    // SAFETY: this is the only thread, so the child's copy of memory is consistent.
    checked(unsafe { libc::fork() }).map(Pid::from_raw)
}

/// Keeps the descriptors that this process inherited, other than the standard three, from its children.
pub fn seal_inherited_descriptors() -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        if let Some(fd @ 3..) = entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok()) {
            // SAFETY: setting a descriptor's flag touches no memory and closes nothing.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// Raises this process's limit on open files as far as it may go, and returns the old limit.
pub fn raise_file_limit() -> Rlimit {
    let old = rustix::process::getrlimit(Resource::Nofile);
    // With the old limit, whatever runs out of descriptors says so itself.
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: old.maximum, ..old });
    old
}

/// The soft and the hard limit of one of this user's processes on the `resource` with this number.
pub fn limit_of(process: Pid, resource: u64) -> io::Result<[u64; 2]> {
    let (pid, mut limit) = (libc::c_long::from(process.as_raw_pid()), [0u64; 2]);
    // SAFETY: the kernel writes two words to `limit`, and is given none to set.
    checked(unsafe { libc::syscall(libc::SYS_prlimit64, pid, resource, 0usize, &raw mut limit) })?;
    Ok(limit)
}

/// Has the allocator keep a few MiB that are freed. By default it hands buffers the size of a flood's back to the
/// kernel, and each page of the next costs a fault.
pub fn recycle_buffers() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, 2 << 20), (libc::M_TRIM_THRESHOLD, 8 << 20)] {
        // SAFETY: this only tunes the allocator, which allows it at any time.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

/// The CPUs on which this process may run.
pub fn allowed_cpus() -> io::Result<Vec<u32>> {
    let mut allowed = CpuSet::of(&[]);
    // SAFETY: the kernel writes at most the stated number of bytes, and the C library clears the rest of them.
    checked(unsafe { libc::sched_getaffinity(0, size_of_val(&allowed.0), allowed.0.as_mut_ptr().cast()) })?;
    Ok(allowed.cpus())
}

/// Confines every thread of a process to `cpus`, as far as that is allowed.
pub fn bind(process: Pid, cpus: &[u32]) {
    let cpus = CpuSet::of(cpus);
    for thread in crate::family::threads(process) {
        let _ = cpus.confine(Some(thread));
    }
}

/// The C library's has room for 1024 CPUs, and the kernel refuses to fill that on a machine that could have more.
struct CpuSet([c_ulong; (MAX_CPUS / c_ulong::BITS) as usize]);

/// The most that Linux can be built for.
const MAX_CPUS: u32 = 8192;

impl CpuSet {
    fn of(cpus: &[u32]) -> Self {
        let mut words = [0; _];
        for cpu in cpus.iter().filter(|&&cpu| cpu < MAX_CPUS) {
            words[(cpu / c_ulong::BITS) as usize] |= 1 << (cpu % c_ulong::BITS);
        }
        Self(words)
    }

    fn cpus(&self) -> Vec<u32> {
        (0..MAX_CPUS)
            .filter(|cpu| self.0[(cpu / c_ulong::BITS) as usize] >> (cpu % c_ulong::BITS) & 1 == 1)
            .collect()
    }

    /// `None` is the calling thread.
    fn confine(&self, thread: Option<Pid>) -> io::Result<()> {
        // SAFETY: the kernel reads at most the stated number of bytes.
        checked(unsafe {
            libc::sched_setaffinity(Pid::as_raw(thread), size_of_val(&self.0), self.0.as_ptr().cast())
        })
        .map(drop)
    }
}

/// How a child differs from its parent, beyond what [`Command`] can say. Every child starts with no
/// signal blocked or ignored.
#[derive(Debug, Default)]
pub struct Setup {
    /// Leave the parent's session, and so its terminal.
    pub new_session: bool,
    /// Be killed when the parent dies.
    pub die_with_parent: bool,
    /// The limit on open files.
    pub file_limit: Option<Rlimit>,
    /// The CPUs to run on; empty to keep the parent's.
    pub cpus: Vec<u32>,
    /// One descriptor to pass on, and its number in the child.
    pub descriptor: Option<(OwnedFd, RawFd)>,
    /// The supervisor that is to answer some of its system calls.
    pub supervisor: Option<Arc<Enrolment>>,
}

impl Setup {
    /// Makes `command` start its process this way.
    pub fn apply(self, command: &mut Command) {
        // SAFETY: the closure makes system calls only. It neither allocates nor takes a lock.
        unsafe { command.pre_exec(self.in_child()) };
    }

    /// What a child of this process has to call before `exec`.
    pub(crate) fn in_child(self) -> impl FnMut() -> io::Result<()> + Send + Sync {
        let parent = rustix::process::getpid();
        let cpus = CpuSet::of(&self.cpus);
        move || {
            if self.new_session {
                rustix::process::setsid()?;
            }
            if self.die_with_parent {
                rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
                if rustix::process::getppid() != Some(parent) {
                    return Err(io::ErrorKind::BrokenPipe.into());
                }
            }
            // Before the descriptor is placed, which may take the number of the supervisor's socket.
            if let Some(supervisor) = &self.supervisor {
                supervisor.enrol_alone()?;
            }
            if let Some((fd, number)) = &self.descriptor {
                // SAFETY: the child is about to exec, and nothing in it uses `number` before then. Under a
                // `Command` that may be the error pipe, whose loss only hides why an exec failed.
                checked(unsafe { libc::dup2(fd.as_raw_fd(), *number) })?;
                // SAFETY: sets a flag only. `dup2` leaves it alone when both numbers are the same.
                checked(unsafe { libc::fcntl(*number, libc::F_SETFD, 0) })?;
            }
            if let Some(limit) = self.file_limit {
                rustix::process::setrlimit(Resource::Nofile, limit)?;
            }
            if !self.cpus.is_empty() {
                cpus.confine(None)?;
            }
            crate::signal::reset_all();
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_holds_cpus_beyond_1024_and_the_kernel_takes_it() {
        let allowed = allowed_cpus().unwrap();
        let set = CpuSet::of(&[allowed[0], MAX_CPUS - 1]);
        assert_eq!(set.cpus(), [allowed[0], MAX_CPUS - 1]);
        set.confine(None).unwrap();
        assert_eq!(allowed_cpus().unwrap(), [allowed[0]]);
    }
}
