//! Starting daemons over ssh, and sending rankrun and the program along.

use std::fs;

use testkit::{Site, installed};

use crate::IDLE;
use crate::addresses::firewall;

const STOP_SSHD: &str = "kill $(cat /run/sshd.pid); while ss -Hltn sport 22 | grep -q .; do sleep 0.02; done";

fn hostnames(site: &Site, nodes: u32, options: &str) {
    let outcome = site.rankrun(&format!("-H node[1-{nodes}] {options} hostname")).run();
    outcome.assert_ok().assert_lines((1..=nodes).map(|node| format!("node{node}")));
    assert_eq!(outcome.stderr(), "");
}

/// Ada's cluster, whose nodes lack rankrun.
fn bare_nodes(nodes: u32) -> Option<Site> {
    let site = Site::cluster(nodes)?.unprivileged();
    let hide = format!("mount -t tmpfs -o mode=755 none {}", site.binary().parent().unwrap().display());
    (1..=nodes).for_each(|node| site.prepare(&format!("node{node}"), &hide));
    Some(site)
}

fn cached_copies(site: &Site) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(site.bed_file("shared/ada/.cache/rankrun")).into_iter().flatten();
    let is_copy =
        |path: &std::path::PathBuf| path.file_name().unwrap().to_str().unwrap().starts_with("rankrun-");
    entries.map(|entry| entry.unwrap().path()).filter(is_copy).collect()
}

fn edit(site: &Site, file: &str, change: impl Fn(String) -> String) {
    fs::write(site.bed_file(file), change(fs::read_to_string(site.bed_file(file)).unwrap())).unwrap();
}

#[test]
fn rankrun_sends_itself_down_the_tree_once_and_keeps_the_copy_private() {
    let Some(site) = bare_nodes(4) else { return };
    hostnames(&site, 4, "--fanout 2");
    let copies = cached_copies(&site);
    assert_eq!(copies.len(), 1, "{copies:?}");
    let mode = std::os::unix::fs::MetadataExt::mode(&copies[0].parent().unwrap().metadata().unwrap());
    assert_eq!(mode & 0o077, 0);
    site.prepare("node1", "mount --bind /bin/false /usr/bin/sha256sum");
    let again = site.rankrun("-v -H node1 true").run();
    assert!(!again.assert_status(0).stderr().contains("sending"), "{again}");
    site.assert_nothing_left();
}

#[test]
fn another_build_at_the_same_path_and_a_damaged_copy_are_not_used() {
    let Some(site) = bare_nodes(1) else { return };
    let impostor = r#"printf '#!/bin/sh\n[ $1 = --daemon ] || echo 0.0.1\n'"#;
    site.prepare("node1", &format!("{impostor} >{0}; chmod 755 {0}", site.binary().display()));
    hostnames(&site, 1, "");
    fs::write(&cached_copies(&site)[0], format!("#!/bin/sh\ntouch {}\n", site.path("ran").display()))
        .unwrap();
    hostnames(&site, 1, "");
    assert!(!site.path("ran").exists());
}

#[test]
fn what_another_user_put_at_rankruns_path_is_not_run() {
    let Some(site) = bare_nodes(1) else { return };
    site.write_script("spy", &format!("touch {}", site.path("ran").display()));
    // The script is root's, but the link and its directory are not, so what it leads to can change at any time.
    let plant = format!("ln -s {} rankrun; chown -h 65533 . rankrun", site.path("spy").display());
    site.prepare("node1", &format!("cd {}; {plant}", site.binary().parent().unwrap().display()));
    hostnames(&site, 1, "");
    assert!(!site.path("ran").exists());
}

#[test]
fn a_home_that_is_noexec_read_only_or_full_is_worked_around() {
    let Some(site) = bare_nodes(3) else { return };
    let home = site.bed_file("shared/ada");
    for (host, option) in [("node1", "noexec"), ("node2", "ro"), ("node3", "size=64k")] {
        site.prepare(host, &format!("mount -t tmpfs -o {option} none {}", home.display()));
    }
    site.prepare("node1", "mount -o remount,bind,noexec /tmp");
    hostnames(&site, 3, "--fanout 1");
    site.assert_nothing_left();
}

#[test]
fn a_host_of_another_architecture_gets_a_clear_error() {
    let Some(site) = bare_nodes(2) else { return };
    site.write_script("uname", "echo s390x");
    site.prepare("node2", &format!("mount --bind {} /usr/bin/uname", site.path("uname").display()));
    site.rankrun("-H node2 true").run().assert_fails(125, &["node2", "s390x", std::env::consts::ARCH]);
}

