//! Round trips and fences between the daemons of a job.

use std::time::Duration;

use clap::Args;
use runtime::{Failure, Subject, Timing};
use serde::Serialize;
use wire::{FenceAlgorithm, Settings};

use super::Times;
use crate::options::{Hosts, Links};

const MAX_BYTES: usize = 64 << 20;

#[derive(Debug, Args)]
pub struct Plan {
    /// Sizes in bytes, or with K or M [default: 8,4K,256K,4M for pingpong; 0,64,4K,32K,256K for fence]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = size)]
    sizes: Vec<usize>,
    #[command(flatten)]
    hosts: Hosts,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    links: Links,
}

#[derive(Serialize)]
pub struct Report {
    pub hosts: Vec<String>,
    pub results: Vec<Outcome>,
}

#[derive(Serialize)]
pub struct Outcome {
    /// The route of a round trip, or the algorithm of a fence.
    pub by: &'static str,
    pub bytes: usize,
    #[serde(flatten)]
    pub times: Times,
    /// What a host receives, over the median time: for a round trip, over half of it.
    pub mb_per_s: f64,
}

fn size(text: &str) -> Result<usize, String> {
    super::size(text)
        .filter(|&bytes| bytes <= MAX_BYTES)
        .ok_or_else(|| "give sizes up to 64M, such as 8,4K,1M".into())
}

impl Plan {
    pub fn ping_pong(self) -> Result<Report, Failure> {
        self.measure(&[Subject::Direct, Subject::ByTree], &[8, 4 << 10, 256 << 10, 4 << 20])
    }

    /// By the algorithm of `--fence`, or else by each.
    pub fn fence(self) -> Result<Report, Failure> {
        let algorithms = self.links.fence.map_or(FenceAlgorithm::ALL.to_vec(), |chosen| vec![chosen]);
        self.measure(
            &Vec::from_iter(algorithms.into_iter().map(Subject::Fence)),
            &[0, 64, 4 << 10, 32 << 10, 256 << 10],
        )
    }

    fn measure(self, subjects: &[Subject], usual_sizes: &[usize]) -> Result<Report, Failure> {
        let sizes = if self.sizes.is_empty() { usual_sizes } else { &self.sizes };
        let (hosts, timings) =
            runtime::time(self.hosts.read()?, self.links.amend(Settings::default()), subjects, sizes)?;
        if timings.iter().any(|timing| timing.rounds.is_empty()) {
            runtime::warn("the two hosts cannot reach each other directly, so their messages go by the tree");
        }
        let outcome = |Timing { subject, bytes, rounds }: Timing| {
            let (by, received) = match subject {
                Subject::Direct => ("direct", 2 * bytes),
                Subject::ByTree => ("tree", 2 * bytes),
                Subject::Fence(algorithm) => (algorithm.name(), (hosts.len() - 1) * bytes),
            };
            let times = Times::of(&mut Vec::from_iter(
                rounds.iter().map(Duration::as_nanos).map(|it| it as f64 / 1e3),
            ))?;
            Some(Outcome { by, bytes, mb_per_s: received as f64 / times.p50_us, times })
        };
        Ok(Report { results: timings.into_iter().filter_map(outcome).collect(), hosts })
    }
}
