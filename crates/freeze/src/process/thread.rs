//! One thread: its registers, and what it has registered with the kernel.

use std::fs;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sys::memory::Address;

use super::signals;
use crate::arch::{ExtendedState, Registers};
use crate::error::{During, Result};
use crate::interrupted;
use crate::interrupted::timeout::Timeout;
use crate::remote::Remote;
use crate::stopped::StoppedThread;

/// `capget`'s header: version 3, for the calling thread.
const CAPABILITY_HEADER: [u32; 2] = [0x2008_0522, 0];
/// Enough for 8192 CPUs.
const AFFINITY_LENGTH: u64 = 1024;

#[derive(Debug, Serialize, Deserialize)]
pub struct Thread {
    /// As the thread itself knows it. The C library keeps it in memory, and so do locked mutexes.
    pub id: i32,
    name: ByteBuf,
    registers: Registers,
    extended: ExtendedState,
    signal_mask: u64,
    queued: signals::Queue,
    signal_stack: [u64; 3],
    /// The word that the kernel clears when the thread exits, which is how `pthread_join` wakes.
    exit_futex: Address,
    robust_list: [u64; 2],
    rseq: Option<Rseq>,
    parent_death_signal: u64,
    /// Only if the thread is bound to fewer CPUs than the job has.
    affinity: Option<ByteBuf>,
    nice: i32,
    capabilities: [u64; 3],
    no_new_privileges: bool,
    /// What is left of the timeout of the call that it is in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    time_left: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Rseq {
    area: Address,
    length: u32,
    signature: u32,
}

