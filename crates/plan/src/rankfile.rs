//! Open MPI's rankfiles, whose lines give each rank its host and its CPUs: `rank 0=node1 slot=1:0-2`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::error::{Error, escaped, quoted};
use crate::host::{Host, HostList};
use crate::hostfile::{tidy, without_comment};
use crate::level::Level;
use crate::placement::Placement;
use crate::rank::MAX_RANKS;
use crate::text;
use crate::topology::Topology;

const LINE_HELP: &str = "write one rank a line, as in `rank 0=node1 slot=0-1`, and start other text with #";
const SLOT_HELP: &str = "name cores as in 0-1,4, or a socket and its cores as in 1:0-3 or 1:*";

/// The host and the CPUs of each rank.
#[derive(Clone, Debug)]
pub struct Rankfile {
    name: String,
    ranks: Vec<(Place, Slots)>,
}

#[derive(Clone, Debug)]
enum Place {
    Named(Host),
    /// `+n2`: the third of the job's hosts.
    Nth(usize),
}

/// One rank's CPUs. Part of the snapshot format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Slots {
    /// All that the job has.
    Unbound,
    /// By the kernel's numbers.
    Physical(CpuSet),
    /// Each path picks objects, then some of those in them, and so on. They are counted from 0, in the order of the
    /// machine, among those that the job may use. An empty set picks all.
    Logical(Vec<Vec<(Level, CpuSet)>>),
}

impl Rankfile {
    /// `name` is only for errors. A slot is a `unit`: a core or a hardware thread, or else a CPU by the kernel's number.
    pub fn parse(name: &str, contents: &[u8], unit: Option<Level>) -> Result<Self, Error> {
        let (name, text, mut ranks) = (escaped(name, 200), text::normalize_text(contents), BTreeMap::new());
        for (number, line) in (1..).zip(text.lines().map(without_comment)).filter(|it| !it.1.is_empty()) {
            text::require_decoded(line, &name, number)?;
            let here = |error: Error| error.at(format!("{name}:{number}"));
            let (rank, place, slots) = read_line(line, unit).map_err(here)?;
            if ranks.insert(rank, (place, slots)).is_some() {
                return Err(here(Error::new(
                    format!("rank {rank} has a line already"),
                    "keep one of the two",
                )));
            }
        }
        if let Some(rank) = (0..ranks.len().max(1) as u32).find(|rank| !ranks.contains_key(rank)) {
            return Err(Error::new(format!("rankfile {name} has no line for rank {rank}"), LINE_HELP));
        }
        Ok(Self { name, ranks: ranks.into_values().collect() })
    }

    /// Places programs of these sizes. One may have none, and gets the lines that are left. `hosts` are those that
    /// lines such as `rank 0=+n1` count, and give their slots and users to the file's hosts of the same names.
    pub fn place(&self, programs: &[Option<u32>], hosts: &[Host]) -> Result<(Placement, Vec<Slots>), Error> {
        let (name, lines) = (&self.name, self.ranks.len());
        let counted: usize = programs.iter().flatten().map(|&ranks| ranks as usize).sum();
        let uncounted = programs.iter().filter(|ranks| ranks.is_none()).count();
        if uncounted > 1 {
            return Err(Error::new("several programs have no number of ranks", "give each its -n"));
        } else if counted + uncounted > lines {
            let problem = format!("rankfile {name} has no line for rank {lines}");
            return Err(Error::new(problem, "add one for each rank, or ask for fewer ranks"));
        }
        let sizes = Vec::from_iter(programs.iter().map(|ranks| ranks.unwrap_or((lines - counted) as u32)));
        let used = &self.ranks[..sizes.iter().sum::<u32>() as usize];
        let host = |(place, _): &(Place, Slots)| match place {
            Place::Named(host) => Ok(host.clone()),
            Place::Nth(index) => {
                hosts.get(*index).map(|host| Host { slots: 1, ..host.clone() }).ok_or_else(|| {
                    let problem =
                        format!("rankfile {name} names +n{index}, and the job has {} hosts", hosts.len());
                    Error::new(problem, "name the hosts with -H or --hostfile; +n0 is the first")
                })
            }
        };
        let mentions: Vec<_> = used.iter().map(host).collect::<Result<_, _>>()?;
        let key = |host: &Host| host.name.to_ascii_lowercase();
        let known = BTreeMap::from_iter(hosts.iter().map(|host| (key(host), host)));
        let complete = |host: &Host| match known.get(&key(host)) {
            Some(&known) => Host { user: host.user.clone().or(known.user.clone()), ..known.clone() },
            None => host.clone(),
        };
        let distinct = Vec::from_iter(HostList::of(mentions.clone())?.hosts().iter().map(complete));
        let indices = BTreeMap::from_iter(distinct.iter().map(key).zip(0..));
        let order = Vec::from_iter(mentions.iter().map(|host| indices[&key(host)]));
        let slots = used.iter().map(|(_, slots)| slots.clone()).collect();
        Ok((Placement::listed(&distinct, &order, &sizes)?, slots))
    }
}

