//! Which system calls are trapped.
//!
//! A filter sees a descriptor's number but not what it is, and MPI moves its data with `write` and `writev`. So those
//! are trapped on a range of numbers that programs seldom reach, into which the files that need it are opened.

use std::ops::Range;

use libc::c_long;
use rustix::io::Errno;
use sys::seccomp::Rule;
use sys::seccomp::Test::{AtLeast, Below, HasAny, HasNone, Is, IsNot, Negative};

/// Within the usual limit on open files, and fit for `select`.
pub const WATCHED: Range<u32> = 896..1024;

// The C library's bindings lack these. They have the same numbers on every architecture.
pub const FCHMODAT2: c_long = 452;
pub const SETXATTRAT: c_long = 463;
pub const REMOVEXATTRAT: c_long = 466;

/// After these, a process may see other files than its supervisor does, or be allowed fewer.
pub const CONFINING: [c_long; 6] = [
    libc::SYS_chroot,
    libc::SYS_pivot_root,
    libc::SYS_setns,
    libc::SYS_mount,
    libc::SYS_move_mount,
    libc::SYS_landlock_restrict_self,
];

const ALWAYS: &[c_long] = &[
    libc::SYS_pwrite64,
    libc::SYS_pwritev,
    libc::SYS_pwritev2,
    libc::SYS_sendfile,
    libc::SYS_splice,
    libc::SYS_copy_file_range,
    libc::SYS_openat2,
    libc::SYS_truncate,
    libc::SYS_ftruncate,
    libc::SYS_fallocate,
    libc::SYS_fsync,
    libc::SYS_fdatasync,
    libc::SYS_sync_file_range,
    libc::SYS_syncfs,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_symlinkat,
    libc::SYS_linkat,
    libc::SYS_bind,
    libc::SYS_unlinkat,
    libc::SYS_renameat,
    libc::SYS_renameat2,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    FCHMODAT2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    SETXATTRAT,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
    REMOVEXATTRAT,
];

/// Newer architectures have only the forms that take a directory.
#[cfg(target_arch = "x86_64")]
const OLD_FORMS: &[c_long] = &[
    libc::SYS_creat,
    libc::SYS_mkdir,
    libc::SYS_mknod,
    libc::SYS_symlink,
    libc::SYS_link,
    libc::SYS_unlink,
    libc::SYS_rmdir,
    libc::SYS_rename,
    libc::SYS_chmod,
    libc::SYS_chown,
    libc::SYS_lchown,
    libc::SYS_utime,
    libc::SYS_utimes,
    libc::SYS_futimesat,
];

const WRITING: u32 = (libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC) as u32;

/// The most frequent calls come first.
pub fn all() -> Vec<Rule> {
    let (low, high) = (AtLeast(0, WATCHED.start), Below(0, WATCHED.end));
    let shared_file = [HasAny(3, libc::MAP_SHARED as u32), HasNone(3, libc::MAP_ANONYMOUS as u32)];
    let mut rules = vec![
        Rule::trap(libc::SYS_writev, &[low, high]),
        Rule::trap(libc::SYS_write, &[low, high]),
        Rule::trap(libc::SYS_mmap, &shared_file),
        Rule::trap(libc::SYS_mprotect, &[HasAny(2, libc::PROT_WRITE as u32)]),
        Rule::trap(libc::SYS_pkey_mprotect, &[HasAny(2, libc::PROT_WRITE as u32)]),
        Rule::trap(libc::SYS_openat, &[HasAny(2, WRITING)]),
        // Only a seek that may go backwards matters, and only where the writes after it will not be seen.
        Rule::allow(libc::SYS_lseek, &[low, high]),
        Rule::trap(libc::SYS_lseek, &[Negative(1)]),
        Rule::trap(libc::SYS_lseek, &[IsNot(2, libc::SEEK_CUR as u32), IsNot(2, libc::SEEK_END as u32)]),
        Rule::trap(libc::SYS_ioctl, &[Is(1, libc::FICLONE as u32)]),
        Rule::trap(libc::SYS_ioctl, &[Is(1, libc::FICLONERANGE as u32)]),
        Rule::trap(libc::SYS_fcntl, &[low, high, Is(1, libc::F_DUPFD as u32)]),
        Rule::trap(libc::SYS_fcntl, &[low, high, Is(1, libc::F_DUPFD_CLOEXEC as u32)]),
        Rule::trap(libc::SYS_dup, &[low, high]),
        Rule::trap(libc::SYS_dup3, &[low, high]),
        Rule::trap(libc::SYS_mq_open, &[HasAny(1, libc::O_CREAT as u32)]),
        Rule::trap(libc::SYS_mq_unlink, &[]),
        // Their writes pass no filter. Libraries fall back on plain calls, which also keeps the job fit to be saved.
        Rule::refuse(libc::SYS_io_uring_setup, Errno::NOSYS),
        Rule::refuse(libc::SYS_io_setup, Errno::NOSYS),
    ];
    rules.extend(ALWAYS.iter().chain(&CONFINING).map(|&call| Rule::trap(call, &[])));
    #[cfg(target_arch = "x86_64")]
    {
        rules.push(Rule::trap(libc::SYS_rt_sigreturn, &[]));
        rules.push(Rule::trap(libc::SYS_open, &[HasAny(1, WRITING)]));
        rules.push(Rule::trap(libc::SYS_dup2, &[low, high]));
        rules.extend(OLD_FORMS.iter().map(|&call| Rule::trap(call, &[])));
    }
    rules
}