#[test]
fn a_host_that_lacks_a_library_of_rankruns_gets_a_clear_error() {
    let Some(site) = bare_nodes(1) else { return };
    site.prepare("node1", "mount --bind /dev/null /usr/lib/*-linux-gnu/libm.so.6");
    site.rankrun("-H node1 true").run().assert_fails(125, &["node1", "libm", "help:"]);
}

#[test]
fn a_job_starts_where_only_the_head_may_ssh() {
    for refusal in ["reject with tcp reset", "drop"] {
        let Some(site) = Site::cluster(4) else { return };
        let rules = "ip saddr 10.77.0.254 accept; tcp dport != 22 accept";
        site.prepare("node1 node2 node3 node4", &firewall(rules, refusal));
        hostnames(&site, 4, "--fanout 2");
        site.assert_nothing_left();
    }
}

#[test]
fn a_job_starts_where_only_the_head_has_a_key() {
    let Some(site) = Site::cluster(4) else { return };
    site.prepare("node1 node2 node3 node4", "mount --bind /dev/null /etc/ssh/ssh_config");
    hostnames(&site, 4, "--fanout 2");
}

#[test]
fn many_hosts_start_as_a_tree() {
    let Some(site) = Site::cluster(12) else { return };
    let mut job = site.rankrun("-H node[1-12] --fanout 3").script(IDLE).start();
    job.await_lines("up", 12);
    let logins: Vec<_> = site.processes().into_iter().filter(|process| process.name == "ssh").collect();
    assert_eq!(
        (logins.len(), logins.iter().filter(|ssh| ssh.host == "head").count()),
        (12, 3),
        "{logins:#?}"
    );
}

#[test]
fn hosts_are_logged_in_to_in_parallel() {
    let Some(site) = Site::cluster(4) else { return };
    site.write_script(
        "meet",
        r#"touch at-$1; until [ $(ls at-* | wc -l) = 4 ]; do sleep 0.05; done; exec ssh "$@""#,
    );
    hostnames(&site, 4, "--ssh ./meet");
}

