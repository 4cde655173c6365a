//! How long a thread has been asleep, which only the scheduler's statistics tell.

use std::collections::HashMap;
use std::fs;
use std::time::{Duration, Instant};

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

/// A thread that was seen asleep, just before it was asked to stop.
pub struct Sleep {
    thread: Pid,
    then: Statistics,
    cpu: usize,
    seen: Instant,
}

struct Statistics {
    /// When it last ran, by its CPU's clock.
    ran: Duration,
    /// How often it has gone to sleep, or stopped.
    sleeps: u64,
}

/// By CPU, a reading of the scheduler's clock there and when that was taken. The clocks differ, since each
/// leaves out the time that a hypervisor stole from its CPU.
#[derive(Default)]
pub struct CpuClocks(HashMap<usize, Option<(Duration, Instant)>>);

impl Sleep {
    pub fn of(thread: Pid) -> Option<Self> {
        let then = Statistics::read(&thread.to_string())?;
        let stat = procfs::process::Process::new(thread.as_raw_pid()).ok()?.stat().ok()?;
        let cpu = stat.processor.filter(|_| stat.state == 'S')? as usize;
        Some(Self { thread, then, cpu, seen: Instant::now() })
    }

    /// How long the thread has slept at least. `None` if it woke up before the stop.
    pub fn length(&self, clocks: &mut CpuClocks) -> Option<Duration> {
        Statistics::read(&self.thread.to_string()).filter(|now| now.sleeps == self.then.sleeps + 1)?;
        let (reading, taken) = (*clocks.0.entry(self.cpu).or_insert_with(|| read_clock(self.cpu)))?;
        let now = (reading + self.seen.saturating_duration_since(taken))
            .saturating_sub(taken.saturating_duration_since(self.seen));
        Some(now.saturating_sub(self.then.ran))
    }
}

impl Statistics {
    fn read(thread: &str) -> Option<Self> {
        let text = fs::read(format!("/proc/{thread}/sched")).ok()?;
        let text = String::from_utf8_lossy(&text);
        let value =
            |key| text.lines().find_map(|line| Some(line.strip_prefix(key)?.split_once(':')?.1.trim()));
        let ran = Duration::try_from_secs_f64(value("se.exec_start")?.parse::<f64>().ok()? / 1e3).ok()?;
        Some(Self { ran, sleeps: value("nr_voluntary_switches")?.parse().ok()? })
    }
}

/// Visits a CPU, and looks at when this thread last ran.
fn read_clock(cpu: usize) -> Option<(Duration, Instant)> {
    let (allowed, mut only) = (sched_getaffinity(None).ok()?, CpuSet::new());
    (cpu < CpuSet::MAX_CPU).then(|| only.set(cpu))?;
    sched_setaffinity(None, &only).ok()?;
    // This brings the statistics up to date.
    let _ = clock_gettime(ClockId::ThreadCPUTime);
    let reading = Statistics::read("thread-self").map(|own| (own.ran, Instant::now()));
    sched_setaffinity(None, &allowed).ok().and(reading)
}
