//! Which host and which program each rank belongs to, in a form whose size follows the hosts, not the ranks.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::host::{Host, too_many_hosts};
use crate::rank::{HostId, MAX_HOSTS, MAX_RANKS, Rank, RankSet};
use crate::request::Request;

/// Where every rank of a job runs.
///
/// Look-ups panic on a rank, host or program that the job does not have: check what peers send
/// against [`Self::size`] and [`Self::hosts`] first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    hosts: Vec<Host>,
    /// The rank after each program's last.
    program_ends: Vec<u32>,
    /// In the order of their first ranks.
    runs: Vec<Run>,
    /// Indices into `runs`, by host and then by rank.
    by_host: Vec<u32>,
}

/// `count` ranks of one host, `stride` apart.
///
/// Ranks dealt to several hosts in turn make `stride` adjacent runs, whose lanes count from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[u32; 6]", into = "[u32; 6]")]
struct Run {
    host: HostId,
    first: u32,
    count: u32,
    stride: u32,
    lane: u32,
    first_local: u32,
}

impl From<[u32; 6]> for Run {
    fn from([host, first, count, stride, lane, first_local]: [u32; 6]) -> Self {
        Self { host: HostId(host), first, count, stride, lane, first_local }
    }
}

impl From<Run> for [u32; 6] {
    fn from(run: Run) -> Self {
        [run.host.0, run.first, run.count, run.stride, run.lane, run.first_local]
    }
}

impl Placement {
    /// Places the ranks of `request`.
    pub fn new(request: &Request) -> Result<Self, Error> {
        let (mut hosts, mut runs, mut program_ends) = (Vec::new(), Vec::new(), Vec::new());
        let mut seen: HashMap<String, (HostId, u32)> = HashMap::new();
        let mut next = 0;
        for deals in request.deals()? {
            for deal in deals {
                let stride = deal.hosts.len() as u32;
                for (lane, host) in (0..).zip(deal.hosts) {
                    let (id, placed) = seen.entry(host.name.to_ascii_lowercase()).or_insert_with(|| {
                        hosts.push(Host { slots: request.slots(host), ..host.clone() });
                        (HostId(hosts.len() as u32 - 1), 0)
                    });
                    if id.0 == MAX_HOSTS {
                        return Err(too_many_hosts(&host.name));
                    }
                    let count = (deal.ranks - lane).div_ceil(stride);
                    runs.push(Run {
                        host: *id,
                        first: next + lane,
                        count,
                        stride,
                        lane,
                        first_local: *placed,
                    });
                    *placed += count;
                }
                next += deal.ranks;
            }
            program_ends.push(next);
        }
        let mut by_host: Vec<u32> = (0..runs.len() as u32).collect();
        by_host.sort_by_key(|&run| runs[run as usize].host);
        Ok(Self { hosts, program_ends, runs, by_host })
    }

    /// Adds a program, with so many consecutive ranks on each of some hosts that the job has.
    pub fn append(&mut self, shares: impl IntoIterator<Item = (HostId, u32)>) -> Result<(), Error> {
        let mut next = self.size();
        for (host, count) in shares.into_iter().filter(|&(_, count)| count > 0) {
            let first = next;
            next = first.checked_add(count).filter(|&end| end <= MAX_RANKS).ok_or_else(|| {
                Error::new(format!("the job would have more than {MAX_RANKS} ranks"), "ask for fewer")
            })?;
            let (first_local, after) = (
                self.ranks_on(host).len(),
                self.by_host.partition_point(|&run| self.runs[run as usize].host <= host),
            );
            self.by_host.insert(after, self.runs.len() as u32);
            self.runs.push(Run { host, first, count, stride: 1, lane: 0, first_local });
        }
        self.program_ends.push(next);
        Ok(())
    }

    /// How many ranks the job has.
    pub fn size(&self) -> u32 {
        self.program_ends.last().copied().unwrap_or(0)
    }

    /// The hosts that have ranks, in the order of their first ranks. A [`HostId`] indexes this.
    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    /// The host with this id.
    pub fn host(&self, id: HostId) -> &Host {
        &self.hosts[id.0 as usize]
    }

    /// The host that runs `rank`.
    pub fn host_of(&self, rank: Rank) -> HostId {
        self.run_of(rank).host
    }

    /// How many lower ranks share the host of `rank`.
    pub fn local_rank(&self, rank: Rank) -> u32 {
        let run = self.run_of(rank);
        run.first_local + (rank.0 - run.first) / run.stride
    }

    /// The ranks that `host` runs.
    pub fn ranks_on(&self, host: HostId) -> RankSet {
        let run = |&index: &u32| self.runs[index as usize];
        let start = self.by_host.partition_point(|index| run(index).host < host);
        let mut spans = Vec::new();
        for run in self.by_host[start..].iter().map(run).take_while(|run| run.host == host) {
            match run.stride {
                1 => spans.push((run.first, run.first + run.count)),
                _ => spans.extend((0..run.count).map(|n| run.first + n * run.stride).map(|r| (r, r + 1))),
            }
        }
        spans.into()
    }

    /// The hosts that run any of `ranks`, in order. Ranks beyond the job's are passed over.
    pub fn hosts_of(&self, ranks: &RankSet) -> Vec<HostId> {
        let mut hosts = Vec::new();
        for span in ranks.runs() {
            let (mut rank, end) = (span.start, span.end.min(self.size()));
            while rank < end {
                // One turn round a deal meets all its hosts, so the rest of it can be skipped.
                let run = self.run_of(Rank(rank));
                let last = run.first + (run.count - 1) * run.stride;
                hosts.extend((rank..end.min(rank + run.stride)).map(|rank| self.host_of(Rank(rank))));
                rank = (last + 1).max(rank + run.stride);
            }
        }
        hosts.sort_unstable();
        hosts.dedup();
        hosts
    }

    /// Which of the job's programs `rank` runs.
    pub fn program_of(&self, rank: Rank) -> usize {
        self.program_ends.partition_point(|&end| end <= rank.0)
    }

    /// The ranks that run `program`.
    pub fn program_ranks(&self, program: usize) -> Range<u32> {
        program.checked_sub(1).map_or(0, |before| self.program_ends[before])..self.program_ends[program]
    }

    fn run_of(&self, rank: Rank) -> Run {
        assert!(rank.0 < self.size(), "rank {rank} is not one of the job's {}", self.size());
        let index = self.runs.partition_point(|run| run.first <= rank.0) - 1;
        let Run { first, stride, lane, .. } = self.runs[index];
        self.runs[index - lane as usize + ((rank.0 - first + lane) % stride) as usize]
    }
}
