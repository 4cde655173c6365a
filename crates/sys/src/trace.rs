//! Stops, inspects and steers the threads of another process, with ptrace.

use std::io;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use libc::{c_int, c_long};
use rustix::process::Pid;

use crate::family::is_dead;

/// The kernel's `siginfo_t`, which has this size everywhere.
pub type SignalInfo = [u8; 128];

/// The registers of a thread come in sets, named by their ELF note types.
#[derive(Clone, Copy, Debug)]
pub enum RegisterSet {
    /// The general-purpose registers.
    General = 1,
    /// The x86 XSAVE area.
    X86Extended = 0x202,
}

/// Why a traced thread is not running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It was interrupted, stopped by job control, or has just been born.
    Halted,
    /// It is about to receive this signal, which is lost unless passed on when resuming.
    Signal(c_int),
    /// It is entering or leaving a system call.
    Syscall,
    /// It has created this thread or process, which is traced too.
    Spawned(Pid),
    /// It is dead. Its status is still there for [`Tracee::reap`] or any other `wait`.
    Exited,
}

impl Stop {
    /// The stop, other than for a birth, that `waitid` has given this `si_status` for.
    pub fn of(status: c_int) -> Self {
        match status >> 8 {
            0 if status == libc::SIGTRAP | 0x80 => Self::Syscall,
            0 => Self::Signal(status),
            _ => Self::Halted,
        }
    }
}

/// A thread's registration for restartable sequences.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Rseq {
    /// Where its area is, or 0 if it has none.
    pub area: u64,
    /// The area's length.
    pub length: u32,
    /// What precedes every abort handler.
    pub signature: u32,
    flags_and_padding: u64,
}

/// A thread that the calling thread traces. Most methods need it to be stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracee(Pid);

impl Tracee {
    /// Starts tracing a thread, without stopping it.
    pub fn seize(thread: Pid) -> io::Result<Self> {
        Self(thread).command(libc::PTRACE_SEIZE as _, libc::PTRACE_O_TRACESYSGOOD).map(|()| Self(thread))
    }

    /// Traces whatever it creates from now on, and has all of them killed if the tracer dies.
    pub fn follow_offspring(self) -> io::Result<()> {
        let offspring = libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_TRACEFORK;
        self.command(
            libc::PTRACE_SETOPTIONS as _,
            libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL | offspring,
        )
    }

    /// The tracee that [`Stop::Spawned`] announced.
    pub fn spawned(thread: Pid) -> Self {
        Self(thread)
    }

    /// Its thread id in the tracer's pid namespace.
    pub fn id(self) -> Pid {
        self.0
    }

    /// Asks it to stop. Any other stop that comes first cancels the request.
    pub fn interrupt(self) -> io::Result<()> {
        self.command(libc::PTRACE_INTERRUPT as _, 0)
    }

    /// Lets it run, delivering `signal` unless that is 0.
    pub fn resume(self, signal: c_int) -> io::Result<()> {
        self.command(libc::PTRACE_CONT as _, signal)
    }

    /// Like [`resume`](Self::resume), but only until it next enters or leaves a system call.
    pub fn resume_until_syscall(self, signal: c_int) -> io::Result<()> {
        self.command(libc::PTRACE_SYSCALL as _, signal)
    }

    /// Lets it go. On its way out the kernel looks for signals, and restarts an interrupted call.
    pub fn detach(self) -> io::Result<()> {
        self.detach_with(0)
    }

    /// The same, and delivers `signal` unless that is 0.
    pub fn detach_with(self, signal: c_int) -> io::Result<()> {
        self.command(libc::PTRACE_DETACH as _, signal)
    }

    /// Waits for its next stop. Blocks forever on a dead leader whose other threads are not yet reaped.
    pub fn wait(self) -> io::Result<Stop> {
        loop {
            if let Some(stop) = self.next_stop(0)? {
                return Ok(stop);
            }
        }
    }

