//! Has another process answer chosen system calls, with seccomp's user notification.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_long, seccomp_data, sock_filter};
use rustix::io::Errno;
use rustix::process::Pid;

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

/// What becomes of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The kernel makes it after all.
    Proceed,
    /// It returns 0.
    Done,
    /// It fails.
    Fail(Errno),
}

impl Trap {
    /// Traps `calls`, and `ioctl` with these `requests`, in this thread and all its future offspring, for
    /// good. `architecture` is the `AUDIT_ARCH` value that the numbers belong to. Needs `CAP_SYS_ADMIN` in
    /// the thread's own user namespace, and Linux 5.14.
    pub fn install(architecture: u32, calls: &[c_long], requests: &[u32]) -> io::Result<Self> {
        let mut filter = filter(architecture, calls, requests)?;
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // This is no sandbox, so older kernels need not slow the thread down as they would one.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        let mode = libc::SECCOMP_SET_MODE_FILTER as c_long;
        // SAFETY: the kernel only reads `program` and the instructions that it points to.
        let number = checked(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let trap = Self(unsafe { OwnedFd::from_raw_fd(number as _) });

        // The kernel looks at the flags before it finds that there is no such call.
        match trap.answer_with(
            &Call { id: 0, thread: None, number: 0, arguments: [0; 6] },
            trap.as_fd(),
            true,
        ) {
            Err(Errno::INVAL) => Err(io::Error::other("the kernel is older than Linux 5.14")),
            _ => Ok(trap),
        }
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
        let (error, flags) = match answer {
            Answer::Proceed => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Answer::Done => (0, 0),
            Answer::Fail(error) => (-error.raw_os_error(), 0),
        };
        let mut response = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
        // SAFETY: this request reads one `seccomp_notif_resp`.
        let _ = unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    /// Makes a call return a new descriptor for `file`. Either both happen or, with an error, neither.
    pub fn answer_with(&self, call: &Call, file: BorrowedFd, close_on_exec: bool) -> Result<(), Errno> {
        let mut gift = libc::seccomp_notif_addfd {
            id: call.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: this request reads one `seccomp_notif_addfd`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut gift) }
    }

    /// # Safety
    /// `T` must be the type that `request` reads or writes.
    unsafe fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<(), Errno> {
        // SAFETY: the caller vouches for the type, and the reference for the memory.
        let outcome =
            checked(unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) });
        outcome.map(drop).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}

fn filter(architecture: u32, calls: &[c_long], requests: &[u32]) -> io::Result<Vec<sock_filter>> {
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let request = offset_of!(seccomp_data, args) + if cfg!(target_endian = "big") { 12 } else { 8 };

    // Jumps count the steps that they skip, so the program is built from its end.
    let mut backwards =
        [libc::SECCOMP_RET_USER_NOTIF, libc::SECCOMP_RET_ALLOW].map(|end| step(BPF_RET, end, 0, 0)).to_vec();
    let test = |steps: &mut Vec<sock_filter>, value: u32, trap_if_equal: bool| {
        let to_trap = u8::try_from(steps.len() - 1).map_err(io::Error::other)?;
        let (equal, unequal) = if trap_if_equal { (to_trap, 0) } else { (0, to_trap - 1) };
        steps.push(step(BPF_JMP | BPF_JEQ, value, equal, unequal));
        io::Result::Ok(())
    };
    requests.iter().try_for_each(|&request| test(&mut backwards, request, true))?;
    backwards.push(load(request));
    test(&mut backwards, libc::SYS_ioctl as u32, false)?;
    calls.iter().try_for_each(|&call| test(&mut backwards, call as u32, true))?;
    backwards.push(load(offset_of!(seccomp_data, nr)));
    test(&mut backwards, architecture, false)?;
    backwards.push(load(offset_of!(seccomp_data, arch)));
    Ok(backwards.into_iter().rev().collect())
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
