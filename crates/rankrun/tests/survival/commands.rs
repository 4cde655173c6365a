//! `checkpoint`, `restart`, `inspect` and the options of a checkpointable job.

use std::os::unix::fs::PermissionsExt;

use testkit::{Signal, Site, eventually};

use crate::{COUNTER, Named, conclude, count, counter, snapshots, stop};

#[test]
fn a_job_runs_on_after_a_snapshot_and_can_go_back_to_it() {
    let site = Site::local().unprivileged();
    let mut job = counter(&site, "");
    count(&mut job, 1);
    site.named("checkpoint JOB").run().assert_ok().assert_prints("snapshot 1 ");
    count(&mut job, 2);
    site.named("checkpoint JOB --term").run().assert_ok().assert_prints("snapshot 2 ");
    job.finish().assert_status(75).assert_stdout("ready\n1 word1\n2 word2\n");
    site.assert_nothing_left();

    for (option, next) in [("", 3), ("--seq 1 --force", 2)] {
        let mut job = site.rankrun(&format!("restart snaps {option}")).start();
        count(&mut job, next);
        conclude(job).assert_ok().assert_stdout(&format!("{next} word{next}\nend\n"));
    }
    site.assert_nothing_left();
}

#[test]
fn a_restarted_job_keeps_its_name_and_options_through_ten_lives() {
    let site = Site::local().unprivileged();
    stop(counter(&site, "--label --keep 3"));
    for life in 1..=10 {
        let mut job = site.rankrun("restart snaps").start();
        count(&mut job, life);
        site.named("checkpoint JOB --term").run().assert_ok();
        job.finish().assert_status(75).assert_stdout(&format!("[0] {life} word{life}\n"));
    }
    assert_eq!(snapshots(&site), [9, 10, 11]);
    site.assert_nothing_left();
}

#[test]
fn the_clock_and_a_signal_take_snapshots_and_only_the_newest_stay() {
    let site = Site::local();
    let mut job = counter(&site, "--checkpoint-signal USR1");
    job.signal(Signal::USR1);
    eventually("the signal has taken a snapshot", || snapshots(&site) == [1]);
    count(&mut job, 1);
    stop(job);

    let mut job = site.rankrun("restart snaps --checkpoint-every 50ms").start();
    eventually("the clock has taken some", || snapshots(&site).last() > Some(&6));
    count(&mut job, 2);
    conclude(job).assert_ok();
    assert_eq!(snapshots(&site).len(), 2);
}

#[test]
fn the_directory_reaches_the_job_from_another_host() {
    let Some(site) = Site::cluster(1) else { return };
    let job = counter(&site, "");
    site.named("checkpoint JOB").on("node1").run().assert_fails(2, &["no running job"]);
    site.rankrun("checkpoint snaps --term").on("node1").run().assert_ok().assert_prints("snapshot 1 ");
    job.finish().assert_status(75);
    site.rankrun("checkpoint snaps").on("node1").run().assert_fails(125, &["no job is running"]);
}

#[test]
fn requests_that_come_together_are_all_served() {
    let site = Site::local();
    let job = counter(&site, "");
    let callers: Vec<_> = (0..6).map(|_| site.named("checkpoint JOB").start()).collect();
    callers.into_iter().for_each(|caller| _ = caller.finish().assert_status(0).assert_prints("is durable"));
    conclude(job).assert_ok();
}

#[test]
fn a_job_without_a_directory_says_that_checkpoints_are_not_enabled() {
    let site = Site::local();
    let mut job = site.rankrun("--name plain").script(COUNTER).start();
    job.await_output("ready");
    site.rankrun("checkpoint plain").run().assert_fails(125, &["not enabled", "--checkpoint-dir"]);
    conclude(job).assert_ok();
    site.rankrun("--checkpoint-every 1m true").run().assert_fails(2, &["--checkpoint-dir"]);
}

#[test]
fn resume_starts_afresh_then_goes_on_then_finds_the_job_finished() {
    let site = Site::local();
    let resume = |ranks| site.rankrun(&format!("-n {ranks} --checkpoint-dir snaps --resume")).script(COUNTER);
    let mut job = counter(&site, "--resume");
    count(&mut job, 1);
    stop(job);
    resume(2).run().assert_fails(125, &["another command line", "saved: -n 1", "given: -n 2"]);

    let mut job = resume(1).start();
    count(&mut job, 2);
    conclude(job).assert_fails(0, &["6 bytes of stdin already"]).assert_stdout("2 word2\nend\n");
    resume(1).run().assert_fails(0, &["already run to its end"]).assert_stdout("");
    site.rankrun("restart snaps").run().assert_fails(125, &["already run to its end", "--force"]);
}

#[test]
fn resume_knows_a_job_that_finished_before_its_first_snapshot() {
    let site = Site::local();
    let resume = |word| site.rankrun(&format!("--checkpoint-dir snaps --resume echo {word}")).run();
    resume("once").assert_ok().assert_stdout("once\n");
    resume("once").assert_fails(0, &["already run to its end"]).assert_stdout("");
    resume("other").assert_fails(125, &["another command line"]);
}

#[test]
fn a_directory_serves_one_job_and_a_fresh_run_does_not_mix_with_an_old_one() {
    let site = Site::local();
    let job = counter(&site, "");
    site.named("checkpoint JOB").run().assert_ok();
    site.rankrun("--checkpoint-dir snaps true").run().assert_fails(125, &["in use by another job"]);
    site.rankrun("restart snaps").run().assert_fails(125, &["in use by another job"]);
    site.shell("cp -a snaps copy && rankrun restart copy").run().assert_fails(125, &["running already"]);
    stop(job);
    site.rankrun("--checkpoint-dir snaps true").run().assert_fails(125, &["earlier run", "--resume"]);
    assert_eq!(snapshots(&site), [1, 2]);
}