impl Thread {
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused, reason = "without a port there are no registers"))]
    pub fn capture(stopped: &StoppedThread, remote: &Remote) -> Result<Self> {
        let (tracee, out) = (stopped.tracee(), remote.scratch());
        let ask_prctl = |option: i32| remote.ask(libc::SYS_prctl, &[option as u64, out]).map(|[word]| word);
        let rseq = tracee.rseq().during("read its restartable sequences, which takes Linux 5.13")?;
        let mut name = fs::read(format!("/proc/{}/comm", tracee.id()))?;
        name.pop();
        Ok(Self {
            id: remote.call(libc::SYS_gettid, &[])? as i32,
            name: name.into(),
            registers: interrupted::for_new_thread(stopped.registers()),
            extended: ExtendedState::read(tracee)?,
            signal_mask: stopped.signal_mask(),
            queued: signals::Queue::of_thread(tracee)?,
            signal_stack: remote.ask(libc::SYS_sigaltstack, &[0, out])?,
            exit_futex: Address(ask_prctl(libc::PR_GET_TID_ADDRESS)?),
            robust_list: remote.ask(libc::SYS_get_robust_list, &[0, out, out + 8])?,
            rseq: (rseq.area != 0).then_some(Rseq {
                area: Address(rseq.area),
                length: rseq.length,
                signature: rseq.signature,
            }),
            parent_death_signal: ask_prctl(libc::PR_GET_PDEATHSIG)?,
            affinity: narrowed_affinity(remote)?,
            nice: rustix::process::getpriority_process(Some(tracee.id()))?,
            capabilities: remote.ask(libc::SYS_capget, &[capability_header(remote)?, out])?,
            no_new_privileges: remote.call(libc::SYS_prctl, &[libc::PR_GET_NO_NEW_PRIVS as u64])? != 0,
            time_left: stopped.timeout().and_then(|timeout| timeout.left()),
        })
    }

    pub fn registers(&self) -> Registers {
        self.registers
    }

    /// Refuses a CPU that lacks registers in which the thread holds values.
    pub fn check(&self) -> Result<()> {
        self.extended.check()
    }

    /// The size of its stack for signal handlers, if it has one.
    pub fn signal_stack_size(&self) -> Option<u64> {
        let [_, flags, size] = self.signal_stack;
        (flags as i32 & libc::SS_DISABLE == 0).then_some(size)
    }

    /// Restores all but the registers, and returns the general ones for [`hand_over`](Self::hand_over). The thread
    /// loses the namespace's capabilities here.
    pub fn restore(&self, process: i32, remote: &Remote) -> Result<Registers> {
        let prctl = |option: i32, value| remote.call(libc::SYS_prctl, &[option as u64, value]);
        prctl(libc::PR_SET_NAME, remote.stage_at(0, &[&self.name[..], &[0]].concat())?)?;

        let [base, flags, size] = self.signal_stack;
        // "In use" is an answer that the kernel works out from the stack pointer, not a setting.
        let stack = remote.stage(&[base, flags & !(libc::SS_ONSTACK as u64), size])?;
        remote.call(libc::SYS_sigaltstack, &[stack, 0]).during("set its signal stack")?;
        remote.call(libc::SYS_set_tid_address, &[self.exit_futex.0])?;
        remote.call(libc::SYS_set_robust_list, &self.robust_list)?;
        if let Some(Rseq { area, length, signature }) = self.rseq {
            remote
                .call(libc::SYS_rseq, &[area.0, length.into(), 0, signature.into()])
                .during("register rseq")?;
        }
        self.queued.restore(remote, process, Some(self.id))?;

        // Affinity and priority only affect speed, and this host may have other CPUs or allow less.
        if let Some(mask) = &self.affinity {
            let _ =
                remote.call(libc::SYS_sched_setaffinity, &[0, mask.len() as u64, remote.stage_at(0, mask)?]);
        }
        let _ = rustix::process::setpriority_process(Some(remote.pid()), self.nice);

        self.restore_capabilities(remote)?;
        if self.no_new_privileges {
            prctl(libc::PR_SET_NO_NEW_PRIVS, 1)?;
        }
        // Last, because a change of credentials may clear it.
        prctl(libc::PR_SET_PDEATHSIG, self.parent_death_signal)?;

        let mut registers = self.registers;
        if let Some(left) = self.time_left {
            interrupted::resume_sleep(remote, &mut registers, left).during("resume its sleep")?;
        }
        Ok(registers)
    }

    pub fn has_capabilities_of(&self, other: &Self) -> bool {
        self.capabilities == other.capabilities
    }

    pub fn has_capabilities_in(&self, remote: &Remote) -> Result<bool> {
        Ok(remote.ask(libc::SYS_capget, &[capability_header(remote)?, remote.scratch()])?
            == self.capabilities)
    }

    /// Leaves the right ones alone, since setting them would give the thread [credentials](super::credentials) of its own.
    pub fn restore_capabilities(&self, remote: &Remote) -> Result<()> {
        if !self.has_capabilities_in(remote)? {
            let arguments = [capability_header(remote)?, remote.stage(&self.capabilities)?];
            remote.call(libc::SYS_capset, &arguments).during("set its capabilities")?;
        }
        Ok(())
    }

    /// Gives the thread its own registers back. It can make no more calls for us after this. Returns the timeout of
    /// the call that it is in.
    pub fn hand_over(&self, remote: &Remote, registers: Registers) -> Result<Option<Timeout>> {
        self.extended.write(remote.tracee()).during("set its vector registers")?;
        registers.write(remote.tracee())?;
        remote.tracee().set_signal_mask(self.signal_mask)?;
        Ok(Timeout::new(&registers, self.time_left))
    }
}

fn capability_header(remote: &Remote) -> Result<u64> {
    Ok(remote.stage_at(64, CAPABILITY_HEADER.map(u32::to_ne_bytes).as_flattened())?)
}

fn narrowed_affinity(remote: &Remote) -> Result<Option<ByteBuf>> {
    let length = remote.call(libc::SYS_sched_getaffinity, &[0, AFFINITY_LENGTH, remote.scratch()])?;
    let mask = remote.fetch(length as usize)?;
    let cpus: u32 = mask.iter().map(|byte| byte.count_ones()).sum();
    let ours = sys::process::allowed_cpus()?.len() as u32;
    Ok((cpus < ours).then(|| mask.into()))
}
