//! `rankrun bench`. What it measures is never asserted.

use crate::harness::Site;

#[test]
fn allreduce_prints_a_row_for_each_size_and_for_contexts() {
    let site = Site::local();
    let outcome = site.rankrun("bench allreduce --sizes 0,12,64k").run();
    outcome.assert_ok().assert_prints("ranks: 2, hosts: 1, algorithm: auto");
    for row in ["allreduce 0 B ", "allreduce 12 B ", "allreduce 64 KiB ", "make a context ", "duplicate one "]
    {
        outcome.assert_prints(row);
    }
    site.assert_nothing_left();
}

#[test]
fn allreduce_runs_on_hosts_that_lack_rankrun_and_share_a_decoy_bridge() {
    let Some(site) = Site::cluster(2) else { return };
    site.prepare("node1 node2", "ip link add docker0 type veth peer name spare; ip address add 172.17.0.1/16 dev docker0; ip link set docker0 up");
    // Each host has a /tmp of its own.
    let bench = "./rankrun bench allreduce -H node[1-2]:2 --sizes 8,1M --algorithm two-level --json";
    let report =
        site.shell(&format!("cd /tmp && cp \"$(command -v rankrun)\" . && {bench}")).run().assert_ok().json();
    assert_eq!([&report["ranks"], &report["hosts"], &report["sizes"][1]["bytes"]], [4, 2, 1 << 20]);
    for times in [&report["sizes"][0], &report["make_context"], &report["duplicate_context"]] {
        let figures = ["min_us", "p50_us", "p99_us", "max_us"].map(|name| times[name].as_f64().unwrap());
        assert!(figures[0] > 0.0 && figures.is_sorted(), "{times}");
    }
}

#[test]
fn a_size_or_an_algorithm_that_does_not_exist_is_wrong_usage() {
    let site = Site::local();
    site.rankrun("bench allreduce --algorithm spiral").run().assert_fails(2, &["spiral", "halving-doubling"]);
    for size in ["6", "2G", "4X", "99999999999999999G"] {
        site.rankrun(&format!("bench allreduce --sizes {size}")).run().assert_fails(2, &["multiples of 4"]);
    }
}
