//! Signals: their names, their dispositions, and receiving them through a descriptor.

use std::io;
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::ptr;
use std::thread::JoinHandle;

use rustix::process::Pid;

use crate::checked;

macro_rules! names {
    ($($name:ident)*) => { &[$((libc::$name, stringify!($name))),*] };
}

const NAMES: &[(i32, &str)] = names!(
    SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2 SIGPIPE
    SIGALRM SIGTERM SIGCHLD SIGCONT SIGSTOP SIGTSTP SIGTTIN SIGTTOU SIGURG SIGXCPU SIGXFSZ SIGVTALRM
    SIGPROF SIGWINCH SIGIO SIGPWR SIGSYS
);

/// `SIGTERM` for 15, and `signal 40` for one without a name.
pub fn name(signal: i32) -> String {
    let known = NAMES.iter().find(|(number, _)| *number == signal);
    known.map_or_else(|| format!("signal {signal}"), |(_, name)| (*name).to_owned())
}

/// Reads `TERM`, `SIGTERM`, `term` or `15`.
pub fn parse(text: &str) -> Option<i32> {
    if let Ok(number) = text.parse() {
        return (1..=libc::SIGRTMAX()).contains(&number).then_some(number);
    }
    let text = text.to_ascii_uppercase();
    NAMES.iter().find(|(_, name)| *name == text || name[3..] == text).map(|(number, _)| *number)
}

/// Sends any signal, real-time ones too, to one process.
pub fn send(pid: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: `kill` takes no pointer, and a `Pid` is positive, so it names one process.
    checked(unsafe { libc::kill(pid.as_raw_nonzero().get(), signal) }).map(drop)
}

/// Sends any signal to the process group that `leader` made.
pub fn send_to_group(leader: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: `killpg` takes no pointer.
    checked(unsafe { libc::killpg(leader.as_raw_nonzero().get(), signal) }).map(drop)
}

/// Makes this process ignore `signal`.
pub fn ignore(signal: i32) {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(signal, libc::SIG_IGN) };
}

/// Whether this process ignores `signal`, as it ignores SIGHUP under `nohup`.
pub fn is_ignored(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: the call only fills `action`, which is valid when zeroed.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

fn set_of(signals: &[i32]) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set before anything reads it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for &signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}

/// Leaves no signal blocked, ignored or handled. Safe to call between fork and exec.
pub fn reset_all() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the call is async-signal-safe, and installs no handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    unblock_all();
}

/// Leaves no signal blocked in this thread.
pub fn unblock_all() {
    // SAFETY: the call is async-signal-safe, and gets a valid set.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &set_of(&[]), ptr::null_mut()) };
}

/// Runs `work` with every signal blocked in this thread. What it starts meanwhile begins with that mask.
pub(crate) fn with_all_blocked<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (set_of(&[]), set_of(&[]));
    // SAFETY: both sets are valid.
    unsafe {
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
    }
    let outcome = work();
    // SAFETY: the set is valid.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    outcome
}

/// Starts a library's thread. It gets none of the process's signals, which the program expects on threads of its own.
pub fn spawn_with_signals_blocked<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    with_all_blocked(|| std::thread::Builder::new().name(name.into()).spawn(work))
}

/// Blocks `signals` in this thread, and returns a descriptor that is readable while one is pending.
pub fn descriptor(signals: &[i32]) -> io::Result<OwnedFd> {
    let set = set_of(signals);
    // SAFETY: `set` is valid for both calls, and the new descriptor has no other owner.
    unsafe {
        checked(libc::sigprocmask(libc::SIG_BLOCK, &set, ptr::null_mut()))?;
        Ok(OwnedFd::from_raw_fd(checked(libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?))
    }
}

/// A signal that has come.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    /// Which.
    pub number: i32,
    /// Whether the kernel sent it, as it does for a key on a terminal.
    pub is_from_kernel: bool,
    /// The process that did.
    pub sender: Option<Pid>,
}

/// Takes the next signal from a [`descriptor`], without waiting.
pub fn receive(descriptor: impl AsFd) -> io::Result<Received> {
    let mut info = [0; size_of::<libc::signalfd_siginfo>()];
    rustix::io::read(descriptor, &mut info)?;
    let field = |at: usize| i32::from_ne_bytes(std::array::from_fn(|byte| info[at + byte]));
    Ok(Received {
        number: field(offset_of!(libc::signalfd_siginfo, ssi_signo)),
        is_from_kernel: field(offset_of!(libc::signalfd_siginfo, ssi_code)) == libc::SI_KERNEL,
        sender: Pid::from_raw(field(offset_of!(libc::signalfd_siginfo, ssi_pid)).max(0)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_known_by_name_or_number() {
        for text in ["USR1", "SIGUSR1", "usr1", &libc::SIGUSR1.to_string()] {
            assert_eq!(parse(text), Some(libc::SIGUSR1));
        }
        for text in ["", "SIG", "0", "-9", "999", "NOPE"] {
            assert_eq!(parse(text), None);
        }
        assert_eq!(name(libc::SIGSEGV), "SIGSEGV");
    }
}
