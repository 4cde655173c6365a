//! Shares each program's ranks out among its hosts, and numbers them.

use super::order::{object_of, rounds};
use super::{Mapping, Options, Policy, Ranking, Version};
use crate::error::Error;
use crate::host::Host;
use crate::level::{Level, Shape};
use crate::placement::Placement;
use crate::rank::MAX_RANKS;

/// A host that the job may use.
#[derive(Clone, Debug)]
pub struct Node {
    /// With all its slots.
    pub host: Host,
    /// Known where [`Options::needs_shapes`].
    pub shape: Option<Shape>,
}

/// A program, and where it may run.
#[derive(Clone, Debug)]
pub struct App {
    /// `-n`.
    pub ranks: Option<u32>,
    /// Indices of nodes, each with the most slots that the program may take there.
    pub nodes: Vec<(usize, u32)>,
}

/// One try at mapping a job.
struct Map<'a> {
    options: &'a Options,
    mapping: Mapping,
    nodes: &'a [Node],
    oversubscribes: bool,
    /// The ranks on each node so far.
    loads: Vec<u32>,
    /// When each node was first used, which is the order in which their ranks are numbered.
    turns: Vec<usize>,
    used: usize,
}

impl Options {
    /// Whether the hosts of the ranks depend on what the hosts are made of.
    pub fn needs_shapes(&self) -> bool {
        let by_objects = matches!(self.mapping, Some(Mapping::Span(level) | Mapping::Per(_, level)) if level != Level::Machine);
        by_objects || matches!(self.ranking, Some(Ranking::Span(_)))
    }

    /// Whether a host that has run out of CPUs passes its ranks on to the next, whatever its slots.
    pub fn spills(&self) -> bool {
        let spills = |policy: Policy| match policy.mapping {
            _ if policy.overloads || policy.version == Version::Four => false,
            Mapping::Slot | Mapping::Node => policy.is_required || !policy.cpus.is_empty(),
            Mapping::Object(_) | Mapping::Span(_) => true,
            Mapping::Per(..) | Mapping::Sequence => false,
        };
        self.policy(1, false).is_some_and(spills)
    }

    /// Places `apps` on `nodes`. The policy is `None` if no rank is bound.
    pub fn place(&self, nodes: &[Node], apps: &[App]) -> Result<(Placement, Option<Policy>), Error> {
        if apps.iter().filter(|app| app.ranks.is_none()).count() > 1
            && self.mapping != Some(Mapping::Sequence)
        {
            let has_own_hosts = |app: &App| app.ranks.is_some() || app.nodes.len() < nodes.len();
            if !apps.iter().all(has_own_hosts) {
                return Err(Error::new("several programs have no number of ranks", "give each its -n"));
            }
        }
        let attempt = |oversubscribes| {
            let (loads, turns) = (vec![0; nodes.len()], vec![usize::MAX; nodes.len()]);
            Map { options: self, mapping: self.mapping(1), nodes, oversubscribes, loads, turns, used: 0 }
                .place(apps)
        };
        match self.oversubscribes {
            Some(oversubscribes) => attempt(oversubscribes),
            None => attempt(false).or_else(|_| attempt(true)),
        }
    }
}

