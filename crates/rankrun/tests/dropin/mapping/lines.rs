//! Command lines for each launcher. What `docs/mpiexec.md` lists as different is not drawn.

use std::fmt;

use plan::Level;
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};

use super::machines::Machine;

const PROGRAM: &str = "$WORK/show";

#[derive(Default)]
pub struct Line {
    /// Where it is typed.
    pub head: &'static str,
    pub variables: String,
    pub words: String,
    pub files: Vec<(String, String)>,
}

impl fmt::Display for Line {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "  on {}: {} mpiexec{}", self.head, self.variables, self.words)?;
        self.files.iter().try_for_each(|(name, text)| write!(out, "\n  {name}: {text:?}"))
    }
}

impl Line {
    fn new(random: &mut SmallRng) -> Self {
        Self { head: pick(random, "head head a"), ..Self::default() }
    }

    fn add(&mut self, words: impl fmt::Display) {
        self.words += &format!(" {words}");
    }

    /// Returns the file's name.
    fn file(&mut self, lines: impl IntoIterator<Item = String>) -> String {
        let name = format!("file{}", self.files.len());
        self.files.push((name.clone(), lines.into_iter().map(|line| line + "\n").collect()));
        name
    }

    /// Adds `-H` or a hostfile in Open MPI's form, and returns its slots.
    fn open_mpis_hosts(&mut self, random: &mut SmallRng, machine: &Machine, is_file: bool) -> u32 {
        let (mut slots, mut entries) = (0, Vec::new());
        let hosts = mentions(random, !is_file);
        for (host, count) in hosts {
            slots += count.unwrap_or(if is_file { machine.count(Level::Core) } else { 1 });
            let separator = if is_file { " slots=" } else { ":" };
            entries.push(count.map_or(host.into(), |count| format!("{host}{separator}{count}")));
        }
        let words = if is_file {
            format!("--hostfile $PWD/{}", self.file(entries))
        } else {
            format!("-H {}", entries.join(","))
        };
        self.add(words);
        slots
    }
}

