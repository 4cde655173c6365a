//! Which of the hosts that have joined a job have ranks in it, and which wait for a place.

use std::collections::BTreeMap;

use plan::{Host, HostId, HostList, Placement, ProgramRequest, Request};
use proto::{Error, Spec};
use wire::DaemonId;

use crate::join_protocol::{Hello, Join};

/// A follower goes by the number of its link.
pub(crate) struct Roster {
    own: Hello,
    least: usize,
    most: usize,
    /// The ranks of the whole job, if it is not one for each slot.
    ranks: Option<u32>,
    /// The hosts after the leader's, in the order of their ranks.
    seats: Vec<Seat>,
    waiting: BTreeMap<DaemonId, Hello>,
}

struct Seat {
    /// `None` once that host has gone.
    link: Option<DaemonId>,
    hello: Hello,
}

impl Roster {
    pub fn new(own: Hello, join: &Join) -> Self {
        let (least, most) = (*join.nodes.start(), *join.nodes.end());
        let most = join.ranks.map_or(most, |ranks| ranks.clamp(least, most));
        let (least, most, ranks) = (least as usize, most as usize, join.ranks);
        Self { own, least, most, ranks, seats: Vec::new(), waiting: BTreeMap::new() }
    }

    /// Lets a host wait for a place, or says why it can never have one.
    pub fn add(&mut self, link: DaemonId, hello: Hello) -> Result<(), String> {
        let own = &self.own;
        if hello.terms != own.terms || hello.node_rank.is_some() != own.node_rank.is_some() {
            return Err(format!(
                "{} differs in its version of rankrun, in --nodes or -n, or in having --node-rank or --checkpoint-dir",
                own.name
            ));
        } else if hello.name.len() > 64
            || hello.name.contains(char::is_control)
            || hello.role.len() > 256
            || !(1..=plan::MAX_RANKS).contains(&hello.slots)
        {
            return Err("this host's name, role or number of ranks is not valid".into());
        }
        // A host with a seat may be dead, and this its replacement.
        let holder = self.waiting.values().chain([own]).find(|other| other.node_rank == hello.node_rank);
        if let Some((rank, holder)) = hello.node_rank.zip(holder) {
            return Err(format!("{} has node rank {rank} already", holder.name));
        }
        self.waiting.insert(link, hello);
        Ok(())
    }

    pub fn remove(&mut self, link: DaemonId) {
        self.waiting.remove(&link);
        self.seats.iter_mut().for_each(|seat| _ = seat.link.take_if(|its| *its == link));
    }

    pub fn knows(&self, link: DaemonId) -> bool {
        self.waiting.contains_key(&link) || self.daemon_of(link).is_some()
    }

    pub fn daemon_of(&self, link: DaemonId) -> Option<DaemonId> {
        self.seats.iter().position(|seat| seat.link == Some(link)).map(|at| DaemonId(at as u32 + 1))
    }

    pub fn link_of(&self, daemon: DaemonId) -> Option<DaemonId> {
        self.seats.get((daemon.0 as usize).checked_sub(1)?)?.link
    }

    fn members(&self) -> impl Iterator<Item = &Hello> {
        let seated = self.seats.iter().filter(|seat| seat.link.is_some());
        [&self.own].into_iter().chain(seated.map(|seat| &seat.hello))
    }

    /// The hosts that wait and whose node rank is free, in the order in which they get a seat.
    fn candidates(&self) -> Vec<DaemonId> {
        let taken = std::collections::HashSet::<u32>::from_iter(self.members().filter_map(|it| it.node_rank));
        let is_free = |hello: &Hello| hello.node_rank.is_none_or(|rank| !taken.contains(&rank));
        let mut free = Vec::from_iter(self.waiting.iter().filter(|(_, hello)| is_free(hello)));
        free.sort_by_key(|(_, hello)| (hello.node_rank, hello.name.len(), &hello.name));
        free.into_iter().map(|(&link, _)| link).collect()
    }

    /// How many hosts the job would have after [`Self::reseat`].
    pub fn available(&self) -> usize {
        let newcomers = if self.seats.is_empty() { self.waiting.len() } else { self.candidates().len() };
        (self.members().count() + newcomers).min(self.most)
    }

    /// The fewest and the most hosts that the job runs on.
    pub fn bounds(&self) -> (usize, usize) {
        (self.least, self.most)
    }

    pub fn can_grow(&self) -> bool {
        self.available() > self.seats.len() + 1
    }

    /// Gives the seats of hosts that have gone to others like them. Returns how many stay empty.
    pub fn replace(&mut self) -> usize {
        for seat in self.seats.iter_mut().filter(|seat| seat.link.is_none()) {
            let traits = |hello: &Hello| (hello.slots, hello.node_rank, hello.role.clone());
            let like = self.waiting.iter().find(|(_, hello)| traits(hello) == traits(&seat.hello));
            if let Some((link, hello)) =
                like.map(|(&link, _)| link).and_then(|it| self.waiting.remove_entry(&it))
            {
                *seat = Seat { link: Some(link), hello };
            }
        }
        self.seats.iter().filter(|seat| seat.link.is_none()).count()
    }

