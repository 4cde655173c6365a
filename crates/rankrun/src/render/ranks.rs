//! A job's ranks and what they use, once or for as long as the job runs.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use launcher::control::RunningJob;
use proto::Error;
use proto::control::{RankState, RankStatus};
use proto::text::{period, printable};
use serde::Serialize;

use super::{print, print_json, table, word, write};

const INTERVAL: Duration = Duration::from_secs(2);
/// The first screen comes sooner.
const FIRST_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Serialize)]
struct Json<'a> {
    rank: u32,
    host: &'a str,
    pid: Option<u32>,
    state: RankState,
    cpu_seconds: Option<f64>,
    memory_bytes: Option<u64>,
}

fn cells(it: &RankStatus) -> [String; 6] {
    let known = |text: Option<String>| text.unwrap_or("-".into());
    let [cpu, memory] =
        [it.usage.map(|it| period(it.cpu)), it.usage.map(|it| HumanBytes(it.memory).to_string())].map(known);
    [
        it.rank.to_string(),
        it.host.clone(),
        known(it.pid.map(|pid| pid.to_string())),
        word(it.state),
        cpu,
        memory,
    ]
}

pub fn list(ranks: &[RankStatus], json: bool) -> Result<(), Error> {
    if !json {
        return print(table(["RANK", "HOST", "PID", "STATE", "CPU", "MEMORY"], ranks.iter().map(cells)));
    }
    print_json(&Vec::from_iter(ranks.iter().map(|it| {
        let (cpu_seconds, memory_bytes) =
            it.usage.map(|usage| (usage.cpu.as_secs_f64(), usage.memory)).unzip();
        Json { rank: it.rank, host: &it.host, pid: it.pid, state: it.state, cpu_seconds, memory_bytes }
    })))
}

/// On a terminal each table takes the place of the last, and has as many ranks as fit.
pub fn watch(job: &RunningJob) -> Result<(), Error> {
    let (mut before, mut then, mut interval) = (job.ranks()?, Instant::now(), FIRST_INTERVAL);
    loop {
        std::thread::sleep(std::mem::replace(&mut interval, INTERVAL));
        // The job has ended.
        let Ok(ranks) = job.ranks() else { return Ok(()) };
        let rates = rates(&before, &ranks, std::mem::replace(&mut then, Instant::now()).elapsed());
        let room = sys::terminal::size(io::stdout())
            .map_or(usize::MAX, |(rows, _)| usize::from(rows).saturating_sub(3).max(1));
        let row = |index: usize| {
            let [rank, host, pid, state, cpu, memory] = cells(&ranks[index]);
            [
                rank,
                host,
                pid,
                state,
                cpu,
                rates[index].map_or("-".into(), |it| format!("{:.0}%", it * 100.0)),
                memory,
            ]
        };
        let rows = odd_ones_first(&ranks, &rates).into_iter().take(room).map(row);
        let mut text = table(["RANK", "HOST", "PID", "STATE", "CPU", "LOAD", "MEMORY"], rows);
        text.extend(
            ranks.len().checked_sub(room).filter(|&more| more > 0).map(|more| format!("and {more} more\n")),
        );
        let (clear, gap) = if io::stdout().is_terminal() { ("\x1b[H\x1b[J", "") } else { ("", "\n") };
        let mut is_read = false;
        write(|out| {
            write!(out, "{clear}{}{gap}", printable(&text))
                .and_then(|()| out.flush())
                .map(|()| is_read = true)
        })?;
        if !is_read {
            return Ok(());
        }
        before = ranks;
    }
}

/// How many CPUs each rank that runs has kept busy.
fn rates(before: &[RankStatus], now: &[RankStatus], time: Duration) -> Vec<Option<f64>> {
    let rate = |(index, it): (usize, &RankStatus)| {
        let used = it
            .usage
            .filter(|_| it.state == RankState::Running)?
            .cpu
            .checked_sub(before.get(index)?.usage?.cpu)?;
        Some(used.div_duration_f64(time))
    };
    now.iter().enumerate().map(rate).collect()
}

/// The ranks' indices, by how many times slower or larger each is than the median. Small differences do not count.
fn odd_ones_first(ranks: &[RankStatus], rates: &[Option<f64>]) -> Vec<usize> {
    let median = |mut values: Vec<f64>| {
        values.sort_by(f64::total_cmp);
        values
            .get(values.len().saturating_sub(1) / 2)
            .copied()
            .zip(values.get(values.len() / 2).copied())
            .unwrap_or_default()
    };
    let memory = |it: &RankStatus| {
        it.usage.filter(|_| it.state == RankState::Running).map(|usage| usage.memory as f64)
    };
    let (_, usual_rate) = median(rates.iter().copied().flatten().collect());
    let (usual_memory, _) = median(ranks.iter().filter_map(memory).collect());
    let oddness = |index: usize| {
        let slowness = rates[index].map_or(0.0, |rate| (usual_rate + 0.05) / (rate + 0.05));
        let size = memory(&ranks[index]).map_or(0.0, |memory| (memory + 1e7) / (usual_memory + 1e7));
        (slowness.max(size) * 5.0).round() as u64
    };
    let mut order = Vec::from_iter(0..ranks.len());
    order.sort_by_cached_key(|&index| std::cmp::Reverse(oddness(index)));
    order
}

#[cfg(test)]
mod tests {
    use proto::Usage;

    use super::*;

    #[test]
    fn slow_and_large_ranks_come_first_and_those_that_have_ended_last() {
        let rank = |(state, memory)| RankStatus {
            rank: 0,
            host: String::new(),
            pid: None,
            state,
            usage: Some(Usage { memory, ..Usage::default() }),
        };
        let (running, size) = (RankState::Running, 1 << 30);
        let ranks = [
            (RankState::Exited, 0),
            (running, size),
            (running, size + 9),
            (running, 3 * size),
            (running, size),
        ]
        .map(rank);
        assert_eq!(
            odd_ones_first(&ranks, &[None, Some(1.0), Some(0.99), Some(1.0), Some(0.1)]),
            [4, 3, 1, 2, 0]
        );
    }
}
