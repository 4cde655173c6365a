//! `--dry-run`, `--no-rollback`, `inspect` and pruning; and restarts and journals that fail.

use serde_json::json;
use testkit::{Signal, eventually};

use super::{Puppet, crash, files, other, restart, site_with, tree};
use crate::{conclude, kill, snapshots};

#[test]
fn a_dry_run_lists_what_would_go_back_and_changes_nothing() {
    let Some(site) = site_with(&[("changed", "a"), ("removed", "b")]) else { return };
    Puppet::start(&site, "").save().run("sh('echo c >changed; rm removed; touch made')").crash();
    // A dry run takes the lock too.
    let all = || {
        Vec::from_iter(
            tree(&site.directory()).into_iter().filter(|(path, _)| !path.contains("rankrun.lease")),
        )
    };
    let before = all();
    let listed = site.rankrun("restart snaps --dry-run --json").run().assert_ok().json();
    let file = |name, action| json!({"path": site.path("files").join(name), "action": action});
    assert_eq!(
        listed["files"],
        json!([file("changed", "revert"), file("made", "remove"), file("removed", "restore")])
    );
    assert_eq!(listed["snapshot"], 1);
    site.rankrun("restart snaps --dry-run").run().assert_ok().assert_prints("files/made");
    assert_eq!(all(), before);

    other(&site, "echo theirs >changed");
    let refused = site.rankrun("restart snaps --dry-run --json").run();
    let listed: serde_json::Value = serde_json::from_slice(&refused.assert_status(125).out).unwrap();
    assert_eq!(listed["conflicts"][0]["path"], json!(site.path("files/changed")));
    site.assert_nothing_left();
}

#[test]
fn exempt_paths_keep_what_the_job_did_whenever_they_are_named() {
    let Some(site) = site_with(&[]) else { return };
    let job = Puppet::start(&site, "--no-rollback files/logs --no-rollback ./files/../files/count");
    job.run("held = open('held', 'wb', 0); held.write(b'12')")
        .save()
        .run("sh('mkdir logs; touch logs/a logs2 draft late; mv draft count'); held.truncate(1)")
        .crash();
    restart(&site, "--no-rollback files/late --no-rollback files/held").assert_status(0);
    assert_eq!(Vec::from_iter(files(&site).into_keys()), ["", "count", "held", "late", "logs", "logs/a"]);
    assert_eq!(site.read("files/held"), "1");
}

#[test]
fn pruning_frees_the_journal_and_a_snapshot_of_an_abandoned_course_is_not_used() {
    let Some(site) = site_with(&[("data", &"x".repeat(100_000))]) else { return };
    let sizes = || {
        let listed = site.rankrun("inspect snaps --json").run().json();
        Vec::from_iter(
            listed.as_array().unwrap().iter().map(|it| it["journal_bytes"].as_u64().unwrap() / 100_000),
        )
    };
    let job = Puppet::start(&site, "").save().run("open('data', 'w').write('one')").save();
    assert_eq!(sizes(), [1, 0]);
    job.run("open('data', 'w').write('two')").save().crash();
    assert_eq!(
        site.shell("du -sb snaps/journal | cut -f1 | wc -L")
            .run()
            .stdout()
            .trim()
            .parse::<u32>()
            .map(|n| n < 6),
        Ok(true)
    );

    restart(&site, "--seq 2").assert_status(0);
    assert_eq!(site.read("files/data"), "one");
    site.rankrun("inspect snaps").run().assert_prints("inexact");
    other(&site, "rm ../snaps/rankrun.finished");
    restart(&site, "--seq 3").assert_fails(125, &["snapshot 3", "an earlier snapshot since", "--force"]);
}

#[test]
fn a_restart_that_fails_after_the_rollback_puts_the_files_as_they_were() {
    let Some(site) = site_with(&[("input", "in"), ("state", "old"), ("gone", "gone")]) else { return };
    let job = Puppet::start(&site, "").run("f = open('input')").save();
    job.run("sh('echo new >state; rm gone; mkdir d; echo made >d/made; mv state d; ln -s d l')").crash();
    other(&site, "chmod 0 input");
    let before = files(&site);
    restart(&site, "").assert_fails(125, &["input cannot be opened"]);
    site.assert_nothing_left();
    assert_eq!(files(&site), before);
    assert!(!site.path("snaps/cut-off").exists());

    other(&site, "chmod 644 input");
    restart(&site, "").assert_status(0);
    assert_eq!(Vec::from_iter(files(&site).into_keys()), ["", "gone", "input", "state"]);
}

