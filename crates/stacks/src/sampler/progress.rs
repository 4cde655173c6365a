//! Judges whether a rank has made progress between two looks. Whatever is in doubt counts as progress.
//!
//! It has if it has read or written anything, started or ended a process or a thread, or used a CPU outside MPI. A thread that spins
//! inside MPI has if the program's frames above that call have changed. Only such a thread is ever stopped for a look.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::process::Pid;
use sys::family::{self, Stat};
use sys::status::Status;

use super::memory::Memory;
use super::python::Interpreter;
use super::sample::Sample;
use super::task::{Blocked, Task};
use super::unwind::{Frame, Unwinder};
use super::{place, sample};
use crate::limits::{MAX_THREADS, STACK_COPY};
use crate::standstill::{Diagnosis, Standstill, Wait};

/// A thread is *busy* if it uses more than this share of a CPU, and this much time. Timers that tick take less.
const BUSY: (f64, Duration) = (0.02, Duration::from_millis(15));
/// The top of a frame, where a function keeps its caller's registers, and so perhaps a loop's counter.
const SAVED_REGISTERS: u64 = 56;

#[derive(Default)]
pub struct Observer {
    /// By the rank's first process.
    looks: HashMap<Pid, Look>,
    unwinder: Unwinder,
}

/// What a rank was like in one round.
struct Look {
    round: u64,
    time: Instant,
    /// Parents first.
    processes: Vec<Process>,
    /// The threads that spin inside MPI: where each will return to, and a hash of all that is above that call.
    spinning: BTreeMap<i32, (u64, u64)>,
    /// Whether it has stood still since the round before.
    is_still: bool,
    /// Whether a main thread has woken while it stood still. The round in which it came to rest does not count.
    has_woken: bool,
}

struct Process {
    pid: Pid,
    stat: Stat,
    /// The sum of its counts of reads and writes, which include the pages of mapped files.
    io: u64,
    /// How often its main thread has gone to sleep. A snapshot adds to that, and so makes it unknown.
    sleeps: Option<String>,
    cpu: HashMap<Pid, Duration>,
}

impl Observer {
    /// Whether the rank has made progress since the round before. If it was not looked at then, it has not.
    pub fn has_progressed(&mut self, round: u64, rank: Pid, is_cancelled: &AtomicBool) -> bool {
        let before = self.looks.remove(&rank).filter(|look| look.round + 1 == round);
        let mut look = Look::take(round, rank);
        let has_progressed =
            before.as_ref().is_some_and(|before| self.compare(before, &mut look, is_cancelled));
        look.is_still = before.is_some() && !has_progressed;
        look.has_woken &= look.is_still && before.is_some_and(|before| before.is_still);
        self.looks.insert(rank, look);
        has_progressed
    }

    pub fn note_snapshot(&mut self) {
        self.looks
            .values_mut()
            .flat_map(|look| &mut look.processes)
            .for_each(|process| process.sleeps = None);
    }

    fn compare(&mut self, before: &Look, now: &mut Look, is_cancelled: &AtomicBool) -> bool {
        let is_same = |(a, b): (&Process, &Process)| {
            (a.pid, a.io, a.cpu.len()) == (b.pid, b.io, b.cpu.len())
                && a.cpu.keys().all(|it| b.cpu.contains_key(it))
        };
        let are_same = before.processes.len() == now.processes.len()
            && before.processes.iter().zip(&now.processes).all(is_same);
        if !are_same || now.awaits_user() {
            return true;
        }
        let least = (now.time - before.time).mul_f64(BUSY.0).max(BUSY.1);
        now.has_woken = before.has_woken;
        for (earlier, process) in before.processes.iter().zip(&now.processes) {
            let has_slept = earlier.sleeps.as_ref().map(|sleeps| Some(sleeps) != process.sleeps.as_ref());
            now.has_woken |= has_slept == Some(true);
            // Among many ranks, one that computes may get little of a CPU.
            let is_starved = process.stat.is_runnable() && has_slept != Some(true);
            let is_busy = |&(thread, &cpu): &(&Pid, &Duration)| {
                cpu > earlier.cpu.get(thread).copied().unwrap_or_default() + least
                    || is_starved && *thread == process.pid
            };
            let mut busy = process.cpu.iter().filter(is_busy).map(|(&thread, _)| Task(thread)).peekable();
            let Some(&first) = busy.peek() else { continue };
            let memory =
                Memory::of(first).ok().filter(|memory| memory.libraries().any(|name| place::is_mpi(&name)));
            let Some(memory) = memory else { return true };
            for task in busy {
                let Some((frames, sample)) = self.sample(task, &memory, is_cancelled) else { return true };
                if place::is_helper(&frames) {
                    continue;
                }
                let Some(call) = fingerprint(&frames, &sample, &memory) else { return true };
                let id = task.0.as_raw_pid();
                now.spinning.insert(id, call);
                if before.spinning.get(&id).is_some_and(|earlier| *earlier != call) {
                    return true;
                }
            }
        }
        false
    }

    fn sample(
        &mut self,
        task: Task,
        memory: &Memory,
        is_cancelled: &AtomicBool,
    ) -> Option<(Vec<Frame>, Sample)> {
        let sample =
            (!is_cancelled.load(Ordering::SeqCst)).then(|| sample::take_gently(task, memory).ok())??;
        Some((self.unwinder.frames(&sample, memory), sample))
    }