    /// Seats as many hosts as the job takes. Returns how many it lacks.
    pub fn reseat(&mut self) -> usize {
        self.replace();
        self.seats.retain(|seat| seat.link.is_some());
        for link in self.candidates().into_iter().take(self.most - 1 - self.seats.len()) {
            self.seats.extend(self.waiting.remove(&link).map(|hello| Seat { link: Some(link), hello }));
        }
        self.seats.sort_by_key(|seat| seat.hello.node_rank);
        self.least.saturating_sub(self.seats.len() + 1)
    }

    pub fn names(&self) -> String {
        plan::compress_hosts(self.members().map(|host| &*host.name))
    }

    /// Makes the seated hosts the machines of the job's present placement.
    pub fn locate(&self, spec: &mut Spec) -> Vec<Host> {
        let (mut seen, mut named) = (BTreeMap::<String, u32>::new(), Vec::new());
        spec.attempt.aliases.clear();
        for (id, host) in (0..).map(HostId).zip(self.members()) {
            let earlier = seen.entry(host.name.to_lowercase()).and_modify(|count| *count += 1).or_default();
            spec.attempt.aliases.extend((*earlier > 0).then_some(id));
            let name = if *earlier > 0 { format!("{}+{earlier}", host.name) } else { host.name.clone() };
            named.push(Host { name, user: None, slots: host.slots });
        }
        let have_roles = self.members().any(|host| host.role != self.own.role);
        spec.attempt.roles = self.members().filter(|_| have_roles).map(|host| host.role.clone()).collect();
        spec.attempt.machines = named.iter().cloned().collect();
        named
    }

    /// Places the job's ranks anew on the seated hosts.
    pub fn place(&self, spec: &mut Spec) -> Result<(), Error> {
        let hosts = self.locate(spec);
        let count = hosts.len();
        spec.attempt.machines = Default::default();
        spec.job.placement = Placement::new(&Request {
            hosts: HostList::of(hosts)?,
            programs: vec![ProgramRequest { ranks: self.ranks, hosts: None }],
            ppn: None,
            map_by: spec.settings.binding.map_by,
        })?;
        if (spec.job.placement.hosts().len() as usize) < count {
            return Err(Error::usage(format!("-n leaves some of the {count} hosts without a rank"))
                .help("give --ppn, the ranks of each host, instead"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello(name: &str, slots: u32, node_rank: Option<u32>) -> Hello {
        let terms = (1..=1, None, false, String::new());
        Hello { name: name.into(), slots, node_rank, role: String::new(), terms }
    }

    /// The hosts come in this order, and their links count from 1.
    fn roster(least: usize, most: usize, hosts: &[(&str, u32, Option<u32>)]) -> Roster {
        let own = hello("a", 1, hosts[0].2.map(|_| 0));
        let mut roster = Roster { own, least, most, ranks: None, seats: vec![], waiting: BTreeMap::new() };
        for (link, &(name, slots, rank)) in (1..).map(DaemonId).zip(hosts) {
            roster.add(link, hello(name, slots, rank)).unwrap();
        }
        roster
    }

    fn seated(roster: &Roster) -> String {
        roster.members().map(|hello| &*hello.name).collect()
    }

    #[test]
    fn a_spare_takes_the_seat_of_a_host_that_has_gone_and_the_others_keep_theirs() {
        let mut roster = roster(2, 3, &[("d", 1, None), ("c", 1, None), ("b", 1, None)]);
        assert_eq!((roster.reseat(), seated(&roster), roster.can_grow()), (0, "abc".into(), false));
        roster.remove(DaemonId(3));
        assert_eq!((roster.reseat(), seated(&roster)), (0, "adc".into()));
        [1, 2].into_iter().for_each(|link| roster.remove(DaemonId(link)));
        assert_eq!(roster.reseat(), 1);
    }

    #[test]
    fn images_need_a_replacement_with_as_many_slots() {
        let mut roster = roster(2, 2, &[("b", 2, None), ("c", 1, None)]);
        roster.reseat();
        roster.remove(DaemonId(1));
        assert_eq!(roster.replace(), 1);
        roster.add(DaemonId(3), hello("d", 2, None)).unwrap();
        assert_eq!((roster.replace(), seated(&roster)), (0, "ad".into()));
    }

    #[test]
    fn a_second_host_with_a_node_rank_waits_until_the_first_has_gone() {
        let mut roster = roster(2, 3, &[("c", 1, Some(2))]);
        assert!(roster.add(DaemonId(2), hello("x", 1, Some(2))).is_err());
        roster.reseat();
        roster.add(DaemonId(2), hello("d", 1, Some(2))).unwrap();
        assert!(!roster.can_grow());
        roster.add(DaemonId(3), hello("b", 1, Some(1))).unwrap();
        roster.remove(DaemonId(1));
        assert_eq!((roster.reseat(), seated(&roster)), (0, "abd".into()));
    }
}