impl Map<'_> {
    fn place(mut self, apps: &[App]) -> Result<(Placement, Option<Policy>), Error> {
        let (mut order, mut sizes, mut start) = (Vec::new(), Vec::new(), None);
        for (index, app) in apps.iter().enumerate() {
            let offers = self.offers(app, &mut start);
            // A program without -n leaves room for the later ones that have no other hosts.
            let later = apps[index + 1..].iter().filter(|later| later.nodes == app.nodes);
            let reserved: u64 = later.filter_map(|later| later.ranks).map(u64::from).sum();
            let ranks =
                app.ranks.map_or_else(|| self.default_size(&offers).saturating_sub(reserved), u64::from);
            if order.len() as u64 + ranks > u64::from(MAX_RANKS) {
                let problem = format!("the job would have more than {MAX_RANKS} ranks");
                return Err(Error::new(problem, "ask for fewer with -n"));
            } else if ranks == 0 {
                return Err(Error::new(
                    "no slot is left for the program without -n",
                    "give it an -n of its own",
                ));
            }
            let shares = self.share(&offers, ranks as u32)?;
            let mut shares =
                Vec::from_iter(offers.iter().map(|offer| offer.0).zip(shares).filter(|it| it.1 > 0));
            for &(node, ranks) in &shares {
                (self.loads[node], self.turns[node]) =
                    (self.loads[node] + ranks, self.turns[node].min(self.used));
                self.used += 1;
            }
            if self.mapping != Mapping::Sequence {
                shares.sort_by_key(|&(node, _)| self.turns[node]);
            }
            let later = apps[index + 1..].iter().filter_map(|later| later.ranks);
            let size = later.fold(order.len() as u32 + ranks as u32, u32::saturating_add);
            order.extend(self.number(&shares, self.options.mapping(size)));
            sizes.push(ranks as u32);
        }
        let hosts = Vec::from_iter(self.nodes.iter().map(|node| node.host.clone()));
        let full = hosts.iter().zip(&self.loads).find(|(host, load)| **load > host.slots);
        // Version 4 spans the hosts without a look at their slots.
        let may_exceed = self.oversubscribes || matches!(self.mapping, Mapping::Span(_));
        if let Some((host, load)) = full.filter(|_| !may_exceed) {
            let problem = format!("{load} ranks do not fit into the {} slots of {}", host.slots, host.name);
            return Err(Error::new(problem, "give more slots or fewer ranks, or use --oversubscribe"));
        }
        // Open MPI would refuse a `ppr` beyond the slots. Whoever wrote one has said how many ranks fit.
        let is_counted = matches!(self.mapping, Mapping::Per(..) | Mapping::Sequence)
            && self.options.oversubscribes.is_none();
        let policy = self.options.policy(order.len() as u32, full.is_some() && !is_counted);
        Ok((Placement::listed(&hosts, &order, &sizes)?, policy))
    }

    /// The nodes of `app` in the order that it takes them, with their free slots. Version 4 goes on from the node at
    /// which the last program began.
    fn offers(&self, app: &App, start: &mut Option<usize>) -> Vec<(usize, u32)> {
        if self.mapping == Mapping::Sequence {
            return app.nodes.iter().map(|&(node, _)| (node, 1)).collect();
        }
        // Other mappings take the slots of all programs' mentions of a host.
        let is_limited =
            self.options.version == Version::Five && matches!(self.mapping, Mapping::Slot | Mapping::Node);
        let free = |&(node, most): &(usize, u32)| {
            let most = if is_limited || app.ranks.is_none() { most } else { u32::MAX };
            (node, self.nodes[node].host.slots.saturating_sub(self.loads[node]).min(most))
        };
        let mut offers =
            Vec::from_iter(app.nodes.iter().map(free).filter(|it| it.1 > 0 || self.oversubscribes));
        if self.options.version == Version::Four {
            let from = offers.iter().position(|offer| Some(offer.0) == *start).unwrap_or(0);
            let first = (from..offers.len()).chain(0..from).find(|&index| offers[index].1 > 0);
            offers.rotate_left(first.unwrap_or(from));
            *start = offers.first().map(|offer| offer.0);
        }
        offers
    }

    fn count(&self, node: usize, level: Level) -> u32 {
        self.nodes[node].shape.unwrap_or_default().count(level)
    }

    /// How many more ranks can be bound on `node`, where that limits its share.
    fn capacity(&self, node: usize) -> u32 {
        let Options { width, cpus, .. } = self.options;
        let total = match self.nodes[node].shape {
            _ if !self.options.spills() || self.oversubscribes && self.options.oversubscribes.is_none() => {
                u32::MAX
            }
            _ if !cpus.is_empty() => cpus.len() as u32,
            Some(shape) => {
                let objects = shape.count(self.mapping.level());
                (shape.count(self.options.unit()) / objects).max(1) / width.unwrap_or(1) * objects
            }
            None => u32::MAX,
        };
        total.saturating_sub(self.loads[node])
    }

    fn default_size(&self, offers: &[(usize, u32)]) -> u64 {
        let sum = |each: &dyn Fn(usize, u32) -> u32| {
            offers.iter().map(|&(node, free)| u64::from(each(node, free))).sum()
        };
        let (slots, width): (u64, _) = (sum(&|_, free| free), self.options.width.unwrap_or(1));
        let has_shapes = offers.iter().all(|&(node, _)| self.nodes[node].shape.is_some());
        match self.mapping {
            Mapping::Per(ranks, level) => {
                let all = sum(&|node, _| ranks.saturating_mul(self.count(node, level)));
                let is_capped = self.options.version == Version::Four && level > Level::Socket;
                if is_capped { all.min(slots) } else { all }
            }
            Mapping::Sequence => slots,
            _ if self.options.version == Version::Four => slots,
            _ if !self.options.cpus.is_empty() => self.options.cpus.len() as u64,
            _ if width > 1 && has_shapes => {
                sum(&|node, _| self.count(node, self.options.unit()) / width).clamp(slots.min(1), slots)
            }
            _ => slots,
        }
    }

    /// How many of `ranks` each of `offers` gets.
    fn share(&self, offers: &[(usize, u32)], ranks: u32) -> Result<Vec<u32>, Error> {
        let (version, mut shares) =
            (self.options.version, Shares { each: vec![0; offers.len()], left: ranks });
        let room = Vec::from_iter(offers.iter().map(|&(node, free)| free.min(self.capacity(node))));
        let objects = |index: usize| self.count(offers[index].0, self.mapping.level());
        let slots: u64 = offers.iter().map(|&(_, free)| u64::from(free)).sum();
        match self.mapping {
            Mapping::Sequence => shares.fill(|_, _| 1),
            Mapping::Per(each, _) => {
                let most = |index: usize| {
                    if self.oversubscribes || version == Version::Four { u32::MAX } else { room[index] }
                };
                shares.fill(|index, _| each.saturating_mul(objects(index)).min(most(index)));
            }
            _ if slots < ranks.into() && !self.oversubscribes => {}
            Mapping::Node if slots < ranks.into() || self.oversubscribes && version == Version::Five => {}
            Mapping::Node if version == Version::Four => shares.by_node_4(&room),
            Mapping::Node => shares.by_node_5(&room),
            Mapping::Span(_) if version == Version::Four => {
                let total = (0..offers.len()).map(objects).fold(0, u32::saturating_add);
                let (each, mut extra) = if ranks < total { (1, 0) } else { (ranks / total, ranks % total) };
                shares.fill(|index, _| {
                    let more = objects(index).min(extra);
                    extra -= more;
                    each * objects(index) + more
                });
            }
            Mapping::Span(_) => {
                let room = |index| if self.oversubscribes { u32::MAX } else { room[index] };
                shares.repeat(|shares| shares.fill(|index, has| objects(index).min(room(index) - has)));
            }
            Mapping::Slot | Mapping::Object(_) => shares.fill(|index, _| room[index]),
        }
        let is_fixed = matches!(self.mapping, Mapping::Sequence | Mapping::Per(..));
        if self.oversubscribes && !is_fixed {
            shares.spread();
        }
        match shares.left {
            0 => Ok(shares.each),
            left => {
                let room = if is_fixed || slots >= ranks.into() { (ranks - left).into() } else { slots };
                let problem = format!("{ranks} ranks do not fit into {room} slots");
                Err(Error::new(problem, "give more hosts, or fewer ranks"))
            }
        }
    }

    /// The node of each rank of a program that has these `shares`.
    fn number(&self, shares: &[(usize, u32)], mapping: Mapping) -> Vec<usize> {
        let turns = |&(node, ranks): &(usize, u32)| match self.options.ranking(mapping) {
            _ if mapping == Mapping::Sequence => vec![1],
            Ranking::Node => vec![1; ranks as usize],
            Ranking::Span(level) => {
                let shape = self.nodes[node].shape.unwrap_or_default();
                let objects = shape.objects(mapping.level());
                let place = |index| &objects[object_of(mapping, index, objects.len())];
                let places = Vec::from_iter((0..ranks as usize).map(place));
                rounds(&shape.objects(level), &places).iter().map(Vec::len).collect()
            }
            _ => vec![ranks as usize],
        };
        let mut blocks = Vec::from_iter(shares.iter().flat_map(|share| {
            turns(share).into_iter().enumerate().map(|(round, ranks)| (round, share.0, ranks))
        }));
        blocks.sort_by_key(|&(round, ..)| round);
        blocks.into_iter().flat_map(|(_, node, ranks)| std::iter::repeat_n(node, ranks)).collect()
    }
}