    /// Says where each of the `ranks` stands, and where their threads in MPI will return to, unless one has moved on.
    pub fn diagnose(&mut self, ranks: &[Pid], is_cancelled: &AtomicBool) -> Option<Diagnosis> {
        let (mut standstills, mut returns) = (Vec::new(), Vec::new());
        for rank in ranks {
            let look = self.looks.remove(rank)?;
            let mut stacks = Vec::new();
            for process in &look.processes {
                let (main, memory) = (Task(process.pid), Memory::of(Task(process.pid)));
                let Ok(memory) = memory else { continue };
                let spinning = process.cpu.keys().filter(|it| look.spinning.contains_key(&it.as_raw_pid()));
                let mut interpreter = Interpreter::of(process.pid);
                for task in [main].into_iter().chain(spinning.map(|&it| Task(it)).filter(|&it| it != main)) {
                    let frames = self
                        .sample(task, &memory, is_cancelled)
                        .map(|(frames, _)| frames)
                        .unwrap_or_default();
                    let caller = place::mpi_entry(&frames).and_then(|entry| frames.get(entry + 1));
                    match (caller.map(|caller| caller.pc), look.spinning.get(&task.0.as_raw_pid())) {
                        _ if process.stat.is_stopped() => {}
                        (address, Some((earlier, _))) if address != Some(*earlier) => return None,
                        (address, _) => returns.extend(address.map(|address| (task.0, address))),
                    }
                    stacks.push((process, interpreter.merge(task, frames, &memory)));
                }
            }
            standstills.push(summarize(&stacks, look.has_woken));
        }
        Some((standstills, returns))
    }
}

impl Look {
    fn take(round: u64, rank: Pid) -> Self {
        let processes =
            [rank].into_iter().chain(family::descendants(rank)).filter_map(Process::read).collect();
        Self {
            round,
            time: Instant::now(),
            processes,
            spinning: BTreeMap::new(),
            is_still: false,
            has_woken: false,
        }
    }

    /// Whether it is in a debugger, or waits for its stdin.
    fn awaits_user(&self) -> bool {
        let stdin = |pid| fs::read_link(Task(pid).path("fd/0")).ok();
        self.processes.iter().any(|process| {
            let reads = |at: Blocked| at.call == libc::SYS_read && at.arguments[0] == 0;
            process.stat.is_debugged()
                || Task(process.pid).blocked().is_some_and(reads)
                    && stdin(process.pid) == stdin(self.processes[0].pid)
        })
    }
}

impl Process {
    fn read(pid: Pid) -> Option<Self> {
        let counts = fs::read_to_string(Task(pid).path("io")).unwrap_or_default();
        let io = counts.lines().filter_map(|line| line.split_once(": ")?.1.parse::<u64>().ok()).sum();
        let sleeps = Status::of(pid).ok()?.words("voluntary_ctxt_switches").next().map(String::from);
        let threads = family::threads(pid).into_iter().take(MAX_THREADS);
        let cpu = threads.filter_map(|thread| Some((thread, Stat::of_thread(thread)?.cpu()))).collect();
        Some(Self { pid, stat: Stat::of_thread(pid)?, io, sleeps, cpu })
    }
}

/// For a thread inside MPI: where it will return to, and a hash of the program's frames.
fn fingerprint(frames: &[Frame], sample: &Sample, memory: &Memory) -> Option<(u64, u64)> {
    let (caller, end) =
        (frames.get(place::mpi_entry(frames)? + 1)?, frames.iter().map(|frame| frame.sp).max()?);
    let (start, mut hasher) = (caller.sp.checked_sub(SAVED_REGISTERS)?, DefaultHasher::new());
    let words = (start..end.min(start + STACK_COPY as u64 / 8)).step_by(8);
    words.for_each(|address| sample.word(address, memory).hash(&mut hasher));
    Some((caller.pc, hasher.finish()))
}

/// Of all the `stacks` of a rank, the one that tells most. A shell around the program tells least, and comes first.
fn summarize(stacks: &[(&Process, Vec<Frame>)], has_woken: bool) -> Standstill {
    let wait = |(process, frames): &(&Process, Vec<Frame>)| {
        let is_locked = |at: Blocked| at.call == libc::SYS_futex && at.arguments[3] == 0;
        let otherwise =
            || if Task(process.pid).blocked().is_some_and(is_locked) { Wait::Lock } else { Wait::Other };
        if process.stat.is_stopped() { Wait::Stopped } else { place::wait(frames).unwrap_or_else(otherwise) }
    };
    let chosen = stacks.iter().map(|stack| (wait(stack), &stack.1)).max_by_key(|(wait, _)| *wait);
    let (wait, frames) = chosen.map_or((Wait::Other, &[][..]), |(wait, frames)| (wait, &frames[..]));
    let worker =
        stacks.iter().map(|(_, frames)| frames).find(|it| wait == Wait::DataLoader && place::is_fetching(it));
    let place = match worker {
        Some(worker) => format!("a DataLoader whose worker is in {}", place::describe(worker)),
        None => place::describe(frames),
    };
    Standstill { wait, place, has_woken }
}
