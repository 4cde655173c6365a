//! Stdin and output across a snapshot: nothing is lost, and nothing comes twice.

use testkit::{Signal, Site, eventually};

use crate::{conclude, count, counter, stop};

/// Reads a line, waits for a file, and then copies the rest.
const GATED: &str = r#"read -r first; echo "$first"; until [ -e gate ]; do sleep 0.02; done; cat"#;

fn numbers(count: u32) -> String {
    (1..=count).map(|number| format!("{number}\n")).collect()
}

#[test]
fn stdin_that_was_a_file_goes_on_where_it_was() {
    let site = Site::local();
    site.write("input", numbers(700_000));
    site.write_script("gated", GATED);
    let mut job = site.shell("exec rankrun --checkpoint-dir snaps ./gated <input").start();
    job.await_output("1\n");
    let first = stop(job);
    site.write("gate", "");
    let second = site.rankrun("restart snaps").run();
    assert!([&first.out[..], &second.assert_ok().out].concat() == numbers(700_000).as_bytes());
}

#[test]
fn stdin_that_the_ranks_had_not_read_is_in_the_snapshot() {
    let site = Site::local();
    let mut job = site.rankrun("-n 2 --stdin all --output out --checkpoint-dir snaps").script(GATED).start();
    // More than a rank's pipe holds. When this returns, all but the last pipeful has been taken.
    job.send(&numbers(100_000));
    job.send(&"\n".repeat(1 << 17));
    stop(job);
    site.write("gate", "");
    conclude(site.rankrun("restart snaps").start()).assert_ok();
    for rank in 0..2 {
        assert!(site.read(&format!("out/rank-{rank}.stdout")).trim_end() == numbers(100_000).trim_end());
    }
}

/// Stops a flood whose reader has stalled, and restarts it. Gives all that the two runs printed.
fn stalled_and_restarted(site: &Site, options: &str) -> Vec<u8> {
    let mut job = site.rankrun(&format!("{options} --checkpoint-dir snaps seq 1000000")).start();
    job.await_output("1000\n");
    job.signal(Signal::TERM);
    job.await_exit();
    let (first, second) = (job.finish(), site.rankrun("restart snaps").run());
    [&first.assert_status(75).out[..], &second.assert_ok().out].concat()
}

#[test]
fn output_that_a_stalled_reader_never_took_comes_after_the_restart_with_its_labels() {
    let labelled: String = numbers(1_000_000).lines().map(|line| format!("[0] {line}\n")).collect();
    assert!(stalled_and_restarted(&Site::local(), "--label") == labelled.as_bytes());
}

#[test]
fn a_stalled_pipe_of_another_user_is_continued_to_the_byte() {
    assert!(stalled_and_restarted(&Site::local().unprivileged(), "") == numbers(1_000_000).as_bytes());
}

#[test]
fn a_stalled_socket_is_continued_to_the_byte() {
    let site = Site::local();
    let script = "import socket, subprocess, sys
ours, its = socket.socketpair()
job = subprocess.Popen('rankrun --checkpoint-dir snaps seq 1000000'.split(), stdout=its)
its.close(); first = ours.recv(1); job.terminate(); job.wait()
sys.stdout.buffer.write(first + ours.makefile('rb').read())";
    site.write("reader.py", script);
    let outcome = site.shell("python3 reader.py && rankrun restart snaps").run();
    assert!(outcome.assert_status(0).out == numbers(1_000_000).as_bytes());
}

/// Pipes what `source` prints into [`GATED`], and stops that after the first line.
fn stop_in_pipeline(site: &Site, source: &str) -> String {
    let job = "rankrun --checkpoint-dir snaps --resume ./gated".to_owned();
    site.write_script("gated", GATED);
    let mut first = site.shell(&format!("{source} | {job}")).start();
    first.await_output("1\n");
    site.rankrun("checkpoint ./snaps --term").run().assert_ok();
    first.finish().assert_status(75);
    site.write("gate", "");
    job
}

#[test]
fn the_same_pipeline_again_goes_on_where_it_was_in_each_later_run() {
    let site = Site::local();
    // More than a launcher remembers, and then a rank that stops reading twice.
    let script = "head -c 20000000 >part1; echo one; until [ -e gate1 ]; do sleep 0.02; done
        head -c 3000000 >part2; echo two; until [ -e gate2 ]; do sleep 0.02; done; cat >part3";
    site.write_script("reader", script);
    let command = "seq 4000000 | rankrun --checkpoint-dir snaps --resume ./reader";
    for (word, gate) in [("one", "gate1"), ("two", "gate2")] {
        let mut job = site.shell(command).start();
        job.await_output(word);
        site.rankrun("checkpoint ./snaps --term").run().assert_ok();
        job.finish().assert_status(75);
        site.write(gate, "");
    }
    site.shell(command).run().assert_ok();
    assert!(["part1", "part2", "part3"].map(|part| site.read(part)).concat() == numbers(4_000_000));
}

