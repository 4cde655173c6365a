//! Has another process answer chosen system calls, with seccomp's user notification.

mod enrolment;
mod filter;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{c_long, seccomp_data};
use rustix::io::Errno;
use rustix::process::Pid;

pub use self::enrolment::{Enrolled, Enrolment, Enrolments, Relayed};
pub use self::filter::{Filter, Rule, Test};
use crate::checked;

/// The supervisor's end of a filter. It is readable while a call waits to be received.
#[derive(Debug)]
pub struct Trap(OwnedFd);

/// A system call whose thread waits for an answer, or did until a signal interrupted it.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    id: u64,
    /// The caller, if it is in the supervisor's pid namespace.
    pub thread: Option<Pid>,
    /// Which call it is.
    pub number: c_long,
    /// Its arguments.
    pub arguments: [u64; 6],
}

/// What a signal does to a call that the supervisor has received.
#[derive(Clone, Copy, Debug)]
pub enum Wait {
    /// It interrupts the call.
    Interruptible,
    /// It waits for the answer, unless it kills. Before Linux 5.19 it interrupts the call.
    Killable,
}

/// What becomes of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The kernel makes it after all.
    Proceed,
    /// It returns 0.
    Done,
    /// It returns this.
    Value(i64),
    /// It fails.
    Fail(Errno),
    /// It is interrupted, as a blocking call is. Only for a thread that has a signal or a stop pending.
    Interrupted,
}

impl Trap {
    /// Puts this thread and all its future offspring under `filter`, for good. Needs Linux 5.14. A thread without
    /// `CAP_SYS_ADMIN` in its user namespace also gives up gaining privileges. Allocates nothing.
    pub fn install(filter: &Filter, wait: Wait) -> Result<Self, Errno> {
        let program = libc::sock_fprog { len: filter.0.len() as u16, filter: filter.0.as_ptr().cast_mut() };
        let attempt = |flags: libc::c_ulong| {
            // This is no sandbox, so older kernels need not slow the thread down as they would one.
            let flags = flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
            let mode = libc::SECCOMP_SET_MODE_FILTER as c_long;
            // SAFETY: the kernel only reads `program` and the instructions that it points to.
            checked(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) })
                .map_err(errno)
        };
        let unprivileged = |flags| match attempt(flags) {
            Err(Errno::ACCESS) => rustix::thread::set_no_new_privs(true).and_then(|()| attempt(flags)),
            outcome => outcome,
        };
        let number = match wait {
            Wait::Interruptible => unprivileged(0),
            Wait::Killable => {
                unprivileged(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|_| unprivileged(0))
            }
        }?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(number as _) }))
    }

    /// Whether the kernel has all that a trap needs, which it does from Linux 5.14 on.
    pub fn is_supported(&self) -> bool {
        // The kernel looks at the flags before it finds that there is no such call.
        let nobody = Call { id: 0, thread: None, number: 0, arguments: [0; 6] };
        self.answer_with(&nobody, self.as_fd(), true) != Err(Errno::INVAL)
    }

    /// Has a caller hand its CPU straight to the supervisor, and get it back. Ignored before Linux 6.6.
    pub fn share_cpu(&self) {
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        // SAFETY: this request takes its flags by value.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
    }

    /// Takes the next call. Blocks unless the trap is readable, and fails if the call has been interrupted.
    pub fn receive(&self) -> Result<Call, Errno> {
        let data = seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut notice = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: this request writes one `seccomp_notif`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notice) }?;
        let (thread, number) = (Pid::from_raw(notice.pid as i32), notice.data.nr.into());
        Ok(Call { id: notice.id, thread, number, arguments: notice.data.args })
    }

    /// Whether its thread still waits, and so whether its id and its pointers still mean what they did.
    pub fn is_waiting(&self, call: &Call) -> bool {
        // SAFETY: this request reads one u64.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }) }.is_ok()
    }

    /// Ends a call. If a signal gets there first the answer is lost, unnoticed, and the call may come again.
    pub fn answer(&self, call: &Call, answer: Answer) {
        const ERESTARTSYS: i32 = 512;
        let (error, flags) = match answer {
            Answer::Proceed => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Answer::Done | Answer::Value(_) => (0, 0),
            Answer::Fail(error) => (-error.raw_os_error(), 0),
            Answer::Interrupted => (-ERESTARTSYS, 0),
        };
        let val = if let Answer::Value(value) = answer { value } else { 0 };
        let mut response = libc::seccomp_notif_resp { id: call.id, val, error, flags };
        // SAFETY: this request reads one `seccomp_notif_resp`.
        let _ = unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    /// Makes a call return a new descriptor for `file`. Either both happen or, with an error, neither.
    pub fn answer_with(&self, call: &Call, file: BorrowedFd, close_on_exec: bool) -> Result<(), Errno> {
        self.add(call, file, (libc::SECCOMP_ADDFD_FLAG_SEND, 0), close_on_exec).map(drop)
    }

    /// Gives a caller, which waits on, a descriptor for `file`: `number`, or else the lowest that is free. Returns
    /// which.
    pub fn give(
        &self,
        call: &Call,
        file: BorrowedFd,
        number: Option<u32>,
        close_on_exec: bool,
    ) -> Result<i32, Errno> {
        self.add(
            call,
            file,
            number.map_or((0, 0), |number| (libc::SECCOMP_ADDFD_FLAG_SETFD, number)),
            close_on_exec,
        )
    }

    fn add(
        &self,
        call: &Call,
        file: BorrowedFd,
        (flags, number): (libc::c_ulong, u32),
        close_on_exec: bool,
    ) -> Result<i32, Errno> {
        let mut gift = libc::seccomp_notif_addfd {
            id: call.id,
            flags: flags as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: number,
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: this request reads one `seccomp_notif_addfd`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut gift) }
    }

    /// # Safety
    /// `T` must be the type that `request` reads or writes.
    unsafe fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i32, Errno> {
        // SAFETY: the caller vouches for the type, and the reference for the memory.
        let outcome =
            checked(unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) });
        outcome.map_err(errno)
    }
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

impl Call {
    /// The call as bytes, for another process that holds the same trap and knows its thread as `thread`.
    pub fn to_bytes(&self, thread: Option<Pid>) -> [u8; 72] {
        let [a, b, c, d, e, f] = self.arguments;
        bytemuck::cast([self.id, Pid::as_raw(thread) as u64, self.number as u64, a, b, c, d, e, f])
    }

    /// Reverses [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 72]) -> Self {
        let [id, thread, number, arguments @ ..]: [u64; 9] = bytemuck::cast(bytes);
        Self { id, thread: Pid::from_raw(thread as i32), number: number as c_long, arguments }
    }
}

impl AsFd for Trap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Trap {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}
