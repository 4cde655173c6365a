//! Watches a host's ranks end, and signals them.
//!
//! When one rank's death breaks another's connection, the second may be reaped first. But the first had
//! begun to exit before its sockets closed. So at the first sign of a failure, here or elsewhere, the keeper
//! takes a *census* of the ranks that are exiting. The cause is among those, on one host or another.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use plan::{Rank, RankSet};
use proto::request::{Diagnosis, Reply};
use proto::{Ending, Thread, Usage};
use rustix::process::Pid;
use stacks::Watch;
use sys::family::{self, Stat, Waited};

use super::messages::Notice;
use crate::reply::ReplyTo;

pub(super) struct Reaper {
    is_script: bool,
    ranks: HashMap<Pid, Rank>,
    /// What the ranks that have ended have used.
    used: Vec<(Rank, Usage)>,
    pub watch: Watch,
    /// Once taken, the ranks that were exiting then and are not yet reaped.
    census: Option<HashSet<Pid>>,
    /// Who waits for those ranks to be reaped.
    census_due: Option<ReplyTo>,
    /// Who waits for every process to end.
    vacancy_due: Option<ReplyTo>,
    memory_kills: Option<u64>,
    /// The init of restored ranks: a child that never exits, and inherits their orphans.
    init: Option<Pid>,
}

impl Reaper {
    pub fn new(is_script: bool) -> Self {
        Self {
            is_script,
            ranks: HashMap::new(),
            used: Vec::new(),
            watch: Watch::default(),
            census: None,
            census_due: None,
            vacancy_due: None,
            memory_kills: memory_kills(),
            init: None,
        }
    }

    pub fn add(&mut self, pid: Pid, rank: Rank) {
        self.ranks.insert(pid, rank);
    }

    pub fn spare(&mut self, init: Pid) {
        self.init = Some(init);
    }

    /// Those that have not been reaped.
    pub fn ranks(&self) -> impl Iterator<Item = (Rank, Pid)> {
        self.ranks.iter().map(|(&pid, &rank)| (rank, pid))
    }

    /// A script's agents end when it does, and its steps pass signals on themselves.
    fn signalled(&self) -> impl Iterator<Item = Pid> {
        self.ranks().filter(|&(rank, _)| !self.is_script || rank == Rank(0)).map(|(_, pid)| pid)
    }

    /// Sends `signal` to each rank's process group, as a terminal would. A script gets all but a terminal's alone, as it
    /// does from a batch system.
    pub fn signal(&self, signal: i32) {
        let is_for_group = !self.is_script
            || [libc::SIGTSTP, libc::SIGSTOP, libc::SIGCONT, libc::SIGWINCH].contains(&signal);
        for pid in self.signalled() {
            if !is_for_group || sys::signal::send_to_group(pid, signal).is_err() {
                let _ = sys::signal::send(pid, signal);
            }
        }
    }

    /// Asks every process to end, those that have left their rank's group too.
    pub fn terminate(&mut self, reply_to: ReplyTo, signal: i32) {
        let mut strays = match self.is_script {
            true => self.signalled().flat_map(family::descendants).collect(),
            false => family::descendants(rustix::process::getpid()),
        };
        strays.retain(|&pid| {
            Stat::of(pid).and_then(|stat| stat.group()).is_some_and(|group| !self.ranks.contains_key(&group))
        });
        strays.retain(|&pid| Some(pid) != self.init);
        for (for_ranks, for_strays) in [(signal, libc::SIGTERM), (libc::SIGCONT, libc::SIGCONT)] {
            self.signalled().for_each(|pid| drop(sys::signal::send_to_group(pid, for_ranks)));
            strays.iter().for_each(|&pid| drop(sys::signal::send(pid, for_strays)));
        }
        self.vacancy_due = Some(reply_to);
    }

    pub fn report_census(&mut self, reply_to: ReplyTo) {
        self.take_census();
        self.census_due = Some(reply_to);
    }

    pub fn stacks(&self) -> Vec<(Rank, Result<Vec<Thread>, String>)> {
        let (pids, ranks): (Vec<Pid>, Vec<Rank>) = self.ranks.iter().unzip();
        let convert = |threads: Vec<stacks::Thread>| {
            threads.into_iter().map(|stacks::Thread { process, frames }| Thread { process, frames }).collect()
        };
        ranks
            .into_iter()
            .zip(stacks::capture(&pids).into_iter().map(|threads| threads.map(convert)))
            .collect()
    }

