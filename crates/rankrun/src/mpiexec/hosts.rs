//! Gives a job the hosts, order and CPUs that its command line would have had under its own launcher.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use launcher::Job;
use plan::open_mpi::{self, Mapping, Node, Version};
use plan::{
    Host, HostList, HydraBinding, IntelPinning, Level, MapBy, Mentioned, Pinning, Placement, ProgramRequest,
    Request, Shape,
};
use proto::Error;

use super::Dialect;
use super::line::{DefaultSlots, Line};
use super::policies::Policies;
use crate::launch::{self, Launch};

/// A list of hosts, as one flag or file has it.
#[derive(Clone, Default)]
struct List {
    mentions: Vec<Mentioned>,
    is_file: bool,
}

/// The lists of a command line.
pub struct Lists {
    /// The job's.
    shared: Option<List>,
    /// Each program's own.
    own: Vec<Option<List>>,
    allocation: Option<HostList>,
    /// The first hostfile, whose form may tell whose it is.
    pub text: Option<String>,
}

impl Lists {
    pub fn read(line: &Line) -> Result<Self, Error> {
        let mut text = None;
        let mut read = |hosts: &[String], file: Option<&PathBuf>| -> Result<_, Error> {
            Ok(match file {
                _ if !hosts.is_empty() => {
                    Some(List { mentions: Mentioned::in_list(&hosts.join(","))?, is_file: false })
                }
                Some(path) => Some(List::of_file(path, &mut text)?),
                None => None,
            })
        };
        let own = line.apps.iter().map(|app| read(&app.hosts, app.hostfile.as_ref()));
        let own = own.collect::<Result<Vec<_>, _>>()?;
        let allocation = launcher::allocation()?;
        // Open MPI's defaults give way to any other word on the hosts.
        let is_open = line.hostfile.is_none() && allocation.is_none() && own.iter().all(Option::is_none);
        let hosts = if line.hosts.is_empty() && is_open { &line.default_hosts } else { &line.hosts };
        let file = line.hostfile.as_ref().or(line.default_hostfile.as_ref().filter(|_| is_open));
        let shared = if own.iter().any(Option::is_none) { read(hosts, file)? } else { None };
        Ok(Self { shared, own, allocation, text })
    }

    /// The hosts for a program that has none of its own, if the line names any.
    fn named(&self) -> Option<List> {
        let all = self.own.iter().flatten().flat_map(|list| list.mentions.clone()).collect();
        let first = self.own.iter().flatten().next();
        self.shared.clone().or(first.map(|first| List { mentions: all, is_file: first.is_file }))
    }

    /// Those of the allocation, or else this host, with no count.
    fn implied(&self) -> List {
        let mention = |host: &Host| Mentioned {
            host: host.clone(),
            is_counted: self.allocation.is_some(),
            binding: None,
        };
        let hosts = self.allocation.clone().unwrap_or_else(|| HostList::single(&launcher::this_host()));
        List { mentions: hosts.hosts().iter().map(mention).collect(), is_file: true }
    }
}

impl List {
    fn of_file(path: &Path, text: &mut Option<String>) -> Result<Self, Error> {
        let contents = launcher::read_input(path, "hostfile")?;
        text.get_or_insert_with(|| plan::normalize_text(&contents));
        Ok(Self { mentions: Mentioned::in_hostfile(&path.display().to_string(), &contents)?, is_file: true })
    }

    /// Each host once, and whether it is mentioned just once, with no count.
    fn hosts(&self) -> Result<Vec<(Host, bool)>, Error> {
        let bare = self.mentions.iter().filter(|mention| !mention.is_counted);
        let bare = std::collections::HashSet::<_>::from_iter(bare.map(|mention| key(&mention.host)));
        let hosts = HostList::of(self.mentions.iter().map(|mention| mention.host.clone()))?;
        Ok(hosts
            .hosts()
            .iter()
            .map(|host| (host.clone(), host.slots == 1 && bare.contains(&key(host))))
            .collect())
    }

    /// Leaves out this machine.
    fn without_own_host(mut self) -> Result<Self, Error> {
        let is_here = launcher::own_host_test();
        self.mentions.retain(|mention| !is_here(&mention.host));
        if self.mentions.is_empty() {
            return Err(
                Error::usage("no host is left without this one").help("name others, or let ranks run here")
            );
        }
        Ok(self)
    }
}

fn key(host: &Host) -> String {
    host.name.to_ascii_lowercase()
}

