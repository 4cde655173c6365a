//! What ranks get from the PMIx and PMI servers.

use testkit::{Mpi, Site, eventually, installed, peer};

use crate::AWAIT_GO;

const FENCES: [&str; 4] = ["auto", "tree", "ring", "bruck"];

#[test]
fn ranks_on_one_host_talk_through_shared_memory() {
    let Some(site) = Site::cluster(2) else { return };
    let sent = || -> u64 {
        let counters = site.testbed("on node1 sh -c 'cat /sys/class/net/*/statistics/tx_bytes'");
        counters.lines().map(|line| line.parse::<u64>().unwrap()).sum()
    };
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich5, Mpi::Intel, Mpi::Pmix3, Mpi::Mpich4] {
        let Some(()) = site.build(mpi, "programs/neighbours.c") else { continue };
        // MPICH 4 over TCP hangs in MPI_Finalize, under any launcher.
        let (hosts, size) = if mpi == Mpi::Mpich4 { ("node1:2", 2) } else { ("node[1-2]:2", 4) };
        let before = sent();
        let outcome = site.rankrun(&format!("-H {hosts} ./neighbours")).run();
        outcome.assert_ok().assert_lines((0..size).map(|rank| format!("{rank} program 0 shares with 2")));
        assert!(sent() - before < 4 << 20, "{mpi:?} sent {} bytes through sockets", sent() - before);
    }
    site.assert_nothing_left();
}

#[test]
fn several_programs_share_one_world_and_know_their_numbers() {
    let site = Site::local();
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich4, Mpi::Mpich5] {
        let Some(()) = site.build(mpi, "programs/neighbours.c") else { continue };
        site.rankrun("-n 1 ./neighbours : -n 2 ./neighbours").run().assert_ok().assert_lines([
            "0 program 0 shares with 3",
            "1 program 1 shares with 3",
            "2 program 1 shares with 3",
        ]);
    }
}

#[test]
fn every_fence_carries_small_and_large_values_between_five_hosts() {
    let Some(site) = Site::cluster(4) else { return };
    let Some(()) = site.build_pmix("workloads/fence.c") else { return };
    for (fence, bytes) in FENCES.into_iter().flat_map(|fence| [(fence, 64), (fence, 1 << 20)]) {
        let arguments = format!("-H head,node[1-3],node4:2 --fanout 2 --fence {fence} ./fence {bytes} 4");
        site.rankrun(&arguments).run().assert_ok().assert_prints(&format!("{bytes} "));
    }
}

#[test]
fn fences_over_different_ranks_run_at_once() {
    let Some(site) = Site::cluster(3) else { return };
    let Some(()) = site.build_pmix("programs/pmix.c") else { return };
    for fence in FENCES {
        let outcome = site.rankrun(&format!("-H node1:3,node2:2,node3 --fence {fence} ./pmix halves")).run();
        outcome.assert_ok().assert_lines((0..6).map(|rank| format!("{rank} {}", 100 + (rank + 2) % 6)));
    }
}

#[test]
fn a_pmix_client_finds_every_host_and_its_ranks() {
    let Some(site) = Site::cluster(3) else { return };
    let Some(()) = site.build_pmix("programs/pmix.c") else { return };
    let run = |rest: &str| site.rankrun(&format!("-H node2:2,node1:2,node3 --map-by node {rest}")).run();
    let everywhere = |answer: &'static str| (0..5).map(move |rank| format!("{rank} {answer}"));
    run("./pmix map").assert_ok().assert_lines(everywhere("(vector,(0,3,1))"));
    run("./pmix hosts").assert_ok().assert_lines(everywhere("node2:0:3 node1:1:4 node3:2"));
    // This one asks the server.
    let Some(library) = peer("pmix6/lib/libpmix.so.2") else { return };
    run(&format!("-x LD_PRELOAD={} ./pmix hosts", library.display()))
        .assert_ok()
        .assert_lines(everywhere("node2:0:3 node1:1:4 node3:2"));
}

