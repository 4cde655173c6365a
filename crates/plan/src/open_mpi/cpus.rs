//! Maps, binds and orders the processes of one host.

use super::order::{object_of, rounds};
use super::{Mapping, Policy, Ranking, Version};
use crate::binding::counted;
use crate::cpuset::CpuSet;
use crate::error::Error;
use crate::level::Level;
use crate::topology::Topology;

/// A core or a hardware thread is a *unit*, whichever counts as a CPU.
struct Machine {
    units: Vec<CpuSet>,
    sockets: Vec<Object>,
    /// What processes are mapped to.
    places: Vec<Object>,
    /// What they are bound to.
    targets: Vec<Object>,
}

struct Object {
    cpus: CpuSet,
    /// Indices into the machine's.
    units: Vec<usize>,
}

/// The place that a process is mapped to, and the CPUs that it is bound to.
type Process = (usize, CpuSet);

impl Policy {
    /// The CPUs of each rank of a host with `slots`, where `programs` have so many. Empty if all are unbound.
    pub(crate) fn bind(
        &self,
        topology: &Topology,
        slots: u32,
        programs: &[usize],
    ) -> Result<Vec<CpuSet>, Error> {
        let (ranks, listed) = (programs.iter().sum(), self.listed(topology)?);
        let topology =
            &if listed.is_empty() { topology.clone() } else { topology.within(&CpuSet::union(&listed))? };
        if self.is_ordered && !listed.is_empty() {
            return Ok(listed.into_iter().cycle().take(ranks).collect());
        } else if self.binding == Level::Machine || self.version == Version::Five && !listed.is_empty() {
            return Ok(vec![topology.allowed.clone(); ranks]);
        } else if !self.is_required && topology.objects(self.binding).is_empty() {
            return Ok(Vec::new());
        }
        let machine = Machine::new(self, topology)?;
        let processes = match self.version {
            Version::Four => self.least_loaded(&machine, programs),
            Version::Five if !self.is_required && self.expected(&machine, slots) > machine.units.len() => {
                None
            }
            Version::Five => self.first_free(&machine, programs),
        };
        let Some(mut processes) = processes.as_deref() else {
            return if self.is_required { Err(self.shortage(topology, ranks)) } else { Ok(Vec::new()) };
        };
        let programs = programs.iter().filter_map(|&ranks| processes.split_off(..ranks));
        Ok(programs.flat_map(|processes| self.rank(topology, &machine, processes)).collect())
    }

    fn listed(&self, topology: &Topology) -> Result<Vec<CpuSet>, Error> {
        let units = topology.objects(self.unit);
        let unit = |&index: &u32| {
            units.get(index as usize).cloned().ok_or_else(|| {
                let problem = format!("there is no {} {index}: the job may use {}", self.unit, units.len());
                Error::new(problem, "the list of CPUs counts from 0, among those that the job may use")
            })
        };
        self.cpus.iter().map(unit).collect()
    }

    /// Version 5 does not bind by default if the ranks that it could map to a host would outnumber the CPUs.
    fn expected(&self, machine: &Machine, slots: u32) -> usize {
        match self.mapping {
            Mapping::Slot => slots as usize,
            Mapping::Per(ranks, _) if ranks as usize * machine.places.len() <= slots as usize => {
                ranks as usize * machine.places.len()
            }
            _ => 0,
        }
    }

    /// Version 4 counts the processes on each target, and takes the emptiest near a process's place.
    fn least_loaded(
        &self,
        Machine { places, targets, .. }: &Machine,
        programs: &[usize],
    ) -> Option<Vec<Process>> {
        let (mut loads, mut processes) = (vec![0; targets.len()], Vec::new());
        let near = Vec::from_iter(places.iter().map(|place| {
            Vec::from_iter((0..targets.len()).filter(|&target| targets[target].cpus.overlaps(&place.cpus)))
        }));
        for index in programs.iter().flat_map(|&ranks| 0..ranks) {
            let index = if matches!(self.mapping, Mapping::Per(..)) { index } else { processes.len() };
            let place = object_of(self.mapping, index, places.len());
            let has_room = |&target: &usize| loads[target] < targets[target].units.len();
            let first = if self.binding == self.mapping.level() {
                (place..targets.len()).chain((0..place).rev()).find(has_room).unwrap_or(place)
            } else {
                near[place].iter().copied().min_by_key(|&target| loads[target])?
            };
            let (mut end, mut units) = (first, 0);
            while units < self.width as usize {
                let size = targets.get(end)?.units.len();
                (loads[end] < size || self.overloads).then_some(())?;
                (loads[end], units, end) = (loads[end] + 1, units + size, end + 1);
            }
            processes.push((place, CpuSet::union(targets[first..end].iter().map(|target| &target.cpus))));
        }
        Some(processes)
    }

