//! The results of `rankrun bench`.

use proto::Error;

use super::allreduce::Report;
use super::{Times, overlay};
use crate::render::{print, print_json, table};

pub fn allreduce(report: &Report, json: bool) -> Result<(), Error> {
    if json {
        return print_json(report);
    }
    let row = |what: String, times: &Times| {
        let [calls, min, p50, p99, max] = cells(times);
        [what, calls, min, p50, p99, max]
    };
    let sizes = report.sizes.iter().map(|size| row(format!("allreduce {}", bytes(size.bytes)), &size.times));
    let contexts = [("make a context", &report.make_context), ("duplicate one", &report.duplicate_context)];
    let rows = sizes.chain(contexts.map(|(what, times)| row(what.into(), times)));
    print(format!(
        "ranks: {}, hosts: {}, algorithm: {}; microseconds, for the slowest rank\n{}",
        report.ranks,
        report.hosts,
        report.algorithm,
        table(["WHAT", "CALLS", "MIN", "P50", "P99", "MAX"], rows)
    ))
}

pub fn ping_pong(report: &overlay::Report, json: bool) -> Result<(), Error> {
    let ends = [report.hosts.first(), report.hosts.last()].into_iter().flatten().cloned();
    between_hosts(
        report,
        json,
        &format!("round trips between {}; microseconds", Vec::from_iter(ends).join(" and ")),
    )
}

pub fn fence(report: &overlay::Report, json: bool) -> Result<(), Error> {
    between_hosts(
        report,
        json,
        &format!("fences of {} hosts; microseconds, for the slowest host", report.hosts.len()),
    )
}

fn between_hosts(report: &overlay::Report, json: bool, title: &str) -> Result<(), Error> {
    if json {
        return print_json(report);
    }
    let row = |it: &overlay::Outcome| {
        let [calls, min, p50, p99, max] = cells(&it.times);
        [it.by.into(), bytes(it.bytes), calls, min, p50, p99, max, format!("{:.1}", it.mb_per_s)]
    };
    let heading = ["BY", "SIZE", "CALLS", "MIN", "P50", "P99", "MAX", "MB/S"];
    print(format!("{title}\n{}", table(heading, report.results.iter().map(row))))
}

fn cells(times: &Times) -> [String; 5] {
    let [min, p50, p99, max] =
        [times.min_us, times.p50_us, times.p99_us, times.max_us].map(|us| format!("{us:.2}"));
    [times.calls.to_string(), min, p50, p99, max]
}

/// In the largest unit that divides it.
fn bytes(count: usize) -> String {
    let power = if count == 0 { 0 } else { (count.trailing_zeros() as usize / 10).min(3) };
    format!("{} {}", count >> (10 * power), ["B", "KiB", "MiB", "GiB"][power])
}
