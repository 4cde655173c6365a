//! Round trips and fences between the daemons of a job.

use std::time::Duration;

use launcher::{Subject, Timing};
use overlay::FenceAlgorithm;
use proto::{Error, Settings};
use serde::Serialize;

use super::Times;
use crate::options::bench::Overlay;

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

impl Overlay {
    pub fn ping_pong(self) -> Result<Report, Error> {
        self.measure(&[Subject::Direct, Subject::ByTree], &[8, 4 << 10, 256 << 10, 4 << 20])
    }

    /// By the algorithm of `--fence`, or else by each.
    pub fn fence(self) -> Result<Report, Error> {
        let algorithms = self.links.fence.map_or(FenceAlgorithm::ALL.to_vec(), |chosen| vec![chosen]);
        self.measure(
            &Vec::from_iter(algorithms.into_iter().map(Subject::Fence)),
            &[0, 64, 4 << 10, 32 << 10, 256 << 10],
        )
    }

    fn measure(self, subjects: &[Subject], usual_sizes: &[usize]) -> Result<Report, Error> {
        let sizes = if self.sizes.is_empty() { usual_sizes } else { &self.sizes };
        let (hosts, timings) =
            launcher::time(self.hosts.read()?, self.links.amend(Settings::default()), subjects, sizes)?;
        if timings.iter().any(|timing| timing.rounds.is_empty()) {
            launcher::warn(
                "the two hosts cannot reach each other directly, so their messages go by the tree",
            );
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
