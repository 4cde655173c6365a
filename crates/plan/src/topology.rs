//! One host's processors and memory, as a tree of objects that nest by their CPUs.

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::error::Error;
use crate::level::{Level, Shape};

/// A host's packages, NUMA nodes, caches, cores and threads, and which of them the job may use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    pub(crate) machine: Object,
    pub(crate) nodes: Vec<NumaNode>,
    /// Never empty, and within the machine's CPUs.
    pub(crate) allowed: CpuSet,
}

/// Memory is beside the tree, since a node may have no CPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NumaNode {
    pub id: u32,
    pub cpus: CpuSet,
    pub bytes: u64,
    /// To every node, in order.
    pub distances: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Object {
    pub kind: Kind,
    /// The kernel's number for it.
    pub id: Option<u32>,
    pub cpus: CpuSet,
    /// In the order of their first CPUs.
    pub children: Vec<Object>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    Machine,
    Package,
    /// The CPUs of a NUMA node that is not simply a package.
    Group,
    Cache(Cache),
    Core,
    Thread,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cache {
    pub level: u8,
    pub holds: Holds,
    pub bytes: u64,
    pub line: u32,
    pub ways: u32,
}

/// Numbered as hwloc does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Holds {
    Both = 0,
    Data = 1,
    Instructions = 2,
}

impl Kind {
    /// Among objects with the same CPUs, the lower one is the parent.
    fn depth(self) -> (u8, u8, Holds) {
        match self {
            Self::Machine => (0, 0, Holds::Both),
            Self::Package => (1, 0, Holds::Both),
            Self::Group => (2, 0, Holds::Both),
            Self::Cache(cache) => (3, u8::MAX - cache.level, cache.holds),
            Self::Core => (4, 0, Holds::Both),
            Self::Thread => (5, 0, Holds::Both),
        }
    }

    fn is_data_cache(self, level: u8) -> bool {
        matches!(self, Self::Cache(cache) if cache.level == level && cache.holds != Holds::Instructions)
    }
}

impl Object {
    pub fn new(kind: Kind, id: Option<u32>, cpus: CpuSet) -> Self {
        Self { kind, id, cpus, children: Vec::new() }
    }

    /// Larger objects must come first. Firmware sometimes describes one that straddles two others or
    /// holds its own kind; no tree has a place for that, so it is dropped.
    fn insert(&mut self, object: Object) {
        match self.children.iter_mut().find(|child| object.cpus.overlaps(&child.cpus)) {
            Some(child)
                if object.cpus.is_subset(&child.cpus) && child.kind.depth() != object.kind.depth() =>
            {
                child.insert(object);
            }
            Some(_) => {}
            None => {
                let first = object.cpus.iter().next();
                let place = self.children.partition_point(|child| child.cpus.iter().next() < first);
                self.children.insert(place, object);
            }
        }
    }

    fn collect<'a>(&'a self, wanted: &impl Fn(Kind) -> bool, found: &mut Vec<&'a CpuSet>) {
        if wanted(self.kind) {
            found.push(&self.cpus);
        } else {
            self.children.iter().for_each(|child| child.collect(wanted, found));
        }
    }
}

impl Topology {
    /// `objects` are the packages, caches and cores, in any order, each within `online`.
    pub(crate) fn new(
        online: CpuSet,
        mut objects: Vec<Object>,
        nodes: Vec<NumaNode>,
        allowed: &CpuSet,
    ) -> Self {
        for node in nodes.iter().filter(|node| !node.cpus.is_empty() && node.cpus != online) {
            if !objects.iter().any(|object| object.kind == Kind::Package && object.cpus == node.cpus) {
                objects.push(Object::new(Kind::Group, None, node.cpus.clone()));
            }
        }
        objects.extend(
            online.iter().map(|cpu| Object::new(Kind::Thread, Some(cpu), [cpu].into_iter().collect())),
        );
        objects.sort_by_key(|object| (std::cmp::Reverse(object.cpus.len()), object.kind.depth()));
        let allowed = Some(online.intersection(allowed)).filter(|cpus| !cpus.is_empty());
        let allowed = allowed.unwrap_or_else(|| online.clone());
        let mut machine = Object::new(Kind::Machine, Some(0), online);
        objects.into_iter().for_each(|object| machine.insert(object));
        Self { machine, nodes, allowed }
    }