#[test]
fn a_name_or_an_sshd_that_comes_up_late_is_waited_for() {
    let Some(site) = Site::cluster(2) else { return };
    edit(&site, "hosts", |hosts| hosts.replace("node1", "unborn"));
    site.prepare("node2", STOP_SSHD);
    site.write_script("counting-ssh", r#"ssh "$@" || { status=$?; touch failed-$1; exit $status; }"#);
    let job = site.rankrun("-H node[1-2] --ssh ./counting-ssh --start-timeout 2m hostname").start();
    testkit::eventually("both have failed", || {
        ["failed-node1", "failed-node2"].iter().all(|it| site.path(it).exists())
    });
    edit(&site, "hosts", |hosts| hosts.replace("unborn", "node1"));
    site.prepare("node2", &format!("/usr/sbin/sshd -f {}", site.bed_file("sshd_config").display()));
    job.finish().assert_status(0).assert_lines(["node1", "node2"]);
}

#[test]
fn unknown_hosts_get_one_message_and_no_rank_runs() {
    let Some(site) = Site::cluster(1) else { return };
    let outcome = site.rankrun("-H node1,typo[1-3] touch ran").run();
    outcome.assert_fails(125, &["typo[1-3]", "Could not resolve"]);
    assert!(!site.path("ran").exists());
    site.assert_nothing_left();
}

#[test]
fn a_dead_host_is_named_after_the_start_timeout_and_those_below_it_are_not() {
    let Some(site) = Site::cluster(4) else { return };
    site.testbed("crash node1");
    let outcome = site.rankrun("-H node[1-4] --fanout 2 --start-timeout 8s true").run();
    outcome.assert_fails(125, &["node1 (rank 0)", "--start-timeout"]);
    site.assert_nothing_left();
}

#[test]
fn any_login_shell_works_whatever_its_start_up_files_print() {
    let Some(site) = bare_nodes(1) else { return };
    let banner = "echo Welcome; sh -c 'echo quota exceeded >&2'; seq 30000; printf 'no newline'\n";
    for (shell, file) in [("tcsh", ".cshrc"), ("fish", ".config/fish/config.fish"), ("bash", ".bashrc")] {
        let Some(shell) = installed(format!("/usr/bin/{shell}")) else { continue };
        edit(&site, "passwd", |users| format!("{}:{}\n", users.rsplit_once(':').unwrap().0, shell.display()));
        site.shell(&format!(
            "install -D /dev/stdin {} <<'END'\n{banner}END",
            site.bed_file("shared/ada").join(file).display()
        ))
        .run()
        .assert_ok();
        site.shell("ssh -n node1 true").run().assert_prints("Welcome");
        hostnames(&site, 1, "");
        fs::remove_file(&cached_copies(&site)[0]).unwrap();
    }
}

#[test]
fn an_ssh_that_wants_a_password_fails_with_its_words_even_on_a_terminal() {
    let Some(site) = Site::cluster(1) else { return };
    edit(&site, "sshd_config", |config| config.replace("Methods publickey", "Methods password"));
    site.prepare(
        "node1",
        &format!("{STOP_SSHD}; /usr/sbin/sshd -f {}", site.bed_file("sshd_config").display()),
    );
    site.write_script("wrapped-ssh", r#"exec ssh "$@""#);
    for ssh in ["ssh", "./wrapped-ssh"] {
        let outcome =
            site.rankrun(&format!("-H node1 --ssh {ssh} --start-timeout 1h true")).on_terminal().run();
        outcome.assert_status(125).assert_prints("Permission denied");
    }
}

#[test]
fn an_unknown_host_key_is_treated_as_the_user_set_it() {
    let Some(site) = Site::cluster(1) else { return };
    edit(&site, "known_hosts", |_| String::new());
    edit(&site, "ssh_config", |config| format!("LogLevel QUIET\n{config}"));
    site.rankrun("-H node1 --start-timeout 1h true")
        .run()
        .assert_fails(125, &["Host key verification failed"]);
    hostnames(&site, 1, "--ssh 'ssh -o StrictHostKeyChecking=no'");
}

#[test]
fn the_users_ssh_settings_do_not_get_in_the_way() {
    let Some(site) = Site::cluster(1) else { return };
    let settings = "RequestTTY force\nRemoteCommand tmux\nLogLevel DEBUG\nControlMaster auto\nControlPath /run/%C\nControlPersist 999\n";
    edit(&site, "ssh_config", |config| format!("{settings}{config}Host alias\nHostName node1\n"));
    for _ in 0..2 {
        site.rankrun("-H alias hostname").run().assert_ok().assert_stdout("node1\n");
    }
}

#[test]
fn a_host_is_logged_in_to_as_the_user_that_it_names() {
    let Some(site) = Site::cluster(2) else { return };
    site.rankrun("-H ada@node1,node2 --label id -un").run().assert_ok().assert_lines(["[0] ada", "[1] root"]);
}

#[test]
fn a_missing_ssh_is_named() {
    Site::local().rankrun("-H a.invalid --ssh no-such-ssh true").run().assert_fails(125, &["no-such-ssh"]);
}

#[test]
fn a_directory_or_a_program_that_some_hosts_lack_gets_one_message_that_lists_them() {
    let Some(site) = Site::cluster(4) else { return };
    site.prepare("node1 node2", "mkdir /run/here; cp /bin/true /run/here");
    let hosts = "-n 8 -H node[1-4] --fanout 2";
    site.rankrun(&format!("{hosts} /run/here/true"))
        .run()
        .assert_fails(127, &["node[3-4]", "ranks 4-7", "--ship"]);
    let outcome = site.rankrun(&format!("{hosts} --wdir /run/here true")).run();
    assert!(outcome.assert_says("node[3-4]").assert_says("/run/here").messages().len() == 1, "{outcome}");
    assert!(matches!(outcome.status(), Some(125 | 126)), "{outcome}");
    site.assert_nothing_left();
}

#[test]
fn ship_sends_each_program_and_removes_it_afterwards() {
    let Some(site) = Site::cluster(3).map(Site::unprivileged) else { return };
    site.prepare(
        "head",
        "cp /bin/echo /run/big; head -c 80000000 /dev/zero >>/run/big; cp /bin/hostname /run/small",
    );
    site.prepare("node3", "mount -o remount,bind,noexec /tmp");
    let outcome = site.rankrun("--ship --fanout 2 -H node[1-2] /run/big hi : -H head,node3 /run/small").run();
    outcome.assert_ok().assert_lines(["hi", "hi", "head", "node3"]);
    site.write_script("where", "pwd");
    site.rankrun("--ship -H head,node1 --wdir /run ./where").run().assert_ok().assert_lines(["/run"; 2]);
    site.rankrun("--ship -H node1 ./nowhere").run().assert_fails(127, &["./nowhere"]);
    site.assert_nothing_left();
}
