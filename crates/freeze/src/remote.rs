//! Makes a stopped thread run system calls for us.
//!
//! No code is copied into the process: the thread is pointed at a system call instruction that its vDSO
//! already has, and stopped again before it can execute the next one.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libc::c_long;
use rustix::process::Pid;
use sys::memory::{Address, Memory};
use sys::trace::{Stop, Tracee};

use crate::arch::Registers;

/// Room for the longest path, or for a structure and what it points to.
pub const SCRATCH_LENGTH: u64 = 64 << 10;
/// What `pthread_create` has a new thread share.
pub const THREAD_FLAGS: libc::c_int = libc::CLONE_VM
    | libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SIGHAND
    | libc::CLONE_THREAD
    | libc::CLONE_SYSVSEM;

/// A stopped thread whose registers and signal mask are ours to overwrite.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    tracee: Tracee,
    /// A system call instruction.
    gadget: Address,
    /// Where arguments and results that are passed by pointer go.
    scratch: Address,
    registers: Registers,
}

impl Remote {
    /// Takes over a thread. Its signals are blocked, so that none runs a handler or leaves its queue.
    pub fn new(tracee: Tracee, gadget: Address) -> io::Result<Self> {
        tracee.set_signal_mask(u64::MAX)?;
        Ok(Self { tracee, gadget, scratch: Address(0), registers: Registers::read(tracee)? })
    }

    /// Takes over a thread whose address space is this one's, or a copy of it.
    pub fn alike(&self, tracee: Tracee) -> io::Result<Self> {
        Ok(Self { scratch: self.scratch, ..Self::new(tracee, self.gadget)? })
    }

    pub fn tracee(&self) -> Tracee {
        self.tracee
    }

    pub fn gadget(&self) -> Address {
        self.gadget
    }

    /// For when the vDSO has moved.
    pub fn set_gadget(&mut self, gadget: Address) {
        self.gadget = gadget;
    }

    pub fn pid(&self) -> Pid {
        self.tracee.id()
    }

    pub fn memory(&self) -> Memory {
        Memory(self.pid())
    }

    pub fn map_scratch(&mut self, at: Option<Address>) -> io::Result<()> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | at.map_or(0, |_| libc::MAP_FIXED_NOREPLACE);
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let arguments =
            [at.unwrap_or_default().0, SCRATCH_LENGTH, protection as u64, flags as u64, u64::MAX, 0];
        self.scratch = Address(self.call(libc::SYS_mmap, &arguments)?);
        Ok(())
    }

    pub fn unmap_scratch(&self) -> io::Result<()> {
        self.call(libc::SYS_munmap, &[self.scratch.0, SCRATCH_LENGTH]).map(drop)
    }

    /// The start of the scratch area, as an argument.
    pub fn scratch(&self) -> u64 {
        self.scratch.0
    }

    /// Copies bytes to `offset` in the scratch area, and returns their address as an argument.
    pub fn stage_at(&self, offset: u64, bytes: &[u8]) -> io::Result<u64> {
        if offset + bytes.len() as u64 > SCRATCH_LENGTH {
            return Err(io::Error::from_raw_os_error(libc::E2BIG));
        }
        self.memory().write(self.scratch + offset, bytes)?;
        Ok(self.scratch.0 + offset)
    }

    pub fn stage(&self, words: &[u64]) -> io::Result<u64> {
        self.stage_at(0, &words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())
    }

    pub fn stage_path(&self, path: &Path) -> io::Result<u64> {
        self.stage_at(0, &[path.as_os_str().as_bytes(), &[0]].concat())
    }

    /// The first bytes of the scratch area.
    pub fn fetch(&self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.memory().read(self.scratch, &mut bytes)?;
        Ok(bytes)
    }

    pub fn call(&self, number: c_long, arguments: &[u64]) -> io::Result<u64> {
        self.run(number, arguments).map(|(result, _)| result)
    }

    /// Makes a call that writes up to `N` words to [`scratch`](Self::scratch), and returns them.
    pub fn ask<const N: usize>(&self, number: c_long, arguments: &[u64]) -> io::Result<[u64; N]> {
        self.stage(&[0; N])?;
        self.call(number, arguments)?;
        self.memory().read_words(self.scratch)
    }

    /// Creates a thread or process that has `id`, if any, in its own pid namespace. It is born stopped.
    pub fn spawn(&self, id: Option<i32>, flags: libc::c_int, exit_signal: libc::c_int) -> io::Result<Self> {
        const LENGTH: u64 = 80;
        let ids = id.map_or(Ok(0), |id| self.stage_at(LENGTH, &id.to_ne_bytes()))?;
        let clone_args =
            self.stage(&[flags as u64, 0, 0, 0, exit_signal as u64, 0, 0, 0, ids, id.is_some().into()])?;
        let (_, child) = self.run(libc::SYS_clone3, &[clone_args, LENGTH])?;
        let child = child.ok_or_else(|| io::Error::other("the new thread is not traced"))?;
        child.wait()?;
        self.alike(child)
    }

    /// Sets a call up, to be made when the thread next runs.
    pub fn prepare(&self, number: c_long, arguments: &[u64]) -> io::Result<()> {
        let mut registers = self.registers;
        registers.prepare_call(self.gadget, number, arguments);
        registers.write(self.tracee)
    }

    /// Makes a call that is interrupted as soon as it would block. Returns its result as the kernel has it.
    pub fn call_interrupted(&self, number: c_long, arguments: &[u64]) -> io::Result<i64> {
        self.prepare(number, arguments)?;
        self.run_to_boundary()?;
        self.tracee.interrupt()?;
        self.run_to_boundary()?;
        Ok(Registers::read(self.tracee)?.result())
    }

    fn run(&self, number: c_long, arguments: &[u64]) -> io::Result<(u64, Option<Tracee>)> {
        self.prepare(number, arguments)?;
        self.run_to_boundary()?;
        let child = self.run_to_boundary()?;
        match Registers::read(self.tracee)?.result() {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            result => Ok((result as u64, child)),
        }
    }

    /// Lets the thread run until it enters or leaves a call. Returns the thread or process that it created on the way.
    fn run_to_boundary(&self) -> io::Result<Option<Tracee>> {
        let (mut signal, mut child) = (0, None);
        loop {
            self.tracee.resume_until_syscall(std::mem::take(&mut signal))?;
            match self.tracee.wait_until(None)?.unwrap_or(Stop::Exited) {
                Stop::Syscall => return Ok(child),
                Stop::Spawned(pid) => child = Some(Tracee::spawned(pid)),
                // It cannot be blocked. Once delivered, it takes effect when we let the thread go.
                Stop::Signal(libc::SIGSTOP) => signal = libc::SIGSTOP,
                Stop::Signal(fault) => {
                    return Err(io::Error::other(format!("the call raised signal {fault}")));
                }
                Stop::Halted => {}
                Stop::Exited => return Err(io::Error::from_raw_os_error(libc::ESRCH)),
            }
        }
    }
}
