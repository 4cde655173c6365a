//! A host crashes, is cut off or freezes. It alone is named, and no rank outlives the job anywhere.

use testkit::{Job, Process, Signal, Site, eventually};

use crate::{AWAIT_GO, IDLE, outlast_the_host_timeout, short_host_timeout};

/// One idle rank on each of `nodes` hosts, in a tree that has several levels.
fn tree(nodes: u32, timeout: &str) -> Option<(Site, Job)> {
    let site = Site::cluster(nodes)?;
    let mut job = site.rankrun(&format!("-H node[1-{nodes}] --fanout 2 {timeout}")).script(IDLE).start();
    job.await_lines("up", nodes as usize);
    Some((site, job))
}

/// A host that started others.
fn middle(site: &Site) -> String {
    let starter =
        site.processes().into_iter().find(|process| process.name == "ssh" && process.host != "head");
    starter.expect("a node has started another").host
}

#[track_caller]
fn assert_blames(job: Job, host: &str) {
    let outcome = job.finish();
    let verdict = outcome.assert_status(125).assert_says(host).messages().pop().unwrap();
    assert!(!verdict.lines().next().unwrap().replace(host, "").contains("node"), "{outcome}");
}

fn ranks_are_gone(site: &Site) {
    eventually("the ranks are gone", || site.processes().iter().all(|process| process.name != "sleep"));
}

/// sshd and ssh learn of a silent network only when it is back.
fn assert_nothing_left_after_healing(site: &Site, host: &str) {
    ranks_are_gone(site);
    eventually("the daemons are gone", || {
        !site.processes().iter().any(|it| it.is_daemon() || it.is_keeper())
    });
    assert_eq!(site.testbed("files"), "");
    site.testbed(&format!("heal {host}"));
}

#[test]
fn a_host_that_loses_power_is_named() {
    let Some((site, job)) = tree(2, &short_host_timeout()) else { return };
    site.testbed("crash node2");
    assert_blames(job, "node2");
    site.assert_nothing_left();
}

#[test]
fn a_host_that_is_cut_off_is_named_and_has_ended_its_ranks_by_then() {
    let Some((site, job)) = tree(2, &short_host_timeout()) else { return };
    site.testbed("cut node2");
    assert_blames(job, "node2");
    let left = site.processes();
    assert!(left.iter().all(|process| process.name != "sleep"), "{left:#?}");
    assert_nothing_left_after_healing(&site, "node2");
}

#[test]
fn the_hosts_below_a_crashed_one_are_neither_blamed_nor_orphaned() {
    let Some((site, job)) = tree(6, &short_host_timeout()) else { return };
    let host = middle(&site);
    site.testbed(&format!("crash {host}"));
    assert_blames(job, &host);
    assert_nothing_left_after_healing(&site, "head");
}

#[test]
fn the_hosts_below_a_killed_daemon_are_neither_blamed_nor_orphaned() {
    let Some((site, job)) = tree(6, "--host-timeout 1h") else { return };
    let host = middle(&site);
    site.process(|process| process.host == host && process.is_daemon()).signal(Signal::KILL);
    assert_blames(job, &host);
    site.assert_nothing_left();
}

#[test]
fn a_lost_leaf_is_named_instead_of_the_host_above_it() {
    let Some((site, job)) = tree(6, &short_host_timeout()) else { return };
    let ssh = site.processes().into_iter().find(|it| it.name == "ssh" && it.host != "head").unwrap();
    let leaf = ssh.command.split(' ').find(|word| word.starts_with("node")).unwrap();
    site.testbed(&format!("cut {leaf}"));
    assert_blames(job, leaf);
    assert_nothing_left_after_healing(&site, leaf);
}

#[test]
fn a_frozen_host_is_named_and_ends_its_ranks_when_it_thaws() {
    let Some((site, job)) = tree(2, &short_host_timeout()) else { return };
    let is_ours = |it: &Process| it.host == "node1" && (it.is_daemon() || it.is_keeper());
    let frozen: Vec<_> = site.processes().into_iter().filter(is_ours).collect();
    frozen.iter().for_each(|process| process.signal(Signal::STOP));
    assert_blames(job, "node1");
    // One that thaws may end the other first.
    site.shell(&format!("kill -CONT {} {}", frozen[0].pid, frozen[1].pid)).run();
    site.assert_nothing_left();
}

#[test]
fn when_the_launchers_host_loses_power_all_others_end_their_ranks() {
    let Some((site, job)) = tree(4, &short_host_timeout()) else { return };
    site.testbed("crash head");
    job.finish();
    assert_nothing_left_after_healing(&site, "node1");
}

#[test]
fn two_ctrl_cs_do_not_wait_for_a_silent_host() {
    let Some((site, job)) = tree(2, "--host-timeout 1h --grace 1h") else { return };
    site.testbed("cut node2");
    job.signal(Signal::INT);
    let rank_of_node1 = |process: &Process| process.host == "node1" && process.name == "sleep";
    eventually("the first has been obeyed", || !site.processes().iter().any(rank_of_node1));
    job.signal(Signal::INT);
    job.finish().assert_status(130);
}

#[test]
fn a_short_silence_gets_a_warning_and_the_job_goes_on() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = site.rankrun("-H node[1-2]").script(&format!("echo up; {AWAIT_GO}; echo done")).start();
    job.await_lines("up", 2);
    site.testbed("cut node2");
    job.await_message("node2");
    site.testbed("heal node2");
    site.write("go", "");
    assert_eq!(job.finish().assert_status(0).count("done"), 2);
}

#[test]
fn a_job_outlives_its_ssh_connections() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = site.rankrun("-H node[1-2] --stdin all").script("echo up; cat").start();
    job.await_lines("up", 2);
    site.processes().iter().filter(|process| process.name == "ssh").for_each(|ssh| ssh.signal(Signal::KILL));
    job.send("again\n");
    job.await_lines("again", 2);
    job.close_stdin();
    job.finish().assert_ok();
    site.assert_nothing_left();
}

#[test]
fn busy_ranks_and_a_reader_that_stalls_are_not_taken_for_a_failure() {
    let Some(site) = Site::cluster(3) else { return };
    let script = format!("echo up; (while :; do :; done) & head -c 30000000 /dev/zero; {AWAIT_GO}");
    let options = format!("-H node[1-3] --fanout 1 {}", short_host_timeout());
    let mut job = site.rankrun(&options).script(&script).start();
    job.await_output("up");
    outlast_the_host_timeout();
    site.write("go", "");
    assert_eq!(job.finish().assert_ok().out.iter().filter(|&&byte| byte == 0).count(), 90_000_000);
}
