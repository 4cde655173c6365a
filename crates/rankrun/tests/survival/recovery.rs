//! Jobs that go back to a snapshot, or to their start, by themselves.

use testkit::{Mpi, Process, Signal, Site, eventually};

use crate::hosts::YIELD;
use crate::{COUNTER, Named, conclude, count, counter, stop, uninterrupted};

fn kill_rank(site: &Site, rank: u32) {
    site.process(|process| process.variable("RANKRUN_RANK") == Some(rank.to_string())).signal(Signal::KILL);
}

/// Stops the keeper of node2, and waits until the snapshot that `ask` leads to is under way.
pub fn stall_a_snapshot<T>(site: &Site, ask: impl FnOnce() -> T) -> (Process, T) {
    let keeper = site.process(|process| process.host == "node2" && process.is_keeper());
    keeper.signal(Signal::STOP);
    let asked = ask();
    eventually("it has begun", || {
        let listed = site.rankrun("inspect snaps --json").run().json();
        listed.as_array().unwrap().iter().any(|snapshot| snapshot["complete"] == false)
    });
    (keeper, asked)
}

#[test]
fn a_dead_rank_takes_the_job_back_to_its_snapshot_and_its_stdin_too() {
    let site = Site::local();
    let mut job = counter(&site, "--max-restarts 1");
    count(&mut job, 1);
    site.named("checkpoint JOB").run().assert_ok();
    count(&mut job, 2);
    kill_rank(&site, 0);
    job.await_lines("2 word2", 2);
    count(&mut job, 3);

    kill_rank(&site, 0);
    let outcome = job.finish();
    outcome.assert_status(137).assert_stdout("ready\n1 word1\n2 word2\n2 word2\n3 word3\n");
    let line = &outcome.messages()[0];
    assert!(
        ["rank 0", "SIGKILL", "snapshot 1", "of work lost", "restart 1 of 1"]
            .iter()
            .all(|part| line.contains(part)),
        "{line}"
    );
    assert_eq!(line.lines().count(), 1);
    site.assert_nothing_left();
}

#[test]
fn without_a_snapshot_the_job_starts_again_with_a_store_that_has_no_old_keys() {
    let site = Site::local();
    site.write("input", "line\n");
    let script = r#"
        ask() { echo "cmd=$1" >&$PMI_FD; read -r answer <&$PMI_FD; }
        ask "init pmi_version=1 pmi_subversion=1"; ask get_my_kvsname; store=${answer##*kvsname=}
        ask "get kvsname=$store key=k"; [[ $answer = *value=old* ]] && echo stale
        ask "put kvsname=$store key=k value=old"; ask barrier_in; ask finalize
        cat; [ -e failed ] || { touch failed; exit 3; }"#;
    site.write("rank", script);
    site.shell("rankrun --max-restarts 2 bash rank <input")
        .run()
        .assert_fails(0, &["status 3", "the start"])
        .assert_stdout("line\nline\n");
}

#[test]
fn a_crashed_host_is_replaced_by_a_spare_and_the_next_by_the_survivors() {
    let Some(site) = Site::cluster(3).map(Site::unprivileged) else { return };
    let Some(()) = site.build(Mpi::OpenMpi5, "workloads/churn.c") else { return };
    let command = &format!("{YIELD} -n 4 -H node[1-2] ./churn 1500");
    let expected = uninterrupted(&site, command);
    let mut job = site
        .named(&format!(
            "-v --name JOB --checkpoint-dir snaps --max-restarts 2 --spare node3 --host-timeout 8 {command}"
        ))
        .start();
    job.await_output("step 100\n");
    site.named("checkpoint JOB").run().assert_ok();
    site.testbed("crash node2");
    job.await_message("snapshot 1 on node[1,3]");
    job.await_until("a second life", |so_far| so_far.stderr().matches("ranks run").count() == 2);
    site.testbed("crash node1");
    let outcome = job.finish();
    assert!(
        outcome
            .assert_status(0)
            .assert_prints(expected.lines().last().unwrap())
            .stderr()
            .contains("snapshot 1 on node3,")
    );
    assert_eq!(outcome.count("started"), 1);
    site.assert_nothing_left();
}

#[test]
fn a_cut_off_host_has_killed_its_ranks_before_recovery_begins_and_is_harmless_afterwards() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = counter(&site, "-H node1 --max-restarts 1 --spare node2 --host-timeout 8");
    site.named("checkpoint JOB").run().assert_ok();
    site.testbed("cut node1");
    job.await_message("going back");
    assert!(
        site.processes()
            .iter()
            .all(|process| process.host != "node1" || process.variable("RANKRUN_RANK").is_none())
    );
    site.testbed("heal node1");
    count(&mut job, 1);
    site.named("checkpoint JOB").run().assert_ok();
    conclude(job).assert_status(0);
    site.rankrun("inspect snaps --verify").run().assert_ok();
}

