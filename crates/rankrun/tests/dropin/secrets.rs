//! Who may join a job, and what a host that has joined may do to the leader.

use std::os::unix::fs::MetadataExt;

use testkit::{ORDINARY_USER, Site};

const SECRET: &str = ".config/rankrun/secret";
const WAYS: [&str; 3] = [
    "--join tcp://node1:7000 --nodes 2 OPTION sh -c",
    "--join file://meet-in --nodes 2 --node-rank NODE OPTION sh -c",
    "torchrun --nnodes 2 --node-rank NODE --master-addr node1 OPTION --no-python sh -c",
];

/// Node 0 or 1 of a job that meets in this way, with the directory `home` for its home.
fn node<'a>(site: &'a Site, way: &str, node: usize, home: &str, option: &str) -> testkit::Launch<'a> {
    std::fs::create_dir_all(site.path(home)).unwrap();
    let line = way.replace("meet-in", "./meet").replace("NODE", &node.to_string()).replace("OPTION", option);
    site.rankrun(&line).args(["echo $RANK"]).env("HOME", site.path(home)).on(["node1", "node2"][node])
}

#[test]
fn hosts_that_share_a_home_make_one_secret_there_for_its_owner_alone() {
    let site = Site::local().unprivileged();
    let line = format!("--join file://{} --nodes 8 true", site.path("meet").display());
    let jobs = [(); 8].map(|()| site.rankrun(&line).env("HOME", site.directory()).start());
    jobs.into_iter().for_each(|job| _ = job.finish().assert_ok());
    assert_eq!((site.read(SECRET).len(), site.path(SECRET).metadata().unwrap().mode() & 0o777), (65, 0o600));
    assert_eq!(site.path(SECRET).parent().unwrap().read_dir().unwrap().count(), 1);

    site.shell(&format!("chmod g+r {SECRET}")).run().assert_ok();
    site.rankrun(&line)
        .env("HOME", site.directory())
        .run()
        .assert_fails(2, &["not yours alone", "help: remove"]);
    site.rankrun(&line).env("HOME", "/no/such").run().assert_fails(2, &["HOME", "help: set RANKRUN_SECRET"]);
}

#[test]
fn another_user_is_turned_away_and_a_host_with_another_home_is_told_how_to_share_the_secret() {
    let Some(site) = Site::cluster(2) else { return };
    site.shell("install -d -o 65534 theirs; install -d -m 777 meet").run().assert_ok();
    for way in WAYS {
        let leader = node(&site, way, 0, "first", "").start();
        node(&site, way, 1, "theirs", "").user(ORDINARY_USER).run().assert_fails(125, &["cannot join"]);
        node(&site, way, 1, "second", "--insecure").run().assert_fails(125, &["cannot join"]);
        node(&site, way, 1, "second", "")
            .run()
            .assert_fails(125, &["share no home", SECRET, "RANKRUN_SECRET"]);
        site.shell(&format!("cp -p first/{SECRET} second/{SECRET}")).run().assert_ok();
        node(&site, way, 1, "second", "").run().assert_ok().assert_stdout("1\n");
        leader.finish().assert_ok().assert_stdout("0\n");
        std::fs::remove_dir_all(site.path("second")).unwrap();
    }
}

#[test]
fn insecure_hosts_need_and_make_no_secret() {
    let Some(site) = Site::cluster(2) else { return };
    for way in WAYS {
        let jobs =
            [(0, "first"), (1, "second")].map(|(it, home)| node(&site, way, it, home, "--insecure").start());
        jobs.into_iter().for_each(|job| _ = job.finish().assert_ok());
    }
    assert!(!site.path("first/.config").exists());
    site.rankrun("--insecure true").run().assert_fails(2, &["--join"]);
}

#[test]
fn a_follower_that_cannot_read_the_checkpoint_directory_adds_nothing_to_its_journal() {
    let Some(site) = Site::cluster(2) else { return };
    for (directory, is_shared) in [("snaps", true), ("/tmp/snaps", false)] {
        let line = format!("--join tcp://node1:7000 --nodes 2 --checkpoint-dir {directory}");
        let script =
            "[ $RANK = 0 ] || { rm -f made-by-follower; touch made-by-follower; }; echo up; sleep 999";
        let mut jobs = ["node1", "node2"].map(|host| site.rankrun(&line).script(script).on(host).start());
        jobs.iter_mut().for_each(|job| job.await_output("up"));
        let search = site.shell(&format!("grep -rq made-by-follower {directory}/journal")).on("node1").run();
        search.assert_status(if is_shared { 0 } else { 1 });
        if !is_shared {
            jobs[0].await_message("node2 does not share the checkpoint directory");
        }
        site.rankrun(&format!("kill {directory}")).on("node1").run().assert_ok();
        jobs.into_iter().for_each(|job| _ = job.finish().assert_status(143));
    }
}
