//! The namespaces that a job is restored into, and the empty processes that it is restored from.
//!
//! A *template* process, forked from the caller, makes the namespaces and starts their init. We then stop it and
//! unmap everything it has. Each process of the job begins as a clone of the empty template, and so inherits the
//! descriptors that the caller had opened for it and no memory at all.

use std::io::{self, PipeWriter};
use std::ops::Range;

use rustix::process::{Pid, Signal, kill_process};
use sys::memory::{Address, Memory};
use sys::namespace;
use sys::seccomp::Enrolment;
use sys::trace::Tracee;

use crate::error::{During, Error, Result};
use crate::host::HostView;
use crate::init::{Init, InitHandle};
use crate::memory::vdso::{self, Vdso};
use crate::proc_links::ProcLinks;
use crate::process::signals;
use crate::remote::{Remote, SCRATCH_LENGTH, THREAD_FLAGS};
use crate::stopped::StoppedThread;
use crate::tree::RestoredTree;

pub const REMEDY: &str = "allow user namespaces. On Ubuntu 24.04 or later, have an administrator load the \
    AppArmor profile `abi <abi/4.0>, profile rankrun PATH flags=(unconfined) { userns, }`, where PATH is \
    rankrun's on that host; in Docker, pass --security-opt with each of \
    seccomp=unconfined and apparmor=unconfined; elsewhere, raise the sysctl user.max_user_namespaces";

/// Namespaces that are being filled.
pub struct RestoreNamespace {
    template: Remote,
    parked: Vdso,
    tree: RestoredTree,
}

impl RestoreNamespace {
    /// `occupied` is every range of addresses that some process of the job will need. `create_ipc` runs within the new
    /// IPC namespace.
    pub fn new(
        view: &HostView,
        create_ipc: &dyn Fn() -> Result<()>,
        occupied: Vec<Range<Address>>,
        init: Init,
        (handle, files): (&InitHandle, Option<&Enrolment>),
    ) -> Result<Self> {
        let (report, reporter) = io::pipe()?;
        let pid =
            namespace::fork_sleeper(|| set_up_template(view, create_ipc, init, (handle, files), &reporter))
                .during("start a process")?;
        drop(reporter);
        let mut tree = RestoredTree::new(Tracee::spawned(pid));

        let (init, failure): (Option<i32>, Option<String>) = rmp_serde::from_read(report).map_err(|_| {
            Error::unfit(
                "the process that creates namespaces was killed, perhaps by a seccomp filter",
                REMEDY,
            )
        })?;
        tree.set_init(init.and_then(Pid::from_raw));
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
        let (template, parked) = empty(tracee, occupied).during("empty a new process")?;
        Ok(Self { template, parked, tree })
    }

    /// The empty process that ranks are cloned from. It can also make calls within the namespaces.
    pub fn template(&self) -> Remote {
        self.template
    }

    /// Where every new process has its vDSO, out of the way of all that it will map.
    pub fn parked_vdso(&self) -> &Vdso {
        &self.parked
    }

    pub fn tree(&mut self) -> &mut RestoredTree {
        &mut self.tree
    }

    /// Gives the init a thread with this id, which sleeps for good. A rank that watches its old parent with `kill` then
    /// finds it alive, and no new process gets that pid.
    pub fn reserve_pid(&mut self, id: i32) -> Result<()> {
        let is_free = id != 1 && procfs::sys::kernel::pid_max().map_or(true, |limit| id < limit);
        let Some(init) = self.tree.init().filter(|_| is_free) else { return Ok(()) };
        let tracee = Tracee::seize(init)?;
        tracee.interrupt()?;
        tracee.wait()?;
        tracee.follow_offspring()?;
        let stopped = StoppedThread::examine(init, tracee, None, || None)?;
        let mut remote = Remote::new(tracee, Vdso::find(&sys::maps::list(init)?)?.gadget(Memory(init))?)?;
        remote.map_scratch(None)?;
        let sleeper = self.tree.spawn(&remote, id, THREAD_FLAGS, 0)?;
        // With no descriptor, no timeout and every signal blocked, this never returns. So the thread needs no stack.
        sleeper.prepare(libc::SYS_ppoll, &[])?;
        self.tree.detach(sleeper.tracee())?;
        remote.unmap_scratch()?;
        stopped.put_back()?;
        Ok(tracee.detach()?)
    }

    /// Makes sure that the job's `/proc` shows everything that has been created.
    pub fn link_into_proc(&self) -> Result<()> {
        let Some((init, links)) = self.tree.init().zip(ProcLinks::of(self.template.pid())) else {
            return Ok(());
        };
        links.refresh(&init.to_string()).during("link the job's processes into its /proc")
    }

    /// Ends the template, and with it its copies of the job's descriptors. Returns the init's pid and the tree.
    pub fn finish(mut self) -> Result<(Pid, RestoredTree)> {
        kill_process(self.template.pid(), Signal::KILL)?;
        self.tree.reap(self.template.tracee())?;
        Ok((self.tree.init().ok_or_else(|| Error::failed("the namespace has no init"))?, self.tree))
    }
}

/// Runs in the template, and reports the init's pid and what went wrong.
fn set_up_template(
    view: &HostView,
    create_ipc: &dyn Fn() -> Result<()>,
    mut init: Init,
    (handle, files): (&InitHandle, Option<&Enrolment>),
    mut reporter: &PipeWriter,
) {
    let mut init_pid = None;
    let set_up = || {
        namespace::enter().during("create namespaces")?;
        view.restore()?;
        create_ipc()?;
        // Last, because `/proc/self` means nothing to us once the new `/proc` is mounted.
        let (pid, mounted) = namespace::start_init(&init.descriptors(), || init.run())
            .during("start a process in a pid namespace")?;
        init_pid = Some(pid.as_raw_pid());
        mounted.during("mount /proc for a pid namespace")?;
        handle.install_filter(files).during("install a seccomp filter")
    };
    let failure = set_up().err().map(|error| match error {
        Error::Failed { what } => what,
        other => other.to_string(),
    });
    let _ = rmp_serde::encode::write(&mut reporter, &(init_pid, failure));
}

fn empty(tracee: Tracee, mut occupied: Vec<Range<Address>>) -> Result<(Remote, Vdso)> {
    const RSEQ_UNREGISTER: u64 = 1;
    let maps = sys::maps::list(tracee.id())?;
    let vdso = Vdso::find(&maps)?;
    let mut template = Remote::new(tracee, vdso.gadget(Memory(tracee.id()))?)?;

    // The kernel writes to this area at every reschedule, and kills a thread that has unmapped it.
    let rseq =
        tracee.rseq().map_err(|_| Error::unfit("its kernel is older than Linux 5.13", "upgrade it"))?;
    if rseq.area != 0 {
        template
            .call(libc::SYS_rseq, &[rseq.area, rseq.length.into(), RSEQ_UNREGISTER, rseq.signature.into()])?;
    }
    let Range { start, end } = vdso.range();
    let top = maps.iter().filter(|map| !vdso::is_kernels(map)).map(|map| Address(map.range.end)).max();
    template.call(libc::SYS_munmap, &[0, start.0])?;
    if let Some(top) = top.filter(|&top| top > end) {
        template.call(libc::SYS_munmap, &[end.0, top - end])?;
    }

    occupied.push(start..end);
    let scratch = first_gap(occupied, SCRATCH_LENGTH + (end - start));
    template.map_scratch(Some(scratch))?;
    let parked = vdso.move_to(scratch + SCRATCH_LENGTH, &mut template)?;
    signals::reset(&template)?;
    Ok((template, parked))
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
