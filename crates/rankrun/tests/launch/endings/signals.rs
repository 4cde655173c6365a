//! Signals to the launcher, and time limits.

use testkit::{Job, Signal, Site, eventually};

use crate::{AWAIT_GO, IDLE, outlast_the_host_timeout, short_host_timeout};

/// A rank that runs `action` on SIGTERM. A child that it forked after `up` could miss that signal, and would stay.
fn trapping(action: &str) -> String {
    format!("sleep 999 & trap '{action}' TERM; echo up; while :; do wait; sleep 999 & done")
}

fn started(site: &Site, options: &str, script: &str) -> Job {
    let mut job = site.rankrun(&format!("-n 4 {options}")).script(script).start();
    job.await_lines("up", 4);
    job
}

#[test]
fn a_signal_that_stops_rankrun_gives_128_plus_its_number() {
    let Some(site) = Site::cluster(2) else { return };
    for signal in [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT] {
        let job = started(&site, "-H node[1-2]", IDLE);
        job.signal(signal);
        job.finish().assert_status(128 + signal.as_raw());
        site.assert_nothing_left();
    }
}

#[test]
fn ranks_that_trap_sigterm_get_the_time_to_save_their_work() {
    let Some(site) = Site::cluster(2) else { return };
    let saving = trapping(&format!("echo saving; {AWAIT_GO}; echo saved; exit 0"));
    let mut job = started(&site, "-H node[1-2] --grace 1h", &saving);
    job.signal(Signal::INT);
    job.await_lines("saving", 4);
    site.write("go", "");
    assert_eq!(job.finish().assert_status(130).count("saved"), 4);
}

#[test]
fn a_program_behind_a_wrapper_gets_the_grace_period_too() {
    let site = Site::local();
    site.write_script("program", &trapping(&format!("echo saving; {AWAIT_GO}; echo saved; exit 0")));
    let mut job = started(&site, "--grace 1h", "./program; echo the wrapper lived");
    job.signal(Signal::TERM);
    job.await_lines("saving", 4);
    eventually("the wrappers have died", || {
        site.processes().iter().all(|it| !it.command.starts_with("sh -c"))
    });
    site.write("go", "");
    assert_eq!(job.finish().assert_status(143).count("saved"), 4);
}

#[test]
fn the_survivors_of_a_failure_get_the_grace_period() {
    let site = Site::local();
    let failing = format!("sh -c '{AWAIT_GO}; exit 3'");
    let arguments = format!("--grace 1h -n 2 sh -c \"{}\" : -n 1 {failing}", trapping("echo saved; exit"));
    let mut job = site.rankrun(&arguments).start();
    job.await_lines("up", 2);
    site.write("go", "");
    assert_eq!(job.finish().assert_status(3).count("saved"), 2);
}

#[test]
fn ranks_that_ignore_sigterm_are_killed_after_the_grace_period() {
    let site = Site::local();
    let job = started(&site, "--grace 200ms", &format!("trap '' TERM; {IDLE}"));
    job.signal(Signal::TERM);
    job.finish().assert_status(143);
    site.assert_nothing_left();
}

#[test]
fn a_second_ctrl_c_kills_at_once() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = started(&site, "-H node[1-2] --grace 1h", &trapping("echo not yet"));
    job.signal(Signal::INT);
    job.await_lines("not yet", 4);
    job.signal(Signal::INT);
    job.finish().assert_status(130);
    site.assert_nothing_left();
}

#[test]
fn a_stopped_rank_is_ended_without_waiting_out_the_grace_period() {
    let site = Site::local();
    let job = started(&site, "--grace 1h", "echo up; kill -STOP $$");
    eventually("the ranks are stopped", || site.processes().iter().filter(|it| it.is_stopped()).count() == 4);
    job.signal(Signal::TERM);
    job.finish().assert_status(143);
}

#[test]
fn sigusr1_and_sigusr2_reach_every_rank() {
    let Some(site) = Site::cluster(2) else { return };
    let script = format!("trap 'echo one' USR1; trap 'echo two' USR2; echo up; {AWAIT_GO}");
    let mut job = started(&site, "-H head,node[1-2]", &script);
    job.signal(Signal::USR1);
    job.await_lines("one", 4);
    job.signal(Signal::USR2);
    job.await_lines("two", 4);
    site.write("go", "");
    job.finish().assert_ok().assert_lines(["up", "one", "two"].repeat(4));
}

#[test]
fn ctrl_z_stops_every_rank_and_is_not_taken_for_a_lost_host() {
    let Some(site) = Site::cluster(2) else { return };
    let options = format!("-H head,node[1-2] --stdin all {}", short_host_timeout());
    let mut job = started(&site, &options, "echo up; exec cat");
    let stopped = || site.processes().iter().filter(|it| it.name == "cat" && it.is_stopped()).count();
    eventually("all have become cat", || site.processes().iter().filter(|it| it.name == "cat").count() == 4);
    job.signal(Signal::TSTP);
    eventually("all are stopped", || stopped() == 4 && job.process().is_stopped());
    outlast_the_host_timeout();
    job.signal(Signal::CONT);
    job.send("again\n");
    job.close_stdin();
    assert_eq!(job.finish().assert_ok().count("again"), 4);
}

