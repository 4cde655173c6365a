//! `rankrun bench`. What it measures is never asserted.

use testkit::Site;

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

#[test]
fn pingpong_and_fence_time_each_route_and_each_algorithm_at_each_size() {
    let Some(site) = Site::cluster(3) else { return };
    for (subject, ways) in
        [("pingpong", &["direct", "tree"][..]), ("fence", &["auto", "tree", "ring", "bruck"])]
    {
        let report = site.rankrun(&format!("bench {subject} -H node[1-3] --sizes 100K --json")).run().json();
        let results = report["results"].as_array().unwrap();
        assert_eq!(Vec::from_iter(results.iter().map(|it| it["by"].as_str().unwrap())), ways);
        for result in results {
            let figures = ["min_us", "p50_us", "p99_us", "max_us"].map(|name| result[name].as_f64().unwrap());
            assert!(figures[0] > 0.0 && figures.is_sorted() && result["bytes"] == 100 << 10, "{result}");
        }
    }
    let outcome = site.rankrun("bench fence -H head,node1 --fence ring --sizes 0").run();
    assert_eq!(
        outcome.assert_ok().assert_prints("fences of 2 hosts").assert_prints("ring  0 B").lines().len(),
        3
    );
    site.rankrun("bench pingpong").run().assert_fails(2, &["two or more"]);
    site.rankrun("bench pingpong -H node1,nowhere --start-timeout 1s").run().assert_fails(125, &["nowhere"]);
    site.assert_nothing_left();
}