#[test]
fn a_rollback_that_is_killed_at_any_stage_is_finished_by_the_next() {
    let Some(site) = site_with(&[]) else { return };
    let job = Puppet::start(&site, "").run("[Path(f'{n}').write_text(f'{n}') for n in range(1500)]").save();
    let saved = files(&site);
    job.run("[(os.rename(f'{n}', f'{n - 1}'), open(f'{n - 1}', 'a').write('+'), open(f'new{n}', 'w')) for n in range(1500)]")
        .crash();
    let is_there = |name: &str| site.path(name).exists();
    let stages: [&dyn Fn() -> bool; 3] =
        [&|| is_there("snaps/cut-off"), &|| !is_there("files/new0"), &|| is_there("files/1499")];
    for has_begun in stages {
        let job = site.rankrun("restart snaps").start();
        eventually("the stage has begun", has_begun);
        site.processes().iter().filter(|process| process.is_keeper()).for_each(kill);
        crash(&site, job);
    }
    restart(&site, "").assert_status(0);
    assert_eq!(files(&site), saved);
}

#[test]
fn a_change_that_cannot_be_recorded_is_named_and_brings_a_snapshot_in_the_place_of_the_others() {
    let Some(site) = site_with(&[("blind", "old")]) else { return };
    let job = Puppet::start(&site, "").run("os.chmod('blind', 0o200)").save();
    let mut job = job.run("open('blind', 'w').write('new')");
    job.job.await_message("cannot record a change to the job's files");
    eventually("there is a new snapshot", || snapshots(&site) == [1, 2]);
    job.run("open('late', 'w')").crash();
    restart(&site, "--seq 1").assert_fails(125, &["cannot be taken back to snapshot 1", "incomplete"]);
    restart(&site, "").assert_status(0);
    assert_eq!(Vec::from_iter(files(&site).into_keys()), ["", "blind"]);
}

#[test]
fn a_damaged_journal_is_found_before_any_file_is_touched() {
    let Some(site) = site_with(&[("data", &"x".repeat(9000))]) else { return };
    Puppet::start(&site, "").save().run("open('data', 'w').write('new'); open('made', 'w')").crash();
    other(&site, "printf ! | dd of=$(ls ../snaps/journal/*/log) bs=1 seek=4000 conv=notrunc status=none");
    let before = files(&site);
    assert!(restart(&site, "").assert_status(125).assert_says("--force").stderr().contains("log is damaged"));
    site.rankrun("inspect snaps --verify").run().assert_prints("inexact");
    assert_eq!(files(&site), before);
}

#[test]
fn a_forced_restart_says_that_it_is_inexact_and_cuts_back_what_is_not_exempt() {
    let Some(site) = site_with(&[]) else { return };
    let job = Puppet::start(&site, "").run("logs = [open(name, 'ab', 0) for name in ('cut', 'exempt')]");
    job.run("[log.write(b'one') for log in logs]").save().run("[log.write(b'two') for log in logs]").crash();
    other(&site, "rm -r ../snaps/journal");
    restart(&site, "").assert_status(125).assert_says("snapshot-000001 --force");
    let outcome = restart(&site, "--force --no-rollback files/exempt");
    assert!(outcome.assert_status(0).stderr().contains("its results may be wrong"), "{outcome}");
    assert_eq!([site.read("files/cut"), site.read("files/exempt")], ["one", "onetwo"]);
    assert!(super::is_cut_off(&site, "two"));
}

#[test]
fn files_go_back_although_the_daemon_was_killed_too() {
    let Some(site) = site_with(&[("log", "one\n")]) else { return };
    let job = Puppet::start(&site, "--max-restarts 1").save();
    let mut job = job.run("open('log', 'a').write('two\\n'); os.mkdir('made')").job;
    site.process(|process| process.is_daemon()).signal(Signal::KILL);
    // Its stdin is sent again.
    job.await_lines("done 1.", 2);
    conclude(job).assert_status(0);
    assert_eq!(site.read("files/log"), "one\ntwo\n");
}
