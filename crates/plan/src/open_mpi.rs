//! Places ranks as Open MPI's `mpirun` does.
//!
//! That has three steps. *Mapping* gives each process a host and an object in it, *ranking* numbers the processes, and
//! *binding* confines each to some CPUs near its object. Here the launcher does what concerns hosts (`hosts`), and each
//! daemon does the rest for its own (`cpus`).

mod cpus;
mod hosts;
mod order;

use serde::{Deserialize, Serialize};

pub use self::hosts::{App, Node};
use crate::level::Level;

/// The two generations of `mpirun`, whose defaults and rules differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    /// 4.1, with ORTE.
    Four,
    /// 5.0, with PRRTE.
    #[default]
    Five,
}

/// `--map-by`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mapping {
    /// Fills each host's slots.
    Slot,
    /// Shares the ranks out among the hosts.
    Node,
    /// Fills each host's slots, going round its objects.
    Object(Level),
    /// Shares the ranks out among the objects of all hosts.
    Span(Level),
    /// `ppr`: so many ranks to an object, and then on to the next.
    Per(u32, Level),
    /// A rank for each mention of a host.
    Sequence,
}

/// `--rank-by`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ranking {
    /// Host by host, as they were mapped.
    Slot,
    /// Round the hosts.
    Node,
    /// Host by host, round its objects.
    Object(Level),
    /// Host by host, and object by object.
    Fill(Level),
    /// Round the objects of all hosts.
    Span(Level),
}

/// What a command line says. What it leaves open gets its version's default.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Whose defaults those are.
    pub version: Version,
    /// `--map-by`.
    pub mapping: Option<Mapping>,
    /// `--rank-by`.
    pub ranking: Option<Ranking>,
    /// `--bind-to`, where [`Level::Machine`] is `none`.
    pub binding: Option<Level>,
    /// `PE`: the CPUs of each rank.
    pub width: Option<u32>,
    /// Whether a CPU is a hardware thread, and not a core.
    pub counts_threads: bool,
    /// `--oversubscribe` or its opposite. Without either, slots are exceeded only if nothing else will do.
    pub oversubscribes: Option<bool>,
    /// Whether more ranks may be bound to an object than it has CPUs.
    pub overloads: bool,
    /// `--cpu-list`: the only CPUs to use, counted in the order of the machine.
    pub cpus: Vec<u32>,
    /// Whether each rank gets one of those, and not all.
    pub is_ordered: bool,
}

/// [`Options`] with their defaults filled in, for ranks that are bound. Part of the snapshot format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    version: Version,
    mapping: Mapping,
    ranking: Ranking,
    binding: Level,
    /// Whether the user asked for the binding. If not, too few CPUs leave a host's ranks unbound.
    is_required: bool,
    width: u32,
    unit: Level,
    overloads: bool,
    cpus: Vec<u32>,
    is_ordered: bool,
}

impl Mapping {
    /// The objects that processes are mapped to.
    pub fn level(self) -> Level {
        match self {
            Self::Object(level) | Self::Span(level) | Self::Per(_, level) => level,
            Self::Slot | Self::Node | Self::Sequence => Level::Machine,
        }
    }
}

impl Options {
    /// What counts as a CPU, and so as a slot.
    pub fn unit(&self) -> Level {
        let maps_to_threads =
            matches!(self.mapping, Some(Mapping::Object(Level::Thread) | Mapping::Span(Level::Thread)));
        let is_implied = maps_to_threads || self.binding == Some(Level::Thread);
        if self.counts_threads || is_implied { Level::Thread } else { Level::Core }
    }

    /// For a job of `size` ranks, on which only version 4's choice of an object depends.
    fn mapping(&self, size: u32) -> Mapping {
        let is_wide = self.width.is_some_and(|width| width > 1);
        match (self.mapping, self.version) {
            // Open MPI refuses these, since the ranks do not fit into the objects.
            (Some(Mapping::Object(level)), _) if is_wide && level >= self.unit() => Mapping::Slot,
            (Some(mapping), _) => mapping,
            (None, Version::Four) if is_wide || size > 2 => Mapping::Object(Level::Numa),
            (None, Version::Four) => Mapping::Object(self.unit()),
            (None, Version::Five) => match self.binding.unwrap_or(self.unit()) {
                level if is_wide || level == Level::Machine || !self.cpus.is_empty() => Mapping::Slot,
                level => Mapping::Object(level),
            },
        }
    }

    fn ranking(&self, mapping: Mapping) -> Ranking {
        self.ranking.unwrap_or(match (mapping, self.version) {
            (Mapping::Node, _) => Ranking::Node,
            (Mapping::Object(level) | Mapping::Span(level), Version::Four) if self.mapping.is_some() => {
                Ranking::Object(level)
            }
            (Mapping::Object(level), Version::Five) => Ranking::Fill(level),
            (Mapping::Span(level), Version::Five) => Ranking::Span(level),
            _ => Ranking::Slot,
        })
    }

    /// `None` if no rank is bound.
    fn policy(&self, size: u32, is_oversubscribed: bool) -> Option<Policy> {
        let (version, mapping, unit) = (self.version, self.mapping(size), self.unit());
        let is_wide = self.width.is_some_and(|width| width > 1 || version == Version::Four);
        let asked = self.binding.or(is_wide.then_some(unit));
        let may_oversubscribe = self.oversubscribes == Some(true);
        let default = match mapping {
            _ if !self.cpus.is_empty() => Level::Machine,
            _ if is_oversubscribed || may_oversubscribe && version == Version::Five => Level::Machine,
            // Version 4 binds these on its own host alone.
            Mapping::Sequence if version == Version::Four => Level::Machine,
            _ if self.width.is_some() => unit,
            Mapping::Object(level) | Mapping::Span(level) => level,
            Mapping::Per(_, level) if version == Version::Five && level != Level::Machine => level,
            _ if size <= 2 => unit,
            _ => Level::Numa,
        };
        let binding = asked.unwrap_or(default);
        // Open MPI refuses too many ranks for a socket too, but such ranks compete no more than unbound ones.
        let is_shared = asked.is_some_and(|level| level < Level::Core);
        (binding != Level::Machine || !self.cpus.is_empty()).then(|| Policy {
            version,
            mapping,
            ranking: self.ranking(mapping),
            binding,
            is_required: asked.is_some(),
            width: self.width.unwrap_or(1),
            unit: if is_wide && binding == Level::Core { Level::Core } else { unit },
            overloads: self.overloads || is_shared || may_oversubscribe && version == Version::Four,
            cpus: self.cpus.clone(),
            is_ordered: self.is_ordered,
        })
    }
}
