//! What the user or another program did stays, or else the restart is refused.

use super::{Puppet, files, is_cut_off, other, restart, site_with};

#[test]
fn others_lines_in_a_shared_log_stay_however_the_job_appends() {
    let by_shell =
        "subprocess.Popen(['bash', '-c', 'exec >>log; cat; echo'], stdin=subprocess.PIPE, bufsize=0)";
    let ways = [
        ("log = open('log', 'ab', 0)", "log.write(b'TEXT\\n')"),
        ("pass", "open('log', 'a').write('TEXT\\n')"),
        ("pass", "sh('echo TEXT >>log')"),
        (
            &format!("cat = {by_shell}; size = lambda: os.path.getsize('log')"),
            "was = size(); cat.stdin.write(b'TEXT\\n'); next(_ for _ in iter(int, 1) if size() > was)",
        ),
    ];
    for (open, append) in ways {
        let Some(site) = site_with(&[("log", "")]) else { return };
        let append = |text| append.replace("TEXT", text);
        let job = Puppet::start(&site, "").run(open).run(&append("ours 1")).save();
        let job = job.meanwhile("echo theirs 1 >>log").run("open('log', 'a')").run(&append("ours 2"));
        job.run("open('log', 'a')")
            .meanwhile("echo theirs 2 >>log")
            .run("open('log', 'a')")
            .run(&append("ours 3"))
            .crash();
        other(&site, "echo theirs 3 >>log");
        restart(&site, "").assert_status(0);
        assert_eq!(
            site.read("files/log").trim_end(),
            "ours 1\ntheirs 1\ntheirs 2\ntheirs 3",
            "{}",
            append("")
        );
        assert!(is_cut_off(&site, "ours 3"));
    }
}

#[test]
fn others_files_and_bytes_stay_beside_the_jobs() {
    let Some(site) = site_with(&[("grid", "0123456789"), ("script", "")]) else { return };
    let job = Puppet::start(&site, "").run("f = os.open('grid', os.O_RDWR)").save();
    job.run("os.pwrite(f, b'AB', 0); os.mkdir('out'); open('out/ours', 'w'); open('log', 'a').write('ours\\n')")
        .run("os.chmod('script', 0o700)")
        .meanwhile("printf XY | dd of=grid bs=1 seek=2 conv=notrunc status=none; echo notes >out/notes; echo theirs >>log")
        .crash();
    other(&site, "chmod 751 script");
    restart(&site, "").assert_status(0);
    assert_eq!([site.read("files/grid"), site.read("files/log")], ["01XY456789", "theirs\n"]);
    assert_eq!(Vec::from_iter(files(&site).into_keys()), ["", "grid", "log", "out", "out/notes", "script"]);
    assert!(files(&site)["script"].starts_with("100751"));
}

#[test]
fn bytes_that_both_changed_are_refused_by_name_and_each_way_on_works() {
    let cases = [
        ("os.pwrite(os.open('state', os.O_RDWR), b'job', 0)", "printf usr 1<>state", "usr-old"),
        ("open('state', 'w').write('job')", "printf user >state", "user"),
        ("open('state', 'a').write('job')", "sed -i s/job/usr/ state", "old-oldusr"),
        ("os.remove('state')", "printf user >state", "user"),
        ("os.rename('state', 'moved')", "printf user >state", "user"),
    ];
    for (number, (ours, theirs, as_left)) in cases.into_iter().enumerate() {
        for is_before_crash in [true, false] {
            let Some(site) = site_with(&[("state", "old-old")]) else { return };
            let job = Puppet::start(&site, "").save().run(ours).run("open('made', 'w'); os.utime('made')");
            job.meanwhile(if is_before_crash { theirs } else { "true" }).crash();
            other(&site, if is_before_crash { "true" } else { theirs });
            let before = files(&site);
            restart(&site, "")
                .assert_fails(125, &["files/state: another program", "--no-rollback", "--overwrite"]);
            assert_eq!(files(&site), before);
            if is_before_crash == (number % 2 == 0) {
                restart(&site, "--no-rollback files/state").assert_status(0);
                assert_eq!(site.read("files/state"), as_left);
            } else {
                restart(&site, "--overwrite").assert_status(0);
                assert_eq!(site.read("files/state"), "old-old", "{ours}");
                assert!(is_cut_off(&site, "us"));
            }
            assert!(!site.path("files/made").exists());
        }
    }
}

#[test]
fn a_changed_file_that_another_has_removed_is_refused_by_name_unless_the_job_had_made_it() {
    let Some(site) = site_with(&[("count", "5")]) else { return };
    Puppet::start(&site, "")
        .save()
        .run("sh('echo 6 >count; mkdir d; echo 1 >d/a; mv d e; echo 2 >>e/a')")
        .crash();
    other(&site, "rm -r count e");
    let refusal = restart(&site, "");
    assert!(!refusal.assert_fails(125, &["files/count", "removed"]).stderr().contains("/a"), "{refusal}");
    restart(&site, "--overwrite").assert_status(0);
    assert_eq!(site.read("files/count"), "5");
}

#[test]
fn a_database_that_both_wrote_is_refused_but_one_that_another_only_read_goes_back() {
    let insert = "db.execute('insert into t values(1)'); db.commit()";
    let ask = |sql| {
        format!(
            "{} -c 'import sqlite3; d = sqlite3.connect(\"db\"); d.execute(\"{sql}\"); d.commit()'",
            super::PYTHON
        )
    };
    for (sql, status) in [("insert into t values(2)", 125), ("select * from t", 0)] {
        let Some(site) = site_with(&[]) else { return };
        let job = Puppet::start(&site, "")
            .run("db = sqlite3.connect('db'); db.execute('create table t(x)')")
            .save();
        let saved = files(&site);
        job.run(insert).meanwhile(&ask(sql)).crash();
        let left = files(&site);
        restart(&site, "").assert_status(status);
        assert_eq!(files(&site), if status == 0 { saved } else { left });
    }
}

#[test]
fn an_entry_of_a_cache_that_another_has_replaced_stays() {
    let Some(site) = site_with(&[]) else { return };
    let job = Puppet::start(&site, "").save().run("sh('mkdir .cache; echo ours | tee .cache/a >.cache/b')");
    job.crash();
    other(&site, "echo theirs >.cache/new; mv .cache/new .cache/a");
    restart(&site, "").assert_status(0);
    assert_eq!(Vec::from_iter(files(&site).into_keys()), ["", ".cache", ".cache/a"]);
    assert_eq!(site.read("files/.cache/a"), "theirs\n");
}

#[test]
fn a_copied_directory_is_refused_while_the_original_is_there() {
    let Some(site) = site_with(&[("out", "")]) else { return };
    Puppet::start(&site, "").save().run("open('out', 'a').write('one')").crash();
    site.shell("mkdir copy; cp -a files snaps copy").run().assert_ok();
    site.rankrun("restart copy/snaps").run().assert_fails(125, &["is a copy of", "rankrun restart"]);
    assert_eq!(site.read("files/out"), "one");

    site.shell("rm -r files snaps; mv copy/* .").run().assert_ok();
    restart(&site, "").assert_status(0);
    assert_eq!(site.read("files/out"), "");
}
