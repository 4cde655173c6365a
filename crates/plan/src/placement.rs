//! Which host and which program each rank belongs to, in a form whose size follows neither the ranks nor
//! the hosts, as long as those are alike.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::host::{Host, too_many_hosts};
use crate::rank::{HostId, HostSet, MAX_HOSTS, MAX_RANKS, Rank, RankSet};
use crate::request::{Deal, Request};
use crate::saved;
use crate::table::HostTable;

/// Where every rank of a job runs.
///
/// Look-ups panic on a rank, host or program that the job does not have: check what peers send
/// against [`Self::size`] and [`Self::hosts`] first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "saved::Placement", into = "saved::Placement")]
pub struct Placement {
    hosts: HostTable,
    /// The rank after each program's last.
    program_ends: Vec<u32>,
    /// In the order of their first ranks.
    runs: Vec<Run>,
    /// Indices into `runs`, by their [keys](Run::key).
    by_host: Vec<u32>,
}

/// `count` ranks, `stride` apart, on each of `hosts` consecutive hosts. The other fields are those of the first host.
///
/// Ranks dealt to several hosts in turn make `stride` adjacent lanes, which count from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run {
    host: u32,
    hosts: u32,
    first: u32,
    count: u32,
    stride: u32,
    lane: u32,
    first_local: u32,
}

impl Run {
    /// How far apart the first ranks of two of its hosts are.
    fn step(&self) -> u32 {
        if self.stride == 1 { self.count } else { 1 }
    }

    /// The share of its `index`th host.
    fn nth(&self, index: u32) -> Self {
        let lane = self.lane + if self.stride == 1 { 0 } else { index };
        Self { host: self.host + index, hosts: 1, first: self.first + index * self.step(), lane, ..*self }
    }

    /// Among runs of about one width, those that cover a host start close before it.
    fn key(&self) -> (u32, u32) {
        (self.hosts.max(1).ilog2(), self.host)
    }
}

impl From<Placement> for saved::Placement {
    fn from(Placement { hosts, program_ends, runs, by_host }: Placement) -> Self {
        let save = |Run { host, hosts, first, count, stride, lane, first_local }| {
            [host, hosts, first, count, stride, lane, first_local]
        };
        Self { hosts: hosts.into(), program_ends, runs: runs.into_iter().map(save).collect(), by_host }
    }
}

impl From<saved::Placement> for Placement {
    fn from(saved::Placement { hosts, program_ends, runs, by_host }: saved::Placement) -> Self {
        let restore = |[host, hosts, first, count, stride, lane, first_local]: [u32; 7]| Run {
            host,
            hosts,
            first,
            count,
            stride,
            lane,
            first_local,
        };
        Self { hosts: hosts.into(), program_ends, runs: runs.into_iter().map(restore).collect(), by_host }
    }
}

impl Placement {
    /// Places the ranks of `request`.
    pub fn new(request: &Request) -> Result<Self, Error> {
        Self::of_deals(request.deals()?, |host| request.slots(host))
    }

    /// Puts each rank on the one of `hosts` that `order` has the index of. `programs` have so many of them.
    pub fn listed(hosts: &[Host], mut order: &[usize], programs: &[u32]) -> Result<Self, Error> {
        let orders = programs.iter().filter_map(|&ranks| order.split_off(..ranks as usize));
        Self::of_deals(orders.map(|order| Deal::find(hosts, order)).collect(), |host| host.slots)
    }

    fn of_deals(programs: Vec<Vec<Deal<'_>>>, slots: impl Fn(&Host) -> u32) -> Result<Self, Error> {
        let (mut hosts, mut runs, mut program_ends) = (Vec::new(), Vec::<Run>::new(), Vec::new());
        let mut seen: HashMap<String, (HostId, u32)> = HashMap::new();
        let mut next = 0;
        for deals in programs {
            for deal in deals {
                let stride = deal.hosts.len() as u32;
                for (lane, host) in (0..).zip(deal.hosts) {
                    let (id, placed) = seen.entry(host.name.to_ascii_lowercase()).or_insert_with(|| {
                        hosts.push(Host { slots: slots(host), ..host.clone() });
                        (HostId(hosts.len() as u32 - 1), 0)
                    });
                    if id.0 == MAX_HOSTS {
                        return Err(too_many_hosts(&host.name));
                    }
                    let count = (deal.ranks - lane).div_ceil(stride);
                    let run = Run {
                        host: id.0,
                        hosts: 1,
                        first: next + lane,
                        count,
                        stride,
                        lane,
                        first_local: *placed,
                    };
                    match runs.last_mut().filter(|last| last.nth(last.hosts) == run) {
                        Some(last) => last.hosts += 1,
                        None => runs.push(run),
                    }
                    *placed += count;
                }
                next += deal.ranks;
            }
            program_ends.push(next);
        }
        let mut by_host: Vec<u32> = (0..runs.len() as u32).collect();
        by_host.sort_by_key(|&run| runs[run as usize].key());
        Ok(Self { hosts: hosts.into_iter().collect(), program_ends, runs, by_host })
    }

