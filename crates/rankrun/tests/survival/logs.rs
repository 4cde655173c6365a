//! Output that is in files goes back with the job: redirected stdout and stderr, and the files of `--output`.

use testkit::{Job, Signal, Site, eventually};

use crate::{conclude, stop};

/// Prints each line of its stdin as `printf` would, and fails at `fail` the first time.
const PRINTER: &str = r#"while read -r text; do
    if [ "$text" != fail ]; then printf "$text"; elif mkdir "$TEST_SITE/failed" 2>/dev/null; then echo trace >&2; exit 3; fi
done"#;

fn site() -> Site {
    let site = Site::local();
    site.write_script("printer", PRINTER);
    site
}

/// Starts a [`PRINTER`], or resumes it. `rest` has options and redirections.
fn printer(site: &Site, rest: &str) -> Job {
    site.shell(&format!("exec rankrun --checkpoint-dir snaps --resume {rest} ./printer")).start()
}

/// Has the job print `text`, and waits until `file` ends with that.
#[track_caller]
fn print(site: &Site, job: &mut Job, text: &str, file: &str) {
    job.send(&format!("{}\n", text.replace('\n', "\\n")));
    let has_it = || std::fs::read_to_string(site.path(file)).is_ok_and(|all| all.ends_with(text));
    eventually(&format!("{file} ends with {text:?}"), has_it);
}

fn save(site: &Site) {
    site.rankrun("checkpoint ./snaps").run().assert_ok();
}

fn crash(site: &Site, job: Job) {
    job.signal(Signal::KILL);
    job.finish();
    eventually("the job is gone", || site.processes().is_empty());
}

/// Runs a job that prints `one` to `file`, is saved, prints `lost` and is killed.
fn crash_after_snapshot(site: &Site, rest: &str, file: &str) {
    let mut job = printer(site, rest);
    print(site, &mut job, "one\n", file);
    save(site);
    print(site, &mut job, "lost\n", file);
    crash(site, job);
}

/// Lets a restarted job print `two`, and end.
fn finish(mut job: Job) {
    job.send("two\\n\n");
    conclude(job).assert_status(0);
}

fn without_messages(text: &str) -> String {
    text.split_inclusive('\n').filter(|line| !line.starts_with("rankrun: ")).collect()
}

fn cut_off(site: &Site) -> String {
    site.shell("cat snaps/cut-off/*").run().stdout().into_owned()
}

#[test]
fn a_log_loses_what_came_after_the_snapshot_and_keeps_the_lines_of_others() {
    let site = site();
    site.write("log", "before\n");
    let mut job = printer(&site, ">>log");
    print(&site, &mut job, "one\n", "log");
    save(&site);
    for other in ["between", "after"] {
        print(&site, &mut job, "lost\n", "log");
        site.shell(&format!("echo {other} >>log")).run().assert_ok();
    }
    crash(&site, job);
    finish(site.shell("exec rankrun restart snaps >>log").start());
    assert_eq!(site.read("log"), "before\none\nbetween\nafter\ntwo\n");
    assert_eq!(cut_off(&site), "lost\nlost\n");
}

#[test]
fn a_log_that_the_shell_empties_gets_its_earlier_output_again_each_time() {
    let site = site();
    crash_after_snapshot(&site, ">log", "log");
    let mut job = printer(&site, ">log");
    print(&site, &mut job, "more\n", "log");
    stop(job);
    finish(site.shell("exec >log; echo requeued; rankrun restart snaps; echo done").start());
    assert_eq!(site.read("log"), "requeued\none\nmore\ntwo\ndone\n");
}

#[test]
fn a_run_that_finds_the_job_finished_leaves_its_log_whole() {
    let site = site();
    finish(printer(&site, ">log"));
    for redirection in [">log", ">>log"] {
        printer(&site, redirection).finish().assert_fails(0, &["nothing to resume"]);
        assert_eq!(site.read("log"), "two\n");
    }
}