    /// Version 5 gives each process the first free units of its place, and binds it to the targets around those.
    fn first_free(&self, machine: &Machine, programs: &[usize]) -> Option<Vec<Process>> {
        let Machine { units, sockets, places, targets } = machine;
        let (mut is_free, mut processes, width) = (vec![true; units.len()], Vec::new(), self.width as usize);
        let each = if let Mapping::Per(ranks, _) = self.mapping { ranks as usize } else { 1 };
        for &ranks in programs {
            let mut next = 0;
            for index in 0..ranks {
                let find = |is_free: &[bool]| {
                    let take = |object: &Object| {
                        let free = object.units.iter().copied().filter(|&unit| is_free[unit]);
                        Some(Vec::from_iter(free.take(width))).filter(|taken| taken.len() == width)
                    };
                    // A rank does not straddle two sockets if it can help it.
                    let in_socket = (width > 1 && places.len() == 1).then(|| sockets.iter().find_map(take));
                    let mut in_turn = (0..places.len()).map(|step| (next + step) % places.len());
                    let in_place = in_turn.find_map(|place| Some((place, take(&places[place])?)));
                    in_socket.flatten().map(|taken| (0, taken)).or(in_place)
                };
                if self.overloads && find(&is_free).is_none() {
                    is_free.fill(true);
                }
                let (place, taken) = find(&is_free)?;
                taken.iter().for_each(|&unit| is_free[unit] = false);
                next = place + usize::from((index + 1) % each == 0);
                let around = |&unit: &usize| {
                    targets
                        .iter()
                        .find(|target| target.units.contains(&unit))
                        .map_or(&units[unit], |it| &it.cpus)
                };
                processes.push((place, CpuSet::union(taken.iter().map(around))));
            }
        }
        Some(processes)
    }

    /// The CPUs of one program's `processes`, in the order of their ranks.
    fn rank(&self, topology: &Topology, machine: &Machine, processes: &[Process]) -> Vec<CpuSet> {
        let places = Vec::from_iter(processes.iter().map(|(place, _)| &machine.places[*place].cpus));
        let mut order = Vec::from_iter(0..processes.len());
        match self.ranking {
            Ranking::Slot | Ranking::Node => {}
            Ranking::Fill(level) => {
                let objects = or_machine(topology, level);
                order.sort_by_cached_key(|&index| objects.iter().position(|it| it.overlaps(places[index])));
            }
            Ranking::Object(level) | Ranking::Span(level) => {
                order = rounds(&or_machine(topology, level), &places).concat();
            }
        }
        order.into_iter().map(|index| processes[index].1.clone()).collect()
    }

    fn shortage(&self, topology: &Topology, ranks: usize) -> Error {
        let unit = self.unit.to_string();
        let problem = format!(
            "too few {unit}s to bind {} to {} each\n  the job may use {} (CPUs {})",
            counted(ranks, "rank"),
            counted(self.width as usize, &unit),
            counted(topology.objects(self.unit).len(), &unit),
            topology.allowed
        );
        Error::new(
            problem,
            "run fewer ranks on a host, or use --bind-to none or --bind-to core:overload-allowed",
        )
    }
}

impl Machine {
    fn new(policy: &Policy, topology: &Topology) -> Result<Self, Error> {
        let units = topology.objects(policy.unit);
        let describe = |objects: Vec<CpuSet>| {
            let inside =
                |cpus: &CpuSet| (0..units.len()).filter(|&unit| units[unit].overlaps(cpus)).collect();
            objects.into_iter().map(|cpus| Object { units: inside(&cpus), cpus }).collect()
        };
        Ok(Self {
            sockets: describe(topology.objects(Level::Socket)),
            places: describe(or_machine(topology, policy.mapping.level())),
            targets: describe(topology.required(policy.binding)?),
            units,
        })
    }
}

/// Where some CPU has no such object, ranks are mapped and ordered by slot.
fn or_machine(topology: &Topology, level: Level) -> Vec<CpuSet> {
    let objects = topology.objects(level);
    if CpuSet::union(&objects) == topology.allowed { objects } else { topology.objects(Level::Machine) }
}
