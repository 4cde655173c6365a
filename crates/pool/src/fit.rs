//! Places a step on the slots that other steps have left free.

use plan::{Host, HostId, HostList, Placement, Request};

/// A step, as its command line asks for it.
pub struct Wanted<'a> {
    /// Its hosts and programs.
    pub request: &'a Request,
    /// Where it would run if it were alone.
    pub alone: &'a Placement,
    /// How many slots each rank takes.
    pub width: u32,
    /// The hosts that steps share.
    pub pool: &'a [Host],
    /// Which of those a host is.
    pub position: &'a dyn Fn(&Host) -> Option<usize>,
}

/// Where a step runs.
#[derive(Debug)]
pub struct Fit {
    /// Of its ranks.
    pub placement: Placement,
    /// How many slots it takes of which of the pool's hosts.
    pub needs: Vec<(usize, u32)>,
}

impl Wanted<'_> {
    /// `free` has the number of free slots of each of the pool's hosts. A step gets the place that it would have alone;
    /// or else the same shape on other hosts of its list; or else, unless it has chosen its ranks for each host, any
    /// free slots there.
    pub fn fit(&self, free: &[u32]) -> Option<Fit> {
        let listed = || self.request.hosts.hosts().iter().filter_map(|it| Some((it, (self.position)(it)?)));
        let same_shape = || {
            let most = self.ranks_by_host(self.alone).map(|(_, ranks)| ranks).max()?;
            let hosts = listed().filter(|&(_, at)| free[at] >= self.need(at, most));
            self.place_on(hosts.map(|(host, _)| host.clone()).collect())
        };
        let anywhere = || {
            let has_density =
                self.request.ppn.is_some() || listed().any(|(it, at)| it.slots != self.pool[at].slots);
            let hosts = listed().map(|(host, at)| Host { slots: free[at] / self.width, ..host.clone() });
            self.place_on(hosts.filter(|host| host.slots > 0 && !has_density).collect())
        };
        let fits = |placement: Placement| {
            let mut needs = std::collections::BTreeMap::<usize, u32>::new();
            self.ranks_by_host(&placement).for_each(|(at, ranks)| *needs.entry(at).or_default() += ranks);
            let needs = Vec::from_iter(needs.into_iter().map(|(at, ranks)| (at, self.need(at, ranks))));
            needs.iter().all(|&(at, slots)| slots <= free[at]).then_some(Fit { placement, needs })
        };
        fits(self.alone.clone()).or_else(|| fits(same_shape()?)).or_else(|| fits(anywhere()?))
    }

    /// Ranks that outnumber a host's slots take all of them.
    fn need(&self, at: usize, ranks: u32) -> u32 {
        ranks.saturating_mul(self.width).min(self.pool[at].slots)
    }

    fn ranks_by_host<'a>(&'a self, placement: &'a Placement) -> impl Iterator<Item = (usize, u32)> + 'a {
        let hosts = (0..).map(HostId).zip(placement.hosts().iter());
        hosts.filter_map(|(id, host)| Some(((self.position)(&host)?, placement.ranks_on(id).len())))
    }

    /// Only if the step keeps its size there, and crowds no host more than it would alone.
    fn place_on(&self, hosts: Vec<Host>) -> Option<Placement> {
        let request = Request { hosts: HostList::of(hosts).ok()?, ..self.request.clone() };
        let placement = Placement::new(&request).ok().filter(|it| it.size() == self.alone.size())?;
        let excess = |placement: &Placement| {
            self.ranks_by_host(placement).map(|(at, ranks)| ranks.saturating_sub(self.pool[at].slots)).max()
        };
        let is_within_list =
            placement.hosts().slots() >= self.alone.hosts().slots().min(placement.size().into());
        (is_within_list && excess(&placement) <= excess(self.alone)).then_some(placement)
    }
}

#[cfg(test)]
mod tests {
    use plan::{ProgramRequest, Rank};

    use super::*;

    /// The host of each rank, in a pool of three hosts with four slots each.
    fn fit(list: &str, ranks: Option<u32>, ppn: Option<u32>, width: u32, free: [u32; 3]) -> Option<String> {
        let pool = HostList::parse("a:4,b:4,c:4").unwrap();
        let programs = vec![ProgramRequest { ranks, ..Default::default() }];
        let request =
            Request { hosts: HostList::parse(list).unwrap(), programs, ppn, map_by: Default::default() };
        let (alone, pool) = (&Placement::new(&request).unwrap(), pool.hosts());
        let position = &|host: &Host| pool.iter().position(|it| it.name == host.name);
        let placement = Wanted { request: &request, alone, width, pool, position }.fit(&free)?.placement;
        Some((0..placement.size()).map(|rank| placement.host(placement.host_of(Rank(rank))).name).collect())
    }

    #[test]
    fn a_step_keeps_its_place_or_its_shape_or_takes_any_free_slots_or_waits() {
        let all = "a:4,b:4,c:4";
        for (list, ranks, ppn, width, free, expected) in [
            (all, Some(2), None, 1, [2, 4, 4], "aa"),
            (all, Some(4), None, 1, [2, 4, 4], "bbbb"),
            (all, Some(4), None, 1, [2, 0, 3], "aacc"),
            (all, Some(4), None, 1, [1, 1, 1], ""),
            (all, Some(2), None, 2, [3, 1, 2], "ac"),
            (all, Some(4), Some(2), 1, [1, 2, 3], "bbcc"),
            (all, Some(4), Some(2), 1, [1, 1, 4], ""),
            (all, None, None, 1, [4, 4, 3], ""),
            (all, Some(13), None, 1, [4, 4, 4], "aaaaabbbbcccc"),
            (all, Some(8), None, 1, [0, 4, 0], ""),
            ("a,b,c", Some(2), None, 1, [0, 4, 1], "bc"),
            ("a,b,c", Some(2), None, 1, [0, 4, 0], ""),
            ("a,b", Some(1), None, 1, [0, 0, 4], ""),
        ] {
            let found = fit(list, ranks, ppn, width, free).unwrap_or_default();
            assert_eq!(found, expected, "{list} {ranks:?} {ppn:?} {width} {free:?}");
        }
    }
}
