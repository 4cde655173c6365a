//! The kinds of object that ranks are mapped and bound to, and how many of each a host has.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::error::{Error, quoted};

/// A kind of object in a host, from the largest to the smallest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs, reason = "these are hwloc's names")]
pub enum Level {
    Machine,
    Socket,
    Numa,
    L3,
    L2,
    L1,
    Core,
    Thread,
}

impl Level {
    pub(crate) const ALL: [Self; 8] =
        [Self::Machine, Self::Socket, Self::Numa, Self::L3, Self::L2, Self::L1, Self::Core, Self::Thread];
}

/// By any launcher's name for it.
impl FromStr for Level {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(match text.to_ascii_lowercase().as_str() {
            "machine" | "board" => Self::Machine,
            "socket" | "package" | "skt" => Self::Socket,
            "numa" | "numanode" => Self::Numa,
            "l3cache" | "l3ucache" | "l3dcache" | "cache3" => Self::L3,
            "l2cache" | "l2ucache" | "l2dcache" | "cache2" => Self::L2,
            "l1cache" | "l1ucache" | "l1dcache" | "cache1" => Self::L1,
            "core" => Self::Core,
            "hwthread" | "thread" => Self::Thread,
            _ => {
                let help = "use socket, numa, l3cache, l2cache, l1cache, core or hwthread";
                return Err(Error::new(format!("{} is no part of a host", quoted(text)), help));
            }
        })
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Machine => "machine",
            Self::Socket => "socket",
            Self::Numa => "NUMA node",
            Self::L3 => "L3 cache",
            Self::L2 => "L2 cache",
            Self::L1 => "L1 cache",
            Self::Core => "core",
            Self::Thread => "hardware thread",
        })
    }
}

/// How many objects of each level a job may use on a host. It is all that a launcher learns of another's topology.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape(pub(crate) [u32; Level::ALL.len()]);

impl Shape {
    /// A host that does not tell of some cache counts as having one.
    pub fn count(&self, level: Level) -> u32 {
        self.0[level as usize].max(1)
    }

    /// The objects of an even machine of this shape.
    pub(crate) fn objects(&self, level: Level) -> Vec<CpuSet> {
        let (threads, count) = (u64::from(self.count(Level::Thread)), u64::from(self.count(level)));
        let start = |index: u64| (index * threads / count) as u32;
        (0..count).map(|index| (start(index)..start(index + 1).max(start(index) + 1)).collect()).collect()
    }
}
