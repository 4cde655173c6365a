//! What a command line says of the mapping, ranking and binding of ranks.

use std::path::PathBuf;

use plan::open_mpi::{Mapping, Options, Ranking, Version};
use plan::{CpuSet, Level};
use proto::Error;

use super::flags::{count, unsupported};

/// A flag as it was spelt, and its value. What that means depends on the launcher.
pub type Setting = (String, String);

#[derive(Clone, Debug, Default)]
pub struct Policies {
    /// In order. One that has only modifiers adds to those before it.
    pub map_by: Vec<Setting>,
    pub rank_by: Option<Setting>,
    pub bind_to: Option<Setting>,
    pub per_host: Option<u32>,
    pub rankfile: Option<PathBuf>,
    /// Whether that names CPUs by the kernel's numbers.
    pub is_physical: bool,
    /// The hostfile of `--map-by seq:file=`.
    pub sequence: Option<PathBuf>,
    pub avoids_own_host: bool,
    /// Cray's `--cpu-bind` and `--depth`.
    pub cpu_bind: Option<String>,
    pub depth: Option<u32>,
    /// What Open MPI has flags of their own for, until [`Self::for_open_mpi`] adds the rest.
    pub options: Options,
}

impl Policies {
    /// Whether it has something that only Open MPI's rules can give.
    pub fn needs_open_mpi(&self) -> bool {
        let Options { width, counts_threads, cpus, .. } = &self.options;
        let is_hydras =
            |(_, policy): &Setting| policy == "none" || plan::HydraBinding::parse(policy, None).is_ok();
        !self.map_by.iter().chain(&self.bind_to).all(is_hydras)
            || self.rank_by.is_some()
            || self.rankfile.is_some()
            || width.is_some()
            || *counts_threads
            || !cpus.is_empty()
    }

    /// Reads the settings as Open MPI does.
    pub fn for_open_mpi(&self, version: Version) -> Result<Self, Error> {
        let mut read = Self { options: Options { version, ..self.options.clone() }, ..self.clone() };
        self.map_by.iter().try_for_each(|(flag, policy)| read.map(flag, policy))?;
        self.bind_to.iter().try_for_each(|(flag, policy)| read.bind(flag, policy))?;
        if read.options.mapping.is_none() {
            read.options.mapping = read.per_host.take().map(|ranks| Mapping::Per(ranks, Level::Machine));
        }
        self.rank_by.iter().try_for_each(|(flag, policy)| read.rank(flag, policy))?;
        Ok(read)
    }

    /// `node`, `socket:PE=4`, `ppr:2:socket:pe=2`, `pe-list=0,2:ordered` and the like.
    fn map(&mut self, flag: &str, policy: &str) -> Result<(), Error> {
        let refusal = || unsupported(&format!("{flag} {policy}"));
        let mut parts = policy.split(':');
        let (first, mut is_rankfile) = (parts.next().unwrap_or_default().to_lowercase(), false);
        let mut mapping = match first.as_str() {
            "slot" => Some(Mapping::Slot),
            "node" => Some(Mapping::Node),
            "seq" => Some(Mapping::Sequence),
            "ppr" => {
                let ranks = count(flag, parts.next().unwrap_or_default())?;
                let object = parts.next().unwrap_or_default().to_lowercase();
                let level = if object == "node" { Ok(Level::Machine) } else { object.parse() };
                Some(Mapping::Per(ranks, level.map_err(|_| refusal())?))
            }
            "" | "rankfile" => {
                is_rankfile = !first.is_empty();
                self.options.mapping
            }
            other => match other.strip_prefix("pe-list=") {
                Some(list) => {
                    self.options.cpus = CpuSet::in_order(list)?;
                    Some(Mapping::Slot)
                }
                None => Some(Mapping::Object(other.parse().map_err(|_| refusal())?)),
            },
        };
        for part in parts {
            if let Some((_, path)) = part.split_once('=').filter(|it| it.0.eq_ignore_ascii_case("file")) {
                match mapping {
                    _ if is_rankfile => self.rankfile = Some(path.into()),
                    Some(Mapping::Sequence) => self.sequence = Some(path.into()),
                    _ => return Err(refusal()),
                }
                continue;
            }
            for modifier in part.to_lowercase().split(',') {
                match (modifier, modifier.strip_prefix("pe="), mapping) {
                    (_, Some(cpus), _) => self.options.width = Some(count(flag, cpus)?),
                    ("span", _, Some(Mapping::Object(level))) => mapping = Some(Mapping::Span(level)),
                    // Only objects can be spanned, and spawned ranks are never bound.
                    ("span" | "noinherit", ..) => {}
                    ("oversubscribe", ..) => self.options.oversubscribes = Some(true),
                    ("nooversubscribe", ..) => self.options.oversubscribes = Some(false),
                    ("hwtcpus" | "corecpus", ..) => self.options.counts_threads = modifier == "hwtcpus",
                    ("nolocal", ..) => self.avoids_own_host = true,
                    ("ordered", ..) => self.options.is_ordered = true,
                    _ => return Err(refusal()),
                }
            }
        }
        if is_rankfile && self.rankfile.is_none() {
            return Err(
                Error::usage(format!("{flag} rankfile names no file")).help("write rankfile:file=FILE")
            );
        }
        self.options.mapping = mapping;
        Ok(())
    }

    /// `none`, `core:overload-allowed` or `cpu-list:ordered`.
    fn bind(&mut self, flag: &str, policy: &str) -> Result<(), Error> {
        let (lower, refusal) = (policy.to_lowercase(), || unsupported(&format!("{flag} {policy}")));
        let mut parts = lower.split([':', ',']);
        self.options.binding = match parts.next().unwrap_or_default() {
            "" => None,
            "cpu-list" | "cpulist" if !self.options.cpus.is_empty() => None,
            "none" => Some(Level::Machine),
            object => Some(object.parse().map_err(|_| refusal())?),
        };
        for modifier in parts {
            match modifier {
                // Linux can always bind.
                "if-supported" => {}
                "overload-allowed" | "no-overload" => self.options.overloads = modifier != "no-overload",
                "ordered" => self.options.is_ordered = true,
                // Hydra's `core:4`.
                cpus if self.options.binding == Some(Level::Core) => {
                    self.options.width = Some(count(flag, cpus).map_err(|_| refusal())?)
                }
                _ => return Err(refusal()),
            }
        }
        Ok(())
    }

    /// `slot`, `node`, version 4's `core` and `socket:span`, or version 5's `fill` and `span`.
    fn rank(&mut self, flag: &str, policy: &str) -> Result<(), Error> {
        let (lower, refusal) = (policy.to_lowercase(), || unsupported(&format!("{flag} {policy}")));
        let (object, modifier) = lower.split_once(':').unwrap_or((&lower, ""));
        let mapped = self.options.mapping.map(Mapping::level).or(self.options.binding);
        let mapped = mapped.unwrap_or(self.options.unit());
        self.options.ranking = Some(match (object, modifier, object.parse()) {
            ("slot", "" | "span" | "fill", _) => Ranking::Slot,
            ("node", "" | "span" | "fill", _) => Ranking::Node,
            ("fill", "", _) => Ranking::Fill(mapped),
            ("span", "", _) => Ranking::Span(mapped),
            (_, "", Ok(level)) => Ranking::Object(level),
            (_, "fill", Ok(level)) => Ranking::Fill(level),
            (_, "span", Ok(level)) => Ranking::Span(level),
            _ => return Err(refusal()),
        });
        Ok(())
    }
}
