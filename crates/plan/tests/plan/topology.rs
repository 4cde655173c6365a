//! Reading a machine, and describing it to hwloc and PMIx.

use std::process::Command;

use proptest::prelude::*;
use rankrun_plan::{CpuSet, Topology};

use crate::machine::{Numbering, read, recorded_vm, server};
use crate::{seeded, skip};

/// What hwloc makes of our XML, or `None` where it is not installed.
fn lstopo(topology: &Topology, arguments: &[&str]) -> Option<String> {
    let file = tempfile::Builder::new().suffix(".xml").tempfile().unwrap();
    std::fs::write(&file, topology.hwloc_xml()).unwrap();
    // hwloc has two parsers, and MPI libraries come with either.
    let run = |libxml| {
        let mut command = Command::new("lstopo-no-graphics");
        command.envs([("HWLOC_LIBXML", libxml), ("HWLOC_XML_VERBOSE", "1"), ("HWLOC_DEBUG_CHECK", "1")]);
        let output = command.arg("-i").arg(file.path()).args(arguments).output();
        let output = output.inspect_err(|error| skip(&format!("lstopo-no-graphics ({error})"))).ok()?;
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        assert!(output.status.success());
        String::from_utf8(output.stdout).ok()
    };
    let output = run("0")?;
    assert_eq!(run("1").as_ref(), Some(&output));
    Some(output)
}

#[test]
fn hwloc_sees_the_machines_as_they_are() {
    let threads = "Core:1 PU:2(indexes=2*40:1*2)";
    for (files, allowed, expected) in [
        (
            recorded_vm(),
            "0-1",
            "Package:1 [NUMANode(memory=25273532416)] L3Cache:1(size=37486592) L2Cache:2(size=1048576) \
             L1dCache:1(size=32768) L1iCache:1(size=32768) Core:1 PU:1"
                .to_owned(),
        ),
        (
            server(2, 40, Numbering::CoresFirst),
            "0-79",
            format!("Package:2 [NUMANode(memory=1073741824)] L3Cache:1(size=8388608) L1dCache:20(size=32768) {threads}"),
        ),
        (
            server(4, 8, Numbering::ThreadsFirst),
            "0-15",
            "Package:2 L3Cache:1(size=8388608) Group:2 [NUMANode(memory=1073741824)] L1dCache:2(size=32768) Core:1 PU:2"
                .to_owned(),
        ),
        (Vec::new(), "0-2", "Package:1 [NUMANode] Core:3 PU:1".to_owned()),
    ] {
        let Some(seen) = lstopo(&read(&files, allowed), &["--of", "synthetic"]) else { return };
        assert_eq!(seen.trim(), expected);
    }
}

#[test]
fn hwloc_sees_only_the_allowed_cpus() {
    let topology = read(&server(1, 8, Numbering::SocketsAlternate), "2-3,10");
    let Some(seen) = lstopo(&topology, &["--only", "pu", "-p"]) else { return };
    assert_eq!(seen, "PU P#2\nPU P#10\nPU P#3\n");
}

#[test]
fn hwloc_sees_memory_that_has_no_cpus() {
    let mut files = server(2, 4, Numbering::CoresFirst);
    files.extend([("node/online", "0-1,8"), ("node/node8/cpulist", "")].map(|(a, b)| (a.into(), b.into())));
    let Some(seen) = lstopo(&read(&files, "0-7"), &["--only", "numa", "-p"]) else { return };
    assert_eq!(seen, "NUMANode P#0 (1024MB)\nNUMANode P#1 (1024MB)\nNUMANode P#8\n");
}

#[test]
fn cores_are_counted_within_the_allowed_set() {
    assert_eq!(read(&recorded_vm(), "0-1").cores(), 2);
    assert_eq!(read(&server(2, 8, Numbering::CoresFirst), "0-3").cores(), 4);
    assert_eq!(read(&server(2, 8, Numbering::ThreadsFirst), "0-3").cores(), 2);
    assert_eq!(read(&Vec::new(), "4,6").cores(), 2);
    assert_eq!(read(&Vec::new(), "").cores(), 1);
}

#[test]
fn a_nul_at_the_end_of_a_file_changes_nothing() {
    let files = server(2, 8, Numbering::CoresFirst);
    let padded = files.iter().map(|(path, text)| (path.clone(), format!("{text}\n\0"))).collect();
    assert_eq!(read(&padded, "0-15"), read(&files, "0-15"));
}

#[test]
fn locality_names_every_object_that_a_rank_touches() {
    let locality = |files, allowed, cpus: &str| read(&files, allowed).locality(&cpus.parse().unwrap());
    assert_eq!(locality(recorded_vm(), "0-1", "0"), "SK0:L30:L20:L10:CR0:HT0:NM0");
    assert_eq!(locality(server(4, 8, Numbering::CoresFirst), "0-15", "6,14"), "SK1:L31:L16:CR6:HT12-13:NM3");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..seeded() })]

    #[test]
    fn a_damaged_sysfs_still_gives_every_allowed_cpu_one_core(
        damage in prop::collection::vec((any::<prop::sample::Index>(), "[0-9](-[0-9])?(,[0-9])?|x|"), 1..12),
    ) {
        let mut files = server(2, 4, Numbering::CoresFirst);
        for (index, text) in damage {
            index.get_mut(&mut files).1 = text;
        }
        let topology = read(&files, "0-7");
        let binding = rankrun_plan::Binding { cpus_per_rank: Some(1), ..Default::default() };
        let cores = binding.assign(&topology, topology.cores() as u32).unwrap();
        let mut cpus: Vec<_> = cores.iter().flat_map(CpuSet::iter).collect();
        cpus.sort_unstable();
        prop_assert_eq!(cpus, Vec::from_iter(0..8));
    }

    #[test]
    fn cpu_lists_read_back_as_written(cpus in prop::collection::vec(0..40u32, 0..30)) {
        let set: CpuSet = cpus.into_iter().collect();
        prop_assert_eq!(set.to_string().parse(), Ok(set));
    }
}

#[test]
fn bad_cpu_lists_are_refused() {
    for list in ["3-1", "a", "1,,2", "-1", "0-4294967295"] {
        assert!(list.parse::<CpuSet>().is_err(), "{list}");
    }
}
