//! What the user asks for, and the rules that share ranks out among a list's slots.

use std::collections::{HashSet, VecDeque};
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, quoted};
use crate::host::{Host, HostList};
use crate::rank::MAX_RANKS;

/// The most programs that a job may have.
const MAX_PROGRAMS: usize = 1 << 16;

/// A job's hosts and programs, not yet placed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// For the programs that have no hosts of their own.
    pub hosts: HostList,
    /// The programs, which get consecutive ranks in this order.
    pub programs: Vec<ProgramRequest>,
    /// Replaces every host's slots, and forbids going beyond them.
    pub ppn: Option<u32>,
    /// The order in which slots fill.
    pub map_by: MapBy,
}

/// One program of a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProgramRequest {
    /// How many ranks; if not given, one for each slot that is left.
    pub ranks: Option<u32>,
    /// Hosts for this program alone.
    pub hosts: Option<HostList>,
}

/// Where the next rank goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MapBy {
    /// To the same host, until that is full.
    #[default]
    Slot,
    /// To the next host.
    Node,
    /// To the same host until that is full, and after the last host to the first again, as Hydra does.
    Cycle,
    /// To the same host's next socket.
    Socket,
    /// To the same host's next NUMA node.
    Numa,
}

impl FromStr for MapBy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.to_ascii_lowercase().as_str() {
            "slot" | "core" => Ok(Self::Slot),
            "node" => Ok(Self::Node),
            "socket" | "package" => Ok(Self::Socket),
            "numa" => Ok(Self::Numa),
            _ => Err(Error::new(format!("cannot map by {}", quoted(text)), "use slot, node, socket or numa")),
        }
    }
}

impl fmt::Display for MapBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Slot => "slot",
            Self::Node => "node",
            Self::Cycle => "cycle",
            Self::Socket => "socket",
            Self::Numa => "numa",
        })
    }
}

/// Consecutive ranks, dealt like cards to some hosts in turn. A block of ranks is a deal to one host.
pub(crate) struct Deal<'a> {
    /// Never more of them than `ranks`.
    pub hosts: Vec<&'a Host>,
    pub ranks: u32,
}

impl<'a> Deal<'a> {
    /// Cuts `order`, which has the index of each rank's host, into few deals.
    pub fn find(hosts: &'a [Host], mut order: &[usize]) -> Vec<Self> {
        let mut deals = Vec::new();
        while !order.is_empty() {
            // A turn ends before a host that it has had, or that begins a block.
            let mut seen = HashSet::new();
            let ends = |at: usize| !seen.insert(order[at]) || at > 0 && order.get(at + 1) == Some(&order[at]);
            let turn = (0..order.len()).position(ends).unwrap_or(order.len());
            let ranks =
                turn + order[turn..].iter().zip(order).take_while(|(host, before)| host == before).count();
            deals.push(Self {
                hosts: order[..turn].iter().map(|&host| &hosts[host]).collect(),
                ranks: ranks as u32,
            });
            order = &order[ranks..];
        }
        deals
    }
}