#[test]
fn inspect_gives_the_documented_keys_and_snapshots_are_private() {
    let site = Site::local();
    stop(counter(&site, "-n 2 --stdin all --checkpoint-compress"));
    let listed = site.rankrun("inspect snaps --verify --json").run().json();
    assert_eq!(
        (&listed[0]["seq"], &listed[0]["ranks"], &listed[0]["complete"]),
        (&1.into(), &2.into(), &true.into())
    );
    assert!(listed[0]["bytes"].as_u64() > Some(0) && listed[0]["created"].as_str().unwrap().ends_with('Z'));
    for path in ["snaps", "snaps/snapshot-000001/manifest", "snaps/snapshot-000001/part-0"] {
        assert_eq!(site.path(path).metadata().unwrap().permissions().mode() & 0o077, 0, "{path}");
    }
    site.rankrun("inspect nowhere").run().assert_fails(125, &["nowhere"]);
    site.rankrun("restart snaps --seq 7").run().assert_fails(125, &["snapshot-000007"]);
}

#[test]
fn a_restarted_job_can_be_listed_examined_and_ended() {
    let site = Site::local().unprivileged();
    let mut job = site
        .named("-n 2 --name JOB --checkpoint-dir snaps")
        .script(r#"[ $RANK = 1 ] || { setsid sleep 999 & echo ready; cat; }"#)
        .start();
    job.await_output("ready");
    eventually("rank 1 has exited", || site.named("ps JOB --json").run().json()[1]["state"] == "exited");
    stop(job);

    let mut job = site.rankrun("restart snaps").start();
    job.send("back\n");
    job.await_output("back");
    let ranks = site.named("ps JOB --json").run().json();
    assert_eq!((&ranks[0]["state"], &ranks[1]["state"]), (&"running".into(), &"exited".into()));
    site.named("stacks JOB").run().assert_ok().assert_prints("rank 0: cat");
    site.named("kill JOB").run().assert_ok();
    job.finish().assert_status(143);
    site.assert_nothing_left();
}

#[test]
fn bindings_are_made_anew_within_what_the_new_host_allows() {
    let site = Site::local();
    let script = "echo ready; read -r _; grep Cpus_allowed_list /proc/self/status";
    let mut job = site.rankrun("--bind-to core --checkpoint-dir snaps").script(script).start();
    job.await_output("ready");
    stop(job);
    let last = *sys::process::allowed_cpus().unwrap().last().unwrap();
    site.shell(&format!("echo | taskset -c {last} rankrun restart snaps"))
        .run()
        .assert_ok()
        .assert_stdout(&format!("Cpus_allowed_list:\t{last}\n"));
}

#[test]
fn resuming_compares_variables_and_sees_through_links() {
    let site = Site::local();
    stop(counter(&site, "-x RATE=1"));
    let resume = |options: &str| {
        conclude(site.rankrun(&format!("--checkpoint-dir snaps --resume {options}")).script(COUNTER).start())
    };
    resume("-x RATE=2").assert_fails(125, &["another command line", "changed: RATE"]);
    std::os::unix::fs::symlink(".", site.path("link")).unwrap();
    resume("-x RATE=1 --wdir link").assert_ok().assert_stdout("end\n");
}

#[test]
fn a_restart_puts_the_most_ranks_where_the_most_slots_are() {
    let Some(site) = Site::cluster(3) else { return };
    let mut job =
        site.rankrun("-H node1:3,node2:1 --checkpoint-dir snaps").script("echo up; sleep 999").start();
    job.await_lines("up", 4);
    stop(job);
    let mut job = site.rankrun("restart snaps -H node1:1,node3:3 -v").start();
    ["node3 (ranks 0-2) started", "node1 (rank 3) started", "ranks run"]
        .into_iter()
        .for_each(|step| job.await_message(step));
    stop(job);
}

#[test]
fn a_hangup_saves_the_job_and_stops_it() {
    let site = Site::local();
    let job = counter(&site, "");
    job.signal(Signal::HUP);
    job.finish().assert_status(75).assert_says("rankrun restart");
    assert_eq!(snapshots(&site), [1]);
}

#[test]
fn restart_takes_a_snapshots_own_directory_and_leaves_others_alone() {
    let site = Site::local();
    let mut job = counter(&site, "");
    site.named("checkpoint JOB").run().assert_ok();
    count(&mut job, 1);
    stop(job);
    site.rankrun("inspect snaps/snapshot-000001").run().assert_ok().assert_prints("sh -c 'n=0;");
    site.rankrun("restart snaps/snapshot-000001 --seq 2").run().assert_fails(2, &["snapshot 1", "--seq"]);
    let mut job = site.rankrun("restart snaps/snapshot-000001").start();
    count(&mut job, 1);
    conclude(job).assert_ok();

    site.write("other/file", "");
    site.rankrun("restart other").run().assert_fails(125, &["has no snapshots"]);
    site.rankrun("restart other/file").run().assert_fails(125, &["is not a directory"]);
    site.rankrun("--checkpoint-dir other/file true").run().assert_fails(125, &["is not a directory"]);
    site.shell("ls other").run().assert_stdout("file\n");
}

#[test]
fn a_restart_keeps_the_timeout_until_it_is_lifted() {
    let site = Site::local();
    stop(counter(&site, "--timeout 1h"));
    site.rankrun("restart snaps --timeout 2s").run().assert_fails(124, &["snapshot 2"]);
    site.rankrun("restart snaps").run().assert_fails(124, &["snapshot 3"]);
    let script = "{ sleep 3; echo late; } | rankrun restart snaps --timeout none";
    site.shell(script).run().assert_ok().assert_stdout("1 late\nend\n");
}