#[test]
fn a_fetch_waits_for_a_rank_that_has_not_committed_and_times_out_if_asked() {
    let Some(site) = Site::cluster(2) else { return };
    let Some(()) = site.build_pmix("programs/pmix.c") else { return };
    for hosts in ["node1:2", "node[1-2]"] {
        let mut job = site.rankrun(&format!("-H {hosts} ./pmix fetch")).start();
        job.await_output("asking");
        site.rankrun(&format!("-H {hosts} ./pmix timeout")).run().assert_ok().assert_stdout("0 TIMEOUT\n");
        site.write("go", "");
        job.finish().assert_status(0).assert_stdout("asking\n0 101\n");
        std::fs::remove_file(site.path("go")).unwrap();
    }
}

#[test]
fn a_fetch_from_a_rank_that_exited_does_not_hang() {
    let Some(site) = Site::cluster(2) else { return };
    let Some(()) = site.build_pmix("programs/pmix.c") else { return };
    site.rankrun("-H node1 ./pmix fetch : -H node2 true").run().assert_fails(1, &["rank 1"]);
}

#[test]
fn a_client_of_slurms_libpmi2_runs_on_three_hosts() {
    let Some((site, _)) = Site::cluster(3).zip(installed("/usr/include/slurm/pmi2.h")) else { return };
    site.build_plain("programs/pmi2.c", "-lpmi2");
    let outcome = site.rankrun("-n 5 -H node[1-3] ./pmi2").run();
    outcome.assert_ok().assert_lines((0..5).map(|rank| format!("{rank} of 5 got a;b={}", (rank + 1) % 5)));
}

#[test]
fn an_unsupported_request_is_refused_in_each_protocol() {
    let site = Site::local();
    let pmi = r#"ask() { echo "$1" >&$PMI_FD; read -ru $PMI_FD reply; }
        ask 'cmd=init pmi_version=1 pmi_subversion=1'; ask cmd=make_coffee; echo "$reply"; ask cmd=finalize"#;
    let outcome = site.rankrun("bash -c").args([pmi]).run();
    assert!(!outcome.assert_ok().assert_prints("rc=").stdout().contains("rc=0"), "{outcome}");

    let Some(()) = site.build_pmix("programs/pmix.c") else { return };
    site.rankrun("./pmix allocate").run().assert_ok().assert_stdout("0 NOT-SUPPORTED\n");
}

#[test]
fn a_script_may_run_several_mpi_programs_in_turn() {
    let site = Site::local();
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5] {
        let Some(()) = site.build(mpi, "workloads/hello.c") else { continue };
        site.rankrun("-n 2")
            .script("./hello && ./hello")
            .run()
            .assert_ok()
            .assert_lines(["ranks=2 sum=1"; 2]);
    }
}

#[test]
fn a_fence_that_waits_long_names_the_missing_ranks() {
    let Some(site) = Site::cluster(2) else { return };
    let Some(()) = site.build_pmix("workloads/fence.c") else { return };
    let script = format!("case $RANKRUN_RANK in 1|3) {AWAIT_GO};; esac; exec ./fence 8 1");
    let mut job = site.rankrun("-n 4 -H node[1-2]").script(&script).start();
    job.await_message("ranks 1,3");
    site.write("go", "");
    job.finish().assert_status(0);
}

#[test]
fn partners_in_a_fence_are_linked_once_a_rank_has_spoken_and_not_before() {
    let Some(site) = Site::cluster(2) else { return };
    let are_linked = || !site.testbed("on node2 ss -Htn state established dst 10.77.0.1").is_empty();
    let init = "echo cmd=init pmi_version=1 pmi_subversion=1 >&$PMI_FD";
    let script = format!("echo up; {AWAIT_GO}; {init}; exec sleep 999");
    let mut job = site.rankrun("-H node[1-2] bash -c").args([script]).start();
    job.await_lines("up", 2);
    assert!(!are_linked());
    site.write("go", "");
    eventually("the two daemons are linked", are_linked);
}