/// Sets the job's hosts, placement and pinning.
pub fn arrange(
    line: &Line,
    mut lists: Lists,
    dialect: Dialect,
    version: Version,
    launch: &mut Launch,
) -> Result<(), Error> {
    let is_open_mpis = dialect == Dialect::OpenMpi || line.policies.needs_open_mpi();
    let policies = if is_open_mpis { line.policies.for_open_mpi(version)? } else { line.policies.clone() };
    if let Some(path) = &policies.sequence {
        (lists.shared, lists.own) = (Some(List::of_file(path, &mut None)?), vec![None; lists.own.len()]);
    }
    if line.forks {
        let mentions =
            lists.own.iter_mut().chain([&mut lists.shared]).flatten().flat_map(|it| &mut it.mentions);
        let here = launcher::this_host();
        mentions.for_each(|mention| mention.host = Host { name: here.clone(), user: None, ..mention.host });
    }
    if policies.avoids_own_host {
        lists.shared = Some(lists.named().unwrap_or_else(|| lists.implied()))
            .filter(|_| lists.shared.is_some() || lists.own.iter().all(Option::is_none));
        for list in lists.own.iter_mut().chain([&mut lists.shared]) {
            *list = list.take().map(List::without_own_host).transpose()?;
        }
    }
    let is_listed = policies.rankfile.is_some() || policies.options.mapping == Some(Mapping::Sequence);
    let may_move = !is_listed && (lists.own.len() == 1 || lists.own.iter().all(Option::is_none));
    let width = policies.options.width;
    let (hosts, placement, mut pinning) = match is_open_mpis {
        true => as_open_mpi(line, &lists, policies, launch)?,
        false => as_hydra(line, &lists, dialect, launch)?,
    };
    let Policies { bind_to, map_by, rankfile, options, cpu_bind, depth, .. } = &line.policies;
    let asks = bind_to.is_some() || !map_by.is_empty() || rankfile.is_some() || options.width.is_some();
    if cpu_bind.is_some() || depth.is_some() {
        let all = HydraBinding::of_pals(cpu_bind.as_deref().unwrap_or("depth"), depth.unwrap_or(1))?;
        pinning = Some(Pinning::Hydra { all, hosts: BTreeMap::new() });
    } else if is_open_mpis && dialect != Dialect::OpenMpi && !asks && options.cpus.is_empty() {
        pinning = None;
    }
    let job = &mut launch.job;
    // The pinning takes its place, but a step takes as many slots for each rank.
    job.settings.binding.cpus_per_rank = width.or(*depth).filter(|_| pinning.is_some());
    let has_list = is_open_mpis
        || lists.named().is_some()
        || lists.allocation.is_some()
        || line.policies.per_host.is_some();
    (job.hosts, job.settings.pinning) = (has_list.then_some(hosts), pinning);
    job.settle(placement, may_move)
}

type Arrangement = (HostList, Placement, Option<Pinning>);

