//! Machines for the launchers to place ranks on: made-up ones, and some that hwloc's authors recorded.

use std::fs;
use std::path::Path;

use plan::{CpuSet, Level, Shape, Topology};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

const RECORDED: [&str; 4] = ["8em64t-2s2ca2c", "8em64t-4c2t", "32em64t-2n8c+1mic", "32intel64-2p8co2t+8ve"];

pub struct Machine {
    pub name: String,
    pub cpus: CpuSet,
    shape: Shape,
}

impl Machine {
    /// Makes `directory`, with the machine as the kernel shows it in `system`, and as hwloc does in `machine.xml`.
    pub fn draw(random: &mut SmallRng, directory: &Path) -> Self {
        fs::create_dir(directory).unwrap();
        let (system, recorded) = (directory.join("system"), *RECORDED.choose(random).unwrap());
        let name = match random.random_ratio(1, 5).then(|| testkit::peer("topologies")).flatten() {
            Some(all) => {
                std::os::unix::fs::symlink(all.join(recorded).join("sys/devices/system"), &system).unwrap();
                recorded.to_owned()
            }
            None => make_up(random, &system),
        };
        let topology = Topology::read(&system, &CpuSet::default());
        fs::write(directory.join("machine.xml"), topology.hwloc_xml()).unwrap();
        let online = fs::read_to_string(system.join("cpu/online")).unwrap();
        Self { name, cpus: online.trim_matches(['\n', '\0']).parse().unwrap(), shape: topology.shape() }
    }

    pub fn count(&self, level: Level) -> u32 {
        self.shape.count(level)
    }
}

/// Each NUMA node has an L3 cache, and each pair of cores an L2 cache.
fn make_up(random: &mut SmallRng, system: &Path) -> String {
    let [sockets, nodes, pairs, threads]: [u32; 4] = [3, 2, 2, 2].map(|most| random.random_range(1..=most));
    let (cores, are_adjacent) = (sockets * nodes * pairs * 2, random.random_bool(0.3));
    let cpu =
        |core: u32, thread: u32| if are_adjacent { core * threads + thread } else { thread * cores + core };
    // The CPUs of the group of `size` cores that has `core`.
    let around = |core: u32, size: u32| {
        let group = core / size * size..(core / size + 1) * size;
        CpuSet::from_iter(group.flat_map(|core| (0..threads).map(move |thread| cpu(core, thread))))
            .to_string()
    };
    let write = |path: String, text: String| {
        fs::create_dir_all(system.join(&path).parent().unwrap()).unwrap();
        fs::write(system.join(path), text).unwrap();
    };
    let (per_node, per_socket) = (pairs * 2, nodes * pairs * 2);
    write("cpu/online".into(), around(0, cores));
    write("node/online".into(), format!("0-{}", sockets * nodes - 1));
    for node in 0..sockets * nodes {
        write(format!("node/node{node}/cpulist"), around(node * per_node, per_node));
        write(format!("node/node{node}/meminfo"), format!("Node {node} MemTotal: 1048576 kB"));
    }
    // Only a core's first thread is read.
    for core in 0..cores {
        let write = |name: &str, text: String| write(format!("cpu/cpu{}/{name}", cpu(core, 0)), text);
        write("topology/physical_package_id", (core / per_socket).to_string());
        write("topology/core_id", (core % per_socket).to_string());
        write("topology/core_siblings_list", around(core, per_socket));
        write("topology/thread_siblings_list", around(core, 1));
        for (index, size) in [1, 2, per_node].into_iter().enumerate() {
            let write = |name: &str, text: String| write(&format!("cache/index{index}/{name}"), text);
            write("level", (index + 1).to_string());
            write("type", if index == 0 { "Data" } else { "Unified" }.into());
            write("size", format!("{}K", 32 << (4 * index)));
            write("shared_cpu_list", around(core, size));
        }
    }
    let numbering = if are_adjacent && threads > 1 { " in a row" } else { "" };
    format!("{sockets} sockets x {nodes} nodes x {per_node} cores x {threads} threads{numbering}")
}