/// A program's ranks on each of its nodes, and those that have none yet.
struct Shares {
    each: Vec<u32>,
    left: u32,
}

impl Shares {
    /// Gives each node in turn what `wanted` says for its index and its ranks so far, while any are left.
    fn fill(&mut self, mut wanted: impl FnMut(usize, u32) -> u32) {
        for (index, has) in self.each.iter_mut().enumerate() {
            let more = wanted(index, *has).min(self.left);
            (*has, self.left) = (*has + more, self.left - more);
        }
    }

    /// Until no rank is left, or a pass places none.
    fn repeat(&mut self, mut pass: impl FnMut(&mut Self)) {
        let mut before = u32::MAX;
        while (1..before).contains(&self.left) {
            before = self.left;
            pass(self);
        }
    }

    /// Shares the rest out evenly.
    fn spread(&mut self) {
        let (left, nodes) = (self.left, self.each.len().max(1) as u32);
        self.fill(|index, _| left / nodes + u32::from((index as u32) < left % nodes));
    }

    /// Each pass divides what is left by the number of nodes that took part in the pass before.
    fn by_node_4(&mut self, room: &[u32]) {
        let mut nodes = room.len() as u32;
        self.repeat(|shares| {
            let (each, extra) =
                if shares.left < nodes { (1, 0) } else { (shares.left / nodes, shares.left % nodes) };
            nodes = 0;
            shares.fill(|index, has| {
                nodes += u32::from(has < room[index]);
                (each + u32::from(nodes <= extra)).min(room[index] - has)
            });
        });
    }

    /// In each pass, no node takes more than the slots of one before it.
    fn by_node_5(&mut self, room: &[u32]) {
        self.repeat(|shares| {
            let mut each = (shares.left / room.len() as u32).max(1);
            shares.fill(|index, has| {
                each = each.min(room[index].max(1));
                each.min(room[index] - has)
            });
        });
    }
}
