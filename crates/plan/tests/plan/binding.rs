//! Which CPUs and GPUs each of a host's ranks gets.

use rankrun_plan::{BindTo, Binding, CpuSet, MapBy, Topology, assign_gpus};

use crate::machine::{Numbering, read, server};

fn bound(topology: &Topology, map_by: &str, bind_to: &str, cpus_per_rank: Option<u32>, ranks: u32) -> String {
    let binding =
        Binding { map_by: map_by.parse().unwrap(), bind_to: bind_to.parse().unwrap(), cpus_per_rank };
    match binding.assign(topology, ranks) {
        Ok(sets) => sets.iter().map(CpuSet::to_string).collect::<Vec<_>>().join(" | "),
        Err(error) => error.to_string(),
    }
}

#[test]
fn nothing_is_bound_unless_asked() {
    let binds = |map_by, bind_to, cpus_per_rank| Binding { map_by, bind_to, cpus_per_rank }.binds();
    assert!(!Binding::default().binds() && !binds(MapBy::Node, BindTo::None, None));
    assert!(binds(MapBy::Numa, BindTo::None, None) && binds(MapBy::Slot, BindTo::None, Some(2)));
}

#[test]
fn a_core_comes_with_its_threads_however_they_are_numbered() {
    for (numbering, expected) in [
        (Numbering::CoresFirst, "0,8 | 1,9 | 2,10"),
        (Numbering::ThreadsFirst, "0-1 | 2-3 | 4-5"),
        (Numbering::SocketsAlternate, "0,8 | 2,10 | 4,12"),
    ] {
        assert_eq!(bound(&read(&server(2, 8, numbering), "0-15"), "slot", "core", None, 3), expected);
    }
}

#[test]
fn mapping_chooses_the_cores_and_binding_widens_them() {
    let topology = read(&server(4, 8, Numbering::ThreadsFirst), "0-15");
    for (map_by, bind_to, cpus_per_rank, expected) in [
        ("socket", "none", None, "0-7 | 8-15 | 0-7"),
        ("numa", "none", None, "0-3 | 4-7 | 8-11"),
        ("socket", "core", None, "0-1 | 8-9 | 2-3"),
        ("socket", "none", Some(2), "0-3 | 8-11 | 4-7"),
        ("slot", "none", Some(2), "0-3 | 4-7 | 8-11"),
        ("slot", "numa", None, "0-3 | 0-3 | 4-7"),
        ("slot", "socket", Some(2), "0-7 | 0-7 | 8-15"),
    ] {
        assert_eq!(bound(&topology, map_by, bind_to, cpus_per_rank, 3), expected, "{map_by} {bind_to}");
    }
}

#[test]
fn binding_stays_inside_a_restricted_cpuset() {
    let topology = read(&server(2, 8, Numbering::CoresFirst), "3-5,12");
    assert_eq!(bound(&topology, "socket", "core", None, 3), "3 | 4,12 | 5");
    assert_eq!(bound(&topology, "socket", "none", None, 4), "3 | 4-5,12 | 4-5,12 | 3");
    assert_eq!(
        bound(&topology, "slot", "core", None, 4),
        "too few cores to bind 4 ranks to 1 core each: there is room for 3\n  \
         the job may use 3 cores (CPUs 3-5,12)\n  \
         help: run fewer ranks on a host, or leave out --bind-to and --cpus-per-rank"
    );
    assert!(bound(&topology, "socket", "none", Some(3), 1).contains("within a socket: there is room for 0"));
    assert!(bound(&topology, "slot", "none", Some(0), 1).starts_with("--cpus-per-rank 0"));
}

#[test]
fn unknown_policies_are_refused_with_the_known_ones() {
    assert!("l3".parse::<BindTo>().unwrap_err().to_string().ends_with("none, core, socket or numa"));
    assert!("rack".parse::<MapBy>().unwrap_err().to_string().ends_with("slot, node, socket or numa"));
}

#[test]
fn gpus_are_shared_out_in_order_and_never_twice() {
    let visible = ["4", "5", "GPU-ab", "7", "9"].map(String::from);
    assert_eq!(assign_gpus(&visible, 2, 2).unwrap(), ["4,5", "GPU-ab,7"]);
    assert_eq!(assign_gpus(&visible, 0, 1).unwrap(), [""]);
    let error = assign_gpus(&visible, 2, 3).unwrap_err().to_string();
    assert!(error.starts_with("too few GPUs to give 3 ranks 2 GPUs each: the job can see 5"));
}
