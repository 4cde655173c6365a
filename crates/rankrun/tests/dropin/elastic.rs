//! Jobs whose hosts join them, and come and go.

use testkit::{Job, Mpi, Signal, Site};

/// Says how large the job is, and runs until there is a file `enough`.
const WORK: &str = "sh -c 'echo size $WORLD_SIZE; until [ -e enough ]; do sleep 0.05; done'";

fn node(site: &Site, host: &str, flags: &str) -> Job {
    let meeting = "--rdzv-backend c10d --rdzv-endpoint node1 --host-timeout 5";
    site.shell(&format!("exec rankrun torchrun {meeting} {flags} --no-python {WORK}")).on(host).start()
}

fn signal(site: &Site, host: &str, signal: Signal) {
    site.process(|it| it.host == host && it.name == "rankrun" && !it.is_daemon()).signal(signal);
}

/// The numbers of ranks in the `resized` events.
fn sizes(site: &Site) -> Vec<u64> {
    let events = site.read("events");
    let events = events.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    events.filter(|it| it["event"] == "resized").map(|it| it["ranks"].as_u64().unwrap()).collect()
}

#[test]
fn a_script_sees_the_same_world_sizes_as_under_torchrun_while_nodes_come_and_crash() {
    let Some(site) = Site::cluster(3) else { return };
    let Some(real) = crate::torchrun::prepare(&site) else { return };
    site.copy("workloads/elastic.py");
    let flags = "--nnodes 1:2 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint node1 \
                 --rdzv-conf last_call_timeout=4,keep_alive_interval=2 elastic.py";
    for launcher in
        ["./torchrun".into(), format!("env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 {}", real.display())]
    {
        let start = |host| site.shell(&format!("exec {launcher} {flags}")).on(host).start();
        let mut first = start("node1");
        first.await_lines("world", 1);
        let _second = start("node2");
        first.await_lines("world", 2);
        site.testbed("crash node2");
        first.await_lines("world", 3);
        let third = start("node3");
        first.await_lines("world", 4);
        site.write("enough", "");
        first.finish().assert_status(0).assert_stdout("world 1\nworld 2\nworld 1\nworld 2\n");
        third.finish().assert_status(0);
        site.testbed("boot node2");
        site.shell("rm enough weights").run().assert_ok();
    }
}

#[test]
fn growing_uses_no_restart_and_a_surplus_node_waits_for_the_jobs_status() {
    let Some(site) = Site::cluster(3) else { return };
    let flags = "--nnodes 1:2 --nproc-per-node 2 --rdzv-conf last_call_timeout=0";
    let mut first = node(&site, "node1", &format!("{flags} --events events"));
    first.await_lines("size 2", 2);
    let mut second = node(&site, "node2", flags);
    second.await_lines("size 4", 2);
    let mut third = node(&site, "node3", flags);
    third.await_message("waits as a spare");
    site.write("enough", "");
    first.finish().assert_fails(0, &["from 2 to 4, on node[1-2]"]);
    second.finish().assert_ok();
    third.finish().assert_status(0).assert_stdout("");
    assert_eq!(sizes(&site), [4]);
    site.assert_nothing_left();
}

#[test]
fn a_node_that_is_told_to_stop_leaves_while_enough_stay() {
    let Some(site) = Site::cluster(3) else { return };
    let flags = "--nnodes 2:3 --max-restarts 1";
    let mut nodes = ["node1", "node2", "node3"].map(|host| node(&site, host, flags));
    nodes.iter_mut().for_each(|node| node.await_output("size 3"));
    let [first, second, mut third] = nodes;
    signal(&site, "node2", Signal::TERM);
    second.finish().assert_fails(143, &["goes on without this host"]);
    third.await_output("size 2");
    signal(&site, "node3", Signal::TERM);
    [first, third]
        .into_iter()
        .for_each(|node| _ = node.finish().assert_status(143).assert_says("SIGTERM on node3"));
    site.assert_nothing_left();
}

#[test]
fn a_lost_node_is_waited_for_until_another_comes_or_the_user_or_the_timeout_ends_that() {
    let Some(site) = Site::cluster(3) else { return };
    let flags = "--nnodes 2 --max-restarts 3";
    let (mut first, mut second) = (node(&site, "node1", flags), node(&site, "node2", flags));
    second.await_output("size 2");
    site.testbed("crash node2");
    first.await_message("for 1 more host to join");
    site.rankrun("ps").on("node1").run().assert_prints("starting");
    let mut third = node(&site, "node3", flags);
    third.await_output("size 2");
    signal(&site, "node3", Signal::KILL);
    first.await_until("it waits again", |so_far| so_far.stderr().matches("1 more host").count() == 2);
    signal(&site, "node1", Signal::INT);
    assert!(first.finish().assert_status(130).stderr().contains("on node[1,3], "));

    let flags = format!("{flags} --rdzv-conf join_timeout=5");
    let [mut third, first] = ["node3", "node1"].map(|host| node(&site, host, &flags));
    third.await_output("size 2");
    signal(&site, "node3", Signal::KILL);
    first.finish().assert_status(125).assert_says("none came within 5s");
}

#[test]
fn a_last_call_is_called_off_when_too_few_are_left_and_a_static_job_waits_for_all() {
    let Some(site) = Site::cluster(3) else { return };
    let line = "rankrun torchrun --nnodes 1:2 --master-addr node1 --rdzv-conf last_call_timeout=0,timeout=1 --no-python true";
    site.shell(line).on("node1").run().assert_fails(125, &["only 1 of 2"]);

    let flags = "--nnodes 2:3 --rdzv-conf last_call_timeout=2";
    let (first, _second) = (node(&site, "node1", flags), node(&site, "node2", flags));
    let links = || site.shell("ss -Htn state established dport = 29400").on("node2").run().lines().len();
    testkit::eventually("node2 has joined", || links() == 1);
    signal(&site, "node2", Signal::KILL);
    // It finds nobody, for longer than the last call lasts.
    site.rankrun("--join tcp://node1:1 --nodes 2 --start-timeout 3 true")
        .on("node3")
        .run()
        .assert_status(125);
    site.write("enough", "");
    [node(&site, "node3", flags), first]
        .into_iter()
        .for_each(|it| _ = it.finish().assert_ok().assert_stdout("size 2\n"));
}

#[test]
fn a_spare_that_has_joined_takes_over_a_lost_hosts_images() {
    let Some(site) = Site::cluster(3).map(Site::unprivileged) else { return };
    let Some(()) = site.build(Mpi::OpenMpi5, "workloads/churn.c") else { return };
    let line = "--join tcp://node1:7000 --nodes 2 --host-timeout 5 --checkpoint-dir snaps --max-restarts 1 ./churn 1500";
    let whole = site.rankrun("-n 2 ./churn 1500").run();
    let [mut first, _second] = ["node1", "node2"].map(|host| site.rankrun(line).on(host).start());
    first.await_output("started");
    let mut spare = site.rankrun(line).on("node3").start();
    site.rankrun("checkpoint snaps").on("node1").run().assert_ok();
    spare.await_message("waits as a spare");
    site.testbed("crash node2");
    let digest = whole.assert_ok().lines().into_iter().find(|line| line.contains("digest")).unwrap();
    first.finish().assert_fails(0, &["going back to snapshot 1 on node[1,3]"]).assert_prints(&digest);
    spare.finish().assert_status(0);
}