fn as_open_mpi(
    line: &Line,
    lists: &Lists,
    mut policies: Policies,
    launch: &mut Launch,
) -> Result<Arrangement, Error> {
    let unit = policies.options.unit();
    let (mut pool, mut apps) = (Pool::new(lists, policies.options.version), Vec::new());
    let is_sequence = policies.options.mapping == Some(Mapping::Sequence);
    let shared =
        lists.shared.clone().or_else(|| lists.own.iter().all(Option::is_none).then(|| lists.implied()));
    let shared = shared.map(|list| pool.add(&list, is_sequence)).transpose()?;
    let own = lists.own.iter().map(|list| list.as_ref().map(|list| pool.add(list, is_sequence)).transpose());
    let own = own.collect::<Result<Vec<_>, _>>()?;

    let slots = line.default_slots.unwrap_or(DefaultSlots::Objects(unit));
    let counts_objects = matches!(slots, DefaultSlots::Objects(_)) && policies.per_host.is_none();
    let is_fixed = is_sequence
        || policies.rankfile.is_some()
        || matches!(policies.options.mapping, Some(Mapping::Per(..)));
    let is_here =
        lists.allocation.is_none() && pool.nodes.iter().map(|node| &node.host).all(launcher::own_host_test());
    if is_here
        || policies.options.needs_shapes()
        || counts_objects && !is_fixed && pool.is_open.contains(&true)
    {
        pool.examine(is_here, launch)?;
    }
    let slots = match policies.options.mapping {
        // The hosts were not asked, since their cores make no difference.
        Some(Mapping::Per(ranks, _)) if counts_objects && pool.nodes[0].shape.is_none() => {
            DefaultSlots::Fixed(ranks)
        }
        _ => slots,
    };
    pool.fill(slots, policies.per_host);
    if policies.per_host.is_some() {
        policies.options.oversubscribes.get_or_insert(false);
    }
    let (hosts, options) = (pool.in_order(), &policies.options);
    if let Some(path) = &policies.rankfile {
        let ranks = Vec::from_iter(line.apps.iter().map(|app| app.ranks));
        let rankfile = launch::read_rankfile(path, Some(unit).filter(|_| !policies.is_physical))?;
        let (placement, slots) = rankfile.place(&ranks, &hosts)?;
        placement.hosts().iter().try_for_each(|host| pool.allotted(&host).map(drop))?;
        let binds = options.version == Version::Four || options.binding != Some(Level::Machine);
        let named = lists.named().is_some() || lists.allocation.is_some();
        let hosts = HostList::of(if named { hosts } else { placement.hosts().iter().collect() })?;
        return Ok((hosts, placement, binds.then_some(Pinning::Ranks(slots))));
    }

    let mut passed = 0;
    for (app, own) in line.apps.iter().zip(own) {
        let all = || pool.order().into_iter().map(|node| (node, u32::MAX)).collect();
        let mut nodes: Vec<_> = own.clone().or(shared.clone()).unwrap_or_else(all);
        if is_sequence && own.is_none() {
            // Programs that share a sequence go on where the last one stopped.
            nodes.drain(..nodes.len().min(passed));
            passed += app.ranks.unwrap_or(0) as usize;
        } else if !is_sequence
            && (options.version == Version::Four || own.is_none() && lists.named().is_none())
        {
            let order = HashMap::<_, _>::from_iter(pool.order().into_iter().zip(0..));
            nodes.sort_by_key(|(node, _)| order.get(node).copied());
        }
        if policies.per_host.is_some() {
            nodes.iter_mut().for_each(|(_, most)| *most = u32::MAX);
        }
        apps.push(open_mpi::App { ranks: app.ranks, nodes });
    }
    let (mut placement, mut policy) = options.place(&pool.nodes, &apps)?;
    // Asking the hosts costs a start of their daemons, so this machine tells whether any is likely to run out of CPUs.
    if options.spills() && pool.nodes.len() > 1 && pool.nodes[0].shape.is_none() {
        let most =
            (0..placement.hosts().len()).map(|host| placement.ranks_on(plan::HostId(host)).len()).max();
        let needed = u64::from(most.unwrap_or(0)) * u64::from(options.width.unwrap_or(1));
        if needed > launch.topology()?.shape().count(unit).into() {
            pool.examine(launch.dry_run, launch)?;
            (placement, policy) = options.place(&pool.nodes, &apps)?;
        }
    }
    // For a job that is placed anew: as a step beside others, or at a restart.
    match options.mapping {
        Some(Mapping::Node) => launch.job.settings.binding.map_by = MapBy::Node,
        Some(Mapping::Per(..)) => launch.job.ppn = Some(placement.ranks_on(plan::HostId(0)).len()),
        _ => {}
    }
    Ok((HostList::of(hosts)?, placement, policy.map(Pinning::OpenMpi)))
}

/// The hosts of all of a job's programs, as Open MPI gathers them.
struct Pool {
    version: Version,
    nodes: Vec<Node>,
    /// Whether a node's slots are left to its topology.
    is_open: Vec<bool>,
    indices: HashMap<String, usize>,
    /// The slots of the allocation's hosts, by their names up to the first dot.
    allocation: Option<HashMap<String, u32>>,
}

impl Pool {
    fn new(lists: &Lists, version: Version) -> Self {
        let slots =
            |hosts: &HostList| hosts.hosts().iter().map(|host| (short_name(host), host.slots)).collect();
        let allocation = lists.allocation.as_ref().map(slots);
        Self { version, nodes: Vec::new(), is_open: Vec::new(), indices: HashMap::new(), allocation }
    }

    /// The slots that the allocation has on `host`, if there is one.
    fn allotted(&self, host: &Host) -> Result<Option<u32>, Error> {
        let Some(allocation) = &self.allocation else { return Ok(None) };
        match allocation.get(&short_name(host)) {
            Some(&slots) => Ok(Some(slots)),
            None if launcher::own_host_test()(host) => {
                Ok(allocation.get(&short_name(&HostList::single(&launcher::this_host()).hosts()[0])).copied())
            }
            // An address may well be that of one of its hosts.
            None if host.name.parse::<std::net::IpAddr>().is_ok() => Ok(None),
            None => Err(Error::usage(format!("{} is not one of the allocation's hosts", host.name))
                .help("name only those; outside a --script, `rankrun -H` reaches any host")),
        }
    }