    /// The CPUs that go with some `slots` of a host that has `total`. Slots have equal shares of the allowed cores.
    pub fn cpus_of_slots(&self, slots: &[u32], total: u32) -> CpuSet {
        let (cores, total) = (self.allowed_cores(), total as usize);
        let of_slot = |slot: usize| match cores.len() >= total {
            true => slot * cores.len() / total..(slot + 1) * cores.len() / total,
            false => slot % cores.len().max(1)..slot % cores.len().max(1) + 1,
        };
        let own = slots.iter().flat_map(|&slot| cores.get(of_slot(slot as usize))).flatten();
        own.flat_map(CpuSet::iter).collect()
    }

    /// How many cores have a thread that the job may use.
    pub fn cores(&self) -> usize {
        self.allowed_cores().len()
    }

    /// How many objects of each level have such a thread.
    pub fn shape(&self) -> Shape {
        Shape(Level::ALL.map(|level| self.objects(level).len() as u32))
    }

    /// The CPUs that the job may use of each object, in the order of the machine.
    pub(crate) fn objects(&self, level: Level) -> Vec<CpuSet> {
        let caches = |level| self.allowed_objects(|kind| kind.is_data_cache(level));
        match level {
            Level::Machine => vec![self.allowed.clone()],
            Level::Socket => self.allowed_packages(),
            Level::Numa => {
                let (cores, mut nodes) = (self.allowed_cores(), self.allowed_nodes());
                nodes.sort_by_cached_key(|node| cores.iter().position(|core| core.overlaps(node)));
                nodes
            }
            Level::L3 => caches(3),
            Level::L2 => caches(2),
            Level::L1 => caches(1),
            Level::Core => self.allowed_cores(),
            Level::Thread => self.allowed_objects(|kind| kind == Kind::Thread),
        }
    }

    /// The same, where ranks are to be bound to them.
    pub(crate) fn required(&self, level: Level) -> Result<Vec<CpuSet>, Error> {
        Some(self.objects(level))
            .filter(|objects| !objects.is_empty())
            .ok_or_else(|| Error::new(format!("the kernel tells of no {level}"), "bind to something else"))
    }

    /// Those of `cpus` that the job may use, if there are any.
    pub(crate) fn usable(&self, cpus: &CpuSet) -> Result<CpuSet, Error> {
        Some(cpus.intersection(&self.allowed)).filter(|usable| !usable.is_empty()).ok_or_else(|| {
            let problem = format!("the job may use none of the CPUs that were asked for ({cpus})");
            Error::new(problem, format!("choose among {}", self.allowed))
        })
    }

    /// The same machine, for a job that may use only `cpus`.
    pub(crate) fn within(&self, cpus: &CpuSet) -> Result<Self, Error> {
        Ok(Self { allowed: self.usable(cpus)?, ..self.clone() })
    }

    /// The objects that `cpus` touch, in the form of PMIx's `pmix.locstr`: `SK0:L30:L20:L10:CR0:HT0-1:NM0`.
    /// MPI libraries compare two of these to learn what a pair of ranks shares.
    pub fn locality(&self, cpus: &CpuSet) -> String {
        let levels = [
            ("SK", self.allowed_packages()),
            ("L3", self.objects(Level::L3)),
            ("L2", self.objects(Level::L2)),
            ("L1", self.objects(Level::L1)),
            ("CR", self.allowed_cores()),
            ("HT", self.objects(Level::Thread)),
            ("NM", self.allowed_nodes()),
        ];
        let show = |(tag, objects): (&str, Vec<CpuSet>)| {
            let touched = (0..).zip(objects).filter(|(_, object)| object.overlaps(cpus));
            let indices: CpuSet = touched.map(|(index, _)| index).collect();
            (!indices.is_empty()).then(|| format!("{tag}{indices}"))
        };
        levels.into_iter().filter_map(show).collect::<Vec<_>>().join(":")
    }

    /// Neighbours in this list are neighbours in the machine.
    pub(crate) fn allowed_cores(&self) -> Vec<CpuSet> {
        self.allowed_objects(|kind| matches!(kind, Kind::Core | Kind::Thread))
    }

    pub(crate) fn allowed_packages(&self) -> Vec<CpuSet> {
        self.allowed_objects(|kind| kind == Kind::Package)
    }

    pub(crate) fn allowed_nodes(&self) -> Vec<CpuSet> {
        self.restrict(self.nodes.iter().map(|node| &node.cpus))
    }

    fn allowed_objects(&self, wanted: impl Fn(Kind) -> bool) -> Vec<CpuSet> {
        let mut found = Vec::new();
        self.machine.collect(&wanted, &mut found);
        self.restrict(found.into_iter())
    }

    fn restrict<'a>(&self, objects: impl Iterator<Item = &'a CpuSet>) -> Vec<CpuSet> {
        objects.map(|cpus| cpus.intersection(&self.allowed)).filter(|cpus| !cpus.is_empty()).collect()
    }
}
