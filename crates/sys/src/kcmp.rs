//! Tells whether descriptors refer to the same open file description, with kcmp(2).

use std::cmp::Ordering;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use libc::{c_int, c_long};
use rustix::process::{Pid, getpid};

use crate::checked;

/// Orders open file descriptions. Descriptors that are equal share one, and so one offset and one set of flags.
pub fn compare_descriptions(a: BorrowedFd, b: BorrowedFd) -> io::Result<Ordering> {
    const KCMP_FILE: c_long = 0;
    let me = getpid().as_raw_pid() as c_long;
    // SAFETY: this comparison takes only numbers.
    let order = unsafe {
        libc::syscall(libc::SYS_kcmp, me, me, KCMP_FILE, a.as_raw_fd() as c_long, b.as_raw_fd() as c_long)
    };
    Ok(match checked(order as c_int)? {
        0 => Ordering::Equal,
        1 => Ordering::Less,
        _ => Ordering::Greater,
    })
}

/// Whether, in `process`, `number` still means the file that was added to `epoll` under that number.
pub fn epoll_still_watches(process: Pid, epoll: RawFd, number: RawFd) -> bool {
    const KCMP_EPOLL_TFD: c_long = 7;
    let (pid, slot) = (process.as_raw_pid() as c_long, [epoll, number, 0]);
    // SAFETY: `slot` has the layout of the `kcmp_epoll_slot` that the kernel reads.
    unsafe { libc::syscall(libc::SYS_kcmp, pid, pid, KCMP_EPOLL_TFD, number as c_long, slot.as_ptr()) == 0 }
}
