//! Real machines, as hwloc's authors recorded their `/sys`, with hwloc as the judge of what we make of them.
//!
//! `tests/install-peers` fetches the recordings. hwloc reads them itself, so it shares no mistake with us.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use rankrun_plan::{Binding, CpuSet, Topology};

use crate::skip;

/// Machines whose kernels have the `*_list` files, as every supported one does. We differ from hwloc on
/// two kinds that are not here: it orders an s390's sockets by book, and it counts as two cores the halves
/// of a Bulldozer module, which the kernel calls threads.
const MACHINES: &[&str] = &[
    "128arm-2pa2n8cluster4co",
    "16amd64-4n4c-cgroup-distance-merge",
    "16amd64-8n2c-cpusets",
    "2arm-2c",
    "32amd64-4s2n4c-cgroup2",
    "32em64t-2n8c+1mic",
    "32intel64-2p8co2t+8ve",
    "40intel64-2g2n4c+pci",
    "48amd64-4d2n6c-sparse",
    "8em64t-2s2ca2c",
    "8em64t-2s2ca2c-buggynuma",
    "8em64t-4c2t",
    "nvidiagpunumanodes",
];

/// The CPUs of each object of one kind that hwloc finds in `input`, in the machine's order.
fn objects(input: &Path, kind: &str, allowed: Option<&CpuSet>) -> Vec<CpuSet> {
    let mut lstopo = Command::new("lstopo-no-graphics");
    lstopo.arg("-i").arg(input).args(["--no-io", "--only", kind, "--cpuset-only", "--taskset"]);
    // A recording has its own cgroup, which `allowed` replaces.
    let output = lstopo.args(allowed.map(|_| "--disallowed")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let cpus = |mask: &str| {
        let digits = mask.trim_start_matches("0x").chars().rev().map(|digit| digit.to_digit(16).unwrap());
        let bits = digits.flat_map(|digit| (0..4).map(move |bit| digit >> bit & 1 == 1));
        let cpus = (0..).zip(bits).filter_map(|(cpu, is_set)| is_set.then_some(cpu));
        cpus.filter(|&cpu| allowed.is_none_or(|allowed| allowed.contains(cpu))).collect::<CpuSet>()
    };
    String::from_utf8(output.stdout).unwrap().lines().map(cpus).filter(|cpus| !cpus.is_empty()).collect()
}

/// Calls `check` with each machine: whole, and in a cpuset that cuts through sockets and cores.
fn for_each_machine(check: impl Fn(&Topology, &dyn Fn(&str) -> Vec<CpuSet>, &str)) {
    let peers = PathBuf::from(std::env::var_os("RANKRUN_PEERS").unwrap_or("/opt/rankrun-peers".into()));
    if !peers.join("topologies").exists() {
        return skip("hwloc's recordings");
    }
    for name in MACHINES {
        let root = peers.join("topologies").join(name);
        let system = root.join("sys/devices/system");
        let online = std::fs::read_to_string(system.join("cpu/online")).unwrap();
        let online: CpuSet = online.trim_matches(['\n', '\0']).parse().unwrap();
        for allowed in [online.iter().filter(|cpu| cpu % 7 < 3 && *cpu != 0).collect(), online] {
            let judge = |kind: &str| objects(&root, kind, Some(&allowed));
            check(&Topology::read(&system, &allowed), &judge, &format!("{name} within {allowed}"));
        }
    }
}

#[test]
fn ranks_are_bound_to_the_cores_sockets_and_nodes_that_hwloc_finds() {
    for_each_machine(|topology, judge, machine| {
        let cores = judge("core");
        let bound = |map_by: &str, bind_to: &str, ranks: usize| {
            let (map_by, bind_to) = (map_by.parse().unwrap(), bind_to.parse().unwrap());
            Binding { map_by, bind_to, cpus_per_rank: None }.assign(topology, ranks as u32).unwrap()
        };
        assert_eq!(bound("slot", "core", topology.cores()), cores, "{machine}");
        for kind in ["package", "numa"] {
            let objects = judge(kind);
            let around = |core: &CpuSet| {
                objects.iter().find(|object| core.iter().all(|cpu| object.contains(cpu))).unwrap().clone()
            };
            let expected: Vec<_> = cores.iter().map(around).collect();
            assert_eq!(bound("slot", kind, cores.len()), expected, "{machine}: bound to {kind}");
            let dealt = BTreeSet::from_iter(bound(kind, "none", objects.len()));
            assert_eq!(dealt, BTreeSet::from_iter(objects), "{machine}: mapped by {kind}");
        }
    });
}

#[test]
fn our_xml_tells_hwloc_what_it_finds_by_itself() {
    for_each_machine(|topology, judge, machine| {
        let xml = tempfile::Builder::new().suffix(".xml").tempfile().unwrap();
        std::fs::write(&xml, topology.hwloc_xml()).unwrap();
        // That one's kernel is too old to list who shares a cache.
        let caches: &[&str] = if machine.starts_with("nvidia") { &[] } else { &["l3", "l2"] };
        for kind in ["package", "numa", "core", "pu"].iter().chain(caches) {
            let [told, found] = [objects(xml.path(), kind, None), judge(kind)].map(BTreeSet::from_iter);
            assert_eq!(told, found, "{machine}: {kind}");
        }
    });
}
