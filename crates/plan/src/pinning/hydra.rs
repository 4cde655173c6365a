//! Hydra's `-bind-to` and `-map-by`, and the `--cpu-bind` of Cray's PALS. They never run out of CPUs, and start over.

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::error::{Error, quoted};
use crate::level::Level;
use crate::topology::Topology;

/// The most ranks that a list may bind on one host.
const MAX_LISTED: usize = 1 << 16;

/// How the ranks of one host are bound.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum HydraBinding {
    /// Not at all.
    #[default]
    Unbound,
    /// Each to so many CPUs, in the order of the kernel's numbers.
    Numbered(u32),
    /// Each to the next of these.
    Listed {
        /// By the kernel's numbers.
        cpus: Vec<CpuSet>,
        /// Whether ranks beyond the list start over, or are unbound.
        repeats: bool,
    },
    /// Ranks are dealt to groups of objects in turn, and bound to the next objects there.
    Objects {
        /// How many of which objects a rank is bound to.
        bind: (Level, u32),
        /// How many of which make a group.
        map: (Level, u32),
    },
}

impl HydraBinding {
    /// Reads Hydra's `none`, `rr`, `user:0+1,2-3x2`, `core` or `core:2`, and a mapping in the last two forms.
    pub fn parse(binding: &str, mapping: Option<&str>) -> Result<Self, Error> {
        let help = "use none, rr, user:0,1 or a part of a host with a count, such as core:2";
        let refusal = |text: &str| Error::new(format!("cannot bind or map by {}", quoted(text)), help);
        let objects = |text: &str| {
            let (level, count) = text.split_once(':').unwrap_or((text, "1"));
            let count = count.parse().ok().filter(|&count: &u16| count > 0);
            level.parse().ok().zip(count.map(u32::from)).ok_or_else(|| refusal(text))
        };
        let Some(list) = binding.strip_prefix("user:") else {
            return Ok(match binding {
                "none" => Self::Unbound,
                "rr" => Self::Numbered(1),
                _ => Self::Objects {
                    bind: objects(binding)?,
                    map: objects(mapping.filter(|&it| it != "none").unwrap_or(binding))?,
                },
            });
        };
        let mut cpus = Vec::new();
        for entry in list.split(',') {
            let (set, copies) = entry.split_once('x').unwrap_or((entry, "1"));
            let copies = copies.parse().ok().filter(|&copies| copies <= MAX_LISTED - cpus.len());
            let set = set.replace('+', ",").parse().ok().filter(|set: &CpuSet| !set.is_empty());
            let (set, copies) = set.zip(copies).ok_or_else(|| refusal(binding))?;
            cpus.extend(std::iter::repeat_n(set, copies));
        }
        Ok(Self::Listed { cpus, repeats: false })
    }

    /// Reads PALS's `none`, `depth`, `list:0-3:4-7`, `mask:0xf:0xf0` or a part of a host.
    pub fn of_pals(binding: &str, depth: u32) -> Result<Self, Error> {
        let listed = |list: &str, read: fn(&str) -> Result<CpuSet, Error>| {
            Ok(Self::Listed { cpus: list.split(':').map(read).collect::<Result<_, _>>()?, repeats: true })
        };
        match binding.split_once(':') {
            Some(("list", list)) => listed(list, str::parse),
            Some(("mask", list)) => listed(list, CpuSet::from_mask),
            _ if binding == "none" => Ok(Self::Unbound),
            _ if binding == "depth" => Ok(Self::Numbered(depth)),
            _ => {
                let level = binding.parse()?;
                let objects = (level, if level >= Level::Core { depth } else { 1 });
                Ok(Self::Objects { bind: objects, map: objects })
            }
        }
    }

    pub(super) fn assign(&self, topology: &Topology, ranks: usize) -> Result<Vec<CpuSet>, Error> {
        match self {
            Self::Unbound => Ok(Vec::new()),
            Self::Numbered(width) => {
                let cpus = Vec::from_iter(topology.allowed.iter());
                let width = cpus.len().min(*width as usize);
                let share = |rank| (0..width).map(|cpu| cpus[(rank * width + cpu) % cpus.len()]).collect();
                Ok((0..ranks).map(share).collect())
            }
            Self::Listed { cpus, repeats } => {
                let share = |rank| match cpus.get(if *repeats { rank % cpus.len().max(1) } else { rank }) {
                    Some(cpus) => topology.usable(cpus),
                    None => Ok(topology.allowed.clone()),
                };
                (0..ranks).map(share).collect()
            }
            Self::Objects { bind, map } => deal(topology, *bind, *map, ranks),
        }
    }
}

fn deal(
    topology: &Topology,
    (bind_level, width): (Level, u32),
    (map_level, group_size): (Level, u32),
    ranks: usize,
) -> Result<Vec<CpuSet>, Error> {
    let (targets, objects) = (topology.required(bind_level)?, topology.required(map_level)?);
    let threads = topology.objects(Level::Thread);
    let (width, group_size) = (targets.len().min(width as usize), objects.len().min(group_size as usize));
    // Groups wrap round the machine, until one ends where the machine does.
    let groups = (1..objects.len()).find(|groups| groups * group_size % objects.len() == 0);
    let groups = groups.unwrap_or(objects.len());
    let step = threads.len() / targets.len() * width;
    let is_subdivided = step < threads.len() / objects.len() * group_size;
    let levels = Level::ALL.map(|level| topology.objects(level));
    let share = |rank: usize| {
        let member = |index: usize| &objects[(rank % groups * group_size + index) % objects.len()];
        let group = CpuSet::union((0..group_size).map(member));
        let inside = Vec::from_iter(threads.iter().filter(|thread| thread.overlaps(&group)));
        let first = inside.iter().position(|thread| thread.overlaps(member(0))).unwrap_or(0);
        let start = inside[(first + if is_subdivided { rank / groups * step } else { 0 }) % inside.len()];
        // A rank that starts near the end of a group wraps within the smallest object that holds the group.
        let holders = levels.iter().flatten().filter(|object| is_subdivided && group.is_subset(object));
        let bounds = holders.min_by_key(|object| object.len()).unwrap_or(&topology.allowed);
        let near = Vec::from_iter(targets.iter().filter(|target| target.overlaps(bounds)));
        let first = near.iter().position(|target| target.overlaps(start)).unwrap_or(0);
        CpuSet::union(near.into_iter().cycle().skip(first).take(width))
    };
    Ok((0..ranks).map(share).collect())
}