#[test]
fn a_spare_that_does_not_come_up_is_passed_over() {
    let Some(site) = Site::cluster(3) else { return };
    let options = "-H node1,node3 --stdin all --max-restarts 1 --spare nowhere,node2 --host-timeout 8 --start-timeout 8";
    let mut job = site.rankrun(options).script(COUNTER).start();
    job.await_lines("ready", 2);
    site.testbed("crash node1");
    job.await_lines("ready", 4);
    conclude(job).assert_status(0).assert_says("nowhere").assert_says("the start on node[2-3]");
}

#[test]
fn a_failure_in_the_middle_of_a_snapshot_is_recovered_from() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = counter(&site, "-H node[1-2] --stdin all --max-restarts 1");
    job.await_lines("ready", 2);
    site.named("checkpoint JOB").run().assert_ok();
    let (keeper, request) = stall_a_snapshot(&site, || site.named("checkpoint JOB").start());
    keeper.signal(Signal::KILL);
    request.finish().assert_status(125);
    count(&mut job, 1);
    conclude(job).assert_fails(0, &["node2", "snapshot 1"]);
    site.assert_nothing_left();
}

#[test]
fn a_job_that_fails_while_it_is_saved_to_be_stopped_is_not_recovered() {
    let Some(site) = Site::cluster(2) else { return };
    let job = counter(&site, "-H node2 --max-restarts 1");
    let (keeper, ()) = stall_a_snapshot(&site, || job.signal(Signal::TERM));
    keeper.signal(Signal::KILL);
    assert!(!job.finish().assert_status(125).assert_says("node2").stderr().contains("going back"));
    site.assert_nothing_left();
}

#[test]
fn the_haste_of_a_recovery_is_not_saved_with_the_job() {
    let Some(site) = Site::cluster(1) else { return };
    site.write_script("shell", r#"[ -e slow ] && sleep 11; exec ssh "$@""#);
    let mut job = counter(&site, "-H node1 --ssh ./shell --host-timeout 8 --max-restarts 1");
    kill_rank(&site, 0);
    job.await_lines("ready", 2);
    stop(job);
    site.write("slow", "");
    conclude(site.rankrun("restart snaps").start()).assert_ok().assert_stdout("end\n");
}

#[test]
fn a_job_that_ends_with_a_host_says_how_to_go_on_without_it() {
    let Some(site) = Site::cluster(3) else { return };
    let job = counter(&site, "-H node[1-2] --spare node3 --host-timeout 8");
    site.named("checkpoint JOB").run().assert_ok();
    site.testbed("crash node2");
    let outcome = job.finish();
    outcome.assert_fails(125, &["node2", "snaps -H 'node[1,3]'`"]);
    let advised = outcome.messages()[0].rsplit('`').nth(1).unwrap().to_owned();
    let mut job = site.shell(&format!("exec {advised}")).start();
    count(&mut job, 1);
    conclude(job).assert_ok();
}
