//! Adds up a job's events, to tell at its end where the time went.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use plan::Rank;
use proto::control::JobState;
use proto::text::period;
use proto::{Event, Usage};

pub(super) struct Summary {
    began: Instant,
    /// What the job is doing, and since when.
    stretch: (Stretch, Instant),
    times: BTreeMap<Stretch, Duration>,
    /// Over all attempts.
    ranks: BTreeMap<Rank, Usage>,
    /// How many were taken and have failed, their pauses and their new bytes.
    snapshots: (u32, u32, Duration, u64),
    /// How many there were, and the work that they have lost.
    restarts: (u32, Duration),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stretch {
    Starting,
    Running,
    Restarting,
    Ending,
}

impl Summary {
    pub fn new() -> Self {
        let (began, (times, ranks, snapshots, restarts)) = (Instant::now(), Default::default());
        Self { began, stretch: (Stretch::Starting, began), times, ranks, snapshots, restarts }
    }

    pub fn note(&mut self, event: &Event) {
        match event {
            Event::StateChanged(JobState::Running) => self.turn(Stretch::Running),
            Event::StateChanged(JobState::Ending) => self.turn(Stretch::Ending),
            Event::Recovering(_) | Event::Moving { .. } => {
                // The ending of the last attempt is part of the restart.
                self.stretch.0 = Stretch::Restarting;
                let lost = if let Event::Recovering(recovery) = event { recovery.lost } else { None };
                self.restarts = (self.restarts.0 + 1, self.restarts.1 + lost.unwrap_or_default());
            }
            Event::Resized { .. } => self.stretch.0 = Stretch::Restarting,
            Event::Snapshot { cost, new_bytes, .. } => {
                let (taken, failed, pause, bytes) = self.snapshots;
                self.snapshots = (taken + 1, failed, pause + cost.pause, bytes + new_bytes);
            }
            Event::SnapshotFailed { .. } => self.snapshots.1 += 1,
            Event::Used(ranks) => {
                for (rank, usage) in ranks {
                    let sum = self.ranks.entry(*rank).or_default();
                    (sum.cpu, sum.peak_memory) =
                        (sum.cpu + usage.cpu, sum.peak_memory.max(usage.peak_memory));
                }
            }
            _ => {}
        }
    }

    fn turn(&mut self, next: Stretch) {
        let (last, since) = std::mem::replace(&mut self.stretch, (next, Instant::now()));
        *self.times.entry(last).or_default() += self.stretch.1 - since;
    }

    pub fn finish(mut self) -> String {
        self.turn(Stretch::Ending);
        let time = |stretch| self.times.get(&stretch).copied().unwrap_or_default();
        let ((taken, failed, pause, bytes), (restarts, lost)) = (self.snapshots, self.restarts);
        let running = time(Stretch::Running).saturating_sub(pause);
        let parts = [
            (time(Stretch::Starting), "starting"),
            (running, "running"),
            (pause, "paused for snapshots"),
            (time(Stretch::Restarting), "restarting"),
            (time(Stretch::Ending), "ending"),
        ];
        let parts = parts
            .iter()
            .filter(|(time, _)| !time.is_zero())
            .map(|(time, what)| format!("{} {what}", period(*time)));
        let mut lines =
            vec![("time", format!("{}: {}", period(self.began.elapsed()), Vec::from_iter(parts).join(", ")))];
        lines.extend(self.usage(running));
        let failures = if failed > 0 { format!("; {failed} failed") } else { String::new() };
        lines.push((
            "snapshots",
            match taken {
                0 => format!("none{failures}"),
                _ => format!(
                    "{taken}, which paused the job for {} and wrote {}{failures}",
                    period(pause),
                    HumanBytes(bytes)
                ),
            },
        ));
        lines.push((
            "restarts",
            match restarts {
                0 => "none".into(),
                _ => format!(
                    "{restarts}, which took {} and lost {} of work",
                    period(time(Stretch::Restarting)),
                    period(lost)
                ),
            },
        ));
        lines.into_iter().fold("summary".into(), |text, (what, line)| format!("{text}\n  {what:<12} {line}"))
    }

    fn usage(&self, running: Duration) -> Vec<(&'static str, String)> {
        let by_cpu = || self.ranks.iter().map(|(rank, usage)| (usage.cpu, rank));
        let largest = self.ranks.iter().map(|(rank, usage)| (usage.peak_memory, rank)).max();
        let Some((((least, idlest), (most, busiest)), (peak, largest))) =
            by_cpu().min().zip(by_cpu().max()).zip(largest)
        else {
            return Vec::new();
        };
        let (cpu, count) = (by_cpu().map(|(cpu, _)| cpu).sum::<Duration>(), self.ranks.len() as u32);
        let ratio =
            |one: Duration, other: Duration| if other.is_zero() { 0.0 } else { one.div_duration_f64(other) };
        let memory = HumanBytes(self.ranks.values().map(|usage| usage.peak_memory).sum());
        let excess = (ratio(most, cpu / count) - 1.0).max(0.0) * 100.0;
        let mut lines = vec![
            (
                "CPU",
                format!(
                    "{}, or {:.0}% of a CPU for each rank",
                    period(cpu),
                    ratio(cpu / count, running) * 100.0
                ),
            ),
            ("peak memory", format!("{} in rank {largest}; {memory} for all ranks", HumanBytes(peak))),
            (
                "imbalance",
                format!(
                    "{excess:.0}% above the mean: {} of CPU in rank {busiest}, against {} in rank {idlest}",
                    period(most),
                    period(least)
                ),
            ),
        ];
        lines.truncate(if count == 1 { 2 } else { 3 });
        lines
    }
}
