//! The job's own files, when it has run on beyond its snapshot.

use crate::harness::{Job, Signal, Site};
use crate::{Named, conclude, stop};

/// Saves a job that has written `a` through `script`, lets it write `b`, and kills it.
fn overrun(site: &Site, script: &str) {
    let mut job = site.named("--name JOB --checkpoint-dir snaps").script(script).start();
    write(&mut job, "a");
    site.named("checkpoint JOB").run().assert_ok();
    write(&mut job, "b");
    job.signal(Signal::KILL);
    job.finish();
    site.assert_nothing_left();
}

fn write(job: &mut Job, word: &str) {
    job.send(&format!("{word}\n"));
    job.await_output(&format!("wrote {word}"));
}

const APPENDER: &str = r#"exec 3>>log; while read -r word; do echo "$word" >&3; echo "wrote $word"; done"#;

#[test]
fn a_log_is_cut_back_and_what_is_cut_off_is_never_pruned() {
    let site = Site::local().unprivileged();
    overrun(&site, APPENDER);
    let mut job = site.rankrun("restart snaps --keep 1").start();
    write(&mut job, "c");
    assert!(stop(job).messages()[0].contains("work/log, whose last 2 bytes are kept as"));
    assert_eq!(site.read("log"), "a\nc\n");
    site.shell("find snaps/cut-off -type f -exec cat {} +").run().assert_stdout("b\n");
}

#[test]
fn a_file_that_was_changed_in_place_is_named_before_the_job_resumes() {
    let site = Site::local();
    overrun(
        &site,
        r#"exec 3<>state; while read -r word; do echo "$word" 1<>state; echo "wrote $word"; done"#,
    );
    conclude(site.rankrun("restart snaps").start()).assert_fails(0, &["changed in place", "work/state"]);
}

#[test]
fn a_log_that_has_shrunk_or_gone_is_refused_by_name() {
    let site = Site::local();
    overrun(&site, APPENDER);
    for harm in [": >log", "rm log"] {
        site.shell(&format!("{harm}; rankrun restart snaps"))
            .run()
            .assert_fails(125, &["cannot restart", "work/log"]);
    }
    site.assert_nothing_left();
}

#[test]
fn a_program_that_was_rebuilt_is_refused_by_name() {
    let site = Site::local();
    site.shell("cp /bin/cat program").run().assert_ok();
    let mut job = site.rankrun("--checkpoint-dir snaps ./program").start();
    job.send("ready\n");
    job.await_output("ready");
    stop(job);
    site.shell("cp /bin/tac program; rankrun restart snaps").run().assert_fails(125, &["work/program"]);
    site.shell("cp /bin/cat program; echo again | rankrun restart snaps")
        .run()
        .assert_ok()
        .assert_stdout("again\n");
}