#[test]
fn another_file_or_a_pipe_gets_nothing_again_and_the_old_log_stays() {
    let site = site();
    crash_after_snapshot(&site, ">log", "log");
    let mut job = printer(&site, "");
    job.send("piped\\n\n");
    job.await_output("piped");
    stop(job).assert_stdout("piped\n");
    let mut job = printer(&site, ">other");
    print(&site, &mut job, "elsewhere\n", "other");
    stop(job);
    assert_eq!((site.read("log"), site.read("other")), ("one\nlost\n".into(), "elsewhere\n".into()));
    finish(printer(&site, ">>log"));
    assert_eq!(site.read("log"), "one\ntwo\n");
}

#[test]
fn a_recovery_keeps_a_labelled_line_whole_and_says_where_the_traceback_is() {
    let site = site();
    let mut job = printer(&site, "--no-rollback ../failed --label --max-restarts 1 >log 2>&1");
    print(&site, &mut job, "one\n", "log");
    print(&site, &mut job, "tw", "log");
    save(&site);
    job.send("o\\n\nfail\nthree\\n\n");
    conclude(job).assert_status(0);
    let log = site.read("log");
    assert_eq!(without_messages(&log), "[0] one\n[0] two\n[0] three\n", "{log}");
    assert!(log.contains("going back to snapshot 1") && log.contains("snaps/cut-off/log."), "{log}");
    assert!(cut_off(&site).contains("[0] trace\n"));
}

#[test]
fn the_message_of_a_stop_does_not_split_a_line() {
    let site = site();
    let mut job = printer(&site, ">>log 2>&1");
    print(&site, &mut job, "one,", "log");
    job.signal(Signal::TERM);
    job.finish().assert_status(75);
    let mut job = site.shell("exec rankrun restart snaps >>log 2>&1").start();
    print(&site, &mut job, "two\n", "log");
    conclude(job).assert_status(0);
    assert_eq!(without_messages(&site.read("log")), "one,two\n");
    assert!(!site.path("snaps/cut-off").exists());
}

#[test]
fn a_line_that_waits_for_another_ranks_is_in_the_snapshot() {
    let site = Site::local();
    let script = "if [ $RANK = 0 ]; then printf 'be'; read -r _; echo gun; else until [ -s log ]; do sleep 0.02; done; echo other; touch said; fi";
    site.write_script("rank", script);
    let job = site.shell("exec rankrun -n 2 --label --checkpoint-dir snaps ./rank >log").start();
    eventually("both have written", || site.path("said").exists());
    stop(job);
    conclude(site.shell("exec rankrun restart snaps >log").start()).assert_ok();
    // Rank 0 has the floor only for so long.
    let log = site.read("log");
    assert!(["[0] begun\n[1] other\n", "[0] be\n[1] other\n[0] gun\n"].contains(&&*log), "{log}");
}

#[test]
fn an_earlier_snapshot_takes_the_log_further_back() {
    let site = site();
    let mut job = printer(&site, ">log");
    for line in ["one\n", "lost\n"] {
        print(&site, &mut job, line, "log");
        save(&site);
    }
    conclude(job).assert_ok();
    finish(site.shell("exec rankrun restart snaps --seq 1 --force >>log").start());
    assert_eq!(site.read("log"), "one\ntwo\n");
}

#[test]
fn without_a_snapshot_only_the_same_command_resumed_takes_its_output_back() {
    let site = site();
    let run = |options: &str, word: &str| {
        let command = format!("rankrun --checkpoint-dir snaps {options} sh -c 'echo {word}; false' >>log");
        site.shell(&command).run().assert_status(1);
        site.read("log")
    };
    assert_eq!(run("--max-restarts 2", "a"), "a\n");
    assert_eq!(run("--resume", "a"), "a\n");
    assert_eq!(run("", "a"), "a\na\n");
    assert_eq!(run("--resume", "b"), "a\na\nb\n");
}

#[test]
fn a_restart_that_fails_leaves_the_output_as_it_is() {
    let site = site();
    crash_after_snapshot(&site, ">log", "log");
    std::fs::remove_file(site.path("printer")).unwrap();
    site.shell("rankrun restart snaps >>log").run().assert_fails(125, &["printer"]);
    assert_eq!(site.read("log"), "one\nlost\n");
}