    pub fn usage(&self) -> Vec<(Rank, Usage)> {
        self.ranks()
            .map(|(rank, pid)| (rank, super::usage::of(pid)))
            .chain(self.used.iter().copied())
            .collect()
    }

    pub fn find_progress(&mut self, round: u64, witness: Option<Rank>) -> Option<Rank> {
        let pids = self
            .ranks()
            .filter(|(rank, _)| witness.is_none_or(|it| it == *rank))
            .map(|(_, pid)| pid)
            .collect();
        self.watch.find_progress(round, pids).and_then(|pid| self.ranks.get(&pid).copied())
    }

    pub fn diagnose(&mut self, time: Duration) -> Diagnosis {
        let (ranks, pids): (Vec<_>, Vec<_>) = self.ranks().unzip();
        let Some(standstills) = self.watch.diagnose(pids, time) else { return Diagnosis::Unknown };
        standstills.map_or(Diagnosis::Progress, |standstills| {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            standstills
                .into_iter()
                .zip(ranks)
                .for_each(|(it, rank)| groups.entry(it).or_default().push(rank));
            Diagnosis::Standstill(
                groups.into_iter().map(|(it, ranks)| (RankSet::from_iter(ranks), it)).collect(),
            )
        })
    }

    /// Reaps whatever has ended, orphans too, and returns the news. The stops of traced threads go to `waits`.
    pub fn reap(&mut self, waits: &freeze::Waits) -> Vec<Notice> {
        let mut notices = Vec::new();
        let vacant = loop {
            let Waited { pid, status, cpu, peak_bytes } = match family::wait_any() {
                Ok(Some(ended)) => ended,
                outcome => break outcome.is_err_and(|error| error.raw_os_error() == Some(libc::ECHILD)),
            };
            if status.stopped_signal().is_some() {
                waits.note_stop(pid, status.into_raw());
                continue;
            }
            let Some(rank) = self.ranks.remove(&pid) else { continue };
            self.used.push((rank, Usage { cpu, peak_memory: peak_bytes, ..Usage::default() }));
            let (ending, late) =
                (self.ending(status), self.census.as_mut().is_some_and(|exiting| !exiting.remove(&pid)));
            if ending != Ending::Status(0) {
                self.take_census();
            }
            notices.push(Notice::Exited { rank, ending, late });
        };
        let counted = self.census_due.take_if(|_| self.census.as_ref().is_some_and(HashSet::is_empty));
        notices.extend(counted.map(|to| Notice::Reply(to, Ok(Reply::Census(()).into()))));
        let is_idle = |init| self.ranks.is_empty() && family::children(init).is_empty();
        let vacated = self.vacancy_due.take_if(|_| vacant || self.init.is_some_and(is_idle));
        notices.extend(vacated.map(|to| Notice::Reply(to, Ok(Reply::Terminate(()).into()))));
        notices
    }

    fn take_census(&mut self) {
        let exiting = |pid| Stat::of(pid).is_none_or(|stat| stat.is_exiting());
        // A wrapper script is about to follow its program.
        let following = |pid| match &family::children(pid)[..] {
            [] => false,
            children => children.iter().all(|&child| exiting(child)),
        };
        self.census.get_or_insert_with(|| {
            self.ranks.keys().copied().filter(|&pid| following(pid) || exiting(pid)).collect()
        });
    }

    fn ending(&self, status: ExitStatus) -> Ending {
        match status.signal() {
            Some(libc::SIGKILL) if memory_kills() > self.memory_kills => Ending::OutOfMemory,
            Some(signal) => Ending::Signal(signal),
            None => Ending::Status(status.code().unwrap_or_default() as u8),
        }
    }
}

/// How many processes the kernel has killed for memory: in this cgroup where it counts them, else in all.
fn memory_kills() -> Option<u64> {
    let count = |path: &str| {
        let text = std::fs::read_to_string(path).ok()?;
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group = groups.lines().find_map(|line| line.strip_prefix("0::"));
    group
        .and_then(|group| count(&format!("/sys/fs/cgroup{group}/memory.events")))
        .or_else(|| count("/proc/vmstat"))
}
