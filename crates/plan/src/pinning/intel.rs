//! Intel MPI's `I_MPI_PIN_*`: a host is cut into domains, and each rank gets one.

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::error::{Error, quoted};
use crate::level::Level;
use crate::topology::Topology;

/// What those variables ask for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IntelPinning {
    domain: Domain,
    order: Order,
    excluded: CpuSet,
    /// Whether a core's other hardware threads stay unused.
    is_first_threads: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Domain {
    /// The ranks share all CPUs out.
    Auto,
    Object(Level),
    Threads(u32),
    Listed(Vec<CpuSet>),
    /// One hardware thread of each of these objects.
    FirstOf(Level),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Order {
    /// As many ranks on each socket, and neighbours together.
    Bunch,
    /// The first domains.
    Compact,
    /// The sockets take turns.
    Scatter,
}

impl IntelPinning {
    /// `None` if `I_MPI_PIN` turns it off.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, Error> {
        let setting = |name: &str, values: &str| {
            let value = variable(&format!("I_MPI_PIN{name}")).filter(|value| !value.is_empty())?;
            let help = format!("set it to {values}; I_MPI_PIN=off binds no rank");
            let refusal = Error::new(format!("I_MPI_PIN{name} cannot be {}", quoted(&value)), help);
            Some((value.to_ascii_lowercase(), refusal))
        };
        if setting("", "off").is_some_and(|(value, _)| ["0", "off", "no", "disable"].contains(&&*value)) {
            return Ok(None);
        }
        let (mut domain, mut order) = (Domain::Auto, Order::Bunch);
        let lists = "all, allcores, allsocks or CPUs such as 0,2-3";
        let domains = "auto, omp, core, socket, numa, node, a number of CPUs, or masks such as [0x3,0xc]";
        if let Some((list, refusal)) = setting("_PROCESSOR_LIST", lists).or_else(|| setting("_PROCS", lists))
        {
            (domain, order) = processor_list(&list).ok_or(refusal)?;
        } else if let Some((text, refusal)) = setting("_DOMAIN", domains) {
            (domain, order) = domain_of(&text, variable("OMP_NUM_THREADS")).ok_or(refusal)?;
        }
        if let Some((text, refusal)) = setting("_ORDER", "bunch, compact, scatter, spread or range") {
            order = order_of(&text).ok_or(refusal)?;
        }
        let excluded = match setting("_PROCESSOR_EXCLUDE_LIST", "CPUs such as 0,2-3") {
            Some((list, refusal)) => list.parse().map_err(|_| refusal)?,
            None => CpuSet::default(),
        };
        let is_first_threads = match setting("_CELL", "unit or core") {
            Some((cell, refusal)) if cell != "unit" => (cell == "core").then_some(true).ok_or(refusal)?,
            _ => false,
        };
        Ok(Some(Self { domain, order, excluded, is_first_threads }))
    }

    pub(super) fn assign(&self, topology: &Topology, ranks: usize) -> Result<Vec<CpuSet>, Error> {
        let cores = topology.objects(Level::Core);
        let cpus = cores.iter().flat_map(|core| {
            core.iter().take(if self.is_first_threads && ranks <= cores.len() { 1 } else { usize::MAX })
        });
        let topology = &topology.within(&cpus.filter(|&cpu| !self.excluded.contains(cpu)).collect())?;
        let (sockets, threads) = (topology.objects(Level::Socket), topology.objects(Level::Thread));
        let domains = match &self.domain {
            Domain::Auto if self.is_first_threads && ranks > cores.len() => {
                automatic(topology, ranks).iter().map(|domain| domain.iter().take(1).collect()).collect()
            }
            Domain::Auto => automatic(topology, ranks),
            Domain::Object(level) => topology.required(*level)?,
            Domain::FirstOf(level) => {
                topology.objects(*level).iter().map(|object| object.iter().take(1).collect()).collect()
            }
            Domain::Threads(size) => {
                let cut = |object: &CpuSet| {
                    Vec::from_iter(inside(&threads, object).chunks_exact(*size as usize).map(union))
                };
                let in_sockets = Vec::from_iter(sockets.iter().flat_map(cut));
                [in_sockets, cut(&topology.allowed)]
                    .into_iter()
                    .find(|domains| !domains.is_empty())
                    .unwrap_or_else(|| vec![topology.allowed.clone()])
            }
            Domain::Listed(listed) => {
                return listed.iter().cycle().take(ranks).map(|cpus| topology.usable(cpus)).collect();
            }
        };
        // Each domain, with its place among those of its socket.
        let mut counts = vec![0; sockets.len() + 1];
        let mut numbered = Vec::from_iter(domains.into_iter().map(|domain| {
            let socket = sockets.iter().position(|it| it.overlaps(&domain)).unwrap_or(sockets.len());
            counts[socket] += 1;
            (counts[socket], socket, domain)
        }));
        if self.order != Order::Compact {
            numbered.sort_by_key(|&(turn, ..)| turn);
        }
        if self.order == Order::Bunch {
            numbered.truncate(ranks);
            numbered.sort_by_key(|&(_, socket, _)| socket);
        }
        Ok(numbered.into_iter().map(|(.., domain)| domain).cycle().take(ranks).collect())
    }
}