#[test]
fn a_job_whose_log_cannot_be_copied_says_so_once_and_runs_on() {
    let site = site();
    site.shell("mkdir -m 700 snaps; touch snaps/rankrun.streams").run().assert_ok();
    let mut job = printer(&site, ">log");
    print(&site, &mut job, "one\n", "log");
    print(&site, &mut job, "more\n", "log");
    assert_eq!(stop(job).stderr().matches("cannot keep a copy").count(), 1);
    finish(printer(&site, ">>log"));
    assert_eq!(site.read("log"), "one\nmore\ntwo\n");
}

#[test]
fn output_that_a_full_disk_refused_is_in_the_snapshot() {
    let site = site();
    let mut job = printer(&site, ">/dev/full");
    job.send("one\\n\n");
    job.finish().assert_status(75);
    finish(printer(&site, ">log"));
    assert_eq!(site.read("log"), "one\ntwo\n");
}

#[test]
fn the_files_of_output_are_cut_back_after_a_crash() {
    let site = site();
    site.shell("mkdir out; echo stale >out/rank-0.stderr").run().assert_ok();
    crash_after_snapshot(&site, "--output out", "out/rank-0.stdout");
    finish(site.rankrun("restart snaps").start());
    assert_eq!(
        (site.read("out/rank-0.stdout"), site.read("out/rank-0.stderr")),
        ("one\ntwo\n".into(), "".into())
    );
    assert!(cut_off(&site).contains("lost\n"));
}

#[test]
fn a_recovery_takes_the_files_of_output_back_to_the_start() {
    let site = site();
    let mut job = site
        .rankrun("--checkpoint-dir snaps --no-rollback ../failed --max-restarts 1 --output out ./printer")
        .start();
    job.send("one\\n\nfail\ntwo\\n\n");
    conclude(job).assert_status(0).assert_says("cut-off/rank-0.stderr");
    assert_eq!(
        (site.read("out/rank-0.stdout"), site.read("out/rank-0.stderr")),
        ("one\ntwo\n".into(), "".into())
    );
}

#[test]
fn a_restored_worker_goes_on_in_the_log_of_its_attempt() {
    let site = site();
    let options =
        "--checkpoint-dir snaps --no-rollback ../failed --max-restarts 1 --log-dir logs --tee 1 --no-python";
    let mut job = site.shell(&format!("exec rankrun torchrun {options} ./printer >log")).start();
    print(&site, &mut job, "one\n", "log");
    save(&site);
    job.send("two\\n\nfail\n");
    conclude(job).assert_status(0);
    assert_eq!(site.read("log"), "[default0]:one\n[default0]:two\n");
    site.shell("cat logs/*/attempt_*/0/stdout.log").run().assert_stdout("one\ntwo\n");
}

#[test]
fn a_flood_that_is_saved_often_and_killed_is_in_its_files_once() {
    let site = Site::local();
    site.write_script("rank", "i=0; until [ -e gate ]; do seq $((i + 1)) $((i += 2000)); done; echo end $i");
    for (options, file) in [("--label >log", "log"), ("--output out", "out/rank-0.stdout")] {
        site.shell("rm -rf snaps gate").run().assert_ok();
        let command = format!("exec rankrun --checkpoint-dir snaps --resume {options} ./rank");
        for _ in 0..3 {
            let job = site.shell(&command).start();
            eventually("it is saved", || site.rankrun("checkpoint ./snaps").run().status() == Some(0));
            crash(&site, job);
        }
        site.write("gate", "");
        site.shell(&command).run().assert_status(0);
        let text = site.read(file).replace("[0] ", "");
        let (numbers, last) = text.rsplit_once("end ").unwrap();
        assert!(
            numbers
                .lines()
                .map(|line| line.parse().ok())
                .eq((1..=last.trim().parse::<u64>().unwrap()).map(Some))
        );
    }
}
