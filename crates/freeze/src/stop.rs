//! Stops every thread of every process of a job, and lets them go again as if nothing had happened.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};
use std::{fmt, fs, io};

use rustix::process::{Pid, Signal, getpid, kill_process};
use sys::family::{Stat, is_dead, threads};
use sys::trace::Tracee;

use crate::Restored;
use crate::arch::{self, Registers};
use crate::error::{During, Error, Result, SAVE_IT_YOURSELF};
use crate::init::InitHandle;
use crate::process::interrupted;
use crate::waits::timeout::Timeout;
use crate::waits::{Stopper, Waits};

/// The most threads that one host's ranks may have between them.
const MAX_THREADS: usize = 1 << 20;
/// How long a thread gets to stop. The others stand still meanwhile, and the caller hears no request.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// One host's ranks and all their descendants, stopped. Dropping this resumes them.
#[derive(Debug)]
pub struct Frozen {
    /// Parents come before their children.
    pub(crate) processes: Vec<Stopped>,
    /// A process that is in the namespaces where the ranks should be.
    pub(crate) home: Pid,
    /// Whether the ranks were given a seccomp filter that it lacks.
    pub(crate) is_filtered: bool,
    /// Only a restarted job has one.
    pub(crate) supervisor: Option<InitHandle>,
    waits: Waits,
}

#[derive(Debug)]
pub(crate) struct Stopped {
    pub pid: Pid,
    /// The rank that it is, or descends from. Orphans have none.
    pub rank: Option<u32>,
    /// An index into [`Frozen::processes`]. Ranks and orphans have none.
    pub parent: Option<usize>,
    pub name: String,
    /// Whether a signal had stopped it already.
    pub is_suspended: bool,
    /// The leader comes first. A zombie has none.
    pub threads: Vec<StoppedThread>,
}

/// A thread, with the state that it must be left in.
#[derive(Debug)]
pub(crate) struct StoppedThread {
    pub tracee: Tracee,
    pub registers: Registers,
    pub signal_mask: u64,
    pub timeout: Option<Timeout>,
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
        let supervisor = earlier.map(|earlier| earlier.supervisor.try_clone()).transpose()?;
        let (home, is_filtered) = (init.unwrap_or_else(getpid), is_supervised || init.is_some());
        let mut frozen = Self { processes: Vec::new(), home, is_filtered, supervisor, waits: waits.clone() };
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
            let stopped = frozen.processes.iter().enumerate().map(|(at, one)| (one.pid, one.rank, Some(at)));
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
            let _ = kill_process(process.pid, Signal::KILL);
        }
    }

    fn stop_process(
        &mut self,
        pid: Pid,
        rank: Option<u32>,
        parent: Option<usize>,
        stopper: &mut Stopper,
    ) -> Result<()> {
        let room = MAX_THREADS - self.processes.iter().map(|process| process.threads.len()).sum::<usize>();
        let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        let name = String::from_utf8_lossy(name.trim_ascii_end()).into_owned();
        let (index, is_suspended) =
            (self.processes.len(), Stat::of(pid).is_some_and(|stat| stat.is_stopped()));
        self.processes.push(Stopped { pid, rank, parent, name, is_suspended, threads: Vec::new() });
        let process = &mut self.processes[index];
        process.stop_threads(room, stopper).during(format_args!("stop process {pid}"))?;
        if !process.threads.is_empty() {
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
            for thread in process.threads.iter().rev() {
                let release = |()| self.waits.release(process.pid, thread.tracee, thread.timeout);
                if thread.put_back().and_then(release).is_err() {
                    process.bury(thread.tracee);
                }
            }
        }
    }
}

impl Stopped {
    /// Leaves `threads` empty if the leader is dead.
    fn stop_threads(&mut self, room: usize, stopper: &mut Stopper) -> Result<()> {
        let mut seen = HashSet::from([self.pid]);
        let mut unseen = vec![self.pid];
        while !unseen.is_empty() {
            for id in unseen {
                if self.threads.len() == room {
                    let what = format!("the job has more than {MAX_THREADS} threads on this host");
                    return Err(Error::refused(self, what, SAVE_IT_YOURSELF));
                }
                match self.stop_thread(id, stopper)? {
                    Some(thread) => self.threads.push(thread),
                    None if id == self.pid => return Ok(()),
                    None => {}
                }
            }
            unseen = threads(self.pid).into_iter().filter(|&id| seen.insert(id)).collect();
        }
        Ok(())
    }

    fn stop_thread(&self, id: Pid, stopper: &mut Stopper) -> Result<Option<StoppedThread>> {
        let seized = if stopper.holds(id) { Ok(Tracee::spawned(id)) } else { Tracee::seize(id) };
        let tracee = match seized {
            Ok(tracee) => tracee,
            Err(_) if is_dead(id) => return Ok(None),
            Err(error) => {
                let help = "detach any debugger from it; setuid programs cannot be saved, nor can anything \
                            while the sysctl kernel.yama.ptrace_scope is above 1";
                return Err(Error::refused(self, format_args!("it cannot be traced: {error}"), help));
            }
        };
        match stopper.stop(self.pid, tracee, Instant::now() + STOP_TIMEOUT) {
            Ok(thread) => Ok(Some(thread)),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                Err(Error::Stuck { why: format!("{self} cannot be stopped while it waits in the kernel") })
            }
            Err(_) if tracee.detach().is_err() => {
                self.bury(tracee);
                Ok(None)
            }
            Err(error) => Err(Error::refused(self, error, SAVE_IT_YOURSELF)),
        }
    }

    /// A dead thread lingers until its tracer collects it. Only the caller's own children are left to it.
    fn bury(&self, thread: Tracee) {
        let is_leader = thread.id() == self.pid;
        if !is_leader || self.parent.is_some() && threads(self.pid).len() == 1 {
            let _ = thread.reap();
        }
    }
}

impl fmt::Display for Stopped {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, pid, .. } = self;
        match (self.rank, self.parent) {
            (Some(rank), None) => write!(formatter, "rank {rank} ({name}, pid {pid})"),
            (Some(rank), Some(_)) => write!(formatter, "rank {rank} (its child {name}, pid {pid})"),
            (None, _) => write!(formatter, "{name} (pid {pid}, left behind by a rank)"),
        }
    }
}

impl StoppedThread {
    /// `known` and `slept` are for [`Timeout::find`].
    pub fn examine(
        process: Pid,
        tracee: Tracee,
        known: Option<Timeout>,
        slept: impl FnOnce() -> Option<Duration>,
    ) -> io::Result<Self> {
        let mut registers = Registers::read(tracee)?;
        let timeout = Timeout::find(process, &mut registers, known, slept);
        interrupted::hide_stop(tracee, &mut registers)?;
        Ok(Self { tracee, registers, signal_mask: tracee.signal_mask()?, timeout })
    }

    /// Undoes what making the thread run system calls did to it.
    pub fn put_back(&self) -> io::Result<()> {
        self.registers.write(self.tracee)?;
        self.tracee.set_signal_mask(self.signal_mask)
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
