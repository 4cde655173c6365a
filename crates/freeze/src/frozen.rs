//! Stops every thread of every process of a job, and lets them go again as if nothing had happened.

mod confinement;

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::process::{Pid, Signal, getpid, kill_process};
use sys::family::{is_dead, threads};
use sys::trace::Tracee;

use crate::arch;
use crate::error::{During, Error, Result, SAVE_IT_YOURSELF};
use crate::init::InitHandle;
use crate::restore::Restored;
use crate::stopped::{StoppedProcess, StoppedThread};
use crate::waits::{Stopper, Waits};

/// The most threads that one host's ranks may have between them.
const MAX_THREADS: usize = 1 << 20;
/// How long a thread gets to stop. The others stand still meanwhile, and the caller hears no request.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// One host's ranks and all their descendants, stopped. Dropping this resumes them.
#[derive(Debug)]
pub struct Frozen {
    /// Parents come before their children.
    processes: Vec<StoppedProcess>,
    /// Only a restarted job has an init.
    init: Option<(Pid, InitHandle)>,
    /// Whether the ranks run under a seccomp filter of ours.
    is_filtered: bool,
    waits: Waits,
}

impl Frozen {
    /// Stops the ranks, their descendants, and the orphans they have left, which are taken to be all other
    /// children of this process. `earlier` is the restore that these ranks came from, if they did.
    /// `is_supervised` says that they were started under a seccomp filter of the caller's.
    ///
    /// A rank that has exited gives [`Error::NotNow`], and its status is left for the caller to reap. A
    /// thread that stays in an uninterruptible sleep gives [`Error::Stuck`].
    pub fn stop(
        ranks: &[(u32, Pid)],
        earlier: Option<&Restored>,
        is_supervised: bool,
        waits: &Waits,
    ) -> Result<Self> {
        arch::require_support()?;
        let init = earlier.map(Restored::init);
        let mut frozen = Self {
            processes: Vec::new(),
            init: init.zip(earlier.map(|earlier| earlier.init_handle().try_clone()).transpose()?),
            is_filtered: is_supervised || init.is_some(),
            waits: waits.clone(),
        };
        let mut stopper = waits.stopper();
        let mut seen: HashSet<Pid> = init.into_iter().chain(ranks.iter().map(|&(_, pid)| pid)).collect();
        let mut queue: VecDeque<_> = ranks.iter().map(|&(rank, pid)| (pid, Some(rank), None)).collect();
        // A parent stops before its children are listed, which lets a `vfork` finish. Whatever exits
        // meanwhile hands its children to some ancestor, so look again until there is nobody new.
        loop {
            while let Some((pid, rank, parent)) = queue.pop_front() {
                frozen.stop_process(pid, rank, parent, &mut stopper)?;
            }
            let reapers = [Some(getpid()), init].into_iter().flatten().map(|pid| (pid, None, None));
            let stopped =
                frozen.processes.iter().enumerate().map(|(at, one)| (one.pid(), one.rank(), Some(at)));
            for (pid, rank, index) in reapers.chain(stopped) {
                let unseen = children_of(pid)?.into_iter().filter(|&child| seen.insert(child));
                queue.extend(unseen.map(|child| (child, rank, index)));
            }
            if queue.is_empty() {
                return Ok(frozen);
            }
        }
    }

    /// Lets every process run on. If they have been killed meanwhile, this leaves them ready to be reaped.
    pub fn resume(self) {}

    /// Kills every process before it can run another instruction. The caller reaps its own children.
    pub fn kill(self) {
        for process in &self.processes {
            let _ = kill_process(process.pid(), Signal::KILL);
        }
    }

    pub(crate) fn processes(&self) -> &[StoppedProcess] {
        &self.processes
    }

    /// The init, if the job has been restarted.
    pub(crate) fn init(&self) -> Option<&InitHandle> {
        self.init.as_ref().map(|(_, handle)| handle)
    }

    /// Refuses a process that has namespaces, a user or a seccomp filter that it was not started with.
    pub(crate) fn require_unconfined(&self, process: &StoppedProcess) -> Result<()> {
        let model = self.init.as_ref().map_or_else(getpid, |&(init, _)| init);
        confinement::require_none(process, model, self.is_filtered)
    }

