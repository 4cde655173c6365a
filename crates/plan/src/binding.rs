//! Shares one host's cores and GPUs out among its ranks.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::error::{Error, quoted};
use crate::request::MapBy;
use crate::topology::Topology;

/// What a rank is confined to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BindTo {
    /// Nothing, unless the rest of the [`Binding`] implies it.
    #[default]
    None,
    /// Cores of its own, with all their threads.
    Core,
    /// The socket that its cores are in.
    Socket,
    /// The NUMA node that its cores are in.
    Numa,
}

impl FromStr for BindTo {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.to_ascii_lowercase().as_str() {
            "none" => Ok(Self::None),
            "core" => Ok(Self::Core),
            "socket" | "package" => Ok(Self::Socket),
            "numa" => Ok(Self::Numa),
            _ => {
                Err(Error::new(format!("cannot bind to {}", quoted(text)), "use none, core, socket or numa"))
            }
        }
    }
}

impl fmt::Display for BindTo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Core => "core",
            Self::Socket => "socket",
            Self::Numa => "numa",
        })
    }
}

/// How a job's ranks are laid out within each host. The default binds nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    /// Socket and NUMA mappings deal the ranks to those objects in turn; the others fill cores in order.
    pub map_by: MapBy,
    /// What a rank is confined to, around the cores that it was dealt.
    pub bind_to: BindTo,
    /// How many cores a rank is dealt, if not one.
    pub cpus_per_rank: Option<u32>,
}

impl Binding {
    /// Whether ranks are bound at all.
    pub fn binds(&self) -> bool {
        self.target() != BindTo::None
    }

    fn target(&self) -> BindTo {
        match (self.bind_to, self.cpus_per_rank, self.map_by) {
            (BindTo::None, Some(_), _) => BindTo::Core,
            (BindTo::None, None, MapBy::Socket) => BindTo::Socket,
            (BindTo::None, None, MapBy::Numa) => BindTo::Numa,
            (asked, ..) => asked,
        }
    }

    /// The CPUs of each local rank, all within the allowed set. Unbound ranks get the whole of it.
    pub fn assign(&self, topology: &Topology, local_ranks: u32) -> Result<Vec<CpuSet>, Error> {
        let cores = topology.allowed_cores();
        let objects = match self.target() {
            BindTo::None => return Ok(vec![topology.allowed.clone(); local_ranks as usize]),
            BindTo::Core => cores.clone(),
            BindTo::Socket => topology.allowed_packages(),
            BindTo::Numa => topology.allowed_nodes(),
        };
        let width = self.cpus_per_rank.unwrap_or(1) as usize;
        if width == 0 {
            return Err(Error::new("--cpus-per-rank 0 leaves a rank nowhere to run", "give 1 or more"));
        }
        let seats = self.seats(topology, &cores, width);
        // Ranks that are only held to a socket or node may outnumber its cores, as unbound ones may.
        let exclusive = self.target() == BindTo::Core || self.cpus_per_rank.is_some();
        if exclusive && seats.len() < local_ranks as usize {
            return Err(self.shortage(topology, local_ranks, seats.len()));
        }
        let widen = |seat: &CpuSet| {
            let around = objects.iter().filter(|object| seat.overlaps(object));
            around.flat_map(CpuSet::iter).chain(seat.iter()).collect()
        };
        let bound: Vec<CpuSet> = seats.iter().map(widen).collect();
        Ok(bound.into_iter().cycle().take(local_ranks as usize).collect())
    }

    /// Disjoint groups of `width` cores, in the order that ranks take them.
    fn seats(&self, topology: &Topology, cores: &[CpuSet], width: usize) -> Vec<CpuSet> {
        let domains = match self.map_by {
            MapBy::Socket => topology.allowed_packages(),
            MapBy::Numa => topology.allowed_nodes(),
            MapBy::Slot | MapBy::Node | MapBy::Cycle => Vec::new(),
        };
        let mut inside = vec![Vec::new(); domains.len().max(1)];
        for core in cores {
            inside[domains.iter().position(|domain| core.overlaps(domain)).unwrap_or(0)].push(core);
        }
        let mut seats: Vec<_> =
            inside.iter().flat_map(|cores| cores.chunks_exact(width).enumerate()).collect();
        seats.sort_by_key(|&(turn, _)| turn);
        seats.into_iter().map(|(_, cores)| cores.iter().flat_map(|core| core.iter()).collect()).collect()
    }

    fn shortage(&self, topology: &Topology, ranks: u32, seats: usize) -> Error {
        let width = counted(self.cpus_per_rank.unwrap_or(1) as usize, "core");
        let within = match self.map_by {
            MapBy::Socket => " within a socket",
            MapBy::Numa => " within a NUMA node",
            MapBy::Slot | MapBy::Node | MapBy::Cycle => "",
        };
        let problem = format!(
            "too few cores to bind {} to {width} each{within}: there is room for {seats}\n  \
             the job may use {} (CPUs {})",
            counted(ranks as usize, "rank"),
            counted(topology.cores(), "core"),
            topology.allowed
        );
        Error::new(problem, "run fewer ranks on a host, or leave out --bind-to and --cpus-per-rank")
    }
}

/// Each local rank's `CUDA_VISIBLE_DEVICES`: its own `per_rank` of the `visible` devices, in order.
pub fn assign_gpus(visible: &[String], per_rank: u32, local_ranks: u32) -> Result<Vec<String>, Error> {
    let (per_rank, ranks) = (per_rank as usize, local_ranks as usize);
    if per_rank == 0 {
        return Ok(vec![String::new(); ranks]);
    }
    if visible.len() / per_rank < ranks {
        let (each, ranks) = (counted(per_rank, "GPU"), counted(ranks, "rank"));
        return Err(Error::new(
            format!("too few GPUs to give {ranks} {each} each: the job can see {}", visible.len()),
            "run fewer ranks on a host, lower --gpus-per-rank, or check CUDA_VISIBLE_DEVICES",
        ));
    }
    Ok(visible.chunks_exact(per_rank).take(ranks).map(|devices| devices.join(",")).collect())
}

pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
