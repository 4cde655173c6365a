//! Stdin and output across a snapshot: nothing is lost, and nothing comes twice.

use crate::harness::{Signal, Site, eventually};
use crate::{conclude, stop};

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

#[test]
fn output_that_a_stalled_reader_never_took_comes_after_the_restart() {
    let site = Site::local();
    let mut job = site.rankrun("--checkpoint-dir snaps seq 3000000").start();
    job.await_output("\n1000\n");
    job.signal(Signal::TERM);
    job.await_exit();
    let (first, second) = (job.finish(), site.rankrun("restart snaps").run());
    let (whole, first, second) = (numbers(3_000_000), &first.assert_status(75).out, &second.assert_ok().out);
    // The one write that the reader left half done is repeated.
    assert!(whole.as_bytes().starts_with(first) && whole.as_bytes().ends_with(second));
    assert!((whole.len()..whole.len() + (1 << 20)).contains(&(first.len() + second.len())));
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