    /// Returns the list's nodes, each with the most slots that it gives there. A sequence has one for each mention.
    fn add(&mut self, list: &List, is_sequence: bool) -> Result<Vec<(usize, u32)>, Error> {
        let mut nodes = Vec::new();
        for (host, is_bare) in list.hosts()? {
            let (allotted, is_open) = (self.allotted(&host)?, is_bare && list.is_file);
            let slots = allotted.map_or(host.slots, |allotted| if is_open { allotted } else { host.slots });
            let index = *self.indices.entry(key(&host)).or_insert(self.nodes.len());
            match self.nodes.get_mut(index) {
                Some(_) if list.is_file => {}
                Some(known) if self.version == Version::Four => known.host.slots = slots,
                Some(known) => known.host.slots = known.host.slots.saturating_add(slots).min(plan::MAX_RANKS),
                None => {
                    self.nodes.push(Node { host: Host { slots, ..host }, shape: None });
                    self.is_open.push(is_open && allotted.is_none());
                }
            }
            nodes.push((index, if list.is_file { u32::MAX } else { slots }));
        }
        let mentions = list.mentions.iter().map(|mention| (self.indices[&key(&mention.host)], 1));
        Ok(if is_sequence { mentions.collect() } else { nodes })
    }

    fn examine(&mut self, are_alike: bool, launch: &Launch) -> Result<(), Error> {
        let hosts = Vec::from_iter(self.nodes.iter().map(|node| node.host.clone()));
        let shapes = shapes(&hosts, are_alike, launch)?;
        self.nodes.iter_mut().zip(shapes).for_each(|(node, shape)| node.shape = Some(shape));
        Ok(())
    }

    fn fill(&mut self, default: DefaultSlots, per_host: Option<u32>) {
        for (Node { host, shape }, &is_open) in self.nodes.iter_mut().zip(&self.is_open) {
            host.slots = per_host.unwrap_or(match default {
                _ if !is_open => host.slots,
                DefaultSlots::Fixed(slots) => slots,
                DefaultSlots::Objects(level) => shape.unwrap_or_default().count(level),
            });
        }
    }

    /// The indices of the nodes, with this machine first.
    fn order(&self) -> Vec<usize> {
        let (is_here, mut order) = (launcher::own_host_test(), Vec::from_iter(0..self.nodes.len()));
        order.sort_by_cached_key(|&node| !is_here(&self.nodes[node].host));
        order
    }

    fn in_order(&self) -> Vec<Host> {
        let order =
            if self.version == Version::Four { self.order() } else { (0..self.nodes.len()).collect() };
        order.into_iter().map(|node| self.nodes[node].host.clone()).collect()
    }
}

fn short_name(host: &Host) -> String {
    let is_address = host.name.parse::<std::net::IpAddr>().is_ok();
    key(host).split(|c| c == '.' && !is_address).next().unwrap_or_default().to_owned()
}

/// What each of `hosts` is made of. Unless they `are_alike` this one, that takes a start of their daemons.
fn shapes(hosts: &[Host], are_alike: bool, launch: &Launch) -> Result<Vec<Shape>, Error> {
    if are_alike || launch.topology.is_some() {
        return Ok(vec![launch.topology()?.shape(); hosts.len()]);
    }
    let Job { settings, .. } = &launch.job;
    let examination = launcher::examine(Some(HostList::of(hosts.to_vec())?), settings.clone())?;
    examination.failure.map_or(Ok(()), Err)?;
    let found =
        examination.hosts.into_iter().filter_map(|(name, finding)| Some((name, finding?.facts.shape)));
    let found = HashMap::<_, _>::from_iter(found);
    Ok(hosts.iter().map(|host| found.get(&host.name).copied().unwrap_or_default()).collect())
}

