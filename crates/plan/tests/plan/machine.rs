//! Machines to test against, laid out as the kernel does under `/sys/devices/system`.
//!
//! One is recorded from a real kernel. The others are constructed.

use std::fs;

use rankrun_plan::{CpuSet, Topology};

pub type Files = Vec<(String, String)>;

pub fn read(files: &Files, allowed: &str) -> Topology {
    let system = tempfile::tempdir().unwrap();
    for (path, contents) in files {
        let path = system.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{contents}\n")).unwrap();
    }
    Topology::read(system.path(), &allowed.parse().unwrap())
}

pub fn recorded_vm() -> Files {
    let lines = include_str!("machines/two-core-vm.txt").lines().skip(1);
    lines.map(|line| line.split_once(':').unwrap()).map(|(path, text)| (path.into(), text.into())).collect()
}

/// How firmware numbers hardware threads.
#[derive(Clone, Copy)]
pub enum Numbering {
    /// All first threads, then all second ones, as on most x86 servers.
    CoresFirst,
    /// A core's threads are adjacent, as on POWER and many virtual machines.
    ThreadsFirst,
    /// Like `CoresFirst`, with the sockets taking turns.
    SocketsAlternate,
}

/// Two sockets with an L3 each, `nodes` NUMA nodes in all, and `cores` cores of two threads in all.
pub fn server(nodes: u32, cores: u32, numbering: Numbering) -> Files {
    let per_socket = cores / 2;
    let cpu = |core: u32, thread: u32| match numbering {
        Numbering::CoresFirst => thread * cores + core,
        Numbering::ThreadsFirst => core * 2 + thread,
        Numbering::SocketsAlternate => thread * cores + core % per_socket * 2 + core / per_socket,
    };
    // The CPUs of the `index`th group of `size` cores.
    let group = |index: u32, size: u32| {
        let cpus = (index * size..(index + 1) * size).flat_map(|core| [cpu(core, 0), cpu(core, 1)]);
        cpus.collect::<CpuSet>().to_string()
    };
    let mut files =
        vec![("cpu/online".into(), group(0, cores)), ("node/online".into(), format!("0-{}", nodes - 1))];
    for node in 0..nodes {
        let distances: Vec<_> = (0..nodes).map(|other| if other == node { "10" } else { "21" }).collect();
        files.push((format!("node/node{node}/cpulist"), group(node, cores / nodes)));
        files.push((format!("node/node{node}/meminfo"), format!("Node {node} MemTotal:  1048576 kB")));
        files.push((format!("node/node{node}/distance"), distances.join(" ")));
    }
    for (core, thread) in (0..cores).flat_map(|core| [(core, 0), (core, 1)]) {
        let mut add =
            |name: &str, text: String| files.push((format!("cpu/cpu{}/{name}", cpu(core, thread)), text));
        let socket = core / per_socket;
        add("topology/physical_package_id", socket.to_string());
        add("topology/core_id", (core % per_socket).to_string());
        add("topology/core_siblings_list", group(socket, per_socket));
        add("topology/thread_siblings_list", group(core, 1));
        let caches = [(1, "Data", "32K", group(core, 1)), (3, "Unified", "8192K", group(socket, per_socket))];
        for (index, (level, kind, size, cpus)) in caches.into_iter().enumerate() {
            add(&format!("cache/index{index}/level"), level.to_string());
            add(&format!("cache/index{index}/type"), kind.into());
            add(&format!("cache/index{index}/size"), size.into());
            add(&format!("cache/index{index}/shared_cpu_list"), cpus);
        }
    }
    files
}
