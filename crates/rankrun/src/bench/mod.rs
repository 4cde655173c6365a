//! `rankrun bench`: measures on the user's own hosts, between daemons or between ranks that are rankrun itself.

pub mod allreduce;
pub mod overlay;

use std::ffi::OsString;

use clap::{Args, Subcommand};
use runtime::Failure;
use serde::Serialize;

use crate::commands::Launch;
use crate::options::{Hosts, Links, TIMES};
use crate::{arguments, render, values};

/// To a host's keeper this is its own binary, which has been sent there if need be.
const RANKRUN: &str = "/proc/self/exe";

#[derive(Debug, Subcommand)]
pub enum Bench {
    /// Time round trips between the first host and the last, directly and along the tree
    #[command(after_help = TIMES)]
    Pingpong(overlay::Plan),
    /// Time a fence of all hosts, by algorithm and by the size of each host's data
    #[command(after_help = TIMES)]
    Fence(overlay::Plan),
    /// Time a float32 sum by size, and the making of a context
    #[command(after_help = TIMES)]
    Allreduce {
        #[command(flatten)]
        plan: allreduce::Plan,
        #[command(flatten)]
        job: BenchJob,
    },
}

#[derive(Debug, Args)]
pub struct BenchJob {
    /// The number of ranks [default: one for each slot; 2 without hosts]
    #[arg(short = 'n', value_name = "N", value_parser = values::count)]
    ranks: Option<u32>,
    #[command(flatten)]
    hosts: Hosts,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Be one of the ranks
    #[arg(long, hide = true)]
    as_rank: bool,
    #[command(flatten)]
    links: Links,
}

#[derive(Default, Serialize)]
pub struct Times {
    pub calls: usize,
    pub min_us: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
}

impl Times {
    fn of(microseconds: &mut [f64]) -> Option<Self> {
        microseconds.sort_by(f64::total_cmp);
        let (calls, &max_us) = (microseconds.len(), microseconds.last()?);
        let [min_us, p50_us, p99_us] = [0, calls / 2, calls * 99 / 100].map(|index| microseconds[index]);
        Some(Self { calls, min_us, p50_us, p99_us, max_us })
    }
}

/// Bytes, or with K, M or G.
fn size(text: &str) -> Option<usize> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let shift =
        ["", "K", "M", "G"].iter().position(|unit| unit.eq_ignore_ascii_case(&text[digits.len()..]))?;
    digits.parse::<usize>().ok()?.checked_mul(1 << (10 * shift))
}

impl Bench {
    pub fn execute(self) -> Result<(), Failure> {
        match self {
            Self::Pingpong(plan @ overlay::Plan { json, .. }) => render::ping_pong(&plan.ping_pong()?, json),
            Self::Fence(plan @ overlay::Plan { json, .. }) => render::fence(&plan.fence()?, json),
            Self::Allreduce { plan, job } if job.as_rank => {
                plan.measure()?.map_or(Ok(()), |report| render::allreduce(&report, job.json))
            }
            Self::Allreduce { plan, job } => job.launch("allreduce", plan.words())?.execute(),
        }
    }
}

impl BenchJob {
    fn launch(self, subject: &str, options: Vec<String>) -> Result<Launch, Failure> {
        let mut run = arguments::options_alone(&[])?;
        let has_hosts = !self.hosts.hosts.is_empty() || self.hosts.hostfile.is_some();
        let words = [RANKRUN, "bench", subject, "--as-rank"].into_iter().chain(self.json.then_some("--json"));
        run.first.words = words.map(OsString::from).chain(options.into_iter().map(OsString::from)).collect();
        run.first.ranks = self.ranks.or((!has_hosts).then_some(2));
        // Other hosts may lack the caller's directory.
        run.first.wdir = Some("/".into());
        (run.first.hosts, run.links) = (self.hosts, self.links);
        run.streams.stdin = wire::Readers::Nobody;
        run.launch()
    }
}
