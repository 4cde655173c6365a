//! Each way of changing a file is undone, and costs the journal no more than it must.

use testkit::Site;

use super::{Puppet, files, is_cut_off, other, restart, site_with};

/// `before` runs before the snapshot and `after` after it. A restart must leave no trace of the second.
#[track_caller]
fn is_undone(before: &str, after: &str) {
    let Some(site) = site_with(&[("old", "0123456789"), ("other", "other")]) else { return };
    let job = Puppet::start(&site, "").run(before).save();
    let (saved, dates) = (files(&site), dates(&site));
    job.run(after).crash();
    assert_ne!(files(&site), saved, "{after} has changed nothing");
    restart(&site, "").assert_fails(0, &["taken back to snapshot 1"]);
    assert_eq!((files(&site), self::dates(&site)), (saved, dates), "{after}");
}

fn dates(site: &Site) -> String {
    site.shell("find files -type f -printf '%p %n %T@\n' | sort").run().stdout().into_owned()
}

fn journal_bytes(site: &Site) -> u64 {
    let listed = site.rankrun("inspect snaps --json").run().json();
    listed.as_array().unwrap().last().unwrap()["journal_bytes"].as_u64().unwrap()
}

#[test]
fn writes_are_undone_whether_or_not_the_file_was_open() {
    is_undone("pass", "open('old', 'a').write('more')");
    is_undone("pass", "open('old', 'w').write('new')");
    is_undone("pass", "f = open('old', 'r+b', 0); f.seek(3); f.write(b'xx')");
    is_undone(
        "f = open('new', 'wb', 0); f.write(b'header body')",
        "f.write(b' tail'); f.seek(0); f.write(b'HEAD')",
    );
    is_undone("f = open('new', 'wb', 0); f.write(b'header body'); f.seek(2)", "f.write(b'XX')");
    is_undone("pass", "os.sendfile(os.open('old', os.O_WRONLY), os.open('other', os.O_RDONLY), 0, 3)");
    is_undone("pass", "os.pwritev(os.open('old', os.O_WRONLY), [b'a', b'b'], 0, os.RWF_APPEND)");
    is_undone("pass", "ctypes.CDLL(None).fallocate(os.open('old', os.O_WRONLY), 3, 2, 4)");
}

#[test]
fn what_a_shell_and_its_tools_do_is_undone() {
    is_undone("pass", "sh('echo more >>old; exec 3<>other; echo X >&3; echo new >new')");
    is_undone(
        "pass",
        "sh('printf AB | dd of=old bs=1 seek=4 conv=notrunc status=none; sed -i s/o/O/ other')",
    );
    is_undone(
        "sh('mkdir -p a/b; echo 1 >a/b/c; ln -s c a/b/l; mkfifo a/p')",
        "sh('cp -a a z; rm -r a; mv z/b a')",
    );
    is_undone(
        "pass",
        "sh('exec 4<old; echo X >/dev/fd/4; ln -s ./other link; echo Y >link; cat old >>../files/other')",
    );
}

#[test]
fn stores_to_a_mapping_are_undone() {
    is_undone("m = mmap.mmap(os.open('old', os.O_RDWR), 0); m[0] = 65", "m[1] = 66");
    is_undone("pass", "m = mmap.mmap(os.open('old', os.O_RDWR), 0); m[1] = 66; m.resize(5000); m[4500] = 1");
    let map = "c = ctypes.CDLL(None); c.mmap.restype = p = ctypes.c_void_p; \
               m = p(c.mmap(None, 10, mmap.PROT_READ, mmap.MAP_SHARED, os.open('old', os.O_RDWR), p(0)))";
    is_undone(map, "c.mprotect(m, 10, mmap.PROT_WRITE); ctypes.memset(m, 66, 2)");
}

#[test]
fn names_and_attributes_go_back() {
    is_undone(
        "f = open('old', 'ab', 0)",
        "os.remove('old'); f.write(b'late'); open('old', 'w').write('heir')",
    );
    is_undone("os.link('old', 'twin')", "os.remove('old'); open('twin', 'a').write('more')");
    is_undone("pass", "os.link('old', 'twin'); os.truncate('twin', 3)");
    is_undone("os.mkdir('d'); os.chdir('d')", "os.chdir('..'); os.rmdir('d'); os.rename('old', 'd')");
    is_undone(
        "pass",
        "os.chmod('old', 0o400); os.utime('other', (1, 1)); os.setxattr('other', 'user.note', b'x')",
    );
    is_undone(
        "pass",
        "os.mkdir('d'); os.rename('old', 'd/old'); os.symlink('x', 'd/l'); os.chmod('d', 0o500)",
    );
    is_undone("f = open('old', 'r+b', 0); os.chmod('old', 0o400)", "f.write(b'late')");
    is_undone(
        "os.mkdir('d'); os.rename('old', 'd/a')",
        "sh('mv d/a b; echo more >>b; rmdir d; echo new >d')",
    );
    is_undone("pass", "s = socket.socket(socket.AF_UNIX); s.bind('socket')");
    is_undone(
        "open(b'\\xff \\n' + b'n' * 250, 'w').write('a')",
        "open(b'\\xff \\n' + b'n' * 250, 'a').write('b')",
    );
}