    /// Waits until `deadline` for its next stop. Unlike [`wait`](Self::wait), this notices a dead leader whose
    /// other threads are not yet reaped.
    pub fn wait_until(self, deadline: Option<Instant>) -> io::Result<Option<Stop>> {
        const SPIN: Duration = Duration::from_micros(100);
        const LONGEST_PAUSE: Duration = Duration::from_millis(5);
        let start = Instant::now();
        loop {
            if let stop @ Some(_) = self.poll()? {
                return Ok(stop);
            }
            match start.elapsed() {
                waited if waited < SPIN => std::hint::spin_loop(),
                waited if waited > LONGEST_PAUSE && is_dead(self.0) => return Ok(Some(Stop::Exited)),
                waited if deadline.is_some_and(|deadline| start + waited > deadline) => return Ok(None),
                waited => std::thread::sleep((waited / 8).min(LONGEST_PAUSE)),
            }
        }
    }

    /// Its next stop, if that has happened.
    pub fn poll(self) -> io::Result<Option<Stop>> {
        self.next_stop(libc::WNOHANG)
    }

    /// Waits for its death and collects it. Unless it is the tracer's child, its parent is told in turn.
    pub fn reap(self) -> io::Result<()> {
        while let Some((libc::CLD_TRAPPED, _)) = self.wait_id(libc::WEXITED)? {}
        Ok(())
    }

    /// Reads a set of registers, and returns how many bytes it has.
    pub fn registers(self, set: RegisterSet, buffer: &mut [u8]) -> io::Result<usize> {
        let mut vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: the kernel writes at most `iov_len` bytes to `buffer`, and the new length to `vector`.
        unsafe { self.request(libc::PTRACE_GETREGSET as _, set as usize, &raw mut vector as usize) }?;
        Ok(vector.iov_len)
    }

    /// Replaces a set of registers.
    pub fn set_registers(self, set: RegisterSet, bytes: &[u8]) -> io::Result<()> {
        let mut vector = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: the kernel only reads `bytes`, and writes only to `vector`.
        unsafe { self.request(libc::PTRACE_SETREGSET as _, set as usize, &raw mut vector as usize) }.map(drop)
    }

    /// Its blocked signals. Inside a call like `ppoll`, this is the mask to return to afterwards.
    pub fn signal_mask(self) -> io::Result<u64> {
        let mut mask = 0u64;
        // SAFETY: the kernel writes the stated number of bytes to `mask`.
        unsafe { self.request(GET_SIGNAL_MASK, size_of_val(&mask), &raw mut mask as usize) }?;
        Ok(mask)
    }

    /// Replaces its blocked signals.
    pub fn set_signal_mask(self, mask: u64) -> io::Result<()> {
        // SAFETY: the kernel reads the stated number of bytes from `mask`.
        unsafe { self.request(SET_SIGNAL_MASK, size_of_val(&mask), &raw const mask as usize) }.map(drop)
    }

    /// The signals queued for this thread, or for its whole process, oldest first. They stay queued.
    pub fn queued_signals(self, of_process: bool) -> io::Result<Vec<SignalInfo>> {
        #[repr(C)]
        struct Selection {
            offset: u64,
            flags: u32,
            count: i32,
        }
        let mut queue = Vec::new();
        loop {
            let selection = Selection { offset: queue.len() as u64, flags: of_process.into(), count: 1 };
            let mut info: SignalInfo = [0; _];
            // SAFETY: the kernel reads `selection`, and writes at most one `siginfo_t` to `info`.
            match unsafe {
                self.request(PEEK_SIGNALS, &raw const selection as usize, &raw mut info as usize)
            }? {
                0 => return Ok(queue),
                _ => queue.push(info),
            }
        }
    }

