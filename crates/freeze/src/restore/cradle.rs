//! The namespaces that a job is restored into, and the empty processes that it is restored from.
//!
//! A *founder*, forked from the caller, makes the namespaces and starts their init. We then stop it and
//! unmap everything it has. Each process of the job begins as a clone of that shell, and so inherits the
//! descriptors that the caller had opened for it and no memory at all.

use std::io::{self, PipeWriter};
use std::ops::Range;

use rustix::process::{Pid, Signal, kill_process};
use sys::memory::{Address, Memory};
use sys::namespace;
use sys::seccomp::Enrolment;
use sys::trace::Tracee;

use crate::error::{During, Error, Result};
use crate::host::View;
use crate::init::{Init, InitHandle};
use crate::memory::vdso::{self, Vdso};
use crate::proc_links::ProcLinks;
use crate::process::signals;
use crate::remote::{Remote, SCRATCH_LENGTH};

pub const REMEDY: &str = "allow user namespaces. On Ubuntu 24.04 or later, have an administrator install \
    rankrun's packaging/apparmor/rankrun in /etc/apparmor.d; in Docker, pass --security-opt with each of \
    seccomp=unconfined and apparmor=unconfined; elsewhere, raise the sysctl user.max_user_namespaces";

/// Namespaces that are being filled.
pub struct Cradle {
    pub founder: Remote,
    /// Where every new process has its vDSO, out of the way of all that it will map.
    pub parked: Vdso,
    brood: Brood,
}

/// Everything that a restore has started. Dropping it kills and reaps them, unless they were let go.
#[derive(Debug, Default)]
pub struct Brood {
    init: Option<Pid>,
    /// In order of birth.
    traced: Vec<Tracee>,
}

impl Cradle {
    /// `occupied` is every range of addresses that some process of the job will need. `furnish` runs within the new
    /// IPC namespace.
    pub fn new(
        view: &View,
        furnish: &dyn Fn() -> Result<()>,
        occupied: Vec<Range<Address>>,
        supervisor: Init,
        (control, files): (&InitHandle, Option<&Enrolment>),
    ) -> Result<Self> {
        let (report, reporter) = io::pipe()?;
        let pid = namespace::fork_sleeper(|| found(view, furnish, supervisor, (control, files), &reporter))
            .during("start a process")?;
        drop(reporter);
        let mut brood = Brood { init: None, traced: vec![Tracee::spawned(pid)] };

        let (init, failure): (Option<i32>, Option<String>) = rmp_serde::from_read(report).map_err(|_| {
            Error::unfit(
                "the process that creates namespaces was killed, perhaps by a seccomp filter",
                REMEDY,
            )
        })?;
        brood.init = init.and_then(Pid::from_raw);
        if let Some(why) = failure {
            return Err(Error::unfit(why, REMEDY));
        }

        let tracee = Tracee::seize(pid).map_err(|error| {
            let help = "set the sysctl kernel.yama.ptrace_scope to 1 or 0, and let containers use ptrace";
            Error::unfit(format_args!("a child process cannot be traced: {error}"), help)
        })?;
        tracee.interrupt()?;
        tracee.wait()?;
        tracee.follow_offspring()?;
        let (founder, parked) = hollow_out(tracee, occupied).during("empty a new process")?;
        Ok(Self { founder, parked, brood })
    }

    /// Creates a process in the namespaces whose parent is the caller, outside them.
    pub fn spawn_sibling(&mut self, pid: i32) -> Result<Remote> {
        self.spawn(&{ self.founder }, pid, libc::CLONE_PARENT, 0)
    }

    pub fn spawn(&mut self, parent: &Remote, id: i32, flags: i32, exit_signal: i32) -> Result<Remote> {
        let child =
            parent.spawn(id, flags, exit_signal).map_err(|error| match procfs::sys::kernel::pid_max() {
                Ok(limit) if id >= limit && error.raw_os_error() == Some(libc::EINVAL) => {
                    let why = format!("the job needs its old pid {id}, and pids end at {limit} here");
                    Error::unfit(why, "raise the sysctl kernel.pid_max to what the first host had")
                }
                _ => error.into(),
            })?;
        self.brood.traced.push(child.tracee);
        Ok(child)
    }

    /// Makes sure that the job's `/proc` shows everything that has been created.
    pub fn publish(&self) -> Result<()> {
        let Some((init, links)) = self.brood.init.zip(ProcLinks::of(self.founder.pid())) else {
            return Ok(());
        };
        links.refresh(&init.to_string()).during("link the job's processes into its /proc")
    }