fn read_line(line: &str, unit: Option<Level>) -> Result<(u32, Place, Slots), Error> {
    let tidy = tidy(line);
    let mut words = tidy.split_whitespace();
    let unreadable = || Error::new(format!("cannot read {} as a rank", quoted(line)), LINE_HELP);
    words.next().filter(|word| word.eq_ignore_ascii_case("rank")).ok_or_else(unreadable)?;
    let (rank, host) = words.next().and_then(|word| word.split_once('=')).ok_or_else(unreadable)?;
    let rank = rank.parse().ok().filter(|&rank| rank < MAX_RANKS).ok_or_else(unreadable)?;
    let place = match host.to_ascii_lowercase().strip_prefix("+n") {
        Some(index) => Place::Nth(index.parse().map_err(|_| unreadable())?),
        None => match HostList::parse(host)?.hosts() {
            [host] if host.slots == 1 => Place::Named(host.clone()),
            _ => return Err(unreadable()),
        },
    };
    let rest = Vec::from_iter(words).join(" ").to_ascii_lowercase();
    let slots = match rest.split_once('=') {
        Some(("slot" | "slots", list)) => Slots::parse(&list.replace(", ", ",").replace("; ", ";"), unit)?,
        _ if rest.is_empty() => Slots::Unbound,
        _ => return Err(unreadable()),
    };
    Ok((rank, place, slots))
}

impl Slots {
    fn parse(list: &str, unit: Option<Level>) -> Result<Self, Error> {
        let unreadable = || Error::new(format!("cannot read the slots {}", quoted(list)), SLOT_HELP);
        let numbers = |text: &str| match text.trim_start_matches(['s', 'c']) {
            "*" => Ok(CpuSet::default()),
            text => text.parse().ok().filter(|set: &CpuSet| !set.is_empty()).ok_or_else(unreadable),
        };
        let Some(unit) = unit else {
            return numbers(list)
                .map(|cpus| if cpus.is_empty() { Self::Unbound } else { Self::Physical(cpus) });
        };
        let path = |text: &str| {
            let levels = match text.matches(':').count() {
                0 if text.starts_with('s') => vec![Level::Socket],
                0 => vec![unit],
                1 => vec![Level::Socket, unit],
                2 => vec![Level::Socket, Level::Core, Level::Thread],
                _ => return Err(unreadable()),
            };
            levels.into_iter().zip(text.split(':')).map(|(level, text)| Ok((level, numbers(text)?))).collect()
        };
        // `0:1,1:0` is two sockets with a core each, where `0:1,3` is two cores of one.
        let mut paths = Vec::<String>::new();
        for group in list.trim_end_matches(';').split(';') {
            for (index, piece) in group.split(',').enumerate() {
                match paths
                    .last_mut()
                    .filter(|last| index > 0 && !(piece.contains(':') && last.contains(':')))
                {
                    Some(last) => last.extend([",", piece]),
                    None => paths.push(piece.to_owned()),
                }
            }
        }
        paths.iter().map(|text| path(text)).collect::<Result<_, _>>().map(Self::Logical)
    }

    pub(crate) fn cpus(&self, topology: &Topology) -> Result<CpuSet, Error> {
        let pick = |outer: Vec<CpuSet>, (level, numbers): &(Level, CpuSet)| {
            let (all, mut picked) = (topology.objects(*level), Vec::new());
            for outer in outer {
                let inside = Vec::from_iter(all.iter().filter(|object| object.overlaps(&outer)));
                if let Some(number) = numbers.iter().find(|&number| number as usize >= inside.len()) {
                    let problem = format!("there is no {level} {number}: CPUs {outer} have {}", inside.len());
                    return Err(Error::new(
                        problem,
                        "slots count from 0, among the CPUs that the job may use",
                    ));
                }
                let wanted =
                    (0..).zip(inside).filter(|(index, _)| numbers.is_empty() || numbers.contains(*index));
                picked.extend(wanted.map(|(_, object)| object.clone()));
            }
            Ok(picked)
        };
        match self {
            Self::Unbound => Ok(topology.allowed.clone()),
            Self::Physical(cpus) => topology.usable(cpus),
            Self::Logical(paths) => {
                let follow = |path: &Vec<_>| path.iter().try_fold(vec![topology.allowed.clone()], pick);
                Ok(CpuSet::union(paths.iter().map(follow).collect::<Result<Vec<_>, _>>()?.iter().flatten()))
            }
        }
    }
}
