//! `rankrun bench`: starts a job whose ranks are rankrun itself, and has them measure something.

pub mod allreduce;

use std::ffi::OsString;

use clap::{Args, Subcommand};
use runtime::Failure;

use crate::commands::Launch;
use crate::options::{Hosts, Links};
use crate::{arguments, render, values};

/// To a host's keeper this is its own binary, which has been sent there if need be.
const RANKRUN: &str = "/proc/self/exe";

#[derive(Debug, Subcommand)]
pub enum Bench {
    /// Time a float32 sum by size, and the making of a context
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

impl Bench {
    pub fn execute(self) -> Result<(), Failure> {
        match self {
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