/// Hydra takes the mentions in turn, each with its slots, and starts over after the last.
fn as_hydra(line: &Line, lists: &Lists, dialect: Dialect, launch: &Launch) -> Result<Arrangement, Error> {
    let per_host = line.policies.per_host;
    // Hydra has one hostfile for all programs, wherever on the line it stands.
    let file = lists.own.iter().flatten().find(|list| list.is_file).cloned();
    let own = Vec::from_iter(
        lists.own.iter().map(|own| own.clone().filter(|it| !it.is_file && lists.own.len() > 1)),
    );
    let shared = lists.shared.clone().or(file).or_else(|| lists.named()).unwrap_or_else(|| lists.implied());
    let complete = |list: &List| -> Result<Vec<Host>, Error> {
        let open = list.hosts()?.into_iter().filter(|&(_, is_bare)| is_bare && dialect == Dialect::Intel);
        let open = Vec::from_iter(open.map(|(host, _)| host).filter(|_| per_host.is_none()));
        let slots: HashMap<_, _> = match &lists.allocation {
            _ if open.is_empty() => HashMap::new(),
            Some(allocation) => allocation.hosts().iter().map(|host| (key(host), host.slots)).collect(),
            None => {
                let shapes = shapes(&open, open.iter().all(launcher::own_host_test()), launch)?;
                open.iter().map(key).zip(shapes.iter().map(|shape| shape.count(Level::Core))).collect()
            }
        };
        let open = std::collections::HashSet::<_>::from_iter(open.iter().map(key));
        // Mentions of one host in a row are one.
        let rows = list.mentions.chunk_by(|a, b| key(&a.host) == key(&b.host)).map(|row| {
            let (host, sum) = (&row[0].host, row.iter().map(|mention| mention.host.slots).sum());
            let found = slots.get(&key(host)).copied().filter(|_| open.contains(&key(host)));
            Host { slots: per_host.or(found).unwrap_or(sum), ..host.clone() }
        });
        Ok(rows.collect())
    };
    let turns = complete(&shared)?;
    let own =
        own.iter().map(|list| list.as_ref().map(complete).transpose()).collect::<Result<Vec<_>, _>>()?;
    let hosts = HostList::of(turns.clone())?;
    let (slots, mut programs) =
        (hosts.hosts().iter().map(|host| u64::from(host.slots)).sum::<u64>(), Vec::new());
    for (app, own) in line.apps.iter().zip(&own) {
        let ranks = app.ranks.or(own.is_none().then_some(u32::try_from(slots).unwrap_or(u32::MAX)));
        programs.push(ProgramRequest { ranks, hosts: own.clone().map(HostList::of).transpose()? });
    }
    let mut placement =
        Placement::new(&Request { hosts: hosts.clone(), programs, ppn: None, map_by: MapBy::Cycle })?;
    if turns.len() > hosts.hosts().len() && own.iter().all(Option::is_none) {
        let indices = HashMap::<_, _>::from_iter(hosts.hosts().iter().map(key).zip(0..));
        let slots = turns
            .iter()
            .cycle()
            .flat_map(|host| std::iter::repeat_n(indices[&key(host)], host.slots as usize));
        let sizes =
            Vec::from_iter((0..line.apps.len()).map(|index| placement.program_ranks(index).len() as u32));
        placement =
            Placement::listed(hosts.hosts(), &Vec::from_iter(slots.take(placement.size() as usize)), &sizes)?;
    }
    if line.policies.options.oversubscribes == Some(false) && u64::from(placement.size()) > slots {
        return Err(Error::usage(format!("{} ranks do not fit into {slots} slots", placement.size()))
            .help("give more hosts, or fewer ranks"));
    }
    Ok((hosts, placement, hydras_pinning(line, &shared, dialect)?))
}

fn hydras_pinning(line: &Line, list: &List, dialect: Dialect) -> Result<Option<Pinning>, Error> {
    let inherited = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let flag = |setting: Option<&(String, String)>, name| {
        setting.map(|it| it.1.to_lowercase()).or_else(|| inherited(name))
    };
    let binding = flag(line.policies.bind_to.as_ref(), "HYDRA_BINDING");
    let mapping = flag(line.policies.map_by.last(), "HYDRA_MAPPING");
    let parse = |binding: &String| HydraBinding::parse(binding, mapping.as_deref());
    let own = list
        .mentions
        .iter()
        .filter_map(|it| Some(parse(it.binding.as_ref()?).map(|own| (key(&it.host), own))));
    let hosts: BTreeMap<_, _> = own.collect::<Result<_, _>>()?;
    if dialect == Dialect::Intel && binding.is_none() && hosts.is_empty() {
        let variable = |name: &str| {
            let set = line.variables.iter().chain(&line.apps[0].variables).rfind(|(set, _)| set == name);
            set.map(|(_, value)| value.to_string_lossy().into_owned()).or_else(|| inherited(name))
        };
        return Ok(IntelPinning::read(variable)?.map(Pinning::Intel));
    }
    let all = binding.as_ref().map(parse).transpose()?.unwrap_or_default();
    Ok((all != HydraBinding::Unbound || !hosts.is_empty()).then_some(Pinning::Hydra { all, hosts }))
}