    /// Waits for a process that is dying, and forgets it.
    pub fn bury(&mut self, dead: Tracee) -> Result<()> {
        self.brood.traced.retain(|&tracee| tracee != dead);
        Ok(dead.reap()?)
    }

    /// Ends the founder, and with it its copies of the job's descriptors. Returns the init and the rest.
    pub fn finish(mut self) -> Result<(Pid, Brood)> {
        kill_process(self.founder.pid(), Signal::KILL)?;
        self.bury(self.founder.tracee)?;
        Ok((self.brood.init.ok_or_else(|| Error::failed("the namespace has no init"))?, self.brood))
    }
}

impl Brood {
    pub fn is_held(&self) -> bool {
        self.init.is_some()
    }

    /// Leaves the threads to the caller, which is to let them run.
    pub fn let_go(&mut self) {
        (self.init, self.traced) = (None, Vec::new());
    }
}

impl Drop for Brood {
    fn drop(&mut self) {
        // An init's exit waits for all the others to be reaped, and a leader's for its threads.
        let all: Vec<_> = self.init.map(Tracee::spawned).into_iter().chain(self.traced.drain(..)).collect();
        for one in &all {
            let _ = kill_process(one.id(), Signal::KILL);
        }
        for one in all.iter().rev() {
            let _ = one.reap();
        }
    }
}

/// Runs in the founder, and reports the init's pid and what went wrong.
fn found(
    view: &View,
    furnish: &dyn Fn() -> Result<()>,
    mut supervisor: Init,
    (control, files): (&InitHandle, Option<&Enrolment>),
    mut reporter: &PipeWriter,
) {
    let mut init = None;
    let set_up = || {
        namespace::enter().during("create namespaces")?;
        view.restore()?;
        furnish()?;
        // Last, because `/proc/self` means nothing to us once the new `/proc` is mounted.
        let (pid, mounted) = namespace::start_init(&supervisor.descriptors(), || supervisor.run())
            .during("start a process in a pid namespace")?;
        init = Some(pid.as_raw_pid());
        mounted.during("mount /proc for a pid namespace")?;
        control.install_filter(files).during("install a seccomp filter")
    };
    let failure = set_up().err().map(|error| match error {
        Error::Failed { what } => what,
        other => other.to_string(),
    });
    let _ = rmp_serde::encode::write(&mut reporter, &(init, failure));
}

fn hollow_out(tracee: Tracee, mut occupied: Vec<Range<Address>>) -> Result<(Remote, Vdso)> {
    const RSEQ_UNREGISTER: u64 = 1;
    let maps = sys::maps::list(tracee.id())?;
    let vdso = Vdso::find(&maps)?;
    let mut founder = Remote::new(tracee, vdso.gadget(Memory(tracee.id()))?)?;

    // The kernel writes to this area at every reschedule, and kills a thread that has unmapped it.
    let rseq =
        tracee.rseq().map_err(|_| Error::unfit("its kernel is older than Linux 5.13", "upgrade it"))?;
    if rseq.area != 0 {
        founder
            .call(libc::SYS_rseq, &[rseq.area, rseq.length.into(), RSEQ_UNREGISTER, rseq.signature.into()])?;
    }
    let Range { start, end } = vdso.range();
    let top = maps.iter().filter(|map| !vdso::is_kernels(map)).map(|map| Address(map.range.end)).max();
    founder.call(libc::SYS_munmap, &[0, start.0])?;
    if let Some(top) = top.filter(|&top| top > end) {
        founder.call(libc::SYS_munmap, &[end.0, top - end])?;
    }

    occupied.push(start..end);
    let scratch = first_gap(occupied, SCRATCH_LENGTH + (end - start));
    founder.map_scratch(Some(scratch))?;
    let parked = vdso.move_to(scratch + SCRATCH_LENGTH, &mut founder)?;
    signals::reset(&founder)?;
    Ok((founder, parked))
}

fn first_gap(mut occupied: Vec<Range<Address>>, length: u64) -> Address {
    occupied.sort_by_key(|range| range.start);
    let mut candidate = Address(1 << 32);
    for range in occupied {
        if range.start >= candidate + length {
            break;
        }
        candidate = candidate.max(range.end);
    }
    candidate
}