    /// Adds hosts that have no ranks yet.
    pub fn add_hosts(&mut self, hosts: impl IntoIterator<Item = Host>) -> Result<(), Error> {
        let all: HostTable = self.hosts.iter().chain(hosts).collect();
        match all.get(HostId(MAX_HOSTS)) {
            Some(host) => return Err(too_many_hosts(&host.name)),
            None => self.hosts = all,
        }
        Ok(())
    }

    /// Adds a program, with so many consecutive ranks on each of some hosts that the job has.
    pub fn append(&mut self, shares: impl IntoIterator<Item = (HostId, u32)>) -> Result<(), Error> {
        let mut next = self.size();
        for (host, count) in shares.into_iter().filter(|&(_, count)| count > 0) {
            let first = next;
            next = first.checked_add(count).filter(|&end| end <= MAX_RANKS).ok_or_else(|| {
                Error::new(format!("the job would have more than {MAX_RANKS} ranks"), "ask for fewer")
            })?;
            let first_local = self.ranks_on(host).len();
            let run = Run { host: host.0, hosts: 1, first, count, stride: 1, lane: 0, first_local };
            let after = self.by_host.partition_point(|&other| self.runs[other as usize].key() <= run.key());
            self.by_host.insert(after, self.runs.len() as u32);
            self.runs.push(run);
        }
        self.program_ends.push(next);
        Ok(())
    }

    /// How many ranks the job has.
    pub fn size(&self) -> u32 {
        self.program_ends.last().copied().unwrap_or(0)
    }

    /// The hosts that have ranks, in the order of their first ranks. A [`HostId`] indexes this.
    pub fn hosts(&self) -> &HostTable {
        &self.hosts
    }

    /// The host with this id.
    pub fn host(&self, id: HostId) -> Host {
        self.hosts.get(id).expect("the host is one of the job's")
    }

    /// The host that runs `rank`.
    pub fn host_of(&self, rank: Rank) -> HostId {
        HostId(self.run_of(rank).host)
    }

    /// How many lower ranks share the host of `rank`.
    pub fn local_rank(&self, rank: Rank) -> u32 {
        let run = self.run_of(rank);
        run.first_local + (rank.0 - run.first) / run.stride
    }

    /// The ranks that `host` runs.
    pub fn ranks_on(&self, HostId(host): HostId) -> RankSet {
        let run = |&index: &u32| self.runs[index as usize];
        let mut spans = Vec::new();
        for class in 0..=self.by_host.last().map_or(0, |widest| run(widest).key().0) {
            let start = self
                .by_host
                .partition_point(|index| run(index).key() < (class, host.saturating_sub(2 << class)));
            let near = self.by_host[start..].iter().map(run).take_while(|run| run.key() <= (class, host));
            for run in near.filter(|run| host - run.host < run.hosts).map(|run| run.nth(host - run.host)) {
                match run.stride {
                    1 => spans.push((run.first, run.first + run.count)),
                    _ => spans.extend((0..run.count).map(|n| run.first + n * run.stride).map(|r| (r, r + 1))),
                }
            }
        }
        spans.into()
    }

    /// The hosts that run any of `ranks`. Ranks beyond the job's are passed over.
    pub fn hosts_of(&self, ranks: &RankSet) -> HostSet {
        let mut hosts = Vec::new();
        for span in ranks.runs() {
            let (mut rank, end) = (span.start, span.end.min(self.size()));
            while rank < end {
                // One turn round a deal meets all its hosts, so the rest of it can be skipped.
                let share = self.run_of(Rank(rank));
                let turn_end = if share.stride == 1 { rank + 1 } else { end.min(rank + share.stride) };
                while rank < turn_end {
                    let (run, index) = self.locate(Rank(rank));
                    let passed = if run.stride == 1 { rank - run.nth(index).first } else { 0 };
                    let met = (run.hosts - index).min((end - rank + passed).div_ceil(run.step()));
                    hosts.push(run.host + index..run.host + index + met);
                    rank += met * run.step() - passed;
                }
                rank = rank.max(share.first + (share.count - 1) * share.stride + 1);
            }
        }
        HostSet::of_runs(hosts)
    }

    /// Which of the job's programs `rank` runs.
    pub fn program_of(&self, rank: Rank) -> usize {
        self.program_ends.partition_point(|&end| end <= rank.0)
    }

    /// The ranks that run `program`.
    pub fn program_ranks(&self, program: usize) -> Range<u32> {
        program.checked_sub(1).map_or(0, |before| self.program_ends[before])..self.program_ends[program]
    }

    /// The share of one host that has `rank`.
    fn run_of(&self, rank: Rank) -> Run {
        let (run, index) = self.locate(rank);
        run.nth(index)
    }

    /// The run that has `rank`, and which of its hosts does.
    fn locate(&self, rank: Rank) -> (Run, u32) {
        assert!(rank.0 < self.size(), "rank {rank} is not one of the job's {}", self.size());
        let at = |rank| self.runs[self.runs.partition_point(|run| run.first <= rank) - 1];
        let Run { first, stride, lane, .. } = at(rank.0);
        // The rank at its place in the deal's first turn is on the same host.
        let early = if stride == 1 { rank.0 } else { first - lane + (rank.0 - first + lane) % stride };
        let run = at(early);
        (run, (early - run.first) / run.step())
    }
}
