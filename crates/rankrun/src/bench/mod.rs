//! `rankrun bench`: measures on the user's own hosts, between daemons or between ranks that are rankrun itself.

mod allreduce;
mod overlay;
mod render;

use std::ffi::OsString;

use proto::Error;
use serde::Serialize;

use crate::grammar;
use crate::launch::Launch;
use crate::options::bench::{Bench, BenchJob, Overlay};

/// To a host's keeper this is its own binary, which has been sent there if need be.
const RANKRUN: &str = "/proc/self/exe";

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

impl Bench {
    pub fn execute(self) -> Result<(), Error> {
        match self {
            Self::Pingpong(plan @ Overlay { json, .. }) => render::ping_pong(&plan.ping_pong()?, json),
            Self::Fence(plan @ Overlay { json, .. }) => render::fence(&plan.fence()?, json),
            Self::Allreduce { plan, job } if job.as_rank => {
                plan.measure()?.map_or(Ok(()), |report| render::allreduce(&report, job.json))
            }
            Self::Allreduce { plan, job } => job.launch("allreduce", plan.words())?.execute(),
        }
    }
}

impl BenchJob {
    fn launch(self, subject: &str, options: Vec<String>) -> Result<Launch, Error> {
        let mut run = grammar::options_alone(&[])?;
        let has_hosts = !self.hosts.hosts.is_empty() || self.hosts.hostfile.is_some();
        let words = [RANKRUN, "bench", subject, "--as-rank"].into_iter().chain(self.json.then_some("--json"));
        run.first.words = words.map(OsString::from).chain(options.into_iter().map(OsString::from)).collect();
        run.first.ranks = self.ranks.or((!has_hosts).then_some(2));
        // Other hosts may lack the caller's directory.
        run.first.wdir = Some("/".into());
        (run.first.hosts, run.links) = (self.hosts, self.links);
        run.streams.stdin = proto::Readers::Nobody;
        run.launch()
    }
}
