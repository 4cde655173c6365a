//! Whole jobs, through the public API. Ranks are threads, except where a test needs processes to kill.

mod disagreement;
mod lifetime;
mod meeting;
mod messages;
mod processes;
mod reference;

use std::time::Duration;

use rankrun_collective::{Context, Options};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Long enough for any load: only a hang reaches it.
const TIMEOUT: Duration = Duration::from_secs(120);
/// For tests of timeouts.
const BRIEF: Duration = Duration::from_millis(200);

/// Says on which host a rank pretends to be.
type Layout = fn(usize) -> usize;

const ONE_HOST: Layout = |_| 0;
const OWN_HOSTS: Layout = |rank| rank;
const PAIRS: Layout = |rank| rank / 2;
const SCATTERED: Layout = |rank| rank % 3;

fn options(host: usize) -> Options {
    // All the ranks of all the tests that run at once draw on one limit.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    Options { timeout: TIMEOUT, device: Some("127.0.0.1".into()), memory_domain: host, ..Options::default() }
}

/// Runs a thread for each rank, and returns their results.
fn threads<T: Send>(size: usize, rank: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let rank = &rank;
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..size).map(|index| scope.spawn(move || rank(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn job_with<T: Send>(
    size: usize,
    options: impl Fn(usize) -> Options + Sync,
    rank: impl Fn(Context) -> T + Sync,
) -> Vec<T> {
    let store = store::Memory::default();
    threads(size, |index| rank(Context::new(index, size, &store, options(index)).unwrap()))
}

fn job<T: Send>(size: usize, layout: Layout, rank: impl Fn(Context) -> T + Sync) -> Vec<T> {
    job_with(size, |index| options(layout(index)), rank)
}

/// Checks that a context works.
#[track_caller]
fn assert_sums(context: &Context) {
    let mut data = [context.rank() as u64 + 1];
    context.allreduce(&mut data, rankrun_collective::Op::Sum).unwrap();
    assert_eq!(data[0] as usize, context.size() * (context.size() + 1) / 2);
}