fn pick(random: &mut SmallRng, words: &'static str) -> &'static str {
    Vec::from_iter(words.split(' ')).choose(random).unwrap()
}

/// One to three hosts in any order, most with a count.
fn mentions(random: &mut SmallRng, may_repeat: bool) -> Vec<(&'static str, Option<u32>)> {
    let mut hosts = vec!["a", "b", "c"];
    hosts.shuffle(random);
    hosts.truncate(random.random_range(1..=3));
    if may_repeat && random.random_ratio(1, 5) {
        hosts.push(hosts[0]);
    }
    hosts
        .into_iter()
        .map(|host| (host, random.random_ratio(3, 4).then(|| random.random_range(1..=6))))
        .collect()
}

/// Some distinct numbers below `end`, as a list.
fn numbers(random: &mut SmallRng, end: u32, most: usize) -> Vec<String> {
    let mut all = Vec::from_iter(0..end);
    all.shuffle(random);
    all.truncate(random.random_range(1..=most));
    all.sort_unstable();
    all.iter().map(u32::to_string).collect()
}

pub fn open_mpi_4(random: &mut SmallRng, machine: &Machine) -> Line {
    open_mpi(random, machine, 4)
}

pub fn open_mpi_5(random: &mut SmallRng, machine: &Machine) -> Line {
    open_mpi(random, machine, 5)
}

fn open_mpi(random: &mut SmallRng, machine: &Machine, version: u32) -> Line {
    const OBJECTS: &str = "socket socket numa l3cache l2cache core core hwthread";
    let mut line = Line::new(random);
    match random.random_range(0..16) {
        0 => return rankfile(random, machine, line, version),
        1 => return sequence(random, line, version),
        _ => {}
    }
    let is_file = random.random_bool(0.5);
    let is_local = random.random_ratio(1, 8);
    let slots =
        if is_local { machine.count(Level::Core) } else { line.open_mpis_hosts(random, machine, is_file) };
    let (object, each) = (pick(random, OBJECTS), random.random_range(1..=2));
    let mut mapping = match random.random_range(0..10) {
        0..3 => String::new(),
        3 => "slot".into(),
        4 => "node".into(),
        5 | 6 => object.into(),
        7 => format!("{object}:span"),
        _ => format!("ppr:{each}:{}", pick(random, "node node socket socket numa l2cache core")),
    };
    let is_ppr = mapping.starts_with("ppr");
    let is_wide = !mapping.is_empty()
        && !mapping.contains("span")
        && !mapping.ends_with(":core")
        && random.random_ratio(1, 4);
    if is_wide {
        mapping += &format!(":PE={}", random.random_range(2..=3));
    }
    if !mapping.is_empty() {
        line.add(format!("--map-by {mapping}"));
    } else if random.random_ratio(1, 6) {
        line.add(format!("--cpu-list {}", numbers(random, machine.count(Level::Core).min(4), 3).join(",")));
    }
    let piles_up =
        version == 5 && !is_local && (mapping.is_empty() || mapping.split(':').next() == Some(object));
    let oversubscribes = !piles_up && !line.words.contains("cpu-list") && random.random_ratio(1, 5);
    if !line.words.contains("cpu-list") && random.random_ratio(2, 5) {
        let object = if is_wide {
            pick(random, "core none")
        } else {
            pick(random, "none core core core socket numa l2cache hwthread")
        };
        let overload = if object != "none" && random.random_ratio(1, 4) { ":overload-allowed" } else { "" };
        line.add(format!("--bind-to {object}{overload}"));
    }
    if random.random_ratio(1, 5) {
        let orders = if version == 4 {
            "slot node core socket numa socket:span socket:fill"
        } else {
            "slot node fill span"
        };
        line.add(format!("--rank-by {}", pick(random, orders)));
    }
    for (flag, one_in) in [("--use-hwthread-cpus", 8), ("--nolocal", 12)] {
        if random.random_ratio(1, one_in) {
            line.add(flag);
        }
    }
    if oversubscribes {
        line.add("--oversubscribe");
    }
    let ranks = random.random_range(1..=slots.min(9) + if oversubscribes { 4 } else { 0 });
    let has_second = !is_ppr && !line.words.contains("cpu-list") && random.random_ratio(1, 5);
    if has_second || !random.random_ratio(1, if is_ppr { 2 } else { 6 }) {
        line.add(format!("-np {}", if has_second { ranks.div_ceil(2) } else { ranks }));
    }
    line.add(PROGRAM);
    if has_second {
        line.add(format!(": -np {}", random.random_range(1..=2)));
        // Version 5 cannot read a second hostfile.
        if !(is_local || is_file && version == 5) && random.random_bool(0.5) {
            line.open_mpis_hosts(random, machine, is_file);
        }
        line.add(PROGRAM);
    }
    line
}

fn rankfile(random: &mut SmallRng, machine: &Machine, mut line: Line, version: u32) -> Line {
    let (sockets, cores) = (machine.count(Level::Socket), machine.count(Level::Core));
    let rank = |rank| {
        let (socket, core) = (random.random_range(0..sockets), random.random_range(0..cores / sockets - 1));
        let slots = match random.random_range(0..5) {
            0 => numbers(random, cores, 2).join(","),
            1 => format!("{core}-{}", core + 1),
            2 => format!("{socket}:{core}"),
            3 => format!("{socket}:{core}-{}", core + 1),
            _ => format!("{socket}:*"),
        };
        format!("rank {rank}={} slot={slots}", pick(random, "a b c"))
    };
    let mut lines = Vec::from_iter((0..3).map(rank));
    // Open MPI wants rank 0 first, and version 5 wants the hosts named too.
    lines[1..].shuffle(random);
    let name = line.file(lines);
    let flag = if version == 4 {
        "--rankfile "
    } else {
        "-H a:4,b:4,c:4 --bind-to core:overload-allowed --map-by rankfile:file="
    };
    line.add(format!("{flag}{name} {} {PROGRAM}", ["", "-np 2", "-np 3"].choose(random).unwrap()));
    line
}

fn sequence(random: &mut SmallRng, mut line: Line, version: u32) -> Line {
    let name = line.file(Vec::from_iter((0..4).map(|_| pick(random, "b c d").to_owned())));
    let binding = ["", "--bind-to none", "--bind-to core"][..version as usize - 2].choose(random).unwrap();
    line.add(format!(
        "--map-by seq --hostfile $PWD/{name} {binding} -np {} {PROGRAM}",
        random.random_range(1..=4)
    ));
    line
}

pub fn hydra(random: &mut SmallRng, machine: &Machine) -> Line {
    const OBJECTS: &str = "socket numa l3cache l2cache core core hwthread";
    let mut line = Line::new(random);
    let binding = |random: &mut SmallRng| match random.random_range(0..6) {
        0 => "rr".into(),
        1 => {
            let entry = |_| numbers(random, machine.count(Level::Thread), 2).join("+");
            format!("user:{}", Vec::from_iter((0..3).map(entry)).join(","))
        }
        2 => format!("{}:2", pick(random, "core hwthread")),
        _ => pick(random, OBJECTS).to_owned(),
    };
    let binds = random.random_ratio(3, 4);
    let is_file = random.random_bool(0.5);
    let hosts = mentions(random, !binds);
    let entry = |(host, count): (&str, Option<u32>)| {
        let own =
            (binds && is_file && random.random_ratio(1, 5)).then(|| format!(" binding={}", binding(random)));
        format!(
            "{host}{}{}",
            count.map_or(String::new(), |count| format!(":{count}")),
            own.unwrap_or_default()
        )
    };

    let entries = Vec::from_iter(hosts.into_iter().map(entry));
    let hosts =
        if is_file { format!("-f {}", line.file(entries)) } else { format!("-hosts {}", entries.join(",")) };
    line.add(hosts);
    if binds && random.random_ratio(1, 6) {
        line.variables = format!("HYDRA_BINDING={}", binding(random));
    } else if binds {
        line.add(format!("-bind-to {}", binding(random)));
    }
    if random.random_ratio(1, 3) {
        line.add(format!("-map-by {}{}", pick(random, OBJECTS), pick(random, "   :2")));
    }
    if random.random_ratio(1, 4) {
        line.add(format!("-ppn {}", random.random_range(1..=3)));
    }
    if random.random_ratio(5, 6) {
        line.add(format!("-n {}", random.random_range(1..=10)));
    }
    line.add(PROGRAM);
    if random.random_ratio(1, 5) {
        line.add(format!(": -n {} {PROGRAM}", random.random_range(1..=3)));
    }
    line
}

pub fn intel(random: &mut SmallRng, machine: &Machine) -> Line {
    let [sockets, nodes, threads] = [Level::Socket, Level::Numa, Level::Thread].map(|it| machine.count(it));
    let (mut line, mut ranks) = (Line::new(random), random.random_range(1..=threads.min(12) + 1));
    if nodes > sockets {
        ranks = ranks.next_multiple_of(nodes);
    }
    line.variables = match random.random_range(0..10) {
        5 | 6 if nodes == sockets => format!("I_MPI_PIN_DOMAIN={}", pick(random, "core socket cache2 2")),
        5 | 6 => format!("I_MPI_PIN_DOMAIN={}", pick(random, "socket numa node auto")),
        7 => "I_MPI_PIN_DOMAIN=core I_MPI_PIN_ORDER=compact".into(),
        8 => format!("I_MPI_PIN_PROCESSOR_LIST={}", random.random_range(0..threads)),
        9 => pick(random, "I_MPI_PIN=off I_MPI_PIN_CELL=core").into(),
        _ => String::new(),
    };
    line.add(format!("-n {ranks} {PROGRAM}"));
    line
}