#[test]
fn a_pipeline_that_changes_behind_its_start_is_refused_and_the_snapshot_stays_good() {
    let site = Site::local();
    site.write("input", numbers(700_000));
    let job = stop_in_pipeline(&site, "cat input");
    for source in ["sed s/^5000$/five/ input", "head -2000 input"] {
        site.shell(&format!("{source} | {job}")).run().assert_fails(125, &["does not repeat", "help:"]);
    }
    let rest = site.shell(&format!("{job} <input")).run();
    assert!(rest.assert_status(0).out == numbers(700_000).as_bytes()[2..]);
}

#[test]
fn a_short_stdin_that_comes_again_is_skipped_with_a_word() {
    let site = Site::local();
    let mut job = counter(&site, "");
    count(&mut job, 1);
    stop(job);
    let mut job = site.rankrun("restart snaps").start();
    job.send("word1\n");
    job.await_message("skipped the first 6 bytes");
    count(&mut job, 2);
    conclude(job).assert_status(0).assert_stdout("2 word2\nend\n");
}

#[test]
fn the_writer_of_a_pipeline_that_the_job_has_had_in_full_is_not_cut_off() {
    let site = Site::local();
    let rank = "cat >/dev/null; echo ready; until [ -e gate ]; do sleep 0.02; done";
    site.write_script("rank", rank);
    let mut job = site.shell("seq 100000 | rankrun --checkpoint-dir snaps ./rank").start();
    job.await_output("ready");
    site.rankrun("checkpoint ./snaps --term").run().assert_ok();
    job.finish().assert_status(75);
    site.shell("{ seq 100000 && touch gate; } | rankrun restart snaps").run().assert_ok();
}

#[test]
fn a_job_that_needs_no_more_stdin_does_not_wait_for_its_pipeline() {
    let site = Site::local();
    let script = "read -r line; echo ready; until [ -e gate ]; do sleep 0.02; done; echo end";
    let mut job = site.rankrun("--checkpoint-dir snaps").script(script).start();
    job.send("first line\n");
    job.await_output("ready");
    stop(job);
    site.write("gate", "");
    let mut job = site.rankrun("restart snaps").start();
    job.send("first");
    job.finish().assert_ok().assert_stdout("end\n");
    site.shell("rankrun restart snaps --force <&-").run().assert_ok().assert_stdout("end\n");
}

#[test]
fn a_flood_is_cut_and_continued_to_the_byte() {
    let site = Site::local();
    let mut job = site.shell("exec rankrun --checkpoint-dir snaps sh -c 'seq 3000000; cat' >out").start();
    eventually("output has begun", || site.path("out").metadata().is_ok_and(|file| file.len() > 0));
    job.send("");
    stop(job);
    site.shell("rankrun restart snaps >>out </dev/null").run().assert_ok();
    assert!(site.read("out") == numbers(3_000_000));
}

#[test]
fn a_ranks_terminal_is_still_one_after_a_restart() {
    let site = Site::local();
    let script = "printf 'name? '; read -r name; [ -t 1 ] && echo \"hello, $name\"";
    let mut job = site.rankrun("--checkpoint-dir snaps").script(script).on_terminal().start();
    job.await_output("name? ");
    job.signal(Signal::TERM);
    job.finish().assert_status(75);
    let mut job = site.rankrun("restart snaps").on_terminal().start();
    job.send("Ada\n");
    job.finish().assert_ok().assert_prints("hello, Ada");
}

#[test]
fn a_stdin_file_that_has_changed_is_refused_or_named() {
    let site = Site::local();
    site.write("input", numbers(700_000));
    site.write_script("gated", GATED);
    let mut job = site.shell("exec rankrun --checkpoint-dir file ./gated <input").start();
    job.await_output("1\n");
    stop(job);
    site.write("gate", "");
    site.shell("touch input; rankrun restart file").run().assert_fails(0, &["input, which has changed"]);
    site.shell("seq 5 >input; rankrun restart file --force").run().assert_fails(125, &["input", "shorter"]);
}

#[test]
fn a_job_is_saved_when_its_reader_dies_or_its_time_is_up() {
    let site = Site::local();
    let script = "{ rankrun --checkpoint-dir piped yes; echo $? >status; } | head -1; cat status";
    site.shell(script).run().assert_stdout("y\n75\n").assert_says("saved the job as snapshot 1");
    site.rankrun("--checkpoint-dir timed --timeout 3s sleep 999")
        .run()
        .assert_fails(124, &["snapshot 1", "--timeout"]);
}

#[test]
fn a_host_whose_ranks_had_stopped_reading_does_not_hold_up_stdin_after_a_restart() {
    let Some(site) = Site::cluster(2) else { return };
    let script = "[ $RANK = 0 ] || exit 0; echo ready; wc -c";
    let mut job = site.rankrun("-v -H node[1-2] --stdin all --checkpoint-dir snaps").script(script).start();
    job.await_output("ready");
    job.await_message("rank 1 exited");
    stop(job);
    site.shell("head -c 4000000 /dev/zero | rankrun restart snaps")
        .run()
        .assert_ok()
        .assert_stdout("4000000\n");
}
