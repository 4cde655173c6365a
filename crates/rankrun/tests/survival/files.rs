//! The job's own files, when it has run on beyond its snapshot.

use testkit::{Job, Signal, Site};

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
fn a_log_goes_back_and_what_is_cut_off_is_never_pruned() {
    let site = Site::local().unprivileged();
    overrun(&site, APPENDER);
    let mut job = site.rankrun("restart snaps --keep 1").start();
    write(&mut job, "c");
    assert!(stop(job).messages()[0].contains("work/log"));
    assert_eq!(site.read("log"), "a\nc\n");
    site.shell("find snaps/cut-off -type f -exec cat {} +").run().assert_stdout("b\n");
}

#[test]
fn an_input_that_another_has_changed_in_place_is_named_before_the_job_resumes() {
    let site = Site::local();
    site.write("input", "old");
    overrun(&site, &format!("exec 4<input; {APPENDER}"));
    site.write("input", "new");
    conclude(site.rankrun("restart snaps").start()).assert_status(0).assert_says("work/input");
}

#[test]
fn a_log_that_has_shrunk_or_gone_is_refused_by_name() {
    let site = Site::local();
    overrun(&site, APPENDER);
    for harm in [": >log", "rm log"] {
        site.shell(&format!("{harm}; rankrun restart snaps --overwrite"))
            .run()
            .assert_fails(125, &["cannot be brought back", "work/log"]);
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

#[test]
fn what_others_append_while_the_job_is_stopped_stays() {
    let site = Site::local();
    let mut job = site.rankrun("--checkpoint-dir snaps").script(APPENDER).start();
    write(&mut job, "a");
    stop(job);
    site.shell("echo other >>log; echo b | rankrun restart snaps").run().assert_ok();
    assert_eq!(site.read("log"), "a\nother\nb\n");
    site.shell("echo c | rankrun restart snaps --force").run().assert_fails(0, &["taken back"]);
    assert_eq!(site.read("log"), "a\nother\nc\n");
}

#[test]
fn a_file_in_shared_memory_that_the_job_only_reads_is_neither_replaced_nor_removed() {
    let Some(site) = Site::cluster(1) else { return };
    site.write("reader.py", "import mmap; f = open('/dev/shm/data'); m = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)\nprint('ready', flush=True); input(); print(m[:3].decode())");
    let mut job = site
        .shell("echo old >/dev/shm/data; exec rankrun --checkpoint-dir snaps python3 reader.py")
        .on("node1")
        .start();
    job.await_output("ready");
    site.rankrun("checkpoint snaps --term").run().assert_ok();
    job.finish().assert_status(75);
    for (change, word) in [("echo new >/dev/shm/data", "new"), ("rm /dev/shm/data", "old")] {
        let line = format!("{change}; echo | rankrun restart snaps --force && cat /dev/shm/data");
        site.shell(&line).on("node1").run().assert_ok().assert_stdout(&format!("{word}\n{word}\n"));
    }
}

#[test]
fn names_need_not_be_utf_8() {
    let site = Site::local();
    site.write("appender", APPENDER);
    let script =
        r#"d=$(printf 'x\377'); mkdir "$d"; cd "$d"; exec rankrun --checkpoint-dir ../snaps sh ../appender"#;
    let mut job = site.shell(script).start();
    write(&mut job, "a");
    stop(job);
    site.shell("echo b | rankrun restart snaps && cat x*/log")
        .run()
        .assert_ok()
        .assert_stdout("wrote b\na\nb\n");
}

#[test]
fn the_users_own_files_in_the_checkpoint_directory_are_left_alone() {
    let site = Site::local();
    let script = "mkdir requests; echo mine | tee command finished lock requests/x >/dev/null
        rankrun --checkpoint-dir . --resume echo ran && cat command finished lock requests/x";
    site.shell(script).run().assert_ok().assert_stdout("ran\nmine\nmine\nmine\nmine\n");
    site.rankrun("--checkpoint-dir snaps rm -r snaps").run().assert_fails(0, &["--resume will not know"]);
}

#[test]
fn a_recovery_passes_over_a_snapshot_whose_open_file_another_has_removed() {
    let site = Site::local();
    let script = r#"while read -r word; do
        case $word in open) [ ! -e input ] || exec 3<input ;; die) [ -e died ] || { touch died; exit 9; } ;; esac
        echo "wrote $word"; done"#;
    site.write("input", "");
    let options = "--name JOB --checkpoint-dir snaps --no-rollback died --max-restarts 1";
    let mut job = site.named(options).script(script).start();
    for word in ["first", "open"] {
        write(&mut job, word);
        site.named("checkpoint JOB").run().assert_ok();
    }
    std::fs::remove_file(site.path("input")).unwrap();
    write(&mut job, "die");
    let messages = conclude(job).assert_status(0).messages();
    assert!(
        messages[1].contains("passing over snapshot 2") && messages[1].contains("work/input"),
        "{messages:?}"
    );
    assert!(messages[2].contains("going on from snapshot 1"), "{messages:?}");
}

#[test]
fn snapshots_after_the_one_that_the_job_went_back_to_are_not_used_unasked() {
    let site = Site::local();
    overrun(&site, APPENDER);
    let mut job = site.rankrun("restart snaps").start();
    write(&mut job, "long");
    stop(job);
    let mut job = site.rankrun("restart snaps --seq 1").start();
    write(&mut job, "longer");
    job.signal(Signal::INT);
    job.finish();
    site.shell("echo c | rankrun restart snaps").run().assert_fails(0, &["taken back to snapshot 1"]);
    assert_eq!(site.read("log"), "a\nc\n");
}