    /// Whether a signal has stopped its process, or a pending `SIGSTOP` is about to. Ask at a [`Stop::Halted`].
    pub fn is_suspended(self) -> io::Result<bool> {
        let mut halt: SignalInfo = [0; _];
        // SAFETY: the kernel writes one `siginfo_t` to `halt`.
        unsafe { self.request(libc::PTRACE_GETSIGINFO as _, 0, &raw mut halt as usize) }?;
        let number = |info: &SignalInfo| c_int::from_ne_bytes([info[0], info[1], info[2], info[3]]);
        let pending = [self.queued_signals(true)?, self.queued_signals(false)?].concat();
        Ok(number(&halt) != libc::SIGTRAP || pending.iter().any(|info| number(info) == libc::SIGSTOP))
    }

    /// Its registration for restartable sequences. Needs Linux 5.13.
    pub fn rseq(self) -> io::Result<Rseq> {
        let mut rseq = Rseq::default();
        // SAFETY: the kernel writes at most the stated number of bytes to `rseq`, whose fields are integers.
        unsafe { self.request(GET_RSEQ, size_of_val(&rseq), &raw mut rseq as usize) }?;
        Ok(rseq)
    }

    fn next_stop(self, flags: c_int) -> io::Result<Option<Stop>> {
        // Look first and take only stops, so that an exit status stays for whoever reaps.
        match self.wait_id(libc::WEXITED | libc::WNOWAIT | flags)? {
            None => return Ok(None),
            Some((libc::CLD_EXITED | libc::CLD_KILLED | libc::CLD_DUMPED, _)) => {
                return Ok(Some(Stop::Exited));
            }
            Some(_) => {}
        }
        let status = match self.wait_id(libc::WSTOPPED | libc::WNOHANG) {
            Ok(Some((_, status))) => status,
            // It was killed between the two calls, which the next look will show.
            Ok(None) | Err(_) => return Ok(None),
        };
        Ok(Some(match status >> 8 {
            libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK => {
                let mut child: libc::c_ulong = 0;
                // SAFETY: the kernel writes one unsigned long to `child`.
                unsafe { self.request(libc::PTRACE_GETEVENTMSG as _, 0, &raw mut child as usize) }?;
                Stop::Spawned(Pid::from_raw(child as i32).ok_or(io::ErrorKind::InvalidData)?)
            }
            _ => Stop::of(status),
        }))
    }

    /// Returns `si_code` and `si_status`. A tracer is told of stops whether or not it asks for them.
    fn wait_id(self, flags: c_int) -> io::Result<Option<(c_int, c_int)>> {
        let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
        let id = self.0.as_raw_pid() as libc::id_t;
        // SAFETY: `info` has room for the `siginfo_t` that the kernel writes.
        while unsafe { libc::waitid(libc::P_PID, id, info.as_mut_ptr(), flags | libc::__WALL) } < 0 {
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        // SAFETY: `info` was zeroed, and `waitid` fills in exactly the fields that are read here.
        Ok(unsafe {
            let info = info.assume_init();
            (info.si_pid() != 0).then(|| (info.si_code, info.si_status()))
        })
    }

    fn command(self, request: c_long, value: c_int) -> io::Result<()> {
        // SAFETY: every request sent this way takes a plain number, and touches none of our memory.
        unsafe { self.request(request, 0, value as usize) }.map(drop)
    }

    /// # Safety
    /// Where `request` takes `address` or `data` as a pointer into this process, it must be valid for that.
    unsafe fn request(self, request: c_long, address: usize, data: usize) -> io::Result<c_long> {
        // SAFETY: the caller vouches for the pointers.
        match unsafe {
            libc::syscall(libc::SYS_ptrace, request, self.0.as_raw_pid() as c_long, address, data)
        } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result),
        }
    }
}

// Not every C library's bindings have these.
const PEEK_SIGNALS: c_long = 0x4209;
const GET_SIGNAL_MASK: c_long = 0x420a;
const SET_SIGNAL_MASK: c_long = 0x420b;
const GET_RSEQ: c_long = 0x420f;
