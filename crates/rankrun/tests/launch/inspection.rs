//! Looking at a running job and at hosts: `ps`, `kill`, `stacks`, `doctor` and `-v`.
//!
//! A cluster's head shows only the test's own jobs.

use serde_json::json;
use testkit::{Job, Mpi, ORDINARY_USER, Signal, Site, eventually};

use crate::{AWAIT_GO, IDLE};

fn solver(site: &Site, script: &str) -> Job {
    let mut job = site.rankrun("--name solver -H node1:2,node2 --grace 1h").script(script).start();
    job.await_lines("up", 3);
    job
}

#[test]
fn ps_lists_the_running_jobs() {
    let Some(site) = Site::cluster(2) else { return };
    assert_eq!(site.rankrun("ps --json").run().json(), json!([]));
    let job = solver(&site, &format!("echo $RANKRUN_JOB; {IDLE}"));
    let id = job.so_far().stdout().lines().next().unwrap().to_owned();
    let listed = json!([{"id": id, "name": "solver", "state": "running", "ranks": 3, "hosts": 2}]);
    assert_eq!(site.rankrun("ps --json").run().json(), listed);
    site.rankrun("ps").run().assert_ok().assert_prints(&id).assert_prints("solver");
    drop(job);
    assert_eq!(site.rankrun("ps --json").run().json(), json!([]));
}

#[test]
fn ps_of_a_job_gives_each_ranks_pid_as_its_host_sees_it() {
    let Some(site) = Site::cluster(2) else { return };
    let job = solver(&site, "echo up $RANK $RANKRUN_HOST $$; [ $RANK = 1 ] || exec sleep 999");
    let rank = |line: &String| {
        let [_, rank, host, pid] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let state = if rank == "1" { "exited" } else { "running" };
        json!({"rank": rank.parse::<u32>().unwrap(), "host": host, "pid": pid.parse::<u32>().unwrap(), "state": state})
    };
    let expected = json!(Vec::from_iter(job.so_far().lines().iter().map(rank)));
    let without_usage = |mut ranks: serde_json::Value| {
        for rank in ranks.as_array_mut().unwrap().iter_mut().filter_map(|rank| rank.as_object_mut()) {
            rank.retain(|field, _| !["cpu_seconds", "memory_bytes"].contains(&&**field));
        }
        ranks
    };
    testkit::retry(|| match without_usage(site.rankrun("ps solver --json").run().json()) {
        listed if listed == expected => Ok(()),
        listed => Err(format!("{listed} is not {expected}")),
    });
}

#[test]
fn kill_ends_a_job_gracefully_and_returns_when_it_is_over() {
    let Some(site) = Site::cluster(2) else { return };
    let job = solver(&site, "sleep 999 & trap 'echo saved; exit' TERM; echo up; wait");
    site.rankrun("kill solver").run().assert_ok();
    assert!(site.processes().iter().all(|process| process.name != "sleep"));
    assert_eq!(job.finish().assert_status(143).count("saved"), 3);
    site.rankrun("kill solver").run().assert_fails(2, &["solver"]);
}

#[test]
fn kill_passes_on_a_signal_by_any_of_its_names() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = solver(&site, &format!("trap '' TERM; trap 'echo caught' USR1; echo up; {AWAIT_GO}"));
    for (round, name) in (1..).zip(["USR1", "SIGUSR1", "usr1", "10"]) {
        site.rankrun(&format!("kill solver --signal {name}")).run().assert_ok();
        job.await_lines("caught", 3 * round);
    }
    site.rankrun("kill solver --signal KILL").run().assert_ok();
    job.finish().assert_status(137);
}

#[test]
fn a_stopped_job_is_listed_and_can_be_killed() {
    let Some(site) = Site::cluster(2) else { return };
    let job = solver(&site, IDLE);
    job.signal(Signal::TSTP);
    eventually("it is stopped", || job.process().is_stopped());
    assert_eq!(site.rankrun("ps --json").run().json()[0]["state"], "stopped");
    site.rankrun("kill solver").run().assert_ok();
    job.finish().assert_status(143);
}

#[test]
fn a_job_whose_output_nobody_reads_can_be_looked_at_and_killed() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = site.rankrun("-H node[1-2] yes").start();
    job.await_until("flood", |so_far| so_far.out.len() > 1 << 20);
    site.rankrun("ps yes").run().assert_ok().assert_prints("node2");
    site.rankrun("stacks yes").run().assert_ok().assert_prints("write");
    site.rankrun("kill yes").run().assert_ok();
    job.await_exit();
}

#[test]
fn jobs_of_one_name_are_told_apart_by_id() {
    let Some(site) = Site::cluster(2) else { return };
    let _jobs = [solver(&site, IDLE), solver(&site, IDLE)];
    let listed = site.rankrun("ps --json").run().json();
    let ids = [0, 1].map(|index| listed[index]["id"].as_str().unwrap());
    site.rankrun("kill solver").run().assert_fails(2, &ids);
    site.rankrun("kill").args([ids[0]]).run().assert_ok();
    assert_eq!(site.rankrun("ps --json").run().json(), json!([listed[1]]));
}