    fn stop_process(
        &mut self,
        pid: Pid,
        rank: Option<u32>,
        parent: Option<usize>,
        stopper: &mut Stopper,
    ) -> Result<()> {
        let room = MAX_THREADS - self.processes.iter().map(|process| process.threads().len()).sum::<usize>();
        let index = self.processes.len();
        self.processes.push(StoppedProcess::new(pid, rank, parent));
        let process = &mut self.processes[index];
        stop_threads(process, room, stopper).during(format_args!("stop process {pid}"))?;
        if !process.is_zombie() {
            return Ok(());
        }
        match (threads(pid).len(), rank, parent) {
            (2.., ..) => return Err(Error::not_now(format_args!("the main thread of {process} has exited"))),
            (_, Some(rank), None) => return Err(Error::not_now(format_args!("rank {rank} has just exited"))),
            // Its parent has yet to collect its status, so it is part of the job.
            (1, _, Some(_)) => {}
            _ => drop(self.processes.pop()),
        }
        Ok(())
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        for process in self.processes.iter().rev() {
            for thread in process.threads().iter().rev() {
                let release = |()| self.waits.release(process.pid(), thread.tracee(), thread.timeout());
                if thread.put_back().and_then(release).is_err() {
                    reap(process, thread.tracee());
                }
            }
        }
    }
}

/// Adds no thread if the leader is dead.
fn stop_threads(process: &mut StoppedProcess, room: usize, stopper: &mut Stopper) -> Result<()> {
    let mut seen = HashSet::from([process.pid()]);
    let mut unseen = vec![process.pid()];
    while !unseen.is_empty() {
        for id in unseen {
            if process.threads().len() == room {
                let what = format!("the job has more than {MAX_THREADS} threads on this host");
                return Err(Error::refused(process, what, SAVE_IT_YOURSELF));
            }
            match stop_thread(process, id, stopper)? {
                Some(thread) => process.add_thread(thread),
                None if id == process.pid() => return Ok(()),
                None => {}
            }
        }
        unseen = threads(process.pid()).into_iter().filter(|&id| seen.insert(id)).collect();
    }
    Ok(())
}

fn stop_thread(process: &StoppedProcess, id: Pid, stopper: &mut Stopper) -> Result<Option<StoppedThread>> {
    let seized = if stopper.holds(id) { Ok(Tracee::spawned(id)) } else { Tracee::seize(id) };
    let tracee = match seized {
        Ok(tracee) => tracee,
        Err(_) if is_dead(id) => return Ok(None),
        Err(error) => {
            let help = "detach any debugger from it; setuid programs cannot be saved, nor can anything \
                            while the sysctl kernel.yama.ptrace_scope is above 1";
            return Err(Error::refused(process, format_args!("it cannot be traced: {error}"), help));
        }
    };
    match stopper.stop(process.pid(), tracee, Instant::now() + STOP_TIMEOUT) {
        Ok(thread) => Ok(Some(thread)),
        Err(error) if error.kind() == io::ErrorKind::TimedOut => {
            Err(Error::Stuck { why: format!("{process} cannot be stopped while it waits in the kernel") })
        }
        Err(_) if tracee.detach().is_err() => {
            reap(process, tracee);
            Ok(None)
        }
        Err(error) => Err(Error::refused(process, error, SAVE_IT_YOURSELF)),
    }
}

/// A dead thread lingers until its tracer collects it. Only the caller's own children are left to it.
fn reap(process: &StoppedProcess, thread: Tracee) {
    let is_leader = thread.id() == process.pid();
    if !is_leader || process.parent().is_some() && threads(process.pid()).len() == 1 {
        let _ = thread.reap();
    }
}

fn children_of(process: Pid) -> Result<Vec<Pid>> {
    let mut children = Vec::new();
    for thread in threads(process) {
        match fs::read_to_string(format!("/proc/{process}/task/{thread}/children")) {
            Err(_) if is_dead(thread) => {}
            list => children.extend(list.during("list children")?.split_whitespace().filter_map(parse_pid)),
        }
    }
    Ok(children)
}

fn parse_pid(digits: &str) -> Option<Pid> {
    Pid::from_raw(digits.parse().ok()?)
}