#[test]
fn files_on_another_file_system_than_the_journal_go_back_too() {
    let Some(site) = site_with(&[]) else { return };
    let elsewhere = tempfile::tempdir_in("/dev/shm").unwrap();
    std::fs::set_permissions(elsewhere.path(), std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let job = Puppet::start(&site, "")
        .run(&format!("os.chdir({:?}); sh('echo 1 >a; seq 99999 >b')", elsewhere.path()));
    let (job, saved) = (job.save(), super::tree(elsewhere.path()));
    job.run("sh('mv b a; echo displaced >c')").crash();
    restart(&site, "").assert_status(0);
    assert_eq!(super::tree(elsewhere.path()), saved);
    assert!(is_cut_off(&site, "displaced"));
}

#[test]
fn a_job_without_a_snapshot_goes_back_to_its_start_but_a_fresh_run_does_not() {
    let Some(site) = site_with(&[("input", "data")]) else { return };
    let (untouched, work) = (files(&site), "os.mkdir('out'); os.rename('input', 'out/done')");
    Puppet::start(&site, "").run(work).crash();
    let job = Puppet::start(&site, "--resume");
    assert_eq!(files(&site), untouched);
    job.run(work).crash();
    Puppet::start(&site, "").crash();
    assert_eq!(site.read("files/out/done"), "data");
}

#[test]
fn the_journal_holds_what_was_replaced_once_and_nothing_of_what_is_new() {
    let Some(site) = site_with(&[]) else { return };
    other(&site, "head -c 8M /dev/urandom >big; truncate -s 1G sparse");
    let pages = "[(f.seek(page * 8192), f.write(bytes(4096))) for page in range(256)]";
    let job = Puppet::start(&site, "").run("f = open('big', 'r+b', 0)").save().run(pages);
    let once = journal_bytes(&site);
    assert!(((1 << 20)..(11 << 20) / 10).contains(&once), "{once}");
    let job = job
        .run(pages)
        .run("[(open('draft', 'wb').write(bytes(9999)), os.replace('draft', 'state')) for _ in range(200)]");
    let job =
        job.run("open('sparse', 'w'); log = open('log', 'ab', 0); [log.write(b'line') for _ in range(999)]");
    assert!(journal_bytes(&site) < once + 1000);
    job.crash();
}

#[test]
fn a_watched_file_opens_as_it_would_have() {
    let Some(site) = site_with(&[("old", "x")]) else { return };
    Puppet::start(&site, "")
        .run("os.umask(0o027); f = os.open('new', os.O_RDWR | os.O_CREAT, 0o666)")
        .run("assert os.fstat(f).st_mode & 0o777 == 0o640 and not os.get_inheritable(f)")
        .run("assert ctypes.CDLL(None).open(b'old', os.O_RDWR | os.O_CREAT | os.O_EXCL, 0) == -1")
        .run("os.close(2); assert os.open('old', os.O_WRONLY | os.O_APPEND) == 2")
        .run("fcntl.flock(f, fcntl.LOCK_EX); os.close(f); fcntl.flock(open('new'), fcntl.LOCK_EX | fcntl.LOCK_NB)")
        .run("many = [os.open('old', os.O_RDWR) for _ in range(200)]; assert len(set(many)) == 200")
        .save()
        .run("os.write(many[-1], b'y')")
        .crash();
    restart(&site, "").assert_status(0);
    assert_eq!(site.read("files/old"), "x");
}

#[test]
fn signals_make_no_call_on_a_file_fail_and_locks_end_with_their_descriptors() {
    let site = Site::local().unprivileged();
    site.build_plain("programs/harassed.c", "");
    site.rankrun("--checkpoint-dir snaps ./harassed").run().assert_ok().assert_stdout("unharmed\n");
    let script = "for n in $(seq 300); do sleep 0.01 & echo $n >>lines; done; wait; wc -l <lines";
    site.rankrun("--checkpoint-dir snaps").script(script).run().assert_ok().assert_stdout("300\n");
}
