//! Stops, inspects and steers the threads of another process, with ptrace.

use std::io;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use libc::{c_int, c_long};
use rustix::process::Pid;

use crate::family::is_dead;

/// The kernel's `siginfo_t`, which has this size everywhere.
pub type SignalInfo = [u8; 128];

/// Which signal it is.
pub fn signal_number(info: &SignalInfo) -> c_int {
    c_int::from_ne_bytes(info.as_chunks().0[0])
}

/// The user who has sent it with `kill`, if anybody has.
pub fn signal_sender(info: &SignalInfo) -> Option<u32> {
    // SAFETY: a `siginfo_t` has this size, and is valid with any bytes. The user is there for this code.
    unsafe {
        let info: libc::siginfo_t = std::mem::transmute(*info);
        (info.si_code == libc::SI_USER).then(|| info.si_uid())
    }
}

/// Whether a signal comes from [`Tracee::set_breakpoint`].
pub fn is_breakpoint(info: &SignalInfo) -> bool {
    let word = |index: usize| c_int::from_ne_bytes(info.as_chunks().0[index]);
    (word(0), word(2)) == (libc::SIGTRAP, libc::TRAP_HWBKPT)
}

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

    /// Starts tracing a thread and [all its offspring](Self::follow_all_offspring), without stopping it.
    pub fn seize_with_offspring(thread: Pid) -> io::Result<Self> {
        Self(thread).command(libc::PTRACE_SEIZE as _, ALL_OFFSPRING).map(|()| Self(thread))
    }

    /// Traces whatever it creates from now on, and has all of them killed if the tracer dies.
    pub fn follow_offspring(self) -> io::Result<()> {
        let offspring = libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_TRACEFORK;
        self.command(
            libc::PTRACE_SETOPTIONS as _,
            libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL | offspring,
        )
    }

    /// Traces whatever it creates from now on, through `vfork` too. All of them outlive the tracer.
    pub fn follow_all_offspring(self) -> io::Result<()> {
        self.command(libc::PTRACE_SETOPTIONS as _, ALL_OFFSPRING)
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

    /// Lets it run on from a [`Stop::Halted`], or stay suspended until `SIGCONT` if job control has stopped it.
    pub fn resume_unless_suspended(self) -> io::Result<()> {
        match signal_number(&self.signal_info()?) {
            libc::SIGTRAP => self.resume(0),
            _ => self.command(libc::PTRACE_LISTEN as _, 0),
        }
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

    /// Gives it a SIGTRAP before it runs the instruction at `address`, or no longer does. That changes none of its memory,
    /// and outlasts the tracing.
    #[cfg(target_arch = "x86_64")]
    pub fn set_breakpoint(self, address: Option<u64>) -> io::Result<()> {
        let set = |register: usize, value: u64| {
            let offset = std::mem::offset_of!(libc::user, u_debugreg) + 8 * register;
            // SAFETY: both arguments are plain numbers.
            unsafe { self.request(libc::PTRACE_POKEUSER as _, offset, value as usize) }.map(drop)
        };
        address.map_or(Ok(()), |address| set(0, address))?;
        set(7, address.is_some().into())
    }

    /// Elsewhere there are no such breakpoints yet.
    #[cfg(not(target_arch = "x86_64"))]
    pub fn set_breakpoint(self, address: Option<u64>) -> io::Result<()> {
        address.map_or(Ok(()), |_| Err(io::ErrorKind::Unsupported.into()))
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
        let halt = signal_number(&self.signal_info()?);
        let pending = [self.queued_signals(true)?, self.queued_signals(false)?].concat();
        Ok(halt != libc::SIGTRAP || pending.iter().any(|info| signal_number(info) == libc::SIGSTOP))
    }

    /// The signal at which it has stopped.
    pub fn signal_info(self) -> io::Result<SignalInfo> {
        let mut info: SignalInfo = [0; _];
        // SAFETY: the kernel writes one `siginfo_t` to `info`.
        unsafe { self.request(libc::PTRACE_GETSIGINFO as _, 0, &raw mut info as usize) }.map(|_| info)
    }

    /// The stop that it is in, for which `waitid` has given this `si_status`.
    pub fn stop_of(self, status: c_int) -> io::Result<Stop> {
        Ok(match status >> 8 {
            0 if status == libc::SIGTRAP | 0x80 => Stop::Syscall,
            0 => Stop::Signal(status),
            libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK => {
                let mut child: libc::c_ulong = 0;
                // SAFETY: the kernel writes one unsigned long to `child`.
                unsafe { self.request(libc::PTRACE_GETEVENTMSG as _, 0, &raw mut child as usize) }?;
                Stop::Spawned(Pid::from_raw(child as i32).ok_or(io::ErrorKind::InvalidData)?)
            }
            _ => Stop::Halted,
        })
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
        match self.wait_id(libc::WSTOPPED | libc::WNOHANG) {
            Ok(Some((_, status))) => self.stop_of(status).map(Some),
            // It was killed between the two calls, which the next look will show.
            Ok(None) | Err(_) => Ok(None),
        }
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

const ALL_OFFSPRING: c_int = libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK;

// Not every C library's bindings have these.
const PEEK_SIGNALS: c_long = 0x4209;
const GET_SIGNAL_MASK: c_long = 0x420a;
const SET_SIGNAL_MASK: c_long = 0x420b;
const GET_RSEQ: c_long = 0x420f;