impl Request {
    /// Each program's ranks, in order.
    pub(crate) fn deals(&self) -> Result<Vec<Vec<Deal<'_>>>, Error> {
        let counts = self.counts()?;
        let programs = || self.programs.iter().zip(counts.iter().copied());
        let sharing = programs().filter(|(program, _)| program.hosts.is_none()).map(|(_, ranks)| ranks);
        let mut shared = self.deal(&self.hosts, sharing.sum())?.into();
        programs()
            .map(|(program, ranks)| match &program.hosts {
                Some(hosts) => self.deal(hosts, ranks),
                None => Ok(take(&mut shared, ranks)),
            })
            .collect()
    }

    pub(crate) fn slots(&self, host: &Host) -> u32 {
        self.ppn.unwrap_or(host.slots)
    }

    fn total_slots(&self, list: &HostList) -> u64 {
        list.hosts().iter().map(|host| u64::from(self.slots(host))).sum()
    }

    /// How many ranks each program gets.
    fn counts(&self) -> Result<Vec<u32>, Error> {
        if !(1..=MAX_PROGRAMS).contains(&self.programs.len()) {
            let problem = format!("the job has {} programs", self.programs.len());
            return Err(Error::new(problem, format!("name from 1 to {MAX_PROGRAMS}")));
        }
        if self.ppn == Some(0) {
            return Err(Error::new("--ppn 0 leaves no room for any rank", "give --ppn 1 or more"));
        }
        let mut counts = Vec::with_capacity(self.programs.len());
        for program in &self.programs {
            counts.push(match (program.ranks, &program.hosts) {
                (Some(0), _) => return Err(Error::new("-n 0 asks for no ranks", "give -n 1 or more")),
                (Some(ranks), _) => u64::from(ranks),
                (None, Some(hosts)) => self.total_slots(hosts),
                (None, None) => self.remaining_slots()?,
            });
        }
        let size = counts.iter().fold(0u64, |sum, &ranks| sum.saturating_add(ranks));
        if size > u64::from(MAX_RANKS) {
            let problem = format!("the job would have {size} ranks, and the limit is {MAX_RANKS}");
            return Err(Error::new(problem, "ask for fewer with -n"));
        }
        Ok(counts.into_iter().map(|ranks| ranks as u32).collect())
    }

    fn remaining_slots(&self) -> Result<u64, Error> {
        let sharing = || self.programs.iter().filter(|program| program.hosts.is_none());
        if sharing().filter(|program| program.ranks.is_none()).count() > 1 {
            let help = "give each its -n; one may go without, and takes the slots that are left";
            return Err(Error::new("several programs have no number of ranks", help));
        }
        let taken: u64 = sharing().filter_map(|program| program.ranks).map(u64::from).sum();
        match self.total_slots(&self.hosts).saturating_sub(taken) {
            0 => Err(Error::new("no slot is left for the program without -n", "give it an -n of its own")),
            left => Ok(left),
        }
    }

    fn deal<'a>(&self, list: &'a HostList, ranks: u32) -> Result<Vec<Deal<'a>>, Error> {
        let hosts = list.hosts().len() as u32;
        let beyond = u64::from(ranks).saturating_sub(self.total_slots(list)) as u32;
        if self.map_by == MapBy::Cycle {
            let room = list.hosts().iter().map(|host| (host, self.slots(host)));
            let is_one_each = hosts == 1 || room.clone().all(|(_, slots)| slots == 1);
            return Ok(if is_one_each {
                in_turn(room.map(|(host, _)| (host, ranks)).collect(), ranks)
            } else {
                in_blocks(room.cycle(), ranks)
            });
        }
        if let Some(ppn) = self.ppn.filter(|_| beyond > 0) {
            return Err(Error::new(
                format!("{ranks} ranks do not fit: --ppn {ppn} leaves room for {}", ranks - beyond),
                format!("use --ppn {}, more hosts or fewer ranks", ranks.div_ceil(hosts)),
            ));
        }
        let extra = |index| beyond / hosts + u32::from(index < beyond % hosts);
        let room = (0..).zip(list.hosts()).map(|(index, host)| (host, self.slots(host) + extra(index)));
        Ok(if self.map_by == MapBy::Node { in_turn(room.collect(), ranks) } else { in_blocks(room, ranks) })
    }
}

fn in_blocks<'a>(room: impl Iterator<Item = (&'a Host, u32)>, mut left: u32) -> Vec<Deal<'a>> {
    room.map_while(|(host, room)| {
        let ranks = room.min(left);
        left -= ranks;
        (ranks > 0).then(|| Deal { hosts: vec![host], ranks })
    })
    .collect()
}

/// Goes round the hosts, and starts a new deal whenever one of them is full.
fn in_turn(mut room: Vec<(&Host, u32)>, mut left: u32) -> Vec<Deal<'_>> {
    let mut deals = Vec::new();
    while let Some(rounds) = room.iter().map(|&(_, room)| room).min().filter(|_| left > 0) {
        let ranks = rounds.saturating_mul(room.len() as u32).min(left);
        deals.push(Deal { hosts: room.iter().take(ranks as usize).map(|&(host, _)| host).collect(), ranks });
        left -= ranks;
        room.retain_mut(|(_, room)| {
            *room -= rounds;
            *room > 0
        });
    }
    deals
}

/// Cuts the first `wanted` ranks off `deals`.
fn take<'a>(deals: &mut VecDeque<Deal<'a>>, mut wanted: u32) -> Vec<Deal<'a>> {
    let mut taken = Vec::new();
    while let Some(deal) = deals.front_mut().filter(|_| wanted > 0) {
        let ranks = deal.ranks.min(wanted);
        taken.push(Deal { hosts: deal.hosts.iter().take(ranks as usize).copied().collect(), ranks });
        wanted -= ranks;
        deal.ranks -= ranks;
        let next = ranks as usize % deal.hosts.len();
        deal.hosts.rotate_left(next);
        if deal.ranks == 0 {
            deals.pop_front();
        }
    }
    taken
}
