//! Checkpoint hooks, from C and from Python.

use testkit::{Outcome, Site};

use crate::{build, with_python};

const PROGRAMS: [&str; 2] = ["./hooks", "python hooks.py"];

fn round(sequel: &str) -> String {
    format!("before top\nbefore bottom\nafter bottom {sequel}\nafter top {sequel}\n")
}

/// Runs the program through a snapshot of its own, one that its hook refuses, and one that stops it.
fn until_stopped(site: &Site, options: &str, program: &str) -> Option<()> {
    build(site, "hooks")?;
    let line = format!("exec rankrun --checkpoint-dir snaps -x WORD=! {options} {program}");
    let mut job = with_python(site, &line)?.start();
    job.await_output("up fresh");
    site.write("refuse", "");
    site.rankrun("checkpoint snaps").run().assert_fails(125, &["rank 0", "the database is busy"]);
    std::fs::remove_file(site.path("refuse")).unwrap();
    site.rankrun("checkpoint snaps --term").run().assert_ok();
    let refused = "before top\nbefore bottom\nafter top continued\n";
    job.finish()
        .assert_status(75)
        .assert_prints(&format!("{}up fresh\n{refused}before top\nbefore bottom\n", round("continued")));
    Some(())
}

fn restarted(site: &Site, last_words: &str) -> Outcome {
    let mut job = site.rankrun("restart snaps").start();
    job.await_output(last_words);
    site.write("end", "");
    job.finish()
}

#[test]
fn a_program_saves_itself_and_starts_afresh_from_its_files() {
    for program in PROGRAMS {
        let site = Site::local();
        let Some(()) = until_stopped(&site, "--checkpoint-mode app", program) else { return };
        restarted(&site, "up saved").assert_ok().assert_prints(&format!("{}up saved\n", round("continued")));
    }
}

#[test]
fn hooks_on_the_librarys_thread_hear_of_a_restart_with_its_environment() {
    for program in PROGRAMS {
        let site = Site::local();
        site.write("thread", "");
        let Some(()) = until_stopped(&site, "", program) else { return };
        restarted(&site, "top restarted")
            .assert_ok()
            .assert_prints("after bottom restarted!\nafter top restarted!\n");
    }
}

#[test]
fn an_exception_in_a_hook_after_a_snapshot_is_raised_at_the_safe_point() {
    let site = Site::local();
    let program = "
import rankrun, sys
from checks import raises
job = rankrun.Job.current()
job.on_save(lambda directory: None)
for hook, kind in (lambda _: 1 / 0, rankrun.HookError), (lambda _: sys.exit(), SystemExit):
    hooks = job.add_hooks(after=hook)
    job.request_snapshot()
    with raises(kind) as caught:
        while job.safe_point() is None:
            pass
    print(type(caught[0].__cause__).__name__, job.remove_hooks(hooks))
";
    site.write("after.py", program);
    let line = "rankrun --checkpoint-dir snaps --checkpoint-mode app python after.py";
    let Some(launch) = with_python(&site, line) else { return };
    launch.run().assert_ok().assert_stdout("ZeroDivisionError True\nNoneType True\n");
}