#[test]
fn a_job_can_be_found_whatever_its_program_is_called() {
    let Some(site) = Site::cluster(1) else { return };
    for name in ["my solver", "löser", &"long".repeat(60), "line\nbreak", "a@b "] {
        site.write_script(name, IDLE);
        let mut job = site.rankrun("").args([format!("./{name}")]).start();
        job.await_output("up");
        let listed = site.rankrun("ps --json").run().json();
        site.rankrun("kill").args([listed[0]["name"].as_str().expect(name)]).run().assert_ok();
        job.finish().assert_status(143);
    }
}

#[test]
fn stacks_merges_equal_ranks_so_that_the_odd_one_stands_out() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    site.build_plain("programs/odd_one.c", "");
    let mut job = site.rankrun("-H node[1-2]:3 ./odd_one 4").start();
    job.await_lines("up", 6);
    eventually("all wait", || {
        site.processes().iter().all(|it| it.name != "odd_one" || it.status("State").unwrap().starts_with('S'))
    });
    let outcome = site.rankrun("stacks odd_one").run();
    outcome.assert_ok().assert_prints("ranks 0-3,5").assert_prints("rank 4");
    assert_eq!(["wait_for_work", "stuck_here"].map(|name| outcome.count(name)), [1, 1], "{outcome}");
}

#[test]
fn stacks_sees_through_a_wrapper_and_leaves_an_mpi_job_running() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let Some(()) = site.build(Mpi::OpenMpi4, "programs/quit.c") else { return };
    let mut job = site.rankrun("--name hung -H node[1-2]").script("./quit hang 1; true").start();
    job.await_output("stuck");
    site.rankrun("stacks hung").run().assert_ok().assert_prints("stuck_here").assert_prints("MPI_Barrier");
    assert!(site.processes().iter().all(|process| process.status("TracerPid").is_none_or(|pid| pid == "0")));
    job.signal(Signal::INT);
    job.finish().assert_status(130);
}

#[test]
fn another_user_cannot_see_or_reach_a_job() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = solver(&site, IDLE);
    assert_eq!(site.rankrun("ps --json").user(ORDINARY_USER).run().json(), json!([]));
    for command in ["ps", "kill", "stacks"] {
        site.rankrun(&format!("{command} solver")).user(ORDINARY_USER).run().assert_fails(2, &["solver"]);
    }
    assert!(job.is_running());
}

#[test]
fn doctor_shows_each_hosts_address_and_the_version() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let outcome = site.rankrun("doctor -H node[1-2]").run();
    outcome
        .assert_ok()
        .assert_prints("10.77.0.1")
        .assert_prints("10.77.0.2")
        .assert_prints(env!("CARGO_PKG_VERSION"));
    site.rankrun("doctor").run().assert_ok().assert_prints("head");
    site.assert_nothing_left();
}

#[test]
fn doctor_gives_every_failure_with_its_remedy_and_still_shows_the_healthy_host() {
    let Some(site) = Site::cluster(3) else { return };
    site.prepare("node2", &crate::addresses::firewall("ip daddr 127.0.0.1 accept", "reject with tcp reset"));
    site.prepare("node3", "mount -o remount,size=1m /dev/shm");
    let outcome = site.rankrun("doctor -H node[1-3],typo --start-timeout 8s").run();
    outcome.assert_status(125).assert_prints("10.77.0.1").assert_prints("/dev/shm");
    for (host, words) in [("node2", "Connection refused"), ("typo", "Could not resolve")] {
        let explains = |message: &String| [host, words, "help:"].iter().all(|part| message.contains(part));
        assert!(outcome.messages().iter().any(explains), "{outcome}");
    }
}

#[test]
fn verbose_explains_each_step_with_its_time_on_stderr() {
    let Some(site) = Site::cluster(1) else { return };
    let outcome = site.rankrun("-v -H node1 echo hi").run();
    let steps = outcome.assert_status(0).assert_stdout("hi\n").messages();
    let time = |step: &String| step.split(['[', 's']).nth(1).unwrap().trim().parse::<f64>().unwrap();
    assert!(steps.len() > 3 && steps.iter().map(time).is_sorted(), "{outcome}");
    assert!(steps.iter().any(|step| step.contains("node1")), "{outcome}");
}

#[test]
fn the_log_takes_a_filter_that_reaches_the_daemons_and_refuses_a_misspelt_one() {
    let site = Site::local();
    let run = |filter| site.rankrun("-n 1 true").env("RANKRUN_LOG", filter).run();
    let logged = run("rankrun_daemon=debug");
    logged.assert_status(0);
    assert!(
        logged.stderr().contains("rank 0 has pid") && !logged.stderr().contains("the ranks run"),
        "{logged}"
    );
    run("rankrun_deamon=debug").assert_fails(2, &["RANKRUN_LOG"]);
}
