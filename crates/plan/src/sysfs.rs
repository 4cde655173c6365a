//! Reads a host's topology from the kernel. This is the crate's only I/O.
//!
//! It is on the path of every launch, so each object is read once, through its first CPU.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::str::FromStr;

use crate::cpuset::CpuSet;
use crate::topology::{Cache, Holds, Kind, NumaNode, Object, Topology};

/// More `cache/index*` folders than any processor has.
const MAX_CACHES: u32 = 8;

impl Topology {
    /// Reads the machine under `system`, normally `/sys/devices/system`, of which the job may use `allowed`.
    ///
    /// What the kernel does not tell is taken to be flat: one package, one NUMA node, one thread a core.
    pub fn read(system: &Path, allowed: &CpuSet) -> Self {
        let listed: CpuSet = value(&system.join("cpu/online")).unwrap_or_default();
        // Some containers show a made-up list, while the numbers in an affinity mask stay the real ones.
        let mut online: CpuSet = listed.iter().chain(allowed.iter()).collect();
        if online.is_empty() {
            online = CpuSet::from_iter([0]);
        }
        let cpus = Cpus { system, online: &online };
        let mut objects = cpus.packages();
        objects.extend(cpus.cores());
        (0..MAX_CACHES).map(|index| cpus.caches(index)).for_each(|caches| objects.extend(caches));
        let nodes = numa_nodes(system, &online);
        Self::new(online, objects, nodes, allowed)
    }
}

struct Cpus<'a> {
    system: &'a Path,
    online: &'a CpuSet,
}

impl Cpus<'_> {
    /// Splits the CPUs by the `list` file in each one's `folder`. Where that cannot be read, a CPU is
    /// taken to share with those that `alone` gives.
    fn partition(
        &self,
        folder: &str,
        list: &str,
        alone: impl Fn(u32) -> Option<CpuSet>,
        mut describe: impl FnMut(&Path) -> Option<(Kind, Option<u32>)>,
    ) -> Vec<Object> {
        let (mut objects, mut seen) = (Vec::new(), HashSet::new());
        for cpu in self.online.iter() {
            if seen.contains(&cpu) {
                continue;
            }
            let folder = self.system.join(format!("cpu/cpu{cpu}/{folder}"));
            let sharing = value::<CpuSet>(&folder.join(list)).filter(|cpus| cpus.contains(cpu));
            let Some(sharing) = sharing.or_else(|| alone(cpu)) else { break };
            let cpus = sharing.iter().filter(|&cpu| self.online.contains(cpu) && seen.insert(cpu)).collect();
            objects.extend(describe(&folder).map(|(kind, id)| Object::new(kind, id, cpus)));
        }
        objects
    }

    fn packages(&self) -> Vec<Object> {
        let describe = |folder: &Path| Some((Kind::Package, value(&folder.join("physical_package_id"))));
        self.partition("topology", "core_siblings_list", |_| Some(self.online.clone()), describe)
    }

    fn cores(&self) -> Vec<Object> {
        let describe = |folder: &Path| Some((Kind::Core, value(&folder.join("core_id"))));
        self.partition("topology", "thread_siblings_list", |cpu| Some([cpu].into_iter().collect()), describe)
    }

    fn caches(&self, index: u32) -> Vec<Object> {
        let mut previous: Option<Cache> = None;
        let describe = |folder: &Path| {
            let kibibytes: u32 = value::<String>(&folder.join("size"))?.strip_suffix('K')?.parse().ok()?;
            let bytes = u64::from(kibibytes) << 10;
            // Sizes differ between the cores of a hybrid processor. Where they agree, so does the rest.
            previous = previous.filter(|cache| cache.bytes == bytes).or_else(|| cache(folder, bytes));
            Some((Kind::Cache(previous?), None))
        };
        self.partition(&format!("cache/index{index}"), "shared_cpu_list", |_| None, describe)
    }
}

fn cache(folder: &Path, bytes: u64) -> Option<Cache> {
    let level = value(&folder.join("level"))?;
    let holds = match (value::<String>(&folder.join("type"))?.as_str(), level) {
        ("Unified", 1..=5) => Holds::Both,
        ("Data", 1..=5) => Holds::Data,
        ("Instruction", 1..=3) => Holds::Instructions,
        _ => return None,
    };
    let number = |name| value(&folder.join(name)).unwrap_or(0);
    Some(Cache {
        level,
        holds,
        bytes,
        line: number("coherency_line_size"),
        ways: number("ways_of_associativity"),
    })
}

fn numa_nodes(system: &Path, online: &CpuSet) -> Vec<NumaNode> {
    let mut seen = HashSet::new();
    let node = |id| {
        let folder = system.join(format!("node/node{id}"));
        let listed: CpuSet = value(&folder.join("cpulist"))?;
        let text = |name| value::<String>(&folder.join(name)).unwrap_or_default();
        let meminfo = text("meminfo");
        let total = meminfo.split_whitespace().skip_while(|&word| word != "MemTotal:").nth(1);
        Some(NumaNode {
            id,
            cpus: listed.iter().filter(|&cpu| online.contains(cpu) && seen.insert(cpu)).collect(),
            bytes: total.and_then(|kibibytes| kibibytes.parse::<u64>().ok()?.checked_mul(1024)).unwrap_or(0),
            distances: text("distance").split_whitespace().map_while(|word| word.parse().ok()).collect(),
        })
    };
    let ids: CpuSet = value(&system.join("node/online")).unwrap_or_default();
    let nodes: Vec<_> = ids.iter().filter_map(node).collect();
    if seen.len() == online.len() {
        return nodes;
    }
    vec![NumaNode { id: 0, cpus: online.clone(), bytes: 0, distances: Vec::new() }]
}

/// Some kernels put a NUL after the newline that ends a list.
fn value<T: FromStr>(file: &Path) -> Option<T> {
    fs::read_to_string(file).ok()?.trim_end_matches(['\n', '\0']).trim().parse().ok()
}
