//! Creates the namespaces in which restarted processes get their old pids, ids and clocks back.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::ptr;

use libc::{c_int, c_long};
use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags};
use rustix::process::{self, Pid, Signal};

use crate::checked;

/// How far a time namespace's clocks are ahead of the machine's, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClockOffsets {
    /// For `CLOCK_MONOTONIC`.
    pub monotonic: i64,
    /// For `CLOCK_BOOTTIME`.
    pub boottime: i64,
}

/// Where the machine's `/proc` is, in namespaces that were refused one of their own. Absent in others.
pub const HOST_PROC: &str = "/proc/.host";

const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);
const OFFSETS: &str = "/proc/self/timens_offsets";
const SECOND: i64 = 1_000_000_000;

/// Moves this single-threaded process into new mount, IPC and UTS namespaces, and its future children into
/// new pid and time namespaces as well. Without the privilege for that it first enters a user namespace, in
/// which it keeps its own ids and has every capability.
pub fn enter() -> io::Result<()> {
    const CLONE_NEWTIME: c_int = 0x80;
    let kinds =
        libc::CLONE_NEWNS | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | libc::CLONE_NEWPID | CLONE_NEWTIME;
    // SAFETY: none of these flags affects this process's memory or descriptors.
    let unshare = |flags| checked(unsafe { libc::unshare(flags) });
    if unshare(kinds).is_err() {
        let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
        unshare(libc::CLONE_NEWUSER | kinds)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    // The host's later mounts, an automounter's above all, should appear here; ours must not appear there.
    let propagation = libc::MS_REC | libc::MS_SLAVE;
    // SAFETY: the path is NUL-terminated, and a change of propagation ignores the null arguments.
    checked(unsafe { libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), propagation, ptr::null()) })
        .map(drop)
}

/// Moves the clocks of this process's future children. Possible only before the first of them exists.
pub fn advance_clocks(by: ClockOffsets) -> io::Result<()> {
    // A new namespace starts with the offsets of the one it was made in.
    let inherited = fs::read_to_string(OFFSETS)?;
    let mut text = String::new();
    for line in inherited.lines() {
        let [clock, seconds, nanoseconds] = line.split_whitespace().collect::<Vec<_>>()[..] else { continue };
        let number = |digits: &str| digits.parse::<i64>().map_err(io::Error::other);
        let step = if clock == "monotonic" { by.monotonic } else { by.boottime };
        let offset = number(seconds)? * SECOND + number(nanoseconds)? + step;
        text += &format!("{clock} {} {}\n", offset.div_euclid(SECOND), offset.rem_euclid(SECOND));
    }
    File::options().write(true).open(OFFSETS)?.write_all(text.as_bytes())
}

/// Starts a child that runs `work` and then sleeps until it is killed, at the latest by its parent's death.
///
/// `work` runs in a copy of this process. If there are other threads, it may allocate but must take no other
/// lock, since their locks are copied in whatever state they are in.
pub fn fork_sleeper(work: impl FnOnce()) -> io::Result<Pid> {
    let parent = process::getpid();
    // SAFETY: the child never returns into the caller's code, so nothing is dropped or flushed twice.
    let child = unsafe { libc::fork() };
    checked(child)?;
    Pid::from_raw(child).map(Ok).unwrap_or_else(|| {
        if process::set_parent_process_death_signal(Some(Signal::KILL)).is_err()
            || process::getppid() != Some(parent)
        {
            exit();
        }
        work_then_sleep(work)
    })
}

/// Starts the first process of the pid namespace that [`enter`] made, as a child of this process's parent.
///
/// It mounts a `/proc` that shows the namespace or, if that is refused, one with links to [`HOST_PROC`] and
/// no processes yet. It then closes every descriptor but those in `keep`, and runs `work`, which must use no
/// others. With all signals blocked, it reaps orphans until it is killed, which takes every process of the
/// namespace with it. The pid is returned even if it fails, since somebody has to reap it.
pub fn start_init(keep: &[RawFd], work: impl FnOnce()) -> io::Result<(Pid, io::Result<()>)> {
    let (mut report, mut reporter) = io::pipe()?;
    let flags = (libc::CLONE_PARENT | libc::SIGCHLD) as c_long;
    // s390x alone takes the stack before the flags.
    let (first, second) = if cfg!(target_arch = "s390x") { (0, flags) } else { (flags, 0) };
    // SAFETY: without CLONE_VM this is a fork, of a process that has one thread. The child starts none, so it
    // does not matter that the C library has not been told of it, and it never returns.
    let child = unsafe { libc::syscall(libc::SYS_clone, first, second, 0usize, 0usize, 0usize) } as c_int;
    checked(child)?;
    let Some(init) = Pid::from_raw(child) else {
        if let Err(error) = become_init() {
            let _ = reporter.write_all(&[error.raw_os_error().unwrap_or(libc::EIO) as u8]);
        }
        let mut keep = keep.to_vec();
        keep.sort_unstable();
        let mut first = 0;
        for kept in keep.into_iter().chain([RawFd::MAX]).map(c_long::from) {
            if first < kept {
                // SAFETY: nothing that owns one of these descriptors runs in this process again.
                unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0usize) };
            }
            first = kept + 1;
        }
        work_then_sleep(work)
    };
    drop(reporter);
    let mut errno = [0];
    let outcome = match io::Read::read(&mut report, &mut errno) {
        Ok(0) => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(errno[0].into())),
        Err(error) => Err(error),
    };
    Ok((init, outcome))
}

fn become_init() -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"rankrun-init")?;
    process::chdir(c"/")?;
    // SAFETY: this installs no handler. Children of a process that ignores SIGCHLD are reaped at once.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    match mount::mount(c"proc", c"/proc", c"proc", INERT, None) {
        // A new `/proc` would reveal what a container has covered, so a user namespace may not have one.
        Err(Errno::PERM) => link_to_host_proc(),
        mounted => Ok(mounted?),
    }
}

/// Moves `/proc` to [`HOST_PROC`] with all that covers it, and links its entries back, but for the processes.
fn link_to_host_proc() -> io::Result<()> {
    let whole =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let host = mount::open_tree(CWD, c"/proc", whole)?;
    mount::mount(c"tmpfs", c"/proc", c"tmpfs", INERT, c"mode=755")?;
    fs::create_dir(HOST_PROC)?;
    mount::move_mount(host, c"", CWD, HOST_PROC, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    for entry in fs::read_dir(HOST_PROC)? {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit) {
            symlink(entry.path(), Path::new("/proc").join(entry.file_name()))?;
        }
    }
    Ok(())
}

fn work_then_sleep(work: impl FnOnce()) -> ! {
    // So no inherited handler runs.
    crate::signal::with_all_blocked(|| {
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_ok() {
            loop {
                rustix::event::pause();
            }
        }
    });
    exit()
}

fn exit() -> ! {
    // SAFETY: ends the process at once, running none of the parent's exit handlers.
    unsafe { libc::_exit(1) }
}