fn order_of(text: &str) -> Option<Order> {
    match text {
        "bunch" | "range" | "spread" => Some(Order::Bunch),
        "compact" => Some(Order::Compact),
        "scatter" => Some(Order::Scatter),
        _ => None,
    }
}

/// `3,0-1`, or `all`, `allcores` or `allsocks` with an optional `:map=ORDER`.
fn processor_list(text: &str) -> Option<(Domain, Order)> {
    let (set, order) = text.split_once(":map=").unwrap_or((text, "compact"));
    let domain = match set {
        "all" => Domain::FirstOf(Level::Thread),
        "allcores" => Domain::FirstOf(Level::Core),
        "allsocks" => Domain::FirstOf(Level::Socket),
        list => Domain::Listed(
            CpuSet::in_order(list).ok()?.into_iter().map(|it| CpuSet::from_iter([it])).collect(),
        ),
    };
    Some((domain, order_of(order)?))
}

/// `[0x3,0xc]`, or `auto`, `omp`, a size or a part of a host, with an optional layout.
fn domain_of(text: &str, omp_threads: Option<String>) -> Option<(Domain, Order)> {
    if let Some(masks) = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
        let masks = masks.split(',').map(CpuSet::from_mask).collect::<Result<_, _>>().ok()?;
        return Some((Domain::Listed(masks), Order::Compact));
    }
    let (size, layout) = text.split_once(':').unwrap_or((text, "compact"));
    let threads = |text: &str| text.parse().ok().filter(|&size| size > 0).map(Domain::Threads);
    let domain = match size {
        "auto" | "cache" => Domain::Auto,
        "omp" => omp_threads.and_then(|list| threads(list.split(',').next()?)).unwrap_or(Domain::Auto),
        "node" => Domain::Object(Level::Machine),
        "sock" => Domain::Object(Level::Socket),
        _ => threads(size).or_else(|| size.parse().ok().map(Domain::Object))?,
    };
    match layout {
        "compact" | "platform" => Some((domain, Order::Bunch)),
        _ => (layout == "scatter").then_some((domain, Order::Scatter)),
    }
}

/// Sockets take equal numbers of ranks, and share their cores out: by NUMA node, where that cannot be even.
fn automatic(topology: &Topology, ranks: usize) -> Vec<CpuSet> {
    let [sockets, nodes, cores, threads] =
        [Level::Socket, Level::Numa, Level::Core, Level::Thread].map(|level| topology.objects(level));
    if ranks > threads.len() {
        return cores;
    } else if ranks < sockets.len() {
        return split(&Vec::from_iter(&sockets), ranks);
    }
    let cut = |(object, ranks): (&CpuSet, usize)| {
        let cores = inside(&cores, object);
        if ranks <= cores.len() {
            return split(&cores, ranks);
        }
        // The last cores are the ones that are shared.
        let shares = shares(ranks, cores.len()).rev();
        cores.iter().zip(shares).flat_map(|(core, ranks)| split(&inside(&threads, core), ranks)).collect()
    };
    let is_even = (cores.len() / sockets.len()).is_multiple_of(ranks.div_ceil(sockets.len()));
    let by_node = |(socket, ranks)| match inside(&nodes, socket) {
        nodes if !is_even && (2..=ranks).contains(&nodes.len()) => {
            Vec::from_iter(nodes.iter().copied().zip(shares(ranks, nodes.len())))
        }
        _ => vec![(socket, ranks)],
    };
    sockets.iter().zip(shares(ranks, sockets.len())).flat_map(by_node).flat_map(cut).collect()
}

/// `total` in so many nearly equal parts, the larger ones first.
fn shares(total: usize, parts: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..parts).map(move |part| total / parts + usize::from(part < total % parts))
}

fn split(mut objects: &[&CpuSet], parts: usize) -> Vec<CpuSet> {
    let sizes = shares(objects.len(), parts).filter(|&size| size > 0);
    sizes.filter_map(|size| objects.split_off(..size)).map(union).collect()
}

fn inside<'a>(objects: &'a [CpuSet], outer: &CpuSet) -> Vec<&'a CpuSet> {
    objects.iter().filter(|object| object.overlaps(outer)).collect()
}

fn union(objects: &[&CpuSet]) -> CpuSet {
    CpuSet::union(objects.iter().copied())
}