#[test]
fn a_launcher_under_sigstop_is_not_taken_for_a_lost_host() {
    let Some(site) = Site::cluster(2) else { return };
    let script = format!("echo up; {AWAIT_GO}; seq 100000");
    let job = started(&site, &format!("-H node[1-2] {}", short_host_timeout()), &script);
    job.signal(Signal::STOP);
    site.write("go", "");
    outlast_the_host_timeout();
    job.signal(Signal::CONT);
    assert_eq!(job.finish().assert_ok().count("100000"), 4);
}

#[test]
fn one_signal_that_is_sent_to_rankrun_and_to_its_group_counts_once() {
    let site = Site::local();
    let saving = trapping(&format!("echo saving; {AWAIT_GO}; echo saved; exit 0"));
    // `timeout` passes a signal on in both ways.
    site.write_script("rank", &saving);
    let mut job = site.shell("exec timeout 1h rankrun --grace 1h ./rank").start();
    job.await_output("up");
    job.signal(Signal::INT);
    job.await_output("saving");
    site.write("go", "");
    job.finish().assert_prints("saved");
}

#[test]
fn under_nohup_a_hangup_is_ignored() {
    let site = Site::local();
    let script = format!("trap \"echo still here\" USR1; echo up; {AWAIT_GO}");
    let mut job = site.shell(&format!("exec nohup rankrun sh -c '{script}'")).start();
    job.await_output("up");
    job.signal(Signal::HUP);
    job.signal(Signal::USR1);
    job.await_output("still here");
    site.write("go", "");
    job.finish().assert_ok();
}

#[test]
fn a_timeout_gives_124() {
    let Some(site) = Site::cluster(2) else { return };
    site.rankrun("-H node[1-2] --timeout 1s sleep 999").run().assert_fails(124, &["--timeout"]);
    site.assert_nothing_left();
}

#[test]
fn a_start_that_hangs_yields_to_ctrl_c_and_to_the_timeout() {
    let site = Site::local();
    site.write_script("silent-ssh", "touch called; exec sleep 999");
    let options = "-H a.invalid,b.invalid --ssh ./silent-ssh --start-timeout 1h";
    let job = site.rankrun(&format!("{options} true")).start();
    eventually("ssh has been called", || site.path("called").exists());
    job.signal(Signal::INT);
    job.finish().assert_status(130);
    site.rankrun(&format!("{options} --timeout 500ms true")).run().assert_status(124);
    site.assert_nothing_left();
}

#[test]
fn a_flood_does_not_hold_up_ctrl_c_even_if_nobody_reads() {
    let Some(site) = Site::cluster(2) else { return };
    for is_read in [true, false] {
        let mut job = site.rankrun("-H node[1-2]:2 --grace 1h yes").start();
        job.await_until("flood", |so_far| so_far.out.len() > 1 << 20);
        job.signal(Signal::INT);
        if !is_read {
            job.await_exit();
        }
        job.finish().assert_status(130);
        site.assert_nothing_left();
    }
}

#[test]
fn a_timeout_ends_a_job_whose_output_nobody_reads() {
    let site = Site::local();
    let mut job = site.rankrun("-n 2 --timeout 1s").script("yes & yes >&2").start();
    job.await_exit();
    job.finish().assert_status(124);
    site.assert_nothing_left();
}

#[test]
fn a_reader_that_leaves_ends_the_job() {
    let Some(site) = Site::cluster(2) else { return };
    let outcome = site.shell("set -o pipefail; rankrun -H node[1-2]:2 --grace 1h yes | head -1").run();
    outcome.assert_status(141).assert_stdout("y\n");
    site.assert_nothing_left();
}

#[test]
fn the_time_for_which_a_starting_job_is_stopped_does_not_count_against_its_hosts() {
    let Some(site) = Site::cluster(1) else { return };
    site.write_script("shell", &format!(r#"touch called; {AWAIT_GO}; exec ssh "$@""#));
    let limit = format!("--start-timeout {}", crate::HOST_TIMEOUT.as_secs());
    let job = site.rankrun(&format!("-H node1 --ssh ./shell {limit} echo up")).start();
    eventually("ssh has been called", || site.path("called").exists());
    job.signal(Signal::TSTP);
    eventually("it is stopped", || job.process().is_stopped());
    site.write("go", "");
    outlast_the_host_timeout();
    job.signal(Signal::CONT);
    job.finish().assert_ok().assert_stdout("up\n");
}
