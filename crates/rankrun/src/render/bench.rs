//! The results of `rankrun bench`.

use runtime::Failure;

use super::{print, print_json, table};
use crate::bench::allreduce::{Report, Times};

pub fn allreduce(report: &Report, json: bool) -> Result<(), Failure> {
    if json {
        return print_json(report);
    }
    let row = |what: String, times: &Times| {
        let [min, p50, p99, max] =
            [times.min_us, times.p50_us, times.p99_us, times.max_us].map(|us| format!("{us:.2}"));
        [what, times.calls.to_string(), min, p50, p99, max]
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

/// In the largest unit that divides it.
fn bytes(count: usize) -> String {
    let power = if count == 0 { 0 } else { (count.trailing_zeros() as usize / 10).min(3) };
    format!("{} {}", count >> (10 * power), ["B", "KiB", "MiB", "GiB"][power])
}
